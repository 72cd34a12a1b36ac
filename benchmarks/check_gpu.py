"""Run the CUDA tests and the GPU benchmarks of YOLOv5s, without network access, and print one JSON document.

The exit status is 1 if a CUDA test fails or one of our commands fails or times out. A missed target does not change it.
"""

import argparse
import json
import platform
import signal
import sys
import tempfile
import time
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import psutil
from gpu_measurements import CPU_WORKLOADS, GPU_WORKLOADS, TESTS, Benchmark
from gpu_targets import evaluate_targets
from peer import build_argument_parser, get_data_name, install_peers

from skyablate.errors import SkyablateError
from skyablate.utils.files import write_text
from skyablate.utils.processes import count_usable_cores

SECTIONS = (TESTS, *GPU_WORKLOADS, "start_up")
# Reserved for killing the last process and deleting the temporary files.
CLEAN_UP_SECONDS = 10


def parse_arguments(arguments: list[str] | None) -> argparse.Namespace:
    parser = build_argument_parser(__doc__)
    parser.add_argument("--peer-path", type=Path, help="a directory from which this interpreter imports the peers")
    parser.add_argument("--install-peers", action="store_true", help="install the peers first, from the network")
    parser.add_argument("--skip-peers", action="store_true")
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=SECTIONS, help="the sections to run")
    parser.add_argument("--output", type=Path, help="a file that receives the document after each measurement")
    parser.add_argument("--timeout", type=float, default=480, help="seconds for the whole command")
    parser.add_argument("--study-epochs", type=int, help="more epochs reduce the weight of start-up in the study")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu uses tiny sizes, as a self-test")
    options = parser.parse_args(arguments)
    for flag, path in {"--root": options.root, "--peer-path": options.peer_path}.items():
        if path and not Path(path).is_dir():
            parser.error(f"{flag} {path} is not a directory")
    if options.study_epochs is not None and options.study_epochs < 1:
        parser.error(f"--study-epochs must be at least 1, not {options.study_epochs}")
    return options


def describe_machine(device: str) -> dict[str, Any]:
    """Return the document's `hardware` and `versions`. Exit if `device` is "cuda" and there is no GPU."""
    import torch

    hardware = {"gpu": None, "gpu_memory_mb": 0, "core_count": count_usable_cores()}
    hardware["host_memory_mb"] = psutil.virtual_memory().total // 10**6
    if device == "cuda":
        if not torch.cuda.is_available():
            sys.exit("error: torch finds no GPU. --device cpu tests the benchmark itself at tiny sizes.")
        properties = torch.cuda.get_device_properties(0)
        hardware |= {"gpu": properties.name, "gpu_memory_mb": properties.total_memory // 10**6}
    versions = {"python": platform.python_version(), "torch": str(torch.__version__), "cuda": torch.version.cuda}
    versions |= {name: version(name) for name in ("skyablate", "pytorch-lightning")}
    return {"hardware": hardware, "versions": versions}


def round_floats(value: Any) -> Any:
    """Round every float in a JSON value to five significant digits."""
    return json.loads(json.dumps(value), parse_float=lambda text: float(f"{float(text):.5g}"))


def main(arguments: list[str] | None = None) -> int:
    start_time = time.monotonic()
    options = parse_arguments(arguments)
    machine = describe_machine(options.device)
    if options.install_peers:
        install_peers(options.peer_environment.absolute())
        start_time = time.monotonic()
    workloads = dict(GPU_WORKLOADS if options.device == "cuda" else CPU_WORKLOADS)
    if options.study_epochs:
        workloads["study"] = replace(workloads["study"], epochs=options.study_epochs)

    def write_document(is_complete: bool = False) -> str:
        """Return the document so far, and write it to `--output`."""
        measurements = dict(benchmark.measurements)
        document = {
            "complete": is_complete,
            "seconds": time.monotonic() - start_time,
            **machine,
            "data": {"source": get_data_name(options), "boxes_per_image": benchmark.boxes_per_image},
            "workloads": {name: vars(workload) for name, workload in workloads.items()},
            "tests": measurements.pop(TESTS, None),
            "measurements": measurements,
            "targets": evaluate_targets(measurements),
        }
        text = json.dumps(round_floats(document), indent=1)
        if options.output:
            write_text(options.output, text + "\n")
        return text

    def report_progress(name: str) -> None:
        record = {key: value for key, value in benchmark.measurements[name].items() if key != "output_tail"}
        print(f"{time.monotonic() - start_time:4.0f} s {name} {json.dumps(round_floats(record))}", file=sys.stderr)
        write_document()

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
        deadline = start_time + options.timeout - CLEAN_UP_SECONDS
        benchmark = Benchmark(options, workloads, Path(directory), deadline, report_progress)
        write_document()  # an unwritable `--output` fails before any measurement
        print(f"Running {', '.join(options.only)} within {options.timeout:.0f} s.", file=sys.stderr)
        benchmark.run(machine["hardware"]["gpu_memory_mb"])
        print(write_document(is_complete=True), flush=True)
    return int(benchmark.has_skyablate_failed())


if __name__ == "__main__":
    # The children have their own process groups, and are killed as the stack unwinds.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        sys.exit(main())
    except (SkyablateError, OSError) as error:
        sys.exit(f"error: {error}")
