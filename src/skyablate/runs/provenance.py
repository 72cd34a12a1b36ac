"""Records the code, library versions and hardware that produced a run."""

import json
import platform
import subprocess
from contextlib import suppress
from functools import cache
from importlib.metadata import distribution, version
from typing import Any

from skyablate.runs.run_directory import DamagedFileError, RunDirectory
from skyablate.utils.files import PACKAGE_DIRECTORY, hash_sources, write_text

PACKAGE_NAME = "skyablate"
# These only read results or parse arguments. Every other source of the package is part of its digest.
UNHASHED_SOURCES = ("analysis", "api.py", "cli", "report")
LIBRARIES = ("skyablate", "torch", "torchvision", "pytorch-lightning", "albumentations", "numpy", "hotcoco")

Attempt = dict[str, Any]


@cache
def describe_loaded_code() -> dict[str, Any]:
    """Return the commit, versions and source digest. Call it at import, because files may be edited during a sweep."""
    return {
        **_read_commit(),
        "versions": {"python": platform.python_version(), **{name: version(name) for name in LIBRARIES}},
        "code": {PACKAGE_NAME: hash_result_code()},
    }


def hash_result_code() -> str:
    """Hash every source of the package that can change a result."""
    return hash_sources(sorted(path.name for path in PACKAGE_DIRECTORY.iterdir() if path.name not in UNHASHED_SOURCES))


def record_attempt(run: RunDirectory, hardware: dict[str, Any], user_code: dict[str, Any]) -> list[Attempt]:
    """Append the current attempt to those that produced the weights of `run`, and return the distinct ones.

    `user_code` is the value of `store_code`.
    """
    package_code = describe_loaded_code()
    attempt = {**package_code, **hardware, **user_code, "code": package_code["code"] | user_code["code"]}
    attempts = read_attempts(run)
    if attempt not in attempts:
        attempts.append(attempt)
    write_text(run.provenance, json.dumps(attempts, indent=2) + "\n")
    return attempts


def read_attempts(run: RunDirectory) -> list[Attempt]:
    """Return the attempts that produced the checkpoint or the weights of `run`; none if their record is lost."""
    if run.is_finished or run.checkpoint.is_file() or run.weights.is_file():
        with suppress(DamagedFileError):
            return run.read_provenance()
        with suppress(DamagedFileError, FileNotFoundError):
            return run.read_result().get("provenance", [])
    return []


def _read_commit() -> dict[str, Any]:
    checkout = PACKAGE_DIRECTORY.parents[1]

    def run_git(*arguments: str) -> str:
        command = ["git", "--no-optional-locks", "-C", str(checkout), *arguments]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()

    if (checkout / ".git").exists() and (checkout / "conf").is_dir():
        try:
            return {"commit": run_git("rev-parse", "HEAD"), "dirty": bool(run_git("status", "-s"))}
        except (OSError, subprocess.CalledProcessError):
            return {"commit": None, "dirty": None}
    # pip records the commit of a package that it installed from a git URL.
    origin = json.loads(distribution(PACKAGE_NAME).read_text("direct_url.json") or "{}")
    commit = origin.get("vcs_info", {}).get("commit_id")
    return {"commit": commit, "dirty": False if commit else None}
