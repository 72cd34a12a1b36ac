from types import SimpleNamespace

import pytest

from report_cases import write_demo_store, write_edge_case_store


def run_report_command(skyablate, store, manifest):
    result = skyablate("report", "--store", store)
    assert result.status == 0, result.err
    return SimpleNamespace(
        store=store, manifest=manifest, directory=store / "reports" / manifest.key, stdout=result.out
    )


@pytest.fixture(scope="session")
def edge_case_study(tmp_path_factory):
    store = tmp_path_factory.mktemp("edge_cases")
    return SimpleNamespace(store=store, manifest=write_edge_case_store(store))


@pytest.fixture(scope="session")
def edge_case_report(skyablate, edge_case_study):
    return run_report_command(skyablate, edge_case_study.store, edge_case_study.manifest)


@pytest.fixture(scope="session")
def demo_report(skyablate, tmp_path_factory):
    store = tmp_path_factory.mktemp("demo")
    return run_report_command(skyablate, store, write_demo_store(store, "wandb.images=1"))
