"""HIT-UAV (Suo et al., Scientific Data 10, 227, 2023): thermal images in Pascal VOC's layout."""

from pathlib import Path

from skyablate.data.readers import voc
from skyablate.data.readers.listing import DEFAULT_SPLIT_BY, DEFAULT_VAL_FRACTION
from skyablate.errors import SkyablateError
from skyablate.records import Split


def read(
    split: str,
    root: str,
    val_share: float = DEFAULT_VAL_FRACTION,
    split_seed: int = 0,
    split_by: str = DEFAULT_SPLIT_BY,
) -> Split:
    """Read `split` from `root`, which contains Annotations, ImageSets and JPEGImages, directly or in `normal_xml`."""
    directory = Path(root).expanduser()
    if not directory.is_dir():
        raise SkyablateError(
            f"There is no directory {directory}. Set data.root to HIT-UAV's directory, "
            "or run: skyablate data download hit_uav"
        )
    return voc.read(split, str(find_voc_root(directory)), voc.HIT_UAV_CLASSES, val_share, split_seed, split_by)


def find_voc_root(directory: Path) -> Path:
    """Select axis-aligned XML among the official archive's four copies (XML or JSON, axis-aligned or rotated)."""
    return directory / "normal_xml" if (directory / "normal_xml").is_dir() else directory
