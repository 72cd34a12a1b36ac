"""Plot mAP50 against training time for `sky_n` and for the `yolov5` package's YOLOv5n, fine-tuned from COCO weights.

Each `sky_n` point is a finished run of that duration, which is kept in `--store` and reused. The peer's points are the
epochs of one run, scored by the peer. Both times exclude validation.
"""

import argparse
import json
import statistics
import sys
import tempfile
from pathlib import Path

from peer import SKYABLATE, YOLOV5, build_argument_parser, run_peer, time_command, write_data

from skyablate.config.composer import Composer
from skyablate.config.overrides import normalize_override
from skyablate.report.plots.style import TEXT_COLOR, add_legend, create_figure, get_series_style, use_report_style
from skyablate.runs.job import JobFactory

Curve = list[tuple[float, list[float]]]  # minutes, and each seed's mAP50 in %


def measure_peer_curve(options: argparse.Namespace) -> Curve:
    with tempfile.TemporaryDirectory() as temporary_path:
        directory = Path(temporary_path)
        write_data(options, directory, sys.maxsize, sys.maxsize)
        run_peer(options, directory, "peer_time_curve.py", options.weights.absolute(), options.epochs)
        return [(minutes, [100 * score]) for minutes, score in json.loads((directory / "peer_curve.json").read_text())]


def train_and_score(options: argparse.Namespace, minutes: float) -> list[float]:
    overrides = ["model=sky_n", f"minutes={minutes}", "validations=1", "data=visdrone"]
    overrides += [f"data.root={options.root}", f"store={options.store}"]
    time_command([SKYABLATE, "train", "-m", *overrides, f"seed=range({options.seeds})"], Path())
    seed_settings = (
        Composer().compose_settings([*map(normalize_override, overrides), f"seed={seed}"])
        for seed in range(options.seeds)
    )
    return [100 * JobFactory()("", "", settings).run.read_result()["map50"] for settings in seed_settings]


def plot_curves(curves: dict[str, Curve], output_path: Path) -> None:
    with use_report_style():
        figure, axes = create_figure("Minutes of training", "mAP50 (%)")
        for curve, style in zip(
            curves.values(), [get_series_style(0), {"color": TEXT_COLOR, "marker": "o"}], strict=True
        ):
            axes.plot([minutes for minutes, _ in curve], [statistics.mean(scores) for _, scores in curve], **style)
        axes.set(xlim=(0, None), ylim=(0, None))
        add_legend(figure, dict(zip(curves, axes.lines, strict=True)))
        figure.savefig(output_path, dpi=160)


def main() -> None:
    parser = build_argument_parser(__doc__)
    parser.add_argument("--weights", type=Path, required=True, help="upstream's yolov5n.pt")
    parser.add_argument("--minutes", type=float, nargs="+", default=[0.25, 1, 10])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--epochs", type=int, default=5, help="the peer's number of epochs")
    parser.add_argument("--store", type=Path, default=Path("runs/time-curve"))
    options = parser.parse_args()
    if not options.root:
        parser.error("--root, VisDrone's root directory, is required")
    options.store.mkdir(parents=True, exist_ok=True)

    curves = {
        "sky_n": [(minutes, train_and_score(options, minutes)) for minutes in options.minutes],
        f"YOLOv5n from COCO weights, {YOLOV5}": measure_peer_curve(options),
    }
    for name, curve in curves.items():
        print(name)
        for minutes, scores in curve:
            deviation = f" ± {statistics.stdev(scores):.1f} over {len(scores)} seeds" if len(scores) > 1 else ""
            print(f"  {minutes:5.2f} min  mAP50 {statistics.mean(scores):4.1f}{deviation}")
    plot_curves(curves, options.store / "time-curve.png")
    print(f"Wrote the plot to {options.store / 'time-curve.png'}")


if __name__ == "__main__":
    main()
