"""Measure each command's startup time, as the faster of two calls on a tiny demo run."""

import argparse
import tempfile
from pathlib import Path

from peer import SKYABLATE, time_command, write_data

from skyablate.runs.store import list_runs

TINY_RUN_OVERRIDES = ["data.scenes.train=8", "data.scenes.val=4", "epochs=1", "wandb.mode=offline"]


def main() -> None:
    with tempfile.TemporaryDirectory() as temporary_path:
        directory = Path(temporary_path)
        write_data(argparse.Namespace(root=None), directory / "set", train_count=4, val_count=1)
        (directory / "none").mkdir()
        (image_path,) = (directory / "set/val/images").iterdir()
        (directory / "none" / f"{image_path.stem}.txt").touch()
        time_command([SKYABLATE, "train", *TINY_RUN_OVERRIDES], directory)
        (run,) = list_runs(directory / "runs")
        commands = {
            "--help": ["--help"],
            "runs": ["runs"],
            "score": ["score", "set", "none"],
            "train, already finished": ["train", *TINY_RUN_OVERRIDES],
            "report": ["report"],
            "cost": ["cost", "model=yolov5n"],
            "eval": ["eval", run.id],
            "predict": ["predict", run.id, image_path, "--out", "predicted{}"],
            "data check": ["data", "check", "set/data.yaml"],
            "train, one step": ["train", *TINY_RUN_OVERRIDES, "seed=1{}"],
        }
        for name, arguments in commands.items():
            repeats = [[SKYABLATE, *(str(argument).format(index) for argument in arguments)] for index in range(2)]
            print(f"{name:26}{min(time_command(command, directory) for command in repeats):6.2f} s", flush=True)


if __name__ == "__main__":
    main()
