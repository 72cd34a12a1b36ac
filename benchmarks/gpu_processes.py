"""Child processes for `check_gpu.py`: each has its own directory, log and process group."""

import os
import signal
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

POLL_SECONDS = 0.05
OUTPUT_TAIL_LENGTH = 1500


class MeasurementError(Exception):
    """`status` is "failed", "timeout" (the measurement's own), or "skipped" (not a fault of the measured program)."""

    def __init__(self, status: str, reason: str, output_tail: str = "") -> None:
        super().__init__(reason)
        self.record = {"status": status, "reason": reason} | ({"output_tail": output_tail} if output_tail else {})


def wait_until(condition: Callable[[], bool], timeout: float) -> bool:
    """Poll `condition` for at most `timeout` seconds, and return its last value."""
    deadline = time.monotonic() + timeout
    while not (is_met := condition()) and time.monotonic() < deadline:
        time.sleep(POLL_SECONDS)
    return is_met


class ChildProcess:
    """Starts `command` with its output in `directory`/output.log. As a context manager, kills it on exit."""

    def __init__(self, command: list, directory: Path, environment: dict[str, str], cwd: Path | None = None) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        self.directory, self.start_time, self._is_killed = directory, time.time(), False
        with (directory / "output.log").open("wb") as log:
            self._process = subprocess.Popen(
                [str(word) for word in command],
                cwd=cwd or directory,
                env=environment,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=subprocess.STDOUT,
                bufsize=0,
                start_new_session=True,
            )

    def __enter__(self) -> "ChildProcess":
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()

    def has_exited(self) -> bool:
        return self._process.poll() is not None

    def has_written(self, file_name: str) -> bool:
        return (self.directory / file_name).exists()

    def send_line(self) -> None:
        with suppress(BrokenPipeError):  # the exit status is reported instead
            self._process.stdin.write(b"\n")

    def check_exit_status(self) -> None:
        if exit_status := self._process.poll():
            raise MeasurementError("failed", f"exit status {exit_status}", self.read_output_tail())

    def read_output_tail(self) -> str:
        return (self.directory / "output.log").read_text("utf-8", "replace")[-OUTPUT_TAIL_LENGTH:]

    def kill(self) -> None:
        """Kill the process, its group and its descendants, and wait until they have released their memory."""
        if self._is_killed:
            return
        self._is_killed, descendants = True, []
        if not self.has_exited():
            with suppress(psutil.Error):
                descendants = psutil.Process(self._process.pid).children(recursive=True)
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        for descendant in descendants:
            with suppress(psutil.Error):
                descendant.kill()
        wait_until(lambda: self.has_exited() and not any(map(_is_alive, descendants)), timeout=5)
        self._process.stdin.close()


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
