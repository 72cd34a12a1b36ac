"""The measurements of `check_gpu.py` and their schedule. No two are timed at once."""

import json
import os
import shutil
import subprocess
import sys
import time
import traceback
from argparse import Namespace
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import psutil
from gpu_figures import TrainingIntervals, read_run_metrics, read_test_counts, summarize_overlap
from gpu_processes import ChildProcess, MeasurementError, wait_until
from gpu_targets import ALL_PEERS, COLD_RUN, COMPILED_PEER, EAGER_PEERS, OURS, STUDY_ROW_COUNT, WARM_RUN, Record
from measuring import DATA_OVERRIDES
from peer import BENCHMARKS_DIRECTORY, build_offline_command, write_data_yaml, write_repeated_data

from skyablate.utils.processes import count_usable_cores

OUR_COMMAND = (sys.executable, "-c", "from skyablate.cli.main import main; main()")
CACHE_VARIABLES = ("SKYABLATE_CACHE", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "NUMBA_CACHE_DIR")
TESTS = "tests"
# Fractions of the overall timeout.
WARM_UP_TIMEOUT, RUN_TIMEOUT, STUDY_TIMEOUT, PEER_TIMING_TIMEOUT = 0.42, 0.2, 0.3, 0.07
# With less GPU memory, the compiled peers also warm up one at a time.
CONCURRENT_COMPILATION_MB = 64_000


@dataclass(frozen=True)
class Workload:
    resolution: int
    batch_size: int
    train_image_count: int
    val_image_count: int
    epochs: int
    steps_per_epoch: int | None = None  # ours; None is one pass over the images

    @property
    def images_per_epoch(self) -> int:
        return self.steps_per_epoch * self.batch_size if self.steps_per_epoch else self.train_image_count

    def build_overrides(self) -> list[str]:
        keys = ("resolution", "batch_size", "epochs", "steps_per_epoch")
        return [f"{key}={value}" for key in keys if (value := getattr(self, key))]


GPU_WORKLOADS = {
    "train_640_batch_8": Workload(640, 8, 1024, 16, epochs=3, steps_per_epoch=640),
    "train_640_batch_64": Workload(640, 64, 1024, 16, epochs=3, steps_per_epoch=96),
    "train_1504_batch_8": Workload(1504, 8, 256, 16, epochs=3, steps_per_epoch=128),
    "validation": Workload(640, 8, 1024, 548, epochs=4),
    "study": Workload(640, 8, 1024, 548, epochs=4),
}
# These only exercise the benchmark's logic.
CPU_WORKLOADS = {
    "train_640_batch_8": Workload(64, 2, 8, 4, epochs=2, steps_per_epoch=6),
    "train_640_batch_64": Workload(64, 4, 8, 4, epochs=2, steps_per_epoch=3),
    "train_1504_batch_8": Workload(96, 2, 8, 4, epochs=2, steps_per_epoch=6),
    "validation": Workload(64, 4, 8, 6, epochs=3),
    "study": Workload(64, 4, 8, 6, epochs=1),
}


class Benchmark:
    """Fills `measurements` before `deadline`, a `time.monotonic()` value, and calls `on_record(name)` after each."""

    def __init__(
        self,
        options: Namespace,
        workloads: dict[str, Workload],
        directory: Path,
        deadline: float,
        on_record: Callable[[str], None],
    ) -> None:
        self.options, self.workloads, self.directory = options, workloads, directory
        self.deadline, self.on_record = deadline, on_record
        self.measurements: dict[str, Record] = {}
        self.boxes_per_image: dict[str, float] = {}
        self.environment = dict(os.environ)
        if python_path := os.environ.get("PYTHONPATH"):  # the children run in other directories
            entries = [str(Path(entry).absolute()) for entry in python_path.split(os.pathsep)]
            self.environment["PYTHONPATH"] = os.pathsep.join(entries)
        first_gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
        self.one_gpu_environment = self.environment | {"CUDA_VISIBLE_DEVICES": first_gpu}

    def run(self, gpu_memory_mb: float) -> None:
        """Warm up the peers during the tests, time them in turn, and then run our commands and theirs in turn."""
        sections = self.options.only
        self._measure_tests_and_peers(gpu_memory_mb)
        start_up_runs = (COLD_RUN, WARM_RUN) if "start_up" in sections else ()
        for section in ("validation", *(name for name in self.workloads if name.startswith("train_"))):
            if section in sections or f"{section}/{OURS}" in start_up_runs:
                self.record(f"{section}/{OURS}", partial(self._measure_skyablate_run, section))
        if "study" in sections:
            self.record(f"study/{OURS}", self._measure_skyablate_study)
            for peer in EAGER_PEERS:
                self.record(f"study/{peer}", partial(self._measure_peer_command, peer))

    def record(self, name: str, measure: Callable[[], Record]) -> None:
        """Store what `measure` returns, or why it failed, under `name`."""
        try:
            self.measurements[name] = {"status": "ok", **measure()}
        except MeasurementError as error:
            self.measurements[name] = error.record
        except Exception as error:  # such as a result file that cannot be read; the other measurements go on
            self.measurements[name] = MeasurementError("failed", repr(error), traceback.format_exc(-3)).record
        self.on_record(name)

    def has_skyablate_failed(self) -> bool:
        ours = [record for name, record in self.measurements.items() if name == TESTS or name.endswith(f"/{OURS}")]
        return any(record["status"] in ("failed", "timeout") for record in ours)

    def wait_for(self, child: ChildProcess, condition: Callable[[], bool], timeout_fraction: float) -> float:
        """Wait until `condition` holds or `child` exits successfully. Return the seconds since `child` started."""
        timeout, remaining = timeout_fraction * self.options.timeout, self.deadline - time.monotonic()
        if not wait_until(lambda: condition() or child.has_exited(), min(timeout, remaining)):
            if remaining < timeout:
                raise MeasurementError("skipped", "stopped at the overall deadline", child.read_output_tail())
            raise MeasurementError("timeout", f"timeout after {timeout:.0f} s", child.read_output_tail())
        child.check_exit_status()
        return time.time() - child.start_time

    def _check_deadline(self) -> None:
        if time.monotonic() >= self.deadline:
            raise MeasurementError("skipped", "not started before the overall deadline")

    def _prepare_data(self, section: str) -> Path:
        """Return the directory of the section's data set, which is written on first use."""
        workload = self.workloads[section]
        counts = {"train": workload.train_image_count, "val": workload.val_image_count}
        name = "train_{train}_val_{val}".format(**counts)
        if name not in self.boxes_per_image:
            self.boxes_per_image[name] = write_repeated_data(self.options.root, self.directory / name, **counts)
        return self.directory / name

    def _measure_tests_and_peers(self, gpu_memory_mb: float) -> None:
        tasks = [
            (section, peer)
            for section in self.workloads
            if section in self.options.only and section != "study"
            for peer in (EAGER_PEERS if section == "validation" else ALL_PEERS)
        ]
        warm_up_deadline = min(time.monotonic() + WARM_UP_TIMEOUT * self.options.timeout, self.deadline)
        peers: dict[str, ChildProcess] = {}

        def wait_for_warm_up() -> None:
            wait_until(
                lambda: all(child.has_written("ready") or child.has_exited() for child in peers.values()),
                warm_up_deadline - time.monotonic(),
            )

        # Compilation takes longest, so it starts first. On a smaller GPU it would block the others, and starts last.
        is_large_gpu = gpu_memory_mb >= CONCURRENT_COMPILATION_MB
        compiled = [task for task in tasks if task[1] == COMPILED_PEER]
        eager = [task for task in tasks if task not in compiled]
        with ExitStack() as stack:
            tests = stack.enter_context(self._start_tests()) if TESTS in self.options.only else None
            for group in [compiled + eager] if is_large_gpu else [eager, compiled]:
                wait_for_warm_up()
                for section, peer in group:
                    try:
                        peers[f"{section}/{peer}"] = stack.enter_context(self._start_peer(section, peer, is_large_gpu))
                    except MeasurementError as error:
                        self.record(f"{section}/{peer}", lambda error=error: error.record)
            if tests:
                self.record(TESTS, partial(self._finish_tests, tests, warm_up_deadline))
            wait_for_warm_up()
            for name in [name for name, child in peers.items() if not child.has_written("ready")]:
                self.record(name, partial(self._terminate_peer, peers.pop(name)))
            if peers:  # the last one's workers are still prefetching
                wait_until(lambda: psutil.cpu_percent(0.5) < 10, timeout=8)
            for name, child in peers.items():
                self.record(name, partial(self._time_peer, child))

    def _start_tests(self) -> ChildProcess:
        directory = self.directory / TESTS
        command = [sys.executable, "-m", "pytest", "-m", "cuda", "-q", "--tb=short", "--dist", "worksteal"]
        command += ["--numprocesses", max(count_usable_cores() // 3, 1), "--junitxml", directory / "junit.xml"]
        return ChildProcess(
            command, directory, self.environment | {"OMP_NUM_THREADS": "1"}, cwd=BENCHMARKS_DIRECTORY.parent
        )

    def _finish_tests(self, tests: ChildProcess, deadline: float) -> Record:
        with tests:
            if not wait_until(tests.has_exited, deadline - time.monotonic()):
                raise MeasurementError("timeout", "timeout of the CUDA tests", tests.read_output_tail())
        counts = read_test_counts(tests.directory / "junit.xml") if tests.has_written("junit.xml") else {}
        try:
            tests.check_exit_status()
        except MeasurementError as error:
            return error.record | counts
        if self.options.device == "cuda" and not counts["passed"]:
            return {"status": "failed", "reason": "every CUDA test was skipped"} | counts
        return counts

    def _find_peer_python(self) -> Path:
        """Return the interpreter that can import the peers without network access. Nothing is installed."""
        options = self.options
        python = Path(sys.executable) if options.peer_path else options.peer_environment.absolute() / "bin/python"
        if options.skip_peers:
            raise MeasurementError("skipped", "--skip-peers")
        if not python.exists():
            raise MeasurementError("skipped", "no peers: give --peer-path or an existing --peer-environment")
        if not shutil.which("unshare"):
            raise MeasurementError("skipped", "`unshare`, which isolates the peers from the network, is missing")
        if error := subprocess.run(build_offline_command("true"), capture_output=True, text=True).stderr.strip():
            raise MeasurementError("skipped", f"cannot isolate the peers from the network: {error}")
        return python

    def _start_peer(self, section: str, peer: str, is_large_gpu: bool = False) -> ChildProcess:
        python, workload = self._find_peer_python(), self.workloads[section]
        self._check_deadline()
        # The peers write label caches of different formats into the data set, so each process has its own copy.
        directory = self.directory / section / peer
        ignored = shutil.ignore_patterns("annotations", "data.yaml")
        shutil.copytree(self._prepare_data(section), directory, symlinks=True, ignore=ignored, copy_function=os.link)
        write_data_yaml(directory)
        is_compiled = peer == COMPILED_PEER
        needs_lock = section != "train_640_batch_8" and not (is_compiled and is_large_gpu)
        task = vars(workload) | {
            "kind": {"validation": "validation", "study": "command"}.get(section, "steady_state"),
            "peer": peer,
            "compile": is_compiled,
            "device": self.options.device,
            "worker_count": count_usable_cores(),
            "timed_seconds": 3,
            "timed_epoch": workload.epochs - 1,
            "lock_path": str(self.directory / "warm-up.lock") if needs_lock else None,
        }
        environment = dict(self.one_gpu_environment)
        if self.options.peer_path:
            entries = [str(self.options.peer_path.absolute()), environment.get("PYTHONPATH")]
            environment["PYTHONPATH"] = os.pathsep.join(filter(None, entries))
        # Compilation has priority during the warm-up. A timed process has no competitor, so its priority is irrelevant.
        priority = [] if is_compiled or section == "study" else ["nice", "-n", "5"]
        command = build_offline_command(*priority, python, BENCHMARKS_DIRECTORY / "peer_gpu.py", json.dumps(task))
        return ChildProcess(command, directory, environment)

    def _terminate_peer(self, child: ChildProcess) -> Record:
        with child:
            child.check_exit_status()
            raise MeasurementError("timeout", "timeout during the warm-up", child.read_output_tail())

    def _time_peer(self, child: ChildProcess) -> Record:
        with child:
            self._check_deadline()
            child.send_line()
            self.wait_for(child, partial(child.has_written, "result.json"), PEER_TIMING_TIMEOUT)
        warm_up_seconds = (child.directory / "ready").stat().st_mtime - child.start_time
        return json.loads((child.directory / "result.json").read_bytes()) | {"warm_up_seconds": warm_up_seconds}

    def _measure_peer_command(self, peer: str) -> Record:
        with self._start_peer("study", peer) as child:
            seconds = self.wait_for(child, child.has_exited, RUN_TIMEOUT)
        return json.loads((child.directory / "result.json").read_bytes()) | {"seconds": seconds}

    def _start_skyablate(self, section: str, *arguments: str) -> ChildProcess:
        """Start a command whose store is `runs` in the child's directory. All share caches that begin empty."""
        self._check_deadline()
        directory = self.directory / section / OURS
        overrides = [*DATA_OVERRIDES, *self.workloads[section].build_overrides(), f"store={directory / 'runs'}"]
        overrides += ["device=cpu"] if self.options.device == "cpu" else []
        caches = {name: str(self.directory / "caches" / name.lower()) for name in CACHE_VARIABLES}
        command = [*OUR_COMMAND, *arguments, *overrides]
        return ChildProcess(command, directory, self.one_gpu_environment | caches, cwd=self._prepare_data(section))

    def _measure_skyablate_run(self, section: str) -> Record:
        workload = self.workloads[section]
        # The last epoch's validation is the final scoring, which does more work.
        timed_epoch = workload.epochs - 1 if section == "validation" else None
        with self._start_skyablate(section, "train", f"validations={workload.epochs if timed_epoch else 1}") as child:
            seconds = self.wait_for(child, child.has_exited, RUN_TIMEOUT)
        figures = read_run_metrics(child.directory / "runs", child.start_time, workload.images_per_epoch, timed_epoch)
        return figures | {"seconds": seconds}

    def _measure_skyablate_study(self) -> Record:
        workload = self.workloads["study"]
        with self._start_skyablate("study", "study", "lsa_ablation", "seeds=1", "validations=1") as child:
            intervals = TrainingIntervals(child.directory / "runs", workload.epochs)

            def update_intervals() -> bool:
                intervals.update()
                return False

            seconds = self.wait_for(child, update_intervals, STUDY_TIMEOUT)
        intervals.update()
        results = [json.loads(path.read_bytes()) for path in intervals.store.glob("*/result.json")]
        if len(results) != STUDY_ROW_COUNT:
            reason = f"{len(results)} runs finished; expected {STUDY_ROW_COUNT}"
            raise MeasurementError("failed", reason, child.read_output_tail())
        modes = [(result.get("train_step") or {}).get("mode") for result in results]
        overlap = summarize_overlap(list(intervals.by_run.values()), workload.epochs * workload.images_per_epoch)
        return {"seconds": seconds, "cuda_graph_run_count": modes.count("cuda_graph")} | overlap
