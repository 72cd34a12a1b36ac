"""The measurements that follow a table's training: its scores on another split, and the timing of its rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from skyablate.errors import SkyablateError, format_error
from skyablate.runs.run_directory import RunDirectory
from skyablate.runs.store import HELD_OUT_SPLITS, is_training, read_first_settings
from skyablate.studies.external import ExternalRun, score_external_row
from skyablate.studies.legacy_overlap import record_overlaps
from skyablate.studies.manifest import Manifest
from skyablate.studies.rescoring import describe_excluded_images, rescore_run, select_unscored_runs
from skyablate.studies.splits import SplitReader
from skyablate.studies.timing import needs_timing, time_rows
from skyablate.studies.workers import LoadOptions
from skyablate.utils.progress import Reporter


@dataclass(frozen=True)
class Measurements:
    """What the tables of `manifests` still lack. It is picklable, so that a Slurm job can run it."""

    store: Path
    manifests: Sequence[Manifest]
    device: str | None = None  # None selects the CPU for runs with `device=cpu`, and `auto` for the others
    use_stored_code: bool = False  # `code=stored`

    @property
    def _load_options(self) -> LoadOptions:
        return LoadOptions(self.device, self.use_stored_code)

    def is_pending(self) -> bool:
        split_reader = SplitReader()
        return any(
            needs_timing(self.store, manifest) or select_unscored_runs(self.store, manifest, split_reader)
            for manifest in self.manifests
        )

    def run_pending(self, reporter: Reporter, *, has_dedicated_device: bool = False) -> dict[str, str]:
        """Score, then time, and return the error message of each run that could not be scored, by id.

        Raises `SkyablateError` if a split cannot be read or has no labels. `has_dedicated_device` allows timing while
        another command trains.
        """
        failures = self._score_runs(reporter)
        self._time_tables(reporter, has_dedicated_device)
        return failures

    def _score_runs(self, reporter: Reporter) -> dict[str, str]:
        failures, split_reader = {}, SplitReader()
        for manifest in self.manifests:
            record_overlaps(self.store, manifest, split_reader)
            unscored_runs = select_unscored_runs(self.store, manifest, split_reader)
            for index, (run, scored) in enumerate(unscored_runs.items()):
                description = f"{run.id} on {scored.split.name}"
                reporter.report_message(f"[{index + 1}/{len(unscored_runs)}] Scoring {description}.")
                try:
                    rescore_run(run, scored, split_reader, self._load_options, reporter)
                except (SkyablateError, OSError) as error:
                    failures[run.id] = f"Cannot score {description}: {format_error(error)}"
                    reporter.report_message(failures[run.id])
            if note := describe_excluded_images(self.store, manifest):
                reporter.report_message(note)
        return failures

    def _time_tables(self, reporter: Reporter, has_dedicated_device: bool) -> None:
        """Time each table whose runs have changed. A table that cannot be timed is reported, and has no FPS."""
        split_reader = SplitReader()
        for manifest in self.manifests:
            try:
                if needs_timing(self.store, manifest):
                    if not has_dedicated_device and is_training(self.store):
                        raise SkyablateError("another command is training. Run `skyablate report` when it has ended.")
                    time_rows(self.store, manifest, split_reader, self._load_options, reporter)
            except (SkyablateError, OSError) as error:
                reporter.report_message(f"FPS of {manifest.study.name} was not measured: {format_error(error)}")


def refresh_external_rows(store: Path, manifests: Sequence[Manifest], reporter: Reporter) -> list[str]:
    """Score the external rows' files that have changed, and return a message for each row that cannot be scored."""
    failures, split_reader = [], SplitReader()
    for manifest in manifests:
        splits = list(dict.fromkeys(["val", manifest.split or "val"]))
        for row in (row for row in manifest.study.rows if row.is_external):
            directories = [RunDirectory(store / run_id) for run_id in manifest.rows[row.name].runs.values()]
            try:
                runs = [
                    ExternalRun(manifest.study, row, index, directory.read_settings(), directory)
                    for index, directory in enumerate(directories)
                ]
                for message in score_external_row(runs, splits, split_reader):
                    reporter.report_message(message)
            except SkyablateError as error:
                failures.append(f"Cannot score {error}")
                reporter.report_message(failures[-1])
    return failures


def select_split(store: Path, manifests: Sequence[Manifest], split: str) -> list[Manifest]:
    """Return the tables of the runs of `manifests` on `split`, each once. No manifest is written."""
    selected = {}
    # If a study has manifests for two splits, the one with more seeds is used.
    for manifest in sorted(manifests, key=lambda manifest: (len(manifest.run_ids), manifest.split == split)):
        settings = read_first_settings(RunDirectory(store / run_id) for run_id in manifest.run_ids)
        trained_split = settings.split if settings else "val"
        key = manifest.base_key + f".{split}" * (split != trained_split or split in HELD_OUT_SPLITS)
        selected[key] = manifest.model_copy(update={"key": key})
    return [selected[key] for key in sorted(selected)]
