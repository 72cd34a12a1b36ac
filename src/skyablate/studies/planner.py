"""Composes every job of a study or sweep before any of them starts."""

import hashlib
import re
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from pathlib import Path

from skyablate.config.composer import Composer
from skyablate.config.groups import find_options
from skyablate.config.overrides import get_override_key, normalize_override
from skyablate.config.schema import Settings
from skyablate.errors import SkyablateError
from skyablate.runs.job import Job, JobFactory
from skyablate.runs.run_id import get_hashed_settings
from skyablate.runs.store import HELD_OUT_SPLITS
from skyablate.studies.external import ExternalRun, plan_external_row
from skyablate.studies.initial_weights import compose_with_weights
from skyablate.studies.named_images import check_study_images
from skyablate.studies.splits import SplitReader
from skyablate.studies.study import Paper, Study, StudyRow
from skyablate.studies.sweep import check_job_count, expand_sweep

SEED_COUNT_KEYS = ("seeds", "budget.seeds")
# A table's caption states these keys separately, or they do not affect the results.
CAPTION_EXCLUDED_KEYS = ("data", "data.root", "split", "seed", "store", "device", "workers", "compile", "validations")
LOGGING_GROUPS = ("wandb", "logger")


@dataclass(frozen=True)
class Plan:
    study: Study
    jobs_by_row: dict[str, list[Job]]  # one job per seed
    departures: Sequence[str] = ()  # how the runs differ from the protocol of `study.paper`
    split: str | None = None  # the held-out split on which the runs are scored after they have trained with `split=val`
    val_departures: Sequence[str] = ()  # with `split`, the `departures` of the runs' own scores
    external_rows: dict[str, list[ExternalRun]] = field(default_factory=dict)  # these are not in `jobs_by_row`

    @property
    def settings(self) -> Settings:
        """The settings of the first job, or the shared settings if all rows are external."""
        return self.jobs[0].settings if self.jobs else next(iter(self.external_rows.values()))[0].settings

    @property
    def jobs(self) -> list[Job]:
        return [job for jobs in self.jobs_by_row.values() for job in jobs]

    def find_identical_rows(self) -> Iterator[tuple[str, str]]:
        """Yield the pairs of row names whose overrides give the same run id."""
        first_row_by_id: dict[str, str] = {}
        for name, jobs in self.jobs_by_row.items():
            if (first_name := first_row_by_id.setdefault(jobs[0].run.id, name)) != name:
                yield first_name, name


def collect_distinct_jobs(plans: Sequence[Plan]) -> list[Job]:
    """Return one job per run, ordered by seed so that a complete single-seed table is available first."""
    members = [plan.jobs_by_row.values() for plan in plans] + [plan.external_rows.values() for plan in plans]
    if len({member.settings.store for rows in members for row in rows for member in row}) > 1:
        raise SkyablateError("the runs of one command must share a store.")
    jobs_by_seed = zip_longest(*(jobs for plan in plans for jobs in plan.jobs_by_row.values()))
    job_by_id: dict[str, Job] = {}
    for job in (job for jobs in jobs_by_seed for job in jobs if job is not None):
        job_by_id.setdefault(job.run.id, job)
    return list(job_by_id.values())


class Planner:
    def __init__(self, composer: Composer, is_slurm: bool = False) -> None:
        self.composer = composer
        self.make_job = JobFactory(is_slurm)
        self.split_reader = SplitReader()

    def compose_settings(self, overrides: Sequence[str]) -> Settings:
        """Compose `overrides`, and reject a `_target_` that a job's process could not import."""
        settings = compose_with_weights(self.composer, overrides)
        if match := re.search(r'"_target_":"__main__\.([^"]*)"', settings.model_dump_json()):
            raise SkyablateError(
                f"_target_ __main__.{match[1]} is defined in the calling script or notebook, which a job's process "
                f"does not import. Move it to a module, such as my_parts.py, and use my_parts.{match[1]}."
            )
        return settings

    def plan_study(self, study: Study, overrides: Sequence[str]) -> Plan:
        """Plan `study` with `overrides` applied to every row. The override `seeds=N` sets the number of seeds."""
        varied_keys = {get_override_key(override) for row in study.rows for override in row.overrides}
        if conflicts := sorted(varied_keys.intersection(map(get_override_key, overrides))):
            raise SkyablateError(f"the rows of {study.name} differ in '{conflicts[0]}', so it cannot be set for all.")
        study = _rename_replaced_baseline(study, overrides)
        seed_overrides = [f"seeds={study.seeds}"] if study.seeds else []
        jobs_by_row, external_rows, split_names = {}, {}, set()
        study = study.resolve_paths(Path.cwd())
        for row in study.rows:
            try:
                row_overrides = [
                    normalize_override(re.sub("^seeds=", "budget.seeds=", override))
                    for override in (*seed_overrides, *study.overrides, *row.overrides, *overrides)
                ]
                base_settings = self.compose_settings(row_overrides)
                split_names.add(base_settings.split)
                if row.name == study.baseline_name:
                    check_study_images(study, base_settings, self.split_reader)
                if row.is_external:
                    external_rows[row.name] = plan_external_row(study, row, base_settings, self.split_reader)
                    continue
                check_job_count(base_settings.budget.seeds * len(study.rows))
                extra_seeds = range(base_settings.seed + 1, base_settings.seed + base_settings.budget.seeds)
                extra_settings = [self.compose_settings([*row_overrides, f"seed={seed}"]) for seed in extra_seeds]
            except SkyablateError as error:
                raise SkyablateError(f"{study.name}, row '{row.name}': {error}") from None
            jobs_by_row[row.name] = [
                self._plan_job(f"{row.name}, seed {settings.seed}" if extra_seeds else row.name, study.name, settings)
                for settings in (base_settings, *extra_settings)
            ]
        if external_rows and "train" in split_names:
            raise SkyablateError(f"{study.name} has external rows, so omit split=train, and pass --split to `report`.")
        held_out_split = _select_held_out_split(split_names)
        departures: list[str] = []
        val_departures: list[str] = []
        if paper := study.paper:
            for row in (row for row in study.rows if not row.is_external):
                paper_overrides = map(normalize_override, (*study.overrides, *row.overrides, *paper.protocol))
                reference = self.compose_settings(list(paper_overrides))
                job = jobs_by_row[row.name][0]
                val_departures += _find_protocol_deviations(job, reference, paper)
                if held_out_split:
                    scored = self.split_reader.read_scored_split(job.settings, held_out_split).split
                    job = replace(job, settings=job.settings.model_copy(update={"split": scored.name}), scored=scored)
                departures += _find_protocol_deviations(job, reference, paper)
        study = study.model_copy(update={"overrides": _select_caption_overrides([*study.overrides, *overrides])})
        departures, val_departures = list(dict.fromkeys(departures)), list(dict.fromkeys(val_departures))
        return Plan(study, jobs_by_row, departures, held_out_split, val_departures, external_rows)

    def plan_sweep(self, overrides: Sequence[str], *, multirun: bool) -> Plan:
        """Plan one job per combination of `overrides`. Jobs that differ only in their seed share a row."""
        if any(get_override_key(override) in SEED_COUNT_KEYS for override in overrides):
            raise SkyablateError("a seed count applies only to `skyablate study`. List the seeds: -m seed=0,1,2")
        overrides = [normalize_override(override, allow_sweep=multirun) for override in overrides]
        combinations = expand_sweep(self.composer, overrides)
        common = [override for override in combinations[0] if all(override in other for other in combinations)]
        job_settings = [self.compose_settings(combination) for combination in combinations]
        held_out_split = _select_held_out_split({settings.split for settings in job_settings})
        name = _make_sweep_name(combinations, common)
        rows: dict[str, StudyRow] = {}
        jobs_by_row: dict[str, list[Job]] = {}
        for combination, settings in zip(combinations, job_settings, strict=True):
            varied = [override for override in combination if override not in common]
            row_overrides = [override for override in varied if get_override_key(override) != "seed"]
            row_name = " ".join(row_overrides) or _make_single_row_name(common, settings.options)
            rows[row_name] = StudyRow(name=row_name, overrides=row_overrides)
            job = self._plan_job(row_name + f", seed {settings.seed}" * (row_overrides != varied), name, settings)
            if all(job.run != other.run for other in jobs_by_row.setdefault(row_name, [])):
                jobs_by_row[row_name].append(job)
        study = Study(name=name, overrides=_select_caption_overrides(common), rows=list(rows.values()))
        return Plan(study, jobs_by_row, split=held_out_split)

    def _plan_job(self, label: str, group: str, settings: Settings) -> Job:
        """Return the job of `settings`. For a held-out split, check that split and return the job with `split=val`."""
        if settings.split in HELD_OUT_SPLITS:
            self.split_reader.read_scored_split(settings, settings.split)
            settings = settings.model_copy(update={"split": "val"})
        return self.make_job(label, group, settings)


def _rename_replaced_baseline(study: Study, overrides: Sequence[str]) -> Study:
    """Name the first row after the `model` in `overrides`, if it bears the name of a preset or of a paper's model."""
    old_models, new_models = (
        [text.partition("=")[2] for text in texts if get_override_key(text) == "model"]
        for texts in (study.overrides, overrides)
    )
    row = study.rows[0]
    if row.overrides or row.is_external or not new_models or new_models[-1] in (*old_models[-1:], row.name.casefold()):
        return study
    is_model_name = study.paper or row.name.casefold() in find_options()["model"]
    return study.rename_rows({row.name: new_models[-1]}) if is_model_name else study


def _select_held_out_split(split_names: Set[str]) -> str | None:
    """Return the held-out split among the `split_names` of a table's rows, if any. It must be the only one."""
    if split_names.isdisjoint(HELD_OUT_SPLITS):
        return None
    if len(split_names) > 1:
        raise SkyablateError(
            f"the rows of one table cannot be scored on {' and '.join(sorted(split_names))}. Omit `split`, and then "
            "run `skyablate report --split test`, which trains nothing."
        )
    return next(iter(split_names))


def format_protocol_deviations(departures: Sequence[str]) -> str:
    return f"Not the paper's protocol: {'; '.join(departures)}." if departures else ""


def _find_protocol_deviations(job: Job, reference: Settings, paper: Paper) -> Iterator[str]:
    """Yield one phrase per difference between `job` and `reference`, the settings of the protocol of `paper`."""
    settings = job.settings
    if paper.images is None:
        yield "the paper's own data are not public"
    elif settings.options["data"] != reference.options["data"]:
        yield f"data={settings.options['data']}, not {reference.options['data']}"
    else:
        for split in (job.train, job.scored):
            if len(split.records) != (expected_count := paper.images.get(split.name, len(split.records))):
                yield f"{len(split.records):,} {split.name} images, not {expected_count:,}"
    if settings.weights != reference.weights:
        yield "other starting weights"

    reference_values = get_hashed_settings(reference) | {"classes": reference.classes.merge}
    for key, actual in (get_hashed_settings(settings) | {"classes": settings.classes.merge}).items():
        if key not in ("seed", "precision") and actual != (expected := reference_values.get(key, actual)):
            if settings.options.get(key) != reference.options.get(key):
                actual, expected = settings.options[key], reference.options[key]
            yield f"other {key} settings" if isinstance(actual, dict) else f"{key}={actual}, not {expected}"


def _select_caption_overrides(overrides: Sequence[str]) -> list[str]:
    """Return the last override of each key that belongs in a table's caption."""
    return [
        override
        for key, override in {get_override_key(override): override for override in overrides}.items()
        if key not in (*CAPTION_EXCLUDED_KEYS, *SEED_COUNT_KEYS) and key.partition(".")[0] not in LOGGING_GROUPS
    ]


def _make_single_row_name(overrides: Sequence[str], options: dict[str, str]) -> str:
    groups = options.keys() - {"model", "data", "budget"}
    return " ".join([options["model"], *(override for override in overrides if get_override_key(override) in groups)])


def _make_sweep_name(combinations: Sequence[Sequence[str]], common: Sequence[str]) -> str:
    """Derive a deterministic name from the overrides, so that a resumed sweep stays one W&B group."""
    varied_keys = dict.fromkeys(get_override_key(override) for override in combinations[0] if override not in common)
    overrides_by_job = [
        sorted(override for override in combination if get_override_key(override) not in ("store", "split"))
        for combination in combinations
    ]
    digest = hashlib.sha256(repr(sorted(overrides_by_job)).encode()).hexdigest()[:6]
    return re.sub(r"[^\w.-]", "_", "-".join(["sweep" if varied_keys else "run", *varied_keys])[:60]) + f"-{digest}"
