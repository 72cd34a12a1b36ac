from itertools import pairwise

import pytest
from hydra import compose, initialize_config_dir
from hypothesis import given, settings
from hypothesis import strategies as st
from omegaconf import OmegaConf

from skyablate.config.composer import Composer, make_paths_absolute
from skyablate.config.groups import CONF_DIRECTORY
from skyablate.config.overrides import normalize_override
from skyablate.config.schema import Settings
from skyablate.runs.run_id import compute_run_id
from skyablate.studies.study import load_studies
from support import compose_settings


def test_override_takes_precedence_over_preset():
    options = compose_settings("model=lsa_yolo", "neck=bifpn").options
    assert (options["neck"], options["fusion"], options["block"]) == ("bifpn", "weighted", "lmfem")


def test_neck_fusion_and_refine_are_independent():
    bifpn = compose_settings("neck=bifpn", "refine=awf", "fusion=aff")
    assert (bool(bifpn.neck["skips"]), bifpn.options["refine"], bifpn.options["fusion"]) == (True, "awf", "aff")


def test_budget_defaults_from_data():
    assert compose_settings().input_size == compose_settings("data=demo").input_size == 192
    visdrone = compose_settings("data=visdrone", "data.root=x")
    assert (visdrone.input_size, visdrone.epochs, visdrone.batch_size, visdrone.is_demo) == (640, 200, 8, False)
    assert compose_settings("budget=paper").input_size == 640
    assert compose_settings("epochs=1").epochs == 1


@pytest.mark.slow
def test_quick_budget_overrides_preset_recipe():
    def get_training_settings(model):
        settings = compose_settings(f"model={model}", "budget=quick")
        return settings.model_dump(include={"crops", "optimizer", "augment", "schedule", "epochs", "batch_size"})

    assert get_training_settings("sky_n") == get_training_settings("sky_s") == get_training_settings("yolov5s")


def test_sky_ablation_adds_one_option_per_row_up_to_sky_s():
    (study,) = load_studies(["sky_ablation"])
    assert all(row.overrides[:-1] == previous.overrides for previous, row in pairwise(study.rows))
    last, preset = (
        compose_settings("budget=paper", *overrides) for overrides in (study.rows[-1].overrides, ["model=sky_s"])
    )
    assert compute_run_id(last, {}) == compute_run_id(preset, {})


def test_composer_cache_resolves_each_seed():
    composer = Composer()
    jobs = [
        composer.compose_settings(["wandb.group='g${seed}'", *seed]) for seed in (["seed=4"], [], ["seed=1", "seed=7"])
    ]
    assert [(job.seed, job.wandb.group) for job in jobs] == [(4, "g4"), (0, "g0"), (7, "g7")]


@pytest.mark.parametrize(("minutes", "epochs", "expected"), [(2, 200, 10), (24.5, 200, 25), (60, 5, 5)])
def test_minutes_limits_stored_epochs(minutes, epochs, expected):
    settings = Settings.from_dict(compose_settings().model_dump() | {"minutes": minutes, "epochs": epochs})
    assert settings.epochs == settings.model_dump()["epochs"] == expected


def test_path_override_interpolates_environment_variable(monkeypatch):
    monkeypatch.setenv("SCRATCH", "/scratch/me")
    assert Composer().compose_settings([normalize_override("store=${oc.env:SCRATCH}/runs")]).store == "/scratch/me/runs"


@pytest.mark.slow
@settings(max_examples=15, derandomize=True, database=None, deadline=None)
@given(st.lists(st.sampled_from([*"a1 ,=()[]{}'\"\\$#*?~:-", "无人机", "${x}", "1e3"]), min_size=1, max_size=8))
def test_normalize_override_preserves_any_path(fragments):
    path = "/data/" + "".join(fragments)
    composer = Composer()
    (overrides,) = composer.expand_sweep([normalize_override(f"data.root={path}")])
    assert composer.compose_settings(["data=visdrone", *overrides]).data["root"] == path


@pytest.mark.parametrize(
    ("override", "job_count"), [("weights=a (1).pt,null", 2), ("seed=range(3)", 3), ("scheduler=glob(*)", 3)]
)
def test_expand_sweep_supports_hydra_syntax(override, job_count):
    assert len(Composer().expand_sweep([normalize_override(override, allow_sweep=True)])) == job_count


@pytest.mark.parametrize(
    "overrides",
    [
        "attention.reduction=4 model=lsa_yolo epochs=3 neck=bifpn",
        "+attention={_target_:torch.nn.Identity} ~augment.transforms.flip callbacks=early_stopping epochs=9",
        "data=visdrone ++data.fraction=0.5 budget=quick schedule.hold=0.1 schedule.hold=0.2",
    ],
)
def test_compose_settings_equals_hydras_own_composition(overrides):
    with initialize_config_dir(str(CONF_DIRECTORY), version_base="1.3"):
        expected = OmegaConf.to_container(compose("config", overrides.split()), resolve=True)
    actual = Composer().compose_settings(overrides.split())
    assert actual == Settings.from_dict(make_paths_absolute({**expected, "options": actual.options}))


def test_compose_settings_reads_an_edited_option_again(tmp_path):
    (tmp_path / "scale").mkdir()
    for width in (0.5, 0.75):
        (tmp_path / "scale" / "custom.yaml").write_text(f"width: {width}\ndepth: 1")
        assert Composer([tmp_path]).compose_settings(["scale=custom"]).scale.width == width
