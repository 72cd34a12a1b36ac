"""A hyperparameter search: Hydra's Optuna sweeper proposes batches of trials, and each trial is an ordinary run.

No sampler state is stored. A seeded sampler that is given the same scores proposes the same trials, so repeating the
command replays the search from the results in the store.
"""

import hashlib
import re
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from hydra import compose
from hydra._internal.callbacks import Callbacks
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, ValueType
from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn, JobStatus
from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf

from skyablate.config.composer import COMPOSITION_ERRORS, format_search_path, initialize_hydra
from skyablate.config.groups import find_options
from skyablate.config.overrides import get_override_key, is_hydra_override, normalize_override
from skyablate.errors import SkyablateError, collapse_whitespace, format_error
from skyablate.runs.job import Job
from skyablate.studies.manifest import SearchRecord, Trial, write_search
from skyablate.studies.planner import Plan
from skyablate.studies.runner import Runner, get_failure
from skyablate.studies.study import Study, StudyRow
from skyablate.studies.sweep import MAX_JOBS

PLUGIN_PACKAGE = "hydra_plugins.hydra_optuna_sweeper"
DIRECTIONS = {
    **dict.fromkeys(["map50", "map50_95", "map75", "f1"], "maximize"),
    **dict.fromkeys(["miss_rate", "false_detection_rate"], "minimize"),
}
UNSUPPORTED_SWEEPER_KEYS = {
    "storage": "the store holds the trials, and repeating the command resumes the search",
    "search_space": "use hydra.sweeper.params",
    "max_failure_rate": "a failed trial never ends the search",
}
SWEEPER_KEY_PATTERN = r"hydra[./]sweeper|objective$"
UNSEARCHABLE_KEYS = ("seed", "split", "store")
# Optuna's samplers ignore a failed trial, and would keep proposing the values that diverge. It gets a score that is
# worse than any real one instead.
FAILURE_SCORES = {"maximize": -1.0, "minimize": 2.0}
# If this many trials are rejected before any is accepted, the command is assumed to be invalid.
MAX_INITIAL_REJECTIONS = 8


@dataclass(frozen=True)
class SearchConfig:
    name: str  # the same for a repeated command, whatever its `n_trials`, launcher and store
    objective: str  # a key of `DIRECTIONS`
    space: list[Override]
    fixed_overrides: list[str]  # for every trial, not normalized; includes the launcher's
    config_dirs: Sequence[Path]
    hydra_config: DictConfig


class _StopSearch(Exception):
    """Exits the plugin's loop after the first batch of a dry run."""


class Search:
    """Runs the search of `config`. `runner` holds its fixed overrides, and checks and launches its trials."""

    def __init__(self, config: SearchConfig, runner: Runner) -> None:
        self.config, self.runner = config, runner
        self._trials: list[Trial] = []
        self._first_job: Job | None = None
        self._launched_ids: set[str] = set()

    def run_trials(self) -> SearchRecord:
        """Run every trial, and return the record, which is also written to the store."""
        self._run_sweeper(self._run_batch)
        self._require_accepted_trial()
        assert self._first_job is not None
        settings = self._first_job.settings
        record = SearchRecord(
            name=self.config.name,
            objective=self.config.objective,
            direction=DIRECTIONS[self.config.objective],
            arguments=[*(f"--config-dir={path}" for path in self.config.config_dirs), *self.runner.overrides],
            notice=self.runner.get_notice(settings),
            trials=self._trials,
        )
        write_search(Path(settings.store), record)
        return record

    def plan_first_batch(self) -> list[Plan]:
        """Return the plan of the first `n_jobs` trials. Later trials can depend on their scores."""
        jobs_by_row: dict[str, list[Job]] = {}

        def collect_jobs(proposals: list[list[str]]) -> list[float]:
            for index, proposal in enumerate(proposals):
                job = self._make_job(index, proposal)
                self._validate_job(job)
                jobs_by_row[job.label] = [job]
            raise _StopSearch

        with suppress(_StopSearch):
            self._run_sweeper(collect_jobs)
        title = f"The first {len(jobs_by_row)} of {self.config.hydra_config.hydra.sweeper.n_trials} trials"
        rows = [StudyRow(name=name) for name in jobs_by_row]
        return [Plan(Study(name=self.config.name, title=title, rows=rows), jobs_by_row)]

    def _run_sweeper(self, score_batch: Callable[[list[list[str]]], list[float]]) -> None:
        """Run the plugin's loop, with `score_batch` in the role of its launcher."""
        import optuna

        def launch_batch(proposals: Sequence[Sequence[str]], initial_job_idx: int) -> list[JobReturn]:
            scores = score_batch([list(proposal) for proposal in proposals])
            return [JobReturn(status=JobStatus.COMPLETED, _return_value=score) for score in scores]

        optuna.logging.set_verbosity(optuna.logging.WARNING)
        hydra_config = self.config.hydra_config
        try:
            with initialize_hydra() as hydra:
                context = HydraContext(hydra.config_loader, Callbacks())
                sweeper: Any = Plugins.instance().instantiate_sweeper(
                    hydra_context=context, task_function=lambda config: None, config=hydra_config
                )
        except SkyablateError as error:
            raise SkyablateError(f"hydra.sweeper: {error}") from None
        # Hydra instantiates launchers only from the `hydra_plugins` package, so this one is set afterwards.
        sweeper.sweeper.launcher = SimpleNamespace(launch=launch_batch)
        # The plugin ends by writing a summary there, in which a failed trial can be the best.
        with tempfile.TemporaryDirectory(prefix="skyablate-") as output_directory:
            hydra_config.hydra.sweep.dir = output_directory
            sweeper.sweep([override.input_line for override in self.config.space])

    def _run_batch(self, proposals: list[list[str]]) -> list[float]:
        """Check and launch `proposals`, record their trials, and return their scores for the sampler."""
        batch, reporter = dict(enumerate(proposals, start=len(self._trials))), self.runner.reporter
        jobs: dict[int, Job] = {}
        rejections: dict[int, str] = {}
        for index, proposal in batch.items():
            try:
                jobs[index] = self._make_job(index, proposal)
            except SkyablateError as error:
                rejections[index] = format_error(error)
            else:
                self._validate_job(jobs[index])
        try:
            launcher = self.runner.check_jobs(self._select_new_jobs(jobs))
        except SkyablateError:
            for index, job in list(jobs.items()):
                try:
                    self.runner.check_jobs(self._select_new_jobs({index: job}))
                except SkyablateError as error:
                    rejections[index] = format_error(error)
                    del jobs[index]
            launcher = self.runner.check_jobs(self._select_new_jobs(jobs))
        if jobs or self._launched_ids:  # otherwise `_require_accepted_trial` may raise the same message
            for index, message in rejections.items():
                reporter.report_message(f"Trial {index} cannot train: {message}")
        self.runner.launch_jobs(self._select_new_jobs(jobs), launcher)
        self._launched_ids.update(job.run.id for job in jobs.values())

        for index, proposal in batch.items():
            self._trials.append(self._read_trial(proposal, jobs.get(index), rejections.get(index)))
        if len(self._trials) >= MAX_INITIAL_REJECTIONS:
            self._require_accepted_trial()
        trial_count = self.config.hydra_config.hydra.sweeper.n_trials
        if self._launched_ids:
            failure_count = sum(trial.score is None for trial in self._trials)
            reporter.report_message(f"Trials: {len(self._trials)} of {trial_count} ended, {failure_count} failed.")
        failure_score = FAILURE_SCORES[DIRECTIONS[self.config.objective]]
        return [failure_score if trial.score is None else trial.score for trial in self._trials[-len(batch) :]]

    def _make_job(self, index: int, proposal: Sequence[str]) -> Job:
        overrides = [normalize_override(override) for override in (*self.runner.overrides, *proposal)]
        settings = self.runner.planner.compose_settings(overrides)
        return self.runner.planner.make_job(f"Trial {index}: {' '.join(proposal)}", self.config.name, settings)

    def _validate_job(self, job: Job) -> None:
        """Raise unless `job` yields a score on the same val data as the other trials."""
        if job.settings.split != "val":
            raise SkyablateError(
                f"split={job.settings.split}: a search selects on val only, so that the test score stays unbiased."
            )
        if job.settings.is_debugging:
            raise SkyablateError("a debugging run stores no score, so a search cannot use one. Shorten it by epochs.")
        self._first_job = self._first_job or job
        if job.inputs["scored"] != self._first_job.inputs["scored"]:
            raise SkyablateError(f"'{job.label}' has other val data than '{self._first_job.label}'.")

    def _select_new_jobs(self, jobs: dict[int, Job]) -> list[Job]:
        """Return each run of `jobs` once, without those that an earlier batch launched."""
        return list({job.run.id: job for job in jobs.values() if job.run.id not in self._launched_ids}.values())

    def _read_trial(self, proposal: list[str], job: Job | None, rejection: str | None) -> Trial:
        if job is None:
            return Trial(overrides=proposal, failure=rejection)
        if failure := get_failure(job):
            return Trial(overrides=proposal, run_id=job.run.id, failure=failure)
        return Trial(overrides=proposal, run_id=job.run.id, score=job.run.read_result()[self.config.objective])

    def _require_accepted_trial(self) -> None:
        if not self._launched_ids:
            raise SkyablateError(self._trials[0].failure)


def parse_search(overrides: Sequence[str], config_dirs: Sequence[Path]) -> SearchConfig:
    """Split `overrides` into the sweeper's config, the search space and the overrides that all trials share."""
    if find_spec("hydra_plugins") is None or find_spec(PLUGIN_PACKAGE) is None:
        raise SkyablateError(
            "hydra/sweeper=optuna needs the extra `optuna`. In the checkout, run: pip install '.[optuna]'"
        )
    overrides = [expanded for override in overrides for expanded in _expand_params(override)]
    sweeper_overrides = [text for text in overrides if re.match(SWEEPER_KEY_PATTERN, get_override_key(text))]
    config = _compose_sweeper(sweeper_overrides, config_dirs)
    sweeper = config.hydra.sweeper
    job_overrides = [override for override in overrides if override not in sweeper_overrides]
    params = [f"{key}={value}" for key, value in (sweeper.params or {}).items()]
    sweeper.params = None
    space, fixed_overrides = [], []
    # As in the plugin, the last override of a key wins, so the command line replaces an entry of `params`.
    for override in {get_override_key(override): override for override in (*params, *job_overrides)}.values():
        parsed = _parse_override(override)
        if parsed.is_sweep_override():
            _validate_dimension(parsed)
            space.append(parsed)
        else:
            fixed_overrides.append(override)
    if not space and not sweeper.custom_search_space:
        raise SkyablateError("the search space is empty. Add a key, such as 'optimizer.lr=interval(0.001,0.1)'.")
    # The sampler draws key by key, so sorting makes the trials independent of the order on the command line.
    space.sort(key=lambda override: override.key_or_group)
    identity = [
        [override.input_line for override in space],
        sorted(text for text in fixed_overrides if not is_hydra_override(text) and get_override_key(text) != "store"),
        [config.objective, sweeper.n_jobs, sweeper.custom_search_space, OmegaConf.to_container(sweeper.sampler)],
    ]
    name = f"search-{hashlib.sha256(repr(identity).encode()).hexdigest()[:6]}"
    return SearchConfig(name, config.objective, space, fixed_overrides, config_dirs, config)


def _parse_override(override: str) -> Override:
    normalized = normalize_override(override, allow_sweep=not is_hydra_override(override))
    return OverridesParser.create().parse_overrides([normalized])[0]


def _expand_params(override: str) -> list[str]:
    """Return the entries of a `hydra.sweeper.params` override as plain overrides, and any other `override` as it is.

    Hydra cannot merge into the plugin's `params: null`, and would read the dots of an entry's key as nesting.
    """
    if match := re.fullmatch(r"""\+*hydra\.sweeper\.params\.([^=]+)=(['"]?)(.*)\2""", override):
        return [f"{match[1]}={match[3]}"]
    is_mapping = get_override_key(override) == "hydra.sweeper.params"
    if is_mapping and isinstance(params := _parse_override(override).value(), dict):
        return [f"{key}={value}" for key, value in params.items()]
    return [override]


def _compose_sweeper(overrides: Sequence[str], config_dirs: Sequence[Path]) -> DictConfig:
    """Compose and validate `conf/launch.yaml`, with the direction of its objective and a seeded sampler."""
    find_options(*config_dirs)  # raises for a missing directory
    with initialize_hydra():
        try:
            arguments = [format_search_path(config_dirs), *map(normalize_override, overrides)]
            config = compose("launch", arguments, return_hydra_config=True)
        except COMPOSITION_ERRORS as error:
            message = f"{str(error).partition('Config search path')[0]} {error.__cause__ or ''}"
            raise SkyablateError(collapse_whitespace(message)) from None
    OmegaConf.set_readonly(config.hydra, False)
    sweeper: Any = config.hydra.sweeper
    if not sweeper._target_.startswith(PLUGIN_PACKAGE):
        raise SkyablateError(f"the sweeper {sweeper._target_} is not supported; use hydra/sweeper=optuna.")
    for key, reason in UNSUPPORTED_SWEEPER_KEYS.items():
        if sweeper[key] and (key, sweeper[key]) != ("max_failure_rate", 1):
            raise SkyablateError(f"hydra.sweeper.{key} is not supported: {reason}.")
    for key in ("n_trials", "n_jobs"):
        if not 1 <= sweeper[key] <= MAX_JOBS:
            raise SkyablateError(f"hydra.sweeper.{key}={sweeper[key]} must be from 1 to {MAX_JOBS:,}.")
    if not isinstance(config.objective, str) or config.objective not in DIRECTIONS:
        raise SkyablateError(f"objective={config.objective} must be one of: {', '.join(DIRECTIONS)}.")
    direction = DIRECTIONS[config.objective]
    # The plugin's default is an enum member, so any other type was set by the user.
    if not isinstance(sweeper.direction, Enum) and sweeper.direction != direction:
        raise SkyablateError(
            f"hydra.sweeper.direction={sweeper.direction} contradicts objective={config.objective}, whose direction "
            f"is {direction}. Set only objective, to one of: {', '.join(DIRECTIONS)}."
        )
    sweeper.direction = direction
    if "seed" not in sweeper.sampler:
        raise SkyablateError(
            f"{sweeper.sampler._target_} has no seed, so its search could not be resumed. "
            "For a grid, omit hydra/sweeper: -m key=a,b"
        )
    if sweeper.sampler.seed is None:
        sweeper.sampler.seed = 0
    return config


def _validate_dimension(override: Override) -> None:
    from hydra_plugins.hydra_optuna_sweeper._impl import create_optuna_distribution_from_override

    if override.key_or_group in UNSEARCHABLE_KEYS:
        raise SkyablateError(f"'{override.input_line}': {override.key_or_group} is not a hyperparameter to search.")
    if override.value_type == ValueType.GLOB_CHOICE_SWEEP or getattr(override.value(), "shuffle", False):
        raise SkyablateError(f"'{override.input_line}': a search takes choice, range or interval, not glob or shuffle.")
    try:
        create_optuna_distribution_from_override(override)
    except (ValueError, ZeroDivisionError) as error:
        raise SkyablateError(f"'{override.input_line}' is not a valid search space: {error}") from None
