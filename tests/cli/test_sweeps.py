import json
import re
import statistics

import pytest

from faulty_parts import write_faulty_option
from skyablate.runs.store import list_runs
from support import TINY
from wandb_files import read_wandb_runs

pytestmark = pytest.mark.slow

GRID = ("-m", "neck=aff,bifpn", "attention=seca,cbam", "epochs=1")


def assert_runs_scored_and_logged(cli_result, store, run_count, varied_groups):
    assert cli_result.status == 0, cli_result.err
    results = {run.id: run.read_result() for run in list_runs(store)}
    assert len({result["parameters"] for result in results.values()}) == run_count
    wandb_runs = read_wandb_runs(store)
    assert sorted(run.config["run_id"] for run in wandb_runs) == sorted(results)
    assert len({run.group for run in wandb_runs}) == 1
    for run in wandb_runs:
        result, options = results[run.config["run_id"]], run.config["options"]
        assert run.name == " ".join(f"{group}={options[group]}" for group in varied_groups)
        for key in ("map50", "map50_95", "false_detection_rate", "miss_rate", "parameters"):
            assert run.summary[key] == result[key]
        (line,) = (line for line in cli_result.out.splitlines() if line.startswith(run.name))
        assert f"{result['parameters'] / 1e6:.3f} M" in line


def test_sweep_scores_and_logs_every_job_once(skyablate, tmp_path):
    cli_result = skyablate("train", *TINY, *GRID, f"store={tmp_path}")
    assert_runs_scored_and_logged(cli_result, tmp_path, 4, ["neck", "attention"])
    assert "DEMO" in cli_result.out
    assert f"skyablate report {read_wandb_runs(tmp_path)[0].group} --store {tmp_path}" in cli_result.out

    repeated = skyablate("train", *TINY, *GRID, f"store={tmp_path}")
    assert "4 finished, 0 to train" in repeated.err
    assert repeated.out == cli_result.out


@pytest.mark.real_data
def test_sweep_trains_full_size_models_on_real_images(skyablate, real_data, tmp_path):
    for split in ("train", "val"):
        for subdirectory in ("images", "annotations"):
            (tmp_path / split / subdirectory).mkdir(parents=True)
            for path in sorted((real_data / "visdrone-sample" / f"VisDrone2019-DET-{split}" / subdirectory).iterdir())[
                :2
            ]:
                (tmp_path / split / subdirectory / path.name).symlink_to(path)
    sweep = ("-m", "neck=awf,bifpn", "attention=seca", "epochs=1")
    cli_result = skyablate("train", *sweep, "data=visdrone", f"data.root={tmp_path}", f"store={tmp_path / 'runs'}")
    assert_runs_scored_and_logged(cli_result, tmp_path / "runs", 2, ["neck"])
    assert "DEMO" not in cli_result.out
    assert all(run.read_result()["gflops"] > 14 for run in list_runs(tmp_path / "runs"))


def test_study_prints_mean_and_stdev_and_escapes_markup(skyablate, tmp_path):
    (tmp_path / "mine.yaml").write_text("rows:\n  - name: '[red]50%[/]'\n")
    cli_result = skyablate("study", tmp_path / "mine.yaml", *TINY, "seeds=2", f"store={tmp_path}")
    rates = [100 * run.read_result()["miss_rate"] for run in list_runs(tmp_path)]
    (line,) = (line for line in cli_result.out.splitlines() if line.startswith("[red]50%[/]"))
    assert f"{statistics.mean(rates):.1f} ± {statistics.stdev(rates):.1f}" in line
    assert {run.group for run in read_wandb_runs(tmp_path)} == {"mine"}


def test_study_shows_failed_run_in_report_and_exit_status(skyablate, tmp_path):
    config_dir = write_faulty_option(tmp_path / "conf", "raises", "raise", step=2)
    study = tmp_path / "mine.yaml"
    study.write_text(f"overrides: ['store={tmp_path}/store']\nrows: [{{name: a, overrides: [attention=raises]}}]")
    assert skyablate("study", study, *TINY, "--report", "--config-dir", config_dir).status == 1
    (report,) = tmp_path.glob("store/reports/*/report.md")
    assert "injected fault" in report.read_text("utf-8")


@pytest.mark.parametrize(
    "sweep",
    [
        ["placement=two_stages,neck_outputs"],
        ["neck=fpn", "neck.skips=[],[p4]"],
        ["attention=none,identity"],
    ],
)
def test_dry_run_flags_equivalent_variants(skyablate, tmp_path, sweep):
    cli_result = skyablate("train", "-m", *TINY, *sweep, f"store={tmp_path}", "--dry-run")
    assert "builds the same model as" in cli_result.err
    assert not list(tmp_path.iterdir())


def test_dry_run_does_not_flag_different_variants_of_equal_size(skyablate, tmp_path):
    sweep = ("attention=seca", "attention.average=logits,gates", "loss=ciou,giou")
    cli_result = skyablate("train", "-m", *TINY, *sweep, f"store={tmp_path}", "--dry-run")
    assert "4 to train" in cli_result.err
    assert "same model" not in cli_result.err


def test_dry_run_shows_finished_runs_cost_and_time_estimate(skyablate, finished_run):
    store = finished_run.path.parent
    cli_result = skyablate("train", "-m", *TINY, "epochs=3", "neck=pan,fpn", "seed=0,1", f"store={store}", "--dry-run")
    result = finished_run.read_result()
    (pan,), (fpn,) = (re.findall(f".*neck={neck}.*", cli_result.out) for neck in ("pan", "fpn"))
    assert "1/2" in pan
    assert f"{result['parameters'] / 1e6:.3f} M" in pan
    assert "0/2" in fpn
    assert re.search(r"3 of 4 runs are left: about \d+ s", cli_result.out)
    assert len(list_runs(store)) == 1


def test_latency_has_median_p95_and_measurement_conditions(skyablate, finished_run):
    untrained = json.loads(skyablate("cost", "model=yolov5n", "resolution=96", "device=cpu", "--json").out)
    for result in (untrained, finished_run.read_result()):
        latency = result["latency"]
        for stage in ("preprocess", "network", "postprocess", "total"):
            assert 0 < latency[stage]["median_ms"] <= latency[stage]["p95_ms"]
        assert result["fps"] == pytest.approx(1000 / latency["total"]["median_ms"])
        assert (latency["input"], latency["precision"]) == ("96x96", "float32")
        assert latency["frames"] >= 10
        assert "threads" in latency["device"]


def test_cost_uses_full_size_model_without_data(skyablate):
    cost = json.loads(skyablate("cost", "model=yolov5n", "data=visdrone", "--json").out)
    assert (cost["parameters"], cost["gflops_input"]) == (1_777_447, "640x640")
    assert cost["gflops"] == pytest.approx(4.1, abs=0.1)
    assert sum(part["gflops"] for part in cost["parts"].values()) == pytest.approx(cost["gflops"])
