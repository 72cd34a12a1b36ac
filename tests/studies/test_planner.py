import random
import shutil

import pytest

from skyablate.config.composer import Composer
from skyablate.errors import SkyablateError
from skyablate.studies import sweep
from skyablate.studies.manifest import manifests_in, record_plan
from skyablate.studies.planner import Planner, collect_distinct_jobs
from skyablate.studies.study import load_studies
from skyablate.studies.sweep import expand_sweep
from support import write_visdrone

SMALL_DATA = ["data.scenes.train=8", "data.scenes.val=4", "data.scenes.test=3"]


def get_run_id(*overrides):
    data = [] if "data=visdrone" in overrides else SMALL_DATA
    (job,) = Planner(Composer()).plan_sweep([*data, *overrides], multirun=False).jobs
    return job.run.id


@pytest.mark.slow
def test_run_id_changes_with_each_hashed_setting():
    changes = ["seed=1", "epochs=3", "batch_size=4", "resolution=700", "neck=aff", "optimizer.lr=0.5", "loss=giou"]
    changes += ["scoring.nms_iou=0.5", "augment.transforms.flip.p=0", "precision=fp16", "revision=0", "split=train"]
    assert len({get_run_id(), *map(get_run_id, changes)}) == len(changes) + 1


@pytest.mark.slow
def test_run_id_ignores_unhashed_settings_and_equivalent_spellings():
    assert get_run_id() == get_run_id(
        "store=elsewhere", "workers=3", "wandb.project=x", "validations=1", "placement=two_stages"
    )
    assert get_run_id("criterion.objectness_gain=1") == get_run_id("criterion.objectness_gain=1.0")
    assert get_run_id("neck=aff") == get_run_id("fusion=aff")


@pytest.mark.slow
def test_run_id_hashes_data_and_weights_by_content(tmp_path):
    root = write_visdrone(tmp_path / "a")
    (root / "w.pt").write_text("1")

    def get_run_id_for_root(directory):
        return get_run_id("model=yolov5s", "data=visdrone", f"data.root={directory}", f"weights={directory / 'w.pt'}")

    ids = [get_run_id_for_root(root)]
    assert get_run_id_for_root(shutil.copytree(root, tmp_path / "b")) == ids[0]
    for split in ("train", "val"):
        label = root / f"VisDrone2019-DET-{split}" / "annotations" / f"{split}_0.txt"
        label.write_text(label.read_text().replace("60,50", "61,50"))
        ids.append(get_run_id_for_root(root))
    (root / "w.pt").write_text("2")
    assert len({*ids, get_run_id_for_root(root)}) == 4


@pytest.mark.slow
def test_lsa_ablation_has_nine_distinct_rows_including_the_preset():
    (study,) = load_studies(["lsa_ablation"])
    plan = Planner(Composer()).plan_study(study, SMALL_DATA)
    assert len({job.run.id for job in plan.jobs}) == 9
    assert plan.jobs_by_row["LSA_YOLO"][0].run.id == get_run_id("model=lsa_yolo")


@pytest.mark.slow
def test_plan_study_names_the_baseline_after_the_model_that_replaces_it():
    (study,) = load_studies(["lsa_ablation"])
    study = study.model_copy(update={"rows": study.rows[:2], "claims": study.claims[:1]})
    plan = Planner(Composer()).plan_study(study, [*SMALL_DATA, "model=yolo11n"])
    assert list(plan.jobs_by_row) == ["yolo11n", "+ LM-fem"]
    assert plan.study.baseline == plan.study.claims[0].against == "yolo11n"


@pytest.mark.slow
def test_paper_studies_share_runs_and_match_presets():
    planner = Planner(Composer())
    plans = {study.name: planner.plan_study(study, SMALL_DATA) for study in load_studies(["all"])}
    assert not [pair for plan in plans.values() for pair in plan.find_identical_rows()]
    assert (sum(len(plan.jobs) for plan in plans.values()), len(collect_distinct_jobs(list(plans.values())))) == (
        42,
        32,
    )
    for study, row, preset in [
        ("msa_ablation", "MSA-YOLO", ["model=msa_yolo", "split=test"]),
        ("high_altitude_ablation", "All four", ["model=high_altitude", "classes=vehicles"]),
    ]:
        assert plans[study].jobs_by_row[row][0].run.id == get_run_id(*preset)


def load_last_rows(name):
    """Return the study `name` with only its last two rows, because composing each row takes a third of a second."""
    (study,) = load_studies([name])
    return study.model_copy(update={"rows": study.rows[-2:], "baseline": None, "claims": []})


@pytest.mark.slow
def test_plan_study_lists_protocol_departures(tmp_path):
    study, planner = load_last_rows("lsa_ablation"), Planner(Composer())
    overrides = ["data=visdrone", f"data.root={write_visdrone(tmp_path)}", "seeds=1"]
    assert planner.plan_study(study, [*overrides, "epochs=5", "optimizer.lr=1"]).departures == [
        "4 train images, not 6,471",
        "2 val images, not 548",
        "other optimizer settings",
        "epochs=5, not 200",
    ]
    small_data_paper = study.paper.model_copy(update={"images": {"train": 4, "val": 2}})
    assert planner.plan_study(study.model_copy(update={"paper": small_data_paper}), overrides).departures == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "override", "departure"),
    [
        ("lsa_ablation", "classes=vehicles", "classes=vehicles, not all"),
        ("lsa_ablation", "fusion=concat", "fusion=concat, not aff"),
        ("lsa_resolution", "attention=none", "attention=none, not seca"),
    ],
)
def test_plan_study_override_adds_departure_and_changes_manifest_key(tmp_path, name, override, departure):
    study, planner = load_last_rows(name), Planner(Composer())
    overrides = ["data=visdrone", f"data.root={write_visdrone(tmp_path)}", "seeds=1", f"store={tmp_path}"]
    baseline, changed = (record_plan(planner.plan_study(study, [*overrides, *extra])) for extra in ([], [override]))
    assert set(changed.departures) - set(baseline.departures) == {departure}
    assert changed.key != baseline.key
    assert set(changed.study.overrides) - set(baseline.study.overrides) == {override}


def test_paper_budget_has_three_seeds(tmp_path):
    plan = Planner(Composer()).plan_study(
        write_and_load_study(tmp_path, "rows: [{name: a}]"), [*SMALL_DATA, "budget=paper"]
    )
    assert [job.settings.seed for job in plan.jobs] == [0, 1, 2]


@pytest.mark.slow
def test_record_plan_keeps_earlier_seeds_and_separates_budgets(tmp_path):
    study, planner = write_and_load_study(tmp_path, TWO_ROWS), Planner(Composer())
    for overrides in (["seeds=3"], ["seeds=1"], ["seeds=1", "epochs=1"]):
        record_plan(plan := planner.plan_study(study, [*SMALL_DATA, f"store={tmp_path}", *overrides]))
        for job in plan.jobs:
            job.run.write_result({})
    assert sorted(list(manifest.rows["se"].runs) for manifest in manifests_in(tmp_path, ["mine"])) == [[0], [0, 1, 2]]


def write_and_load_study(tmp_path, text):
    (tmp_path / "mine.yaml").write_bytes(text.encode())
    return load_studies([str(tmp_path / "mine.yaml")])[0]


TWO_ROWS = "seeds: 2\nrows:\n  - name: 基线\n  - name: se\n    overrides: [attention=se]\n"


def test_collect_distinct_jobs_orders_by_seed_and_deduplicates(tmp_path):
    study, planner = write_and_load_study(tmp_path, TWO_ROWS), Planner(Composer())
    jobs = collect_distinct_jobs(
        [planner.plan_study(study, SMALL_DATA), planner.plan_study(study, [*SMALL_DATA, "seeds=1"])]
    )
    assert [job.label for job in jobs] == ["基线, seed 0", "se, seed 0", "基线, seed 1", "se, seed 1"]


def test_load_studies_accepts_bom_crlf_and_float_seeds(tmp_path):
    text = "\ufeff" + TWO_ROWS.replace("seeds: 2", "seeds: 2.0").replace("\n", "\r\n\r\n")
    assert write_and_load_study(tmp_path, text) == write_and_load_study(tmp_path, TWO_ROWS)


def test_load_studies_rejects_non_utf8_encoding(tmp_path):
    (tmp_path / "mine.yaml").write_bytes(TWO_ROWS.encode("gbk"))
    with pytest.raises(SkyablateError, match=r"mine\.yaml .*Save it as UTF-8"):
        load_studies([str(tmp_path / "mine.yaml")])


def test_plan_study_rejects_override_of_varied_key(tmp_path):
    with pytest.raises(SkyablateError, match="differ in 'attention'"):
        Planner(Composer()).plan_study(write_and_load_study(tmp_path, TWO_ROWS), ["attention=cbam"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("rows:\n  - name: a\n    overides: []", r"no key 'rows\.0\.overides'\. Did you mean 'overrides'"),
        ("rows: [{name: a}, {name: a}]", "two rows are named 'a'"),
        ("baseline: b\nrows: [{name: a}]", "baseline 'b' is not"),
        ("rows:\n\t- name: a", "line 2"),
        ("rows: [{name: a, stated: {map50: 33.2}}]", "fraction from 0 to 1, not 33.2"),
        ("rows:\n- name: a\n  overrides: []\n  overrides: []", "duplicate key overrides"),
        ("overrides: [hydra/launcher=joblib]\nrows: [{name: a}]", "belongs on the command line"),
        ("", "must contain a mapping"),
    ],
)
def test_load_studies_reports_invalid_file(tmp_path, text, message):
    with pytest.raises(SkyablateError, match=rf"mine\.yaml.*{message}"):
        write_and_load_study(tmp_path, text)


def test_plan_sweep_groups_seeds_into_one_row():
    plan = Planner(Composer()).plan_sweep([*SMALL_DATA, "seed=0,1", "neck=pan,aff"], multirun=True)
    assert {name: [job.settings.seed for job in jobs] for name, jobs in plan.jobs_by_row.items()} == {
        "neck=pan": [0, 1],
        "neck=aff": [0, 1],
    }


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("seed=range(1000000000)", "1,000,000,000 jobs"),
        ("seed=shuffle(range(1000000000))", "1,000,000,000 jobs"),
        ("seed=range(4000) epochs=range(1,4001) batch_size=range(4000,0,-1)", "64,000,000,000 jobs"),
        ("optimizer.lr=range(0,1,1e-30)", "the limit is 5,000"),
        ("seed=range(1000000000) epochs=range(0)", "the limit is 5,000"),
        ("model=glob(*) neck=glob(*) loss=glob(*) seed=range(100)", "the limit is 5,000"),
        ("optimizer.lr=range(0,inf)", "finite bounds"),
        ("seed=range(0,5,0)", "a step other than 0"),
        ("optimizer.lr=interval(0,1)", "needs hydra/sweeper=optuna"),
    ],
)
def test_expand_sweep_refuses_before_expanding(monkeypatch, overrides, message):
    monkeypatch.delattr(Composer, "expand_sweep")
    with pytest.raises(SkyablateError, match=message):
        expand_sweep(Composer(), overrides.split())


def test_expand_sweep_counts_as_many_jobs_as_hydra_lists(monkeypatch):
    rng, composer, counts = random.Random(0), Composer(), []
    monkeypatch.setattr(sweep, "check_job_count", counts.append)
    for _ in range(8):
        start, step = rng.randint(-9, 9), rng.choice([-3, -1, 2, 5])
        overrides = [f"a=range({start},{start + rng.randint(1, 9) * step // abs(step)},{step})", "c=x,y", "d=[1,2]"]
        overrides.append(f"b=range(0.1,{rng.randint(2, 12) / 10},{rng.choice([0.1, 0.25, 0.3])})")
        assert len(expand_sweep(composer, overrides)) == counts[-1]


def test_plan_sweep_uses_the_val_run_for_a_held_out_split():
    planner = Planner(Composer())
    plan = planner.plan_sweep([*SMALL_DATA, "split=test"], multirun=False)
    assert (plan.split, plan.jobs[0].run.id) == ("test", get_run_id())
    with pytest.raises(SkyablateError, match="cannot be scored on test and val"):
        planner.plan_sweep([*SMALL_DATA, "split=val,test"], multirun=True)


def test_record_plan_keeps_one_manifest_when_the_store_and_the_data_move(tmp_path):
    def record_sweep(directory, seeds="0,1"):
        overrides = ["data=visdrone", f"data.root={directory / 'data'}", f"store={directory / 'runs'}", f"seed={seeds}"]
        return record_plan(Planner(Composer()).plan_sweep(overrides, multirun=True))

    write_visdrone(tmp_path / "old" / "data")
    manifest = record_sweep(tmp_path / "old")
    moved = (tmp_path / "old").rename(tmp_path / "new")
    assert record_sweep(moved) == manifest
    assert manifests_in(moved / "runs") == [manifest]
    assert record_sweep(moved, "0,2").key != manifest.key
