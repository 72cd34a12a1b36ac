"""Keep the images of `report --image` in the report's `images.txt`, so that every later build draws them too."""

from collections.abc import Sequence
from pathlib import Path

from skyablate.data.readers.text import read_lines
from skyablate.errors import SkyablateError
from skyablate.report.builder import get_report_directory
from skyablate.runs.store import require_writable
from skyablate.studies.manifest import Manifest
from skyablate.studies.named_images import resolve_named_images
from skyablate.studies.study import MAX_IMAGE_COUNT
from skyablate.utils.files import write_text


def store_requested_images(store: Path, manifests: Sequence[Manifest], names: Sequence[str]) -> None:
    """Add each of `names` to the list of every manifest whose scored split has that image."""
    for manifest, new_names in zip(manifests, resolve_named_images(store, manifests, names), strict=True):
        path = _get_list_path(store, manifest)
        stored_names = _read_names(path)
        if (all_names := list(dict.fromkeys([*stored_names, *new_names]))) == stored_names:
            continue
        if len(all_names) > MAX_IMAGE_COUNT:
            raise SkyablateError(
                f"--image: the report would have {len(all_names):,} requested images; the limit is "
                f"{MAX_IMAGE_COUNT}. Delete lines from {path}."
            )
        require_writable(path.parent)
        write_text(path, "".join(f"{name}\n" for name in all_names))


def add_requested_images(store: Path, manifest: Manifest) -> Manifest:
    """Return `manifest` with the images of its report's list added to `study.images`."""
    images = [*manifest.study.images, *_read_names(_get_list_path(store, manifest))]
    return manifest.model_copy(update={"study": manifest.study.model_copy(update={"images": images})})


def _get_list_path(store: Path, manifest: Manifest) -> Path:
    return get_report_directory(store, manifest).path / "images.txt"


def _read_names(path: Path) -> list[str]:
    return list(dict.fromkeys(read_lines(path).values())) if path.is_file() else []
