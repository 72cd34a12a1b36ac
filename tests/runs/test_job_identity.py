"""Which run a job gets: anchors and precision."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from skyablate.errors import SkyablateError
from skyablate.runs.job import JobFactory
from skyablate.runs.run_directory import RunDirectory
from skyablate.runs.run_id import compute_run_id
from skyablate.training.anchor_policy import resolve_anchor_policy
from skyablate.training.preflight import require_planned_precision
from skyablate.utils import precision
from support import TINY, compose_settings


@pytest.fixture
def make_job(tmp_path):
    factory = JobFactory()
    return lambda *overrides: factory(
        "", "", compose_settings(*TINY, *overrides).model_copy(update={"store": str(tmp_path)})
    )


def test_run_id_depends_on_anchor_policy_only_with_anchors():
    def count_ids(*overrides):
        policies = ("auto", "fit", "keep", "coverage")
        return len({compute_run_id(compose_settings(*overrides, f"anchors={policy}"), {}) for policy in policies})

    assert (count_ids(), count_ids("assigner=simota"), count_ids("assigner.refit=false")) == (4, 1, 1)


@pytest.mark.slow
def test_result_records_anchor_policy(finished_run):
    assert finished_run.read_result()["anchors"] == {"policy": "auto", "fitted": False}


@pytest.mark.parametrize(("side", "expected"), [(4, "fit"), (40, "keep")])
def test_resolve_anchor_policy_depends_on_the_data_and_not_on_the_row(side, expected):
    """At 640 px, a box of 4 px is 2 px wide: too small for the 10x13 anchor, but not at stride 4 or at 1504 px."""
    record = SimpleNamespace(boxes=np.array([[0.0, 0, side, side]]), image=SimpleNamespace(size=(1280, 720)))
    for row in ("levels=p3_p5", "levels=p2_p5", "resolution=1504"):
        settings, train = compose_settings("budget=paper", row), SimpleNamespace(records=[record])
        assert resolve_anchor_policy(settings, train, has_trained_head=False) == expected
        assert resolve_anchor_policy(settings, train, has_trained_head=True) == "keep"


@pytest.mark.parametrize(
    ("generations", "device", "is_slurm", "expected"),
    [
        ([9, 8], "auto", False, "bf16"),
        ([8, 7], "auto", False, "fp16"),
        ([8, 7], "cuda:0", False, "bf16"),
        ([8, 6], "cuda:1", False, "float32"),
        ([7], "cpu", False, "of the CPU"),
        ([], "auto", False, "of the CPU"),
        ([], "auto", True, "bf16"),
        ([], "cpu", True, "float32"),
    ],
)
def test_resolve_auto_precision_follows_oldest_usable_gpu(monkeypatch, generations, device, is_slurm, expected):
    monkeypatch.setattr(precision, "query_gpu_generations", lambda _: generations)
    monkeypatch.setattr(precision, "select_cpu_precision", lambda: "of the CPU")
    assert precision.resolve_auto_precision(device, 1, is_slurm) == expected


def test_hardware_queries_agree_with_torch():
    expected = [torch.cuda.get_device_capability(index)[0] for index in range(torch.cuda.device_count())]
    assert precision.query_gpu_generations("as inherited") == expected
    assert (precision.select_cpu_precision() == "bf16") == torch.cpu._is_avx512_bf16_supported()


@pytest.mark.parametrize("native", ["bf16", "float32"])
def test_job_factory_hashes_resolved_precision(make_job, monkeypatch, native):
    monkeypatch.setattr(precision, "select_cpu_precision", lambda: native)
    job = make_job()
    assert job.settings.precision == native
    assert [name for name in precision.PRECISIONS if make_job(f"precision={name}").run == job.run] == [native]


def test_job_factory_adopts_run_stored_under_auto_only_in_its_precision(make_job, tmp_path, capsys):
    settings = compose_settings(*TINY, "anchors=coverage")
    inputs = make_job().inputs
    run = RunDirectory(tmp_path / compute_run_id(settings, inputs))
    run.write_settings(settings)
    run.checkpoint.touch()
    run.provenance.write_text(json.dumps([{"code": {"skyablate": ""}, "precision": "fp16"}]))
    job = make_job("anchors=coverage", "precision=fp16")
    assert (job.run, job.recipe_id) == (run, run.id)
    assert make_job("anchors=coverage", "precision=float32").run != run
    assert make_job("precision=float32").run != run
    assert "except for anchors=coverage precision=fp16" in capsys.readouterr().err


def test_require_planned_precision_refuses_older_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 5))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Tesla T4")
    job = JobFactory(is_slurm=True)("", "", compose_settings(*TINY, "device=auto"))
    with pytest.raises(SkyablateError, match=r"resolved to bf16 .* Tesla T4 .* precision=fp16"):
        require_planned_precision(job, torch.device("cuda"))
    require_planned_precision(
        SimpleNamespace(settings=job.settings, is_precision_automatic=False), torch.device("cuda")
    )
