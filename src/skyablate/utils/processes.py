"""CPU counts, the process environment, and child processes, which contain a crash and release memory on exit.

Children are forked from a server that can import torch once for all of them, so each starts in milliseconds. Each
child leads a process group, so that its data loader workers are killed with it.
"""

import faulthandler
import gc
import logging
import multiprocessing
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, TypeVarTuple

import psutil

from skyablate.errors import SkyablateError, format_error
from skyablate.utils import forkserver
from skyablate.utils.progress import Reporter

# By default glibc returns every large block to the kernel, and page-faults it in again at each training step. These
# tunables keep freed memory, on huge pages. glibc reads them at process start, and other C libraries ignore them.
ALLOCATOR_TUNABLES = f"glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold={1 << 40}:glibc.malloc.hugetlb=1"
TELEMETRY_VARIABLES = {
    "NO_ALBUMENTATIONS_UPDATE": "1",
    "WANDB_ERROR_REPORTING": "false",
    "ORT_DISABLE_TELEMETRY": "1",
    "OPENVINO_TELEMETRY_OPTOUT": "1",
}
JOIN_TIMEOUT_SECONDS = 5
MAX_DECODING_THREADS = 16

Arguments = TypeVarTuple("Arguments")
Result = TypeVar("Result")


class _Child(NamedTuple):
    process: Any
    receiver: Connection


def count_usable_cores() -> int:
    """Return the number of cores within this process's CPU affinity and its container's CPU quota."""
    import cv2  # imported late, because planning a study must not load OpenCV

    return cv2.getNumberOfCPUs()


def count_runtime_threads() -> int:
    """Return the thread count for an exported model: `OMP_NUM_THREADS` as in torch, or else all usable cores."""
    limit = os.environ.get("OMP_NUM_THREADS", "")
    return int(limit) if limit.isdecimal() and int(limit) else count_usable_cores()


def count_decoding_threads() -> int:
    return min(count_usable_cores(), MAX_DECODING_THREADS)


def disable_telemetry() -> None:
    """Set the unset `TELEMETRY_VARIABLES`. Every entry point calls this, because the libraries read them on import."""
    for name, value in TELEMETRY_VARIABLES.items():
        os.environ.setdefault(name, value)


@contextmanager
def freeze_gc_after_imports() -> Iterator[None]:
    """Disable GC during the imports, then call `gc.freeze()` so that forked children do not copy those pages.

    Importing torch creates a million permanent objects, which every collection would otherwise traverse.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


@cache
def exit_when_parent_exits(parent_pid: int) -> None:
    """Start a thread that kills this process, and any process group that it leads, when `parent_pid` exits."""

    def watch_parent() -> None:
        with suppress(psutil.NoSuchProcess):
            parent = psutil.Process(parent_pid)
            while parent.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.1)
        os.kill(0 if os.getpgrp() == os.getpid() else os.getpid(), signal.SIGKILL)

    if os.getpid() != parent_pid:
        threading.Thread(target=watch_parent, daemon=True).start()


def start_server(preload: Callable[[], None] | None = None) -> None:
    """Start the fork server, which calls the module-level function `preload` once. Only the first call has effect."""
    if multiprocessing.current_process().daemon:
        raise SkyablateError(
            "a daemonic process, such as a multiprocessing.Pool worker, cannot start jobs. "
            "Use concurrent.futures.ProcessPoolExecutor."
        )
    forkserver.ensure_running(preload, ALLOCATOR_TUNABLES)


def call_isolated(
    function: Callable[[*Arguments, Reporter], Result],
    *arguments: *Arguments,
    reporter: Reporter,
    preload: Callable[[], None] | None = None,
) -> Result:
    """Return `function(*arguments, reporter)` from a child process. Any failure raises `SkyablateError`.

    `function` is pickled, so it must be at the top level of a module other than `__main__`. To keep torch out of the
    parent, import it in the function's body, under `freeze_gc_after_imports`. `preload` is passed to `start_server`.
    """
    return run_in_subprocesses(function, [arguments], reporter=reporter, preload=preload)[0]


def run_in_subprocesses(
    function: Callable[[*Arguments, Reporter], Result],
    argument_tuples: Sequence[tuple[*Arguments]],
    *,
    reporter: Reporter,
    preload: Callable[[], None] | None = None,
    log_path: Path | None = None,
) -> list[Result]:
    """Call `function` as `call_isolated` does, in one child per entry of `argument_tuples`.

    The first failure terminates all children. Their output is appended to `log_path`, if it is given.
    """
    start_server(preload)
    children: list[_Child] = []
    try:
        for arguments in argument_tuples:
            receiver, sender = multiprocessing.Pipe(duplex=False)
            child_arguments = function, arguments, sender, log_path, dict(os.environ), os.getpid()
            process = forkserver.Process(target=_run_child, args=child_arguments)
            with sender:
                process.start()
            children.append(_Child(process, receiver))
        return _collect_results(children, reporter)
    except BaseException:
        for child in children:
            child.process.terminate()
        raise
    finally:
        for child in children:
            child.process.join(JOIN_TIMEOUT_SECONDS)
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(child.process.pid, signal.SIGKILL)
            child.process.join()
            child.receiver.close()


def _collect_results(children: Sequence[_Child], reporter: Reporter) -> list[Any]:
    """Forward the reports of `children` to `reporter` until all have returned, and return their results."""
    results: dict[int, Any] = {}
    while running := {index: child for index, child in enumerate(children) if index not in results}:
        # A dead child's loader workers can keep its pipe open, so wait for the process sentinel too.
        wait([handle for child in running.values() for handle in (child.receiver, child.process.sentinel)])
        for index, child in running.items():
            match _receive_message(child):
                case "returned", value:
                    results[index] = value
                case "raised", message:
                    # A rank also raises if its peer crashes, and then that crash is the root cause.
                    peers = [peer.process for peer in running.values() if peer is not child]
                    crashed = [process for process in peers if wait([process.sentinel], 0.2) and process.exitcode]
                    raise SkyablateError(_format_exit_code(crashed[0].exitcode) if crashed else message)
                case str(method_name), arguments:
                    getattr(reporter, method_name)(*arguments)
    return [results[index] for index in range(len(children))]


def _receive_message(child: _Child) -> tuple[str, Any] | None:
    is_alive = child.process.is_alive()
    with suppress(EOFError):
        if child.receiver.poll():
            return child.receiver.recv()
        if is_alive:
            return None
    child.process.join(JOIN_TIMEOUT_SECONDS)
    return "raised", _format_exit_code(child.process.exitcode or 0)


def _format_exit_code(code: int) -> str:
    if code >= 0:
        return f"the process exited early, with exit status {code}."
    hint = " The kernel sends it when it is out of memory; try a smaller batch_size." if code == -signal.SIGKILL else ""
    return f"the process was terminated by {signal.Signals(-code).name}.{hint}"


class _PipeReporter(Reporter):
    def __init__(self, sender: Connection) -> None:
        self.sender = sender

    def report_progress(self, stage: str, completed: int, total: int, detail: str = "") -> None:
        self.sender.send(("report_progress", (stage, completed, total, detail)))

    def report_message(self, message: str) -> None:
        logging.getLogger("skyablate").info(message)
        self.sender.send(("report_message", (message,)))


def _run_child(
    function: Callable[..., Any],
    arguments: tuple[Any, ...],
    sender: Connection,
    log_path: Path | None,
    environment: dict[str, str],
    parent_pid: int,
) -> None:
    # In a separate process group, Ctrl-C reaches only the parent, which then sends SIGTERM to this process.
    os.setpgid(0, 0)
    signal.signal(signal.SIGTERM, lambda signal_number, _: sys.exit(128 + signal_number))
    exit_when_parent_exits(parent_pid)
    # The inherited environment dates from the start of the server.
    os.environ.clear()
    os.environ.update(environment)
    try:
        _redirect_output(log_path)
        message = "returned", function(*arguments, _PipeReporter(sender))
    except Exception as error:
        if log_path:
            with suppress(OSError):  # `error` may be a full disk
                traceback.print_exc()
        message = "raised", format_error(error)
    sender.send(message)


def _redirect_output(log_path: Path | None) -> None:
    if log_path is None:
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # stdout is reserved for results
        return
    with log_path.open("ab") as file:
        for output in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), output.fileno())
    faulthandler.enable()
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S", force=True)
    logging.getLogger("skyablate").setLevel(logging.INFO)
