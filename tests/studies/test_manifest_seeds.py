import pytest

from skyablate.runs.run_directory import RunDirectory
from synthetic_store import ONE_SCENE, make_study, write_store


@pytest.mark.parametrize(("state", "expected_seeds"), [("finished", [0, 1]), ("failed", [0, 1]), ("interrupted", [0])])
def test_record_plan_drops_only_the_abandoned_seeds_of_an_earlier_command(tmp_path, state, expected_seeds):
    study = make_study(["base"])
    run = RunDirectory(tmp_path / write_store(tmp_path, study, 2, overrides=ONE_SCENE).rows["base"].runs[1])
    if state != "finished":
        run.result.unlink()
    if state == "failed":
        run.failure.write_text("the box loss became nan")
    assert list(write_store(tmp_path, study, 1, overrides=ONE_SCENE).rows["base"].runs) == expected_seeds
