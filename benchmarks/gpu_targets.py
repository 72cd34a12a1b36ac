"""The GPU speed targets, and their evaluation from the measurements of `check_gpu.py`.

A measurement is a dict with a `status`, and either its figures or a `reason`. It is named "SECTION/SIDE".
"""

from typing import Any

Record = dict[str, Any]

OURS = "skyablate"
EAGER_PEERS = ("yolov5", "ultralytics")
COMPILED_PEER = "ultralytics_compiled"
ALL_PEERS = (*EAGER_PEERS, COMPILED_PEER)
MIN_TRAINING_RATIOS = {"train_640_batch_8": 4, "train_640_batch_64": 2, "train_1504_batch_8": 2}
MEMORY_SECTIONS = ("train_640_batch_64", "train_1504_batch_8")
STUDY_ROW_COUNT = 9
# Two runs serve two sections each: the first run has empty caches, and the second has what the first left.
COLD_RUN, WARM_RUN = f"validation/{OURS}", f"train_640_batch_8/{OURS}"


def evaluate_targets(measurements: dict[str, Record]) -> dict[str, Record]:
    """Return each target's figures and verdict. `met` is None, with a `reason`, if the figures do not decide it."""
    targets = {}
    for section, min_ratio in MIN_TRAINING_RATIOS.items():
        targets[section] = _compare_speed(measurements, section, "images_per_s", ALL_PEERS, min_ratio)
        if section in MEMORY_SECTIONS:
            targets[f"{section}_memory"] = _compare_memory(measurements, section, targets[section])
        targets[f"{section}_data_wait"] = _check_limit(measurements, f"{section}/{OURS}", "data_wait_share", 0.05)
    targets["study"] = _compare_speed(measurements, "study", "seconds", EAGER_PEERS, 8, STUDY_ROW_COUNT)
    targets["study"]["note"] = f"Each peer's figure is {STUDY_ROW_COUNT} times one measured command."
    targets["start_up_cold"] = _check_limit(measurements, COLD_RUN, "first_step_seconds", 60)
    targets["start_up_warm"] = _check_limit(measurements, WARM_RUN, "first_step_seconds", 10)
    if measurements.get(COLD_RUN, {}).get("status") != "ok":
        targets["start_up_warm"] |= {"ours": None, "met": None, "reason": f"{COLD_RUN} did not fill the caches"}
    targets["validation"] = _compare_speed(measurements, "validation", "val_seconds", EAGER_PEERS, 4)
    return targets


def _get_measurement(measurements: dict[str, Record], name: str, key: str) -> float | None:
    return measurements.get(name, {}).get(key)


def _describe_missing_measurement(measurements: dict[str, Record], names: list[str], key: str) -> Record:
    """Return {"reason": ...} for those of `names` that lack the figure `key`, or {} if none does."""
    reasons = [
        f"{name}: {measurements.get(name, {'reason': 'not run'}).get('reason', f'no {key} reported')}"
        for name in names
        if _get_measurement(measurements, name, key) is None
    ]
    return {"reason": "; ".join(reasons)} if reasons else {}


def _check_limit(measurements: dict[str, Record], name: str, key: str, limit: float) -> Record:
    ours = _get_measurement(measurements, name, key)
    target = {"figure": key, "ours": ours, "target": f"ours < {limit}", "met": None if ours is None else ours < limit}
    return target | _describe_missing_measurement(measurements, [name], key)


def _compare_speed(
    measurements: dict[str, Record], section: str, key: str, peers: tuple, min_ratio: float, peer_factor: int = 1
) -> Record:
    ours = _get_measurement(measurements, f"{section}/{OURS}", key)
    figures = {peer: _get_measurement(measurements, f"{section}/{peer}", key) for peer in peers}
    measured = {peer: figure * peer_factor for peer, figure in figures.items() if figure is not None}
    is_rate = key.endswith("_per_s")
    faster_peer = (max if is_rate else min)(measured, key=measured.get, default=None)
    ratio = met = None
    if ours is not None and faster_peer:
        ratio = ours / measured[faster_peer] if is_rate else measured[faster_peer] / ours
        # A missing peer may be the faster one, so the others can only show that the target is missed.
        if ratio < min_ratio or len(measured) == len(peers):
            met = ratio >= min_ratio
    target = {"figure": key, "ours": ours, "peers": figures | measured, "faster_peer": faster_peer, "ratio": ratio}
    target |= {"target": f"ratio >= {min_ratio}", "met": met}
    return target | _describe_missing_measurement(measurements, [f"{section}/{side}" for side in (OURS, *peers)], key)


def _compare_memory(measurements: dict[str, Record], section: str, speed: Record) -> Record:
    """Compare our peak GPU memory with that of the peer that `speed` names as the faster."""
    key, faster_peer = "peak_gpu_memory_mb", speed["faster_peer"]
    ours = _get_measurement(measurements, f"{section}/{OURS}", key)
    figures = {peer: _get_measurement(measurements, f"{section}/{peer}", key) for peer in ALL_PEERS}
    ratio = ours / figures[faster_peer] if ours and figures.get(faster_peer) else None
    missing = _describe_missing_measurement(measurements, [f"{section}/{side}" for side in (OURS, *ALL_PEERS)], key)
    target = {"figure": key, "ours": ours, "peers": figures, "faster_peer": faster_peer, "ratio": ratio}
    return target | {"target": "ratio <= 1", "met": None if missing else ratio <= 1} | missing
