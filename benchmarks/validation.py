"""Compare the time to evaluate one YOLOv5n checkpoint on 98 images with that of the `yolov5` package's `val`.

The checkpoint is untrained, so thousands of candidates per image pass the confidence threshold and reach NMS.
`--weights` adds a YOLOv5 checkpoint trained on VisDrone's classes. Both sides start without caches and use float32.
"""

import json
import os
import shutil
import tempfile
from pathlib import Path

from measuring import time_evaluation
from peer import SKYABLATE, YOLOV5, build_argument_parser, get_data_name, run_peer, time_command, write_data

from skyablate.utils.processes import call_isolated
from skyablate.utils.progress import Reporter


def time_skyablate(weights: Path, directory: Path) -> tuple[float, float, float]:
    """Return the seconds after the imports, the seconds of the whole command, and mAP50."""
    overrides, cache_directory = ["data=visdrone", f"data.root={directory}"], directory / "cache"
    os.environ["SKYABLATE_CACHE"] = str(cache_directory)
    seconds, map50 = call_isolated(time_evaluation, weights, overrides, reporter=Reporter())
    shutil.rmtree(cache_directory)
    our_total = time_command([SKYABLATE, "eval", weights, *overrides], directory)
    shutil.rmtree(cache_directory)
    return seconds, our_total, map50


def main() -> None:
    parser = build_argument_parser(__doc__)
    parser.add_argument("--weights", type=Path)
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as temporary_path:
        directory = Path(temporary_path)
        image_count = write_data(options, directory, train_count=1, val_count=98)["val"]
        run_peer(options, directory, "peer_checkpoint.py", "yolov5n", "score", "untrained.pt")
        print(f"Scoring {image_count} images of {get_data_name(options)} at 640 px. Each side computes its mAP50.")
        print(f"{'':18}{'after imports, s':>18}{'ratio':>8}{'total, s':>10}{'ratio':>8}{'mAP50':>8}")
        for weights in filter(None, [directory / "untrained.pt", options.weights and options.weights.absolute()]):
            (directory / "val/labels.cache").unlink(missing_ok=True)
            peer_total = run_peer(options, directory, "peer_validation.py", weights)
            peer_result = json.loads((directory / "peer.json").read_text())
            seconds, our_total, map50 = time_skyablate(weights, directory)
            print(f"{weights.name}; the peer's NMS takes {peer_result['nms_ms']:.0f} ms per image")
            peer_seconds, peer_map50 = peer_result["seconds"], peer_result["map50"]
            print(f"  {YOLOV5:16}{peer_seconds:18.1f}{'':8}{peer_total:10.1f}{'':8}{peer_map50:8.4f}")
            print(
                f"  {'skyablate':16}{seconds:18.1f}{peer_seconds / seconds:7.2f}x"
                f"{our_total:10.1f}{peer_total / our_total:7.2f}x{map50:8.4f}"
            )


if __name__ == "__main__":
    main()
