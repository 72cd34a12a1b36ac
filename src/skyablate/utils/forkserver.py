"""A private fork server, so that starting a job neither depends on nor changes the calling program.

With `multiprocessing`'s shared server, each child imports the program's main module again, and the preload list and
start method are global.
"""

import io
import multiprocessing
import os
import pickle
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from multiprocessing import context, forkserver, popen_forkserver, reduction, util
from pathlib import Path
from typing import Any

PRELOAD_VARIABLE = "SKYABLATE_FORK_SERVER_PRELOAD"


@cache
def _get_server(pid: int) -> forkserver.ForkServer:
    """Return the server of the process `pid`. A forked process cannot use its parent's."""
    return forkserver.ForkServer()


@contextmanager
def preserve_start_method() -> Iterator[None]:
    """Restore the start method after the block. Reading an unset one sets it, and `set_start_method` then raises."""
    start_method = multiprocessing.get_start_method(allow_none=True)
    try:
        yield
    finally:
        multiprocessing.set_start_method(start_method, force=True)


def ensure_running(preload: Callable[[], None] | None, glibc_tunables: str) -> None:
    """Start the server with `glibc_tunables` set, unless it is running. It calls `preload` before its first fork."""
    server = _get_server(os.getpid())
    server.set_forkserver_preload([__name__])
    variables = {
        "GLIBC_TUNABLES": ":".join(filter(None, [glibc_tunables, os.environ.get("GLIBC_TUNABLES")])),
        PRELOAD_VARIABLE: pickle.dumps(preload).hex(),
    }
    previous_variables = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        with preserve_start_method():
            server.ensure_running()
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(previous_variables)


class _Popen(popen_forkserver.Popen):
    """The base class's launch protocol, with the private server and without the main module."""

    _fds: list[int]

    def _launch(self, process: Any) -> None:
        working_directory = str(Path.cwd())
        preparation_data = {
            "authkey": process.authkey,
            "dir": working_directory,
            "sys_argv": sys.argv,
            "sys_path": [entry or working_directory for entry in sys.path],
        }
        payload = io.BytesIO()
        context.set_spawning_popen(self)
        try:
            reduction.dump(preparation_data, payload)
            reduction.dump(process, payload)
        finally:
            context.set_spawning_popen(None)
        self.sentinel, writer = _get_server(os.getpid()).connect_to_new_process(self._fds)
        # `writer` stays open: the child interprets EOF on it as the parent's exit.
        self.finalizer = util.Finalize(self, util.close_fds, (writer, self.sentinel))  # type: ignore[attr-defined]
        with os.fdopen(writer, "wb", closefd=False) as file:
            file.write(payload.getbuffer())
        self.pid = forkserver.read_signed(self.sentinel)


class Process(context.ForkServerProcess):
    """A process that is forked from the private server. Its target must not be defined in `__main__`."""

    _Popen = _Popen


# `ForkServer` preloads only modules, by name. It therefore imports this one, which calls the `preload` function.
if PRELOAD_VARIABLE in os.environ and (_preload := pickle.loads(bytes.fromhex(os.environ.pop(PRELOAD_VARIABLE)))):
    _preload()
