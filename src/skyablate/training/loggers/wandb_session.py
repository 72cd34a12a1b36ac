"""One W&B run whose every call has a timeout, and whose failures become one message instead of an exception."""

import logging
import os
import secrets
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import psutil
import wandb

from skyablate.config.schema import WandbSettings
from skyablate.training.loggers.wandb_state import DISABLED_MARKER_FILE, ONLINE_ID_FILE, Mode
from skyablate.utils.files import write_text
from skyablate.utils.progress import Reporter

T = TypeVar("T")

# In seconds. WANDB_INIT_TIMEOUT and WANDB_FINISH_TIMEOUT override the first two, which limit waits for the server.
INIT_TIMEOUT = 20.0
FINISH_TIMEOUT = 60.0
CALL_TIMEOUT = 30.0  # for a response from the local wandb-core process
# These identify a single W&B run or wandb-core process, which every job of a sweep would inherit.
IGNORED_VARIABLES = (
    "WANDB_RUN_ID",
    "WANDB_RESUME",
    "WANDB_RESUME_FROM",
    "WANDB_FORK_FROM",
    "WANDB_SWEEP_ID",
    "WANDB_SWEEP_PARAM_PATH",
    "WANDB_LAUNCH",
    "WANDB_SERVICE",
)

log = logging.getLogger(__name__)


class WandbSession:
    """A W&B run with its files in `directory / "wandb"`. Create it with `open_session`.

    After a timeout, `run` is replaced by a disabled run. It is None only if W&B cannot create even that.
    """

    def __init__(self, settings: WandbSettings, directory: Path, reporter: Reporter) -> None:
        self.settings, self.directory, self.reporter = settings, directory, reporter
        self.run: Any = None
        self.mode: Mode = "disabled"
        self.has_failed = False
        self._finish_timeout = FINISH_TIMEOUT
        # A host program, such as a notebook, may use W&B itself. Its runs and its wandb-core must stay open.
        self._is_service_shared = "WANDB_SERVICE" in os.environ and bool(_find_service_processes())

    def call(self, function: Callable[[], T], propagated: tuple[type[Exception], ...] = ()) -> T | None:
        """Return `function()`, or None if it times out or raises an exception that is not in `propagated`."""
        try:
            return _call_with_timeout(function, CALL_TIMEOUT)
        except propagated:
            raise
        except (TimeoutError, ConnectionError) as error:
            self._report_failure(f"logging stopped, because wandb-core failed: {_format_error(error)}")
            self._disable()
        except Exception as error:
            self._report_failure(f"some data was not logged: {_format_error(error)}")
        return None

    def start(self, allow_online: bool, **init_arguments: Any) -> None:
        """Start the run in the configured mode; fall back from online to offline, and from offline to disabled."""
        try:
            if self.settings.mode != "disabled":
                self._start_enabled(allow_online, init_arguments)
        except Exception as error:
            self._report_failure(f"nothing is logged, because the run did not start: {_format_error(error)}")
            self._stop_service(is_responsive=False)
        if self.mode == "disabled":
            self._disable()

    def finish(self, exit_code: int) -> None:
        """Finish the run and stop wandb-core."""
        if self.mode != "disabled":
            try:
                _call_with_timeout(partial(self.run.finish, exit_code), self._finish_timeout + CALL_TIMEOUT)
            except Exception as error:
                self._report_failure(
                    f"the run is incomplete: {_format_error(error)} "
                    f"`wandb sync {Path(self.run.dir).parent}` uploads what was recorded."
                )
                self._disable()
        if self.mode == "disabled" and self.run:
            self.call(self.run.finish)
        self._stop_service(is_responsive=True)

    def _start_enabled(self, allow_online: bool, init_arguments: dict[str, Any]) -> None:
        if not self._is_service_shared:
            # Unless it is silent, `wandb.login` queries the server for the user name that it prints.
            _call_with_timeout(partial(wandb.setup, wandb.Settings(silent=True)), CALL_TIMEOUT)
        mode = _call_with_timeout(partial(resolve_mode, self.settings.mode, allow_online), CALL_TIMEOUT)
        if mode == "disabled":
            write_text(self.directory / DISABLED_MARKER_FILE, "")
            return
        if mode == "offline" and self.settings.mode == "online" and allow_online:
            self.reporter.report_message(
                "W&B: logging offline, because there is no login (`wandb login`) or WANDB_MODE is set."
            )
        online_error = self._start_online(init_arguments) if mode == "online" else None
        if self.mode != "online":
            self._init_run("offline", None, **init_arguments)
        if online_error:
            self.reporter.report_message(f"W&B: logging offline, because the online run did not start: {online_error}")

    def _start_online(self, init_arguments: dict[str, Any]) -> str | None:
        """Continue the stored online run, or else create one. Return the error message if both fail."""
        id_file = self.directory / ONLINE_ID_FILE
        # The server permanently rejects the id of a deleted run, and its response can look like an outage.
        for resumed_id in [id_file.read_text(errors="replace"), None] if id_file.is_file() else [None]:
            try:
                self._init_run("online", resumed_id, **init_arguments)
            except Exception as error:
                message = _format_error(error)
                self._stop_service(is_responsive=False)
            else:
                self.call(partial(write_text, id_file, self.run.id))
                self.reporter.report_message(f"W&B: {self.run.url}")
                return None
        return message

    def _init_run(
        self, mode: Mode, resumed_id: str | None, group: str, tags: Sequence[str] = (), **init_arguments: Any
    ) -> None:
        defaults = _call_with_timeout(wandb.setup, CALL_TIMEOUT).settings
        init_timeout = defaults.init_timeout if "init_timeout" in defaults.model_fields_set else INIT_TIMEOUT
        self._finish_timeout = defaults.finish_timeout or FINISH_TIMEOUT
        run_settings = wandb.Settings(
            silent=True,
            console="off",
            save_code=False,
            sagemaker_disable=True,  # it would assign one run id to all jobs
            init_timeout=init_timeout,
            finish_timeout=self._finish_timeout,
            finish_timeout_raises=True,
            # The system monitor can query a cloud's metadata service, which an offline run must not.
            x_disable_stats=defaults.x_disable_stats or mode != "online",
        )
        init = partial(
            wandb.init,
            mode=mode,
            project=self.settings.project,
            entity=self.settings.entity,
            group=self.settings.group or defaults.run_group or group,
            tags=list(dict.fromkeys([*tags, *self.settings.tags, *(defaults.run_tags or ())])),
            id=resumed_id or secrets.token_hex(6),
            resume="allow" if resumed_id else None,
            reinit="create_new" if self._is_service_shared else None,
            dir=self.directory,
            settings=run_settings,
            **init_arguments,
        )
        self.run = _call_with_timeout(init, init_timeout + CALL_TIMEOUT)
        self.mode = mode
        if not self._is_service_shared:
            # `wandb.init` binds this global to the run's method, and users' callbacks call it.
            wandb.log = lambda *args, **kwargs: self.call(partial(self.run.log, *args, **kwargs))

    def _disable(self) -> None:
        """Replace the run by W&B's no-op run, which needs no wandb-core."""
        if self.mode != "disabled":
            self._stop_service(is_responsive=False)
        self.mode = "disabled"
        if self._is_service_shared:
            self.run = None  # a disabled run would replace the host program's `wandb.run`
            return
        with suppress(Exception):
            self.run = _call_with_timeout(partial(wandb.init, mode="disabled"), CALL_TIMEOUT)

    def _stop_service(self, is_responsive: bool) -> None:
        """Stop wandb-core and reset the library's global state, so that the process can start another session."""
        if self._is_service_shared:
            return
        if not is_responsive:
            _kill_service()
        try:
            _call_with_timeout(wandb.teardown, CALL_TIMEOUT)
        except Exception:
            _kill_service()

    def _report_failure(self, message: str) -> None:
        log.debug(message, exc_info=True)
        if not self.has_failed:
            self.reporter.report_message(f"W&B: {message}")
        self.has_failed = True


@contextmanager
def open_session(
    settings: WandbSettings, directory: Path, reporter: Reporter, allow_online: bool = True, **init_arguments: Any
) -> Iterator[WandbSession]:
    """Yield a started session, and mark its run as failed if the block raises.

    `init_arguments` go to `wandb.init`. Their `group` is a default, and their `tags` are added to the user's.
    """
    session = WandbSession(settings, directory, reporter)
    ignored_values = {name: os.environ.pop(name) for name in IGNORED_VARIABLES if name in os.environ}
    exit_code = 1
    try:
        session.start(allow_online, **init_arguments)
        yield session
        exit_code = 0
    finally:
        session.finish(exit_code)
        os.environ.update(ignored_values)


def resolve_mode(requested_mode: str, allow_online: bool = True) -> Mode:
    """Return the effective mode for a value of `wandb.mode`. Online requires a stored login; this never prompts."""
    if requested_mode == "auto":
        # WANDB_MODE, `wandb offline` and `wandb disabled` all determine this setting.
        requested_mode = wandb.setup().settings.mode
    if requested_mode in ("offline", "dryrun", "disabled"):
        return "disabled" if requested_mode == "disabled" else "offline"
    # Without `verify`, this only looks for stored credentials.
    return "online" if allow_online and wandb.login(prompt=False, verify=False) else "offline"


def _call_with_timeout(function: Callable[[], T], timeout: float) -> T:
    """Return `function()` or raise `TimeoutError`. It runs in a daemon thread, since W&B's waits have no timeout."""
    future: Future[T] = Future()

    def run_function() -> None:
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)
        except BaseException as error:  # `wandb.teardown` raises SystemExit if wandb-core's exit code is not 0
            future.set_exception(ConnectionError(repr(error)))

    threading.Thread(target=run_function, name="wandb-call", daemon=True).start()
    if not wait([future], timeout).done:
        raise TimeoutError(f"no response within {timeout:g} s")
    return future.result()


def _find_service_processes() -> list[psutil.Process]:
    """Return the wandb-core processes that this process started."""
    processes = []
    for child in psutil.Process().children():
        with suppress(psutil.Error):
            if child.name().startswith("wandb-core"):
                processes.append(child)
    return processes


def _kill_service() -> None:
    for process in _find_service_processes():
        with suppress(psutil.Error):
            process.kill()
            process.wait(CALL_TIMEOUT)


def _format_error(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}".rstrip(".: ") + "."
