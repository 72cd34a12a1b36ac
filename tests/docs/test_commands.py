"""Run every command of the manual on stub files, up to the point where it would train, report or download."""

import os
import shlex
import shutil
import subprocess
import sys
import tomllib
from contextlib import suppress
from pathlib import Path

import pytest

from docs.pages import (
    PAGES,
    REPOSITORY_ROOT,
    WALKTHROUGHS,
    extract_block_commands,
    extract_code_blocks,
    extract_span_commands,
)
from docs.stubs import compose_tiny_settings, write_detections, write_input_files, write_yolov5_checkpoint
from processes import build_make_command
from skyablate.config.composer import Composer
from skyablate.runs.store import list_runs
from skyablate.studies.manifest import record_plan
from skyablate.studies.planner import Planner
from skyablate.studies.study import load_studies

pytestmark = pytest.mark.slow

EXPENSIVE_FUNCTIONS = (
    "multiprocessing.process.BaseProcess.start",
    "skyablate.report.builder.build_reports",
    "skyablate.report.writers.wandb_workspace.build_workspaces",
    "skyablate.data.download.install_dataset",
)
THIRD_PARTY_PROGRAMS = ("source", "wandb", "trtexec")
_original_plan_study = Planner.plan_study


class ExpensiveCallReached(BaseException):
    """Stops a command at an expensive call. It is a `BaseException` so that the CLI does not handle it."""


def stop_command(*_):
    raise ExpensiveCallReached


def plan_last_row(planner, study, overrides):
    """Plan only the last row of `study`. Composing all rows takes seconds per command, and other tests cover it."""
    last_row_only = {"rows": study.rows[-1:], "baseline": None, "claims": [], "paper": None}
    return _original_plan_study(planner, study.model_copy(update=last_row_only), overrides)


def apply_stubs(directory, patch):
    """Change to `directory`, and patch config composition, study planning and timing with their cheap variants."""
    patch.chdir(directory)
    patch.setattr(sys, "path", list(sys.path))
    patch.setattr(Composer, "compose_settings", compose_tiny_settings)
    patch.setattr(Planner, "plan_study", plan_last_row)
    patch.setattr("skyablate.evaluation.profiling.TIME_BUDGET_SECONDS", 0)


@pytest.fixture(scope="module")
def working_directory(skyablate, tmp_path_factory):
    directory = tmp_path_factory.mktemp("manual")
    write_input_files(directory)
    write_detections(directory)
    write_yolov5_checkpoint(directory / "yolov5n.pt")
    shutil.copy(directory / "yolov5n.pt", directory / "best.pt")
    (directory / "bin").mkdir()
    for program, script in {"skyablate": r"""printf '%s\t' "$@"; echo""", "sbatch": "exit 1"}.items():
        (directory / "bin" / program).write_text(f"#!/bin/sh\n{script}\n")
        (directory / "bin" / program).chmod(0o755)
    with pytest.MonkeyPatch.context() as patch:
        apply_stubs(directory, patch)
        assert skyablate("train", "data=visdrone", "seed=99").status == 0
        for study in load_studies(["lsa_ablation", "msa_ablation"]):
            record_plan(Planner(Composer()).plan_study(study, []))
    (run,) = list_runs(directory / "runs")
    for name in ("RUN", "runs/ID"):
        shutil.copytree(run.path, directory / name)
    return directory


@pytest.fixture
def dry_run_command(skyablate, working_directory, monkeypatch):
    """Return a function that runs one command, given as an argument list, until its first expensive call."""
    apply_stubs(working_directory, monkeypatch)
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}{os.pathsep}{working_directory / 'bin'}")
    for name in EXPENSIVE_FUNCTIONS:
        monkeypatch.setattr(name, stop_command)

    def run_command(command):
        match command:
            case ["skyablate", "eval" | "predict" as subcommand, "model.xml" | "model.onnx", *arguments]:
                run_command(["skyablate", subcommand, "RUN", *arguments])  # the walk-through runs a real export
            case ["skyablate", *arguments]:
                with suppress(ExpensiveCallReached):
                    result = skyablate(*arguments)
                    assert result.status == 0, f"{shlex.join(command)}\n{result.err}"
            case ["python", "-m", "src.train", *arguments]:
                run_command(["skyablate", "train", *arguments])
            case ["python", script, *arguments]:
                source = (REPOSITORY_ROOT / script).read_text("utf-8")
                if "build_argument_parser(" in source:
                    source += (REPOSITORY_ROOT / "benchmarks/peer.py").read_text("utf-8")
                assert all(f'"{flag}"' in source for flag in arguments if flag.startswith("--")), shlex.join(command)
            case ["make", target, *variables]:
                for arguments in capture_make_commands(target, variables, working_directory / "bin"):
                    run_command(["skyablate", *arguments])
            case ["pip", "install", package]:
                project = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text("utf-8"))["project"]
                assert package in (".", *(f".[{extra}]" for extra in project["optional-dependencies"]))
            case [program, *_]:
                assert program in THIRD_PARTY_PROGRAMS, f"{shlex.join(command)}: unknown program in a shell block"

    return run_command


def capture_make_commands(target, variables, stub_directory):
    """Return the arguments of each `skyablate` command that the make `target` starts.

    A target that starts other programs is only checked with `make --dry-run`.
    """
    makefile = (REPOSITORY_ROOT / "Makefile").read_text("utf-8")
    for name in (variable.partition("=")[0] for variable in variables):
        assert f"{name})" in makefile, f"the Makefile does not read {name}"
    is_dry_run = target not in ("demo", "ablation")
    make_command = build_make_command(
        target, "--dry-run" if is_dry_run else "--silent", "--no-print-directory", f"BIN={stub_directory}"
    )
    process = subprocess.run(
        [*make_command, *variables], cwd=REPOSITORY_ROOT, capture_output=True, text=True, check=True
    )
    return [] if is_dry_run else [line.split("\t")[:-1] for line in process.stdout.splitlines()]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_commands_start(dry_run_command, page):
    for command in extract_block_commands(page) if page != WALKTHROUGHS else ():
        dry_run_command(command)
    for command in extract_span_commands(page):
        has_no_arguments = command[0] == "skyablate" and len(command) <= 2 + (command[1] == "data")
        dry_run_command([*command, "--help"] if has_no_arguments else command)


def test_python_blocks_run(working_directory, monkeypatch):
    apply_stubs(working_directory, monkeypatch)
    code_blocks = [block for page in PAGES if page != WALKTHROUGHS for block in extract_code_blocks(page, "python")]
    for block in code_blocks:
        exec(block, {})
    assert Path("submission", "v0.txt").is_file()
