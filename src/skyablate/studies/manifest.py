"""The store's records: a manifest of rows and run ids for each study or sweep, and the trials of each search.

A report needs only the manifest, so it can show missing runs and is unaffected by edits to the study file. A search
has no manifest, so that no report tests its trials for significance.
"""

import hashlib
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self, TypeVar, get_args

from skyablate.config.schema import Settings, StrictConfigModel
from skyablate.errors import SkyablateError, format_suggestion
from skyablate.runs.result import FORMAT_VERSION
from skyablate.runs.run_directory import RunDirectory
from skyablate.studies.planner import Plan
from skyablate.studies.study import Study
from skyablate.utils.files import write_text

MANIFEST_DIRECTORY, SEARCH_DIRECTORY = "studies", "searches"
DEFAULT_MANIFEST_COUNT = 10
SPLIT_NAMES = get_args(Settings.model_fields["split"].annotation)

Record = TypeVar("Record", bound=StrictConfigModel)


class RowRuns(StrictConfigModel):
    recipe: str  # the `Job.recipe_id` of the row's runs
    runs: dict[int, str]  # run ids by seed


class Manifest(StrictConfigModel):
    format_version: int
    key: str  # the file stem, which also depends on the study's data and overrides; see `split`
    study: Study
    departures: list[str]  # from the protocol of `study.paper`, on the runs' own split
    rows: dict[str, RowRuns]

    @property
    def split(self) -> str | None:
        """The split on which the table scores its runs' weights, from the suffix of `key`. None for the runs' own."""
        suffix = self.key.rpartition(".")[2]
        return suffix if suffix in SPLIT_NAMES else None

    @property
    def base_key(self) -> str:
        """The key that the tables of these runs on all splits share."""
        return self.key.removesuffix(f".{self.split}")

    @property
    def run_ids(self) -> list[str]:
        """The ids of the trained runs."""
        return [run_id for row in self.trained_rows for run_id in row.runs.values()]

    @property
    def all_run_ids(self) -> list[str]:
        """The ids of the trained runs, and the paths in the store of the external ones."""
        return [run_id for row in self.rows.values() for run_id in row.runs.values()]

    @property
    def trained_rows(self) -> list[RowRuns]:
        return [self.rows[row.name] for row in self.study.rows if not row.is_external]

    def label_rows(self) -> Self:
        """Return the manifest with each row named by its label, so that every table and plot marks external rows."""
        labels = {row.name: row.label for row in self.study.rows}
        study = self.study.rename_rows(labels)
        return self.model_copy(update={"study": study, "rows": {labels[name]: self.rows[name] for name in labels}})


class Trial(StrictConfigModel):
    overrides: list[str]  # the sampler's proposal
    run_id: str | None = None  # None if the trial was rejected before training
    score: float | None = None  # None exactly if `failure` is set
    failure: str | None = None


class SearchRecord(StrictConfigModel):
    format_version: int = FORMAT_VERSION
    name: str
    objective: str
    direction: str
    arguments: list[str]  # of `skyablate train`, shared by all trials
    notice: str
    trials: list[Trial]

    @property
    def best_index(self) -> int | None:
        """The first trial with the best score, or None if all failed."""
        scores = {index: trial.score for index, trial in enumerate(self.trials) if trial.score is not None}
        select = max if self.direction == "maximize" else min
        return select(scores, key=scores.__getitem__) if scores else None


def record_plan(plan: Plan) -> Manifest:
    """Write and return the manifest of `plan`.

    It keeps the seeds that other commands added to the same rows, unless they were abandoned. A failed seed stays, so
    that asking for fewer seeds cannot hide it.
    """
    first_id = plan.jobs[0].recipe_id if plan.jobs else plan.settings.data_reader
    digest = hashlib.sha256(json.dumps([first_id, sorted(plan.study.overrides)]).encode()).hexdigest()[:6]
    key = f"{_to_file_stem(plan.study.name)}-{plan.settings.options['data']}-{digest}"
    directory, study = Path(plan.settings.store) / MANIFEST_DIRECTORY, plan.study
    suffix = f".{plan.split}" if plan.split else ""
    if not (directory / f"{key}{suffix}.json").is_file() and (recorded := _find_same_table(directory, plan)):
        key, study = recorded.base_key, study.model_copy(update={"name": recorded.study.name})
    path = directory / f"{key}{suffix}.json"
    stored_rows = _read_record(path, Manifest).rows if path.is_file() else {}
    rows = {}
    for name, jobs in plan.jobs_by_row.items():
        recipe_id = jobs[0].recipe_id
        stored_runs = stored_rows[name].runs if name in stored_rows and stored_rows[name].recipe == recipe_id else {}
        kept_runs = {
            seed: run_id
            for seed, run_id in stored_runs.items()
            if RunDirectory(directory.parent / run_id).get_state() not in ("new", "interrupted")
        }
        runs = kept_runs | {job.settings.seed: job.run.id for job in jobs}
        rows[name] = RowRuns(recipe=recipe_id, runs=dict(sorted(runs.items())))
    for name, external_runs in plan.external_rows.items():
        runs = {plan.settings.seed + run.index: run.stored_id for run in external_runs}
        rows[name] = RowRuns(recipe=external_runs[0].stored_id, runs=runs)
    rows = {row.name: rows[row.name] for row in study.rows}
    departures = list(plan.val_departures if plan.split else plan.departures)
    manifest = Manifest(format_version=FORMAT_VERSION, key=path.stem, study=study, departures=departures, rows=rows)
    _write_record(path, manifest)
    return manifest


def _find_same_table(directory: Path, plan: Plan) -> Manifest | None:
    """Return the manifest of the same study or sweep with the same runs, which was recorded under other paths."""
    run_ids, name = {job.run.id for job in plan.jobs}, _remove_digest(plan.study.name)
    run_ids |= {run.stored_id for runs in plan.external_rows.values() for run in runs}
    for path in sorted(directory.glob(f"{_to_file_stem(name)}*.json")):
        with suppress(SkyablateError):
            manifest = _read_record(path, Manifest)
            if _remove_digest(manifest.study.name) == name and set(manifest.all_run_ids) == run_ids:
                return manifest
    return None


def _remove_digest(name: str) -> str:
    """Return `name` without the digest of the overrides that ends the name of a sweep."""
    return re.sub(r"^((?:sweep|run)\b.*)-[0-9a-f]{6}$", r"\1", name)


def manifests_in(store: Path, names: Sequence[str] = ()) -> list[Manifest]:
    """Read the manifests whose key or study name is in `names`, every one for `all`, or by default the latest."""
    paths = list_records(store / MANIFEST_DIRECTORY)
    if not paths:
        raise SkyablateError(f"no study or sweep has been run in {store}.")
    if not names or "all" in names:
        return [_read_record(path, Manifest) for path in sorted(paths if names else paths[-DEFAULT_MANIFEST_COUNT:])]
    # Matching by file name lets a damaged manifest fail only the reports that need it.
    aliases = {path: {path.stem, path.stem.rsplit("-", 2)[0]} for path in sorted(paths)}
    selected_paths = []
    for name in names:
        spellings = {name, _to_file_stem(name), _to_file_stem(Path(name).stem)}
        if not (matches := [path for path in aliases if aliases[path] & spellings]):
            suggestion = format_suggestion(name, set().union(*aliases.values()))
            raise SkyablateError(f"no study or sweep named '{name}' has been run in {store}.{suggestion}")
        selected_paths += matches
    return [_read_record(path, Manifest) for path in dict.fromkeys(selected_paths)]


def write_search(store: Path, record: SearchRecord) -> None:
    _write_record(store / SEARCH_DIRECTORY / f"{record.name}.json", record)


def find_searches(store: Path) -> dict[str, Path]:
    """Return the record files in `store` by search name, oldest first."""
    return {path.stem: path for path in list_records(store / SEARCH_DIRECTORY)}


def read_search(path: Path) -> SearchRecord:
    return _read_record(path, SearchRecord)


def _to_file_stem(name: str) -> str:
    return re.sub(r"[^\w-]", "_", name)[:60]


def list_records(directory: Path) -> list[Path]:
    """Return the JSON files in `directory`, oldest first."""
    return sorted(directory.glob("[!.]*.json"), key=lambda path: path.stat().st_mtime)


def _write_record(path: Path, record: StrictConfigModel) -> None:
    """Write `record` as JSON if it changed, so that a finished command can be repeated on a read-only store."""
    text = record.model_dump_json(indent=2) + "\n"
    if not path.is_file() or path.read_text(encoding="utf-8") != text:
        write_text(path, text)


def _read_record(path: Path, record_type: type[Record]) -> Record:
    try:
        values = json.loads(path.read_bytes())
    except ValueError:
        raise SkyablateError(f"{path} is damaged. Delete it and repeat the command; no run is lost.") from None
    return record_type.from_dict(values, source=f"{path}: ")
