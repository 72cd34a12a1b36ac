"""Run by `loader.py` in the peer's environment: time passes through upstream's training loader."""

import sys
import time
from importlib.resources import files
from pathlib import Path

import peer_setup  # noqa: F401
import yaml
from yolov5.utils.dataloaders import create_dataloader

resolution, pass_count = map(int, sys.argv[1:])
hyperparameters = yaml.safe_load(files("yolov5").joinpath("data/hyps/hyp.scratch-low.yaml").read_text())
loader, _ = create_dataloader(
    "train/images", resolution, 8, 32, hyp=hyperparameters, augment=True, cache="ram", workers=0
)
seconds = []
for _ in range(pass_count):
    start_time = time.perf_counter()
    for _ in loader:
        pass
    seconds.append(time.perf_counter() - start_time)
Path("peer_seconds.txt").write_text(str(min(seconds)))
