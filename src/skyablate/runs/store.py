"""Finds and summarizes the runs in a store."""

import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from skyablate.config.groups import read_preset_choices
from skyablate.config.schema import Settings
from skyablate.errors import SkyablateError, format_error
from skyablate.runs.damage import check_weights, find_damage
from skyablate.runs.run_directory import QUEUE_DIRECTORY, RunDirectory
from skyablate.utils.files import is_locked

BEST_RUN_NAME = "best"  # accepted wherever a command takes a trained model
EXTERNAL_DIRECTORY = "external"  # of the store; has the scored detections of other tools, which have no model
HELD_OUT_SPLITS = ("test", "challenge")  # no checkpoint, threshold or run is selected on these
SUMMARY_METRICS = ("map50", "map50_95", "false_detection_rate", "miss_rate", "parameters", "gflops")
READ_ONLY_ADVICE = "Repeat the command as a user with write access, or on a writable copy of the store."
LABEL_GROUPS = ("block", "attention", "neck", "head", "loss")


def list_runs(store: Path) -> list[RunDirectory]:
    """Return the runs in `store`, oldest first."""
    config_paths = sorted(store.glob("*/config.yaml"), key=lambda path: path.stat().st_mtime)
    return [RunDirectory(path.parent) for path in config_paths]


def is_writable(directory: Path) -> bool:
    """Return whether files can be created in `directory`, which need not exist yet."""
    existing_path = next(path for path in (directory, *directory.absolute().parents) if path.exists())
    return existing_path.is_dir() and os.access(existing_path, os.W_OK)


def require_writable(directory: Path) -> None:
    if not is_writable(directory):
        raise SkyablateError(f"{directory} is not writable. {READ_ONLY_ADVICE}")


def is_training(store: Path) -> bool:
    """Return whether any command is training runs of `store`."""
    return any(map(is_locked, (store / QUEUE_DIRECTORY).glob("*.lock")))


def find_finished_run(name: str, store: Path) -> RunDirectory:
    """Return the run `name`, which is a run directory or an id in `store`. Raises if it has no final weights."""
    for path in (Path(name).expanduser(), store / name, store / EXTERNAL_DIRECTORY / name):
        run = RunDirectory(path.absolute())
        if run.is_finished and not run.weights.is_file() and "external" in run.read_result():
            raise SkyablateError(
                f"'{name}' is an external row, which has detections but no model. To score them: "
                f"skyablate score DATASET {run.path}"
            )
        if run.config.is_file() or run.is_finished:
            if not run.is_finished:
                raise SkyablateError(f"the run in {run.path} has no final weights yet. Repeat its command first.")
            check_weights(run)
            return run
    raise SkyablateError(f"'{name}' is neither a file, nor a run directory, nor the id of a run in {store}.")


def find_best_run(store: Path) -> RunDirectory:
    """Return the run with the highest mAP50 on val. Raises if the runs were scored on several val splits.

    Runs on the demo data are ignored if another dataset has several runs.
    """
    scores_by_data: dict[str, dict[RunDirectory, float]] = {}  # by the digest of the val split
    has_finished_run = False
    for run in list_runs(store):
        with suppress(SkyablateError, OSError, KeyError, TypeError):  # damaged or unfinished
            result, has_finished_run = run.read_result(), True
            if result["split"] == "val":
                map50 = float(result["map50"])
                scores_by_data.setdefault(result["inputs"]["scored"], {})[run] = map50
    if not scores_by_data:
        reason = "has been scored on val, the only split to select on" if has_finished_run else "has finished"
        raise SkyablateError(f"there is no {BEST_RUN_NAME} run, since no run in {store} {reason}.")
    scores_by_best_run = {_select_best_loadable_run(scores): scores for scores in scores_by_data.values()}
    settings_by_run = {run: run.read_settings() for run in scores_by_best_run}
    choices = [run for run, settings in settings_by_run.items() if settings.options["data"] != "demo"]
    if all(len(scores_by_best_run[run]) == 1 for run in choices):
        choices = list(settings_by_run)
    descriptions = [_describe_best_run(run, settings_by_run[run], scores_by_best_run[run]) for run in choices]
    if len(choices) > 1:
        raise SkyablateError(
            f"{BEST_RUN_NAME} is ambiguous: the runs in {store} were scored on {len(choices)} different val splits, "
            "whose scores cannot be compared. Pass the id of one of these:\n  " + "\n  ".join(descriptions)
        )
    print(f"{BEST_RUN_NAME} is {descriptions[0]}", file=sys.stderr)
    return choices[0]


def _select_best_loadable_run(map50_by_run: dict[RunDirectory, float]) -> RunDirectory:
    """Return the best run that has intact weights, or the best run if none has. Better runs are named on stderr."""
    ranked_runs = sorted(map50_by_run, key=map50_by_run.__getitem__, reverse=True)
    for index, run in enumerate(ranked_runs):
        with suppress(SkyablateError):
            check_weights(run)
            if skipped_ids := ", ".join(skipped.id for skipped in ranked_runs[:index]):
                print(
                    f"{BEST_RUN_NAME} skips these runs, whose weights are missing or damaged: {skipped_ids}",
                    file=sys.stderr,
                )
            return run
    return ranked_runs[0]


def _describe_best_run(run: RunDirectory, settings: Settings, map50_by_run: dict[RunDirectory, float]) -> str:
    keys = {
        "model": settings.options["model"],
        "data": settings.options["data"],
        "data.root": settings.data.get("root"),
    }
    keys["classes"] = settings.options.get("classes") if settings.classes.merge else None
    overrides = " ".join(f"{key}={value}" for key, value in keys.items() if value)
    return f"{run.id} ({overrides}), with val mAP50 {100 * map50_by_run[run]:.1f}. Runs compared: {len(map50_by_run)}."


def summarize_runs(store: Path) -> list[dict[str, Any]]:
    """Return the state, label and main metrics of each run, as `skyablate runs --json` prints them."""
    runs = [*list_runs(store.expanduser()), *list_runs(store.expanduser() / EXTERNAL_DIRECTORY)]
    return [{"id": run.id, "folder": str(run.path), **_summarize_run(run)} for run in runs]


def _summarize_run(run: RunDirectory) -> dict[str, Any]:
    state = run.get_state()
    try:
        settings = run.read_settings()
        result = run.read_result() if run.is_finished else {}
        if result and (damage := find_damage(run, settings)):
            raise damage
    except (SkyablateError, OSError) as error:
        return {"state": "unreadable", "cause": format_error(error)}
    scores = {key: value for key, value in result.items() if key in SUMMARY_METRICS}
    if "external" in result:
        label = f"{result['external']['row']}, {result['external']['file']}"
        return {"state": "external", "label": label, "data": settings.options["data"], "demo": result["demo"], **scores}
    return {
        "state": state,
        "label": _format_label(settings),
        "data": settings.options["data"],
        "demo": settings.is_demo,
        "seed": settings.seed,
        "epochs": settings.epochs,
        "epochs_done": result.get("train_epochs", settings.epochs) if result else run.count_completed_epochs(),
        **scores,
        **({"cause": run.read_failure()} if state == "failed" else {}),
    }


def _format_label(settings: Settings) -> str:
    """Return the preset's name, the main options that differ from the preset, and the input size."""
    options, preset_options = settings.options, read_preset_choices(settings.options["model"])
    groups = [*LABEL_GROUPS, "placement"] if settings.attention else LABEL_GROUPS
    overrides = [f"{group}={options[group]}" for group in groups if options[group] != preset_options[group]]
    return " ".join([options["model"], *overrides, f"at {settings.input_size}"])


def read_first_settings(runs: Iterable[RunDirectory]) -> Settings | None:
    """Return the first readable config of `runs`, or None. The others are not read, because parsing one is slow."""
    for run in runs:
        with suppress(SkyablateError, OSError):
            return run.read_settings()
    return None
