"""Build the reports of a store, skipping those whose runs and reporting code are unchanged."""

import hashlib
import multiprocessing
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from pydantic import ConfigDict, TypeAdapter, with_config

from skyablate.errors import SkyablateError
from skyablate.report.document import Report
from skyablate.report.writers.html import render_html, render_html_index
from skyablate.report.writers.markdown import render_markdown
from skyablate.runs.run_directory import RunDirectory
from skyablate.runs.store import READ_ONLY_ADVICE, is_writable
from skyablate.studies.legacy_overlap import read_overlap
from skyablate.studies.manifest import Manifest
from skyablate.studies.rescoring import SPLITS_DIRECTORY
from skyablate.studies.timing import read_timing
from skyablate.utils.files import atomic_directory, hash_file, hash_sources, write_text
from skyablate.utils.processes import count_usable_cores
from skyablate.utils.progress import Reporter

REPORTS_DIRECTORY = "reports"
PROGRESS_STAGE = "Writing reports"
MAX_PROCESSES = 4  # each process holds the detections of one study in memory
MIN_PARALLEL_REPORTS = 3  # with fewer, process startup costs as much time as it saves
# Marks the digest of a build that lacked an input, such as the dataset. It is repeated unless the store is read-only.
INCOMPLETE_SUFFIX = "-incomplete"
# The keys of `.built.json` that differ from the name of their field, in `BuildRecord` or a `document` type.
STORED_KEYS = {
    "inputs_digest": "inputs",
    "keep_with_previous": "attached",
    "tint_legend": "tint_key",
    "panel_count": "panels",
    "has_dataset_image": "shows_data",
    "plots": "pictures",
    "lead_plot": "lead_picture",
    "subchapters": "folds",
}


@with_config(ConfigDict(alias_generator=lambda field_name: STORED_KEYS.get(field_name, field_name)))
@dataclass(frozen=True)
class BuildRecord:
    """The stored result of a build, from which the report can be printed without a rebuild."""

    report: Report
    inputs_digest: str
    files: tuple[str, ...]


@dataclass(frozen=True)
class ReportDirectory:
    path: Path

    @property
    def html_path(self) -> Path:
        return self.path / "report.html"

    @property
    def _record_path(self) -> Path:
        return self.path / ".built.json"

    def read_record(self) -> BuildRecord | None:
        """Return the record of the last build, or None if it is missing or invalid."""
        with suppress(OSError, ValueError):
            return TypeAdapter(BuildRecord).validate_json(self._record_path.read_bytes())
        return None

    def write_record(self, record: BuildRecord) -> None:
        """Store `record`, and delete the files that only the previous build wrote. User files are kept."""
        if previous_record := self.read_record():
            for file in set(previous_record.files) - set(record.files):
                if (self.path / file).resolve().is_relative_to(self.path.resolve()):
                    (self.path / file).unlink(missing_ok=True)
        write_text(self._record_path, TypeAdapter(BuildRecord).dump_json(record, by_alias=True).decode())

    def is_current(self, results_digest: str) -> bool:
        """Return whether the last build used these results and the present code, and all its files exist."""
        record = self.read_record()
        if record is None or record.inputs_digest != _get_inputs_digest(results_digest):
            return False
        return all((self.path / file).is_file() for file in record.files)


def get_report_directory(store: Path, manifest: Manifest) -> ReportDirectory:
    return ReportDirectory(store / REPORTS_DIRECTORY / manifest.key)


def build_reports(store: Path, manifests: Sequence[Manifest], reporter: Reporter) -> Path:
    """Rebuild the stale reports among `manifests`, and return the path of the store's HTML index."""
    stale_manifests = []
    for manifest in manifests:
        directory, results_digest = get_report_directory(store, manifest), hash_study_results(store, manifest)
        if directory.is_current(results_digest):
            continue
        if is_writable(directory.path):
            stale_manifests.append(manifest)
        elif not directory.is_current(results_digest + INCOMPLETE_SUFFIX):
            raise SkyablateError(
                f"the report of {manifest.study.name} is missing or out of date, and {directory.path} is not "
                f"writable. {READ_ONLY_ADVICE}"
            )
    if stale_manifests:
        _write_reports(store, stale_manifests, reporter)
    records = [ReportDirectory(path).read_record() for path in sorted((store / REPORTS_DIRECTORY).iterdir())]
    index_path = store / REPORTS_DIRECTORY / "index.html"
    if is_writable(index_path.parent):
        write_text(index_path, render_html_index([record.report for record in records if record]))
    return index_path


def hash_study_results(store: Path, manifest: Manifest) -> str:
    """Return a digest of `manifest`, its timing, and the state and result files of its runs."""
    digest = hashlib.sha256(manifest.model_dump_json().encode())
    if timing := read_timing(store, manifest):
        digest.update(timing.model_dump_json().encode())
    for run in (RunDirectory(store / run_id) for run_id in manifest.all_run_ids):
        with suppress(OSError):
            digest.update(run.get_state().encode())
        with suppress(SkyablateError, OSError):
            digest.update(repr(read_overlap(store, run.read_result())).encode())
        rescored_paths = sorted((run.path / SPLITS_DIRECTORY / manifest.split).glob("[!.]*")) if manifest.split else []
        for path in (run.config, run.result, run.curves, run.detections, run.failure, *rescored_paths):
            with suppress(OSError):
                digest.update(f"{path.name}{hash_file(path)}".encode())
    return digest.hexdigest()


def _get_inputs_digest(results_digest: str) -> str:
    return f"{results_digest}-{_hash_reporting_code()}"


@cache
def _hash_reporting_code() -> str:
    """Return a digest of the reporting code, so that an upgrade or a template edit invalidates every report."""
    return hash_sources(("analysis", "metrics", "ops", "report"))


def _write_reports(store: Path, manifests: Sequence[Manifest], reporter: Reporter) -> None:
    reporter.report_progress(PROGRESS_STAGE, 0, len(manifests))
    process_count = min(MAX_PROCESSES, count_usable_cores(), len(manifests))
    if len(manifests) < MIN_PARALLEL_REPORTS or process_count == 1:
        for done_count, manifest in enumerate(manifests, 1):
            _write_report(store, manifest, reporter)
            reporter.report_progress(PROGRESS_STAGE, done_count, len(manifests))
        return
    # Forking is unsafe here: this process has threads, including that of the progress bar.
    pool = ProcessPoolExecutor(process_count, multiprocessing.get_context("spawn"))
    try:
        largest_first = sorted(manifests, key=lambda manifest: -len(manifest.rows))
        futures = [pool.submit(_write_report, store, manifest, reporter) for manifest in largest_first]
        for done_count, future in enumerate(as_completed(futures), 1):
            future.result()
            reporter.report_progress(PROGRESS_STAGE, done_count, len(manifests))
    finally:
        pool.shutdown(cancel_futures=True)


def _write_report(store: Path, manifest: Manifest, reporter: Reporter) -> None:
    """Analyze the runs of `manifest`, write the report in every format, and log it to W&B."""
    # These imports, matplotlib above all, take longer than printing an up-to-date report.
    from skyablate.analysis.diagnostics import diagnose, truncate_summary
    from skyablate.analysis.summary import summarise
    from skyablate.report.caption import format_caption
    from skyablate.report.chapters import compose_report
    from skyablate.report.writers.csv import render_claims_files, render_csv
    from skyablate.report.writers.latex import render_latex_files
    from skyablate.report.writers.wandb_summary import log_summary

    # Hash before reading, so that a run which finishes during the build makes the report stale.
    results_digest = hash_study_results(store, manifest)
    directory = get_report_directory(store, manifest)
    manifest = manifest.label_rows()
    summary = summarise(store, manifest, manifest.split)
    diagnostics = diagnose(store, manifest, truncate_summary(summary)[0])
    with atomic_directory(directory.path) as temporary_directory:
        report = compose_report(summary, diagnostics, temporary_directory)
        text_by_file = {
            directory.html_path.name: render_html(report, temporary_directory),
            "report.md": render_markdown(report),
            "table.csv": render_csv(summary, diagnostics),
            **render_claims_files(summary),
            **render_latex_files(report, format_caption(summary)),
        }
        for file, text in text_by_file.items():
            write_text(temporary_directory / file, text)
    log_summary(report, summary, directory.path, results_digest, reporter)

    is_complete = not any(row.seed_count and row.name in diagnostics.absent for row in summary.rows)
    files = (*text_by_file, *(file for plot in report.plots for file in plot.files))
    inputs_digest = _get_inputs_digest(results_digest + ("" if is_complete else INCOMPLETE_SUFFIX))
    directory.write_record(BuildRecord(report, inputs_digest, files))
