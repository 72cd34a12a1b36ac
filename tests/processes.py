"""Running `skyablate` as a subprocess, and finding its leftover processes."""

import os
import signal
import subprocess
import sys
import time
import uuid
from contextlib import suppress
from pathlib import Path

import psutil

TESTS = Path(__file__).parent


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "timeout"
        time.sleep(0.02)
    return value


class Command(subprocess.Popen):
    """Both output streams go to `log`. Everything that it starts inherits a marker in the environment."""

    def __init__(self, log, *arguments, program=(sys.executable, "-m", "src.train")):
        self.log, self.marker = log, uuid.uuid4().hex
        path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(TESTS)]))
        with log.open("w") as file:
            super().__init__(
                [*map(str, program), *map(str, arguments)],
                cwd=TESTS.parent,
                env={**os.environ, "PYTHONPATH": path, "SKYABLATE_TEST_MARK": self.marker},
                stdout=file,
                stderr=file,
                start_new_session=True,
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background shell ignores it
            )

    def __exit__(self, *_):
        for process in self.list_processes():
            with suppress(psutil.Error):
                process.kill()
        self.wait()

    @property
    def output(self):
        return self.log.read_text()

    def wait_for(self, condition):
        """Fails at once, with the output, if the command ends first."""
        wait_until(lambda: condition() or self.poll() is not None)
        assert condition(), self.output

    def list_processes(self):
        all_processes = psutil.process_iter(["environ"])
        return [
            process
            for process in all_processes
            if (process.info["environ"] or {}).get("SKYABLATE_TEST_MARK") == self.marker
        ]

    def wait_for_clean_exit(self):
        """Return the exit status, once the command and all its descendants have exited without a traceback."""
        self.wait(300)
        wait_until(lambda: not self.list_processes(), seconds=30)
        assert "Traceback" not in self.output, self.output
        return self.returncode


def build_make_command(target, *variables):
    """The command line of a make target that uses this environment and installs nothing."""
    return ["make", target, f"BIN={Path(sys.executable).parent}", "INSTALLED=", *variables]
