"""A built-in study on another host, which the override `model` selects."""

from skyablate.config.composer import Composer
from skyablate.studies.planner import Planner
from skyablate.studies.study import load_studies
from synthetic_store import ONE_SCENE


def plan_rows(name, row_indices):
    (study,) = load_studies([name])
    study = study.model_copy(update={"rows": [study.rows[index] for index in row_indices], "paper": None})
    return Planner(Composer()).plan_study(study, [*ONE_SCENE, "model=yolo11n"])


def test_plan_study_gives_a_host_the_component_that_a_row_removes():
    assert [job.settings.options["neck"] for job in plan_rows("cspbia_ablation", [0, 2]).jobs] == ["bifpn", "pan"]


def test_plan_study_renames_a_baseline_that_has_the_name_of_another_preset():
    assert list(plan_rows("sky_ablation", [0]).jobs_by_row) == ["yolo11n"]
