"""Track and count the vehicles in a drone video.

    python count_vehicles.py RUN flight.mp4 --classes car van truck bus

The tracker is BoT-SORT (Aharon et al., 2022) from the package `trackers`. It compensates for the camera's motion, so
the drone need not hover. docs/python.md explains how to install it.
"""

import argparse
from collections import Counter, defaultdict

import cv2
from trackers import BIoU, BoTSORTTracker

import skyablate
from skyablate.errors import SkyablateError

VEHICLE_CLASSES = ["car", "van", "truck", "bus"]
MIN_CONFIDENCE = 0.1  # a box above this score can continue a track
TRACK_CONFIDENCE = 0.4  # a box above this score can start a track
MIN_TRACK_FRAMES = 5  # a shorter track is a false detection


def count_vehicles(results):
    """Return the number of tracks of each class in `results`, the results of one video's frames."""
    # A small vehicle can move by its own length between frames, so boxes are enlarged before they are matched.
    tracker = BoTSORTTracker(
        track_activation_threshold=TRACK_CONFIDENCE, high_conf_det_threshold=TRACK_CONFIDENCE, iou=BIoU(0.5)
    )
    votes_by_track = defaultdict(Counter)
    for result in results:
        # A vehicle can have two boxes of different classes, such as car and van.
        detections = result.to_supervision().with_nms(0.6, class_agnostic=True)
        tracked = tracker.update(detections, frame=cv2.cvtColor(result.image, cv2.COLOR_RGB2BGR))
        for track_id, name in zip(tracked.tracker_id, tracked.data.get("class_name", ()), strict=True):
            if track_id >= 0:
                votes_by_track[track_id][str(name)] += 1
    return Counter(votes.most_common(1)[0][0] for votes in votes_by_track.values() if votes.total() >= MIN_TRACK_FRAMES)


def main():
    parser = argparse.ArgumentParser(description="Track and count the vehicles in a drone video.")
    parser.add_argument("run", help="a run, an export or a .pt file")
    parser.add_argument("video")
    parser.add_argument("--classes", nargs="+", help=f"default: those of {VEHICLE_CLASSES} that the model has")
    arguments = parser.parse_args()
    try:
        model = skyablate.load(arguments.run, confidence=MIN_CONFIDENCE)
        classes = arguments.classes or [name for name in model.classes if name.lower() in VEHICLE_CLASSES]
        counts = count_vehicles(model.predict(arguments.video, classes=classes or VEHICLE_CLASSES))
    except SkyablateError as error:
        parser.exit(2, f"error: {error}\n")
    for name, count in [*counts.most_common(), ("total", counts.total())]:
        print(f"{name}: {count}")


if __name__ == "__main__":
    main()
