"""Download, extract and verify the public datasets. Only `skyablate data download` calls this module."""

import hashlib
import os
import re
import shutil
import stat
import zlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from http import HTTPStatus
from http.client import HTTPException
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import Request, urlopen
from zipfile import ZIP_DEFLATED, ZIP_STORED, BadZipFile, ZipFile, ZipInfo

from filelock import FileLock

from skyablate.data.readers import hit_uav, visdrone
from skyablate.errors import SkyablateError
from skyablate.records import Split
from skyablate.utils.files import attribute_errors_to, get_cache_directory
from skyablate.utils.progress import Reporter

MAX_DOWNLOAD_BYTES = 5_000_000_000
MAX_ATTEMPTS = 5
TIMEOUT_SECONDS = 30
MAX_EXTRACTED_FILES = 200_000
MAX_EXTRACTED_BYTES = 10_000_000_000
MAX_COMPRESSION_RATIO = 100  # the ratio is about 1 for photographs and 10 for labels
_CHUNK_BYTES = 1 << 20
_WORK_DIRECTORY = ".downloading"  # holds partial downloads, and exists until the last archive is extracted


class DownloadError(Exception):
    """The server did not deliver the file. The message is the reason."""


class InvalidArchiveError(SkyablateError):
    """The zip file is corrupt, unsafe or does not have the expected content."""


@dataclass(frozen=True)
class Archive:
    filename: str
    directory: str  # the directory to extract, which keeps this name in the dataset root
    image_counts: Mapping[str, int]  # by split; verified instead of a checksum, which the authors do not publish


@dataclass(frozen=True)
class DatasetSource:
    license_notice: str
    base_url: str
    archives: tuple[Archive, ...]
    read_split: Callable[[str, str], Split]


SOURCES = {
    "visdrone": DatasetSource(
        "VisDrone2019-DET is by the AISKYEYE team, Tianjin University (https://github.com/VisDrone/VisDrone-Dataset). "
        "License: CC BY-NC-SA 3.0 (attribution, non-commercial use only, share alike). "
        "The archives, 2.3 GB, are Ultralytics' copies.",
        "https://github.com/ultralytics/assets/releases/download/v0.0.0",
        tuple(
            Archive(f"VisDrone2019-DET-{name}.zip", f"VisDrone2019-DET-{name}", {split: count})
            for split, name, count in (("val", "val", 548), ("test", "test-dev", 1610), ("train", "train", 6471))
        ),
        visdrone.read,
    ),
    "hit_uav": DatasetSource(
        "HIT-UAV is by Suo et al., Scientific Data 10, 227 (2023) "
        "(https://github.com/suojiashun/HIT-UAV-Infrared-Thermal-Dataset). License: CC BY 4.0 (attribution).",
        "https://github.com/suojiashun/HIT-UAV-Infrared-Thermal-Dataset/releases/download/v1.2.1",
        (Archive("HIT-UAV.zip", "normal_xml", {"train": 2029, "val": 290, "test": 579}),),
        hit_uav.read,
    ),
}


def is_dataset_absent(source: DatasetSource, root: Path) -> bool:
    """Return whether `root` has no data or only an unfinished download. A user's subset counts as present."""
    if not root.is_dir() or (root / _WORK_DIRECTORY).is_dir():
        return True
    filenames = {archive.filename for archive in source.archives}
    return all(entry.name in filenames or entry.name.startswith(".") for entry in root.iterdir())


def install_dataset(source: DatasetSource, root: Path, mirror: str | None, reporter: Reporter) -> dict[str, int]:
    """Download and extract the archives that `root` lacks, and return the image counts by split.

    A zip file in `root` is used instead of a download. A directory gets its final name only after verification.
    """
    if mirror and not mirror.startswith(("http://", "https://")):
        raise SkyablateError(f"The mirror '{mirror}' must start with http:// or https://. Put local zips in {root}.")
    base_url, work_directory = (mirror or source.base_url).rstrip("/"), root / _WORK_DIRECTORY
    lock_path = (
        get_cache_directory() / "downloads" / f"{hashlib.sha256(os.fsencode(root.resolve())).hexdigest()[:20]}.lock"
    )
    lock_path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(lock_path):
        missing = [archive for archive in source.archives if not _is_installed(source, archive, root)]
        for archive in source.archives:
            if archive not in missing and (mismatch := _find_count_mismatch(source, archive, root)):
                raise SkyablateError(f"{root} {mismatch}. Move those files, or pass another --root.")
        is_resumed = work_directory.exists()
        for index, archive in enumerate(missing):
            work_directory.mkdir(parents=True, exist_ok=True)
            try:
                _install_archive(source, archive, root, base_url, reporter)
            except DownloadError as error:
                # Otherwise files that the user extracts into `root` would count as an unfinished download.
                if not (is_resumed or index or any(work_directory.iterdir())):
                    work_directory.rmdir()
                filenames = [remaining.filename for remaining in missing[index:]]
                urls = "".join(f"\n  {base_url}/{name}" for name in filenames if not (root / name).is_file())
                raise SkyablateError(
                    f"Cannot download {archive.filename}: {error}. Repeat the command to resume. Without a network, "
                    f"download these files elsewhere, put them in {root} unextracted, and repeat the command:{urls}"
                ) from None
        shutil.rmtree(work_directory, ignore_errors=True)
    return {split: count for archive in source.archives for split, count in archive.image_counts.items()}


def _is_installed(source: DatasetSource, archive: Archive, root: Path) -> bool:
    """Accept any directory name that the reader accepts, because a second copy would make the split ambiguous."""
    with suppress(SkyablateError):
        first_split = next(iter(archive.image_counts))
        return (root / archive.directory).exists() or bool(source.read_split(first_split, str(root)))
    return False


def _install_archive(source: DatasetSource, archive: Archive, root: Path, base_url: str, reporter: Reporter) -> None:
    download_path, staging_directory = root / _WORK_DIRECTORY / archive.filename, root / _WORK_DIRECTORY / "unpacked"
    zip_path = root / archive.filename if (root / archive.filename).is_file() else download_path
    if zip_path == download_path:
        _download_file(f"{base_url}/{archive.filename}", download_path, reporter)
    shutil.rmtree(staging_directory, ignore_errors=True)
    try:
        with attribute_errors_to(root, staging_directory):
            _extract_directory(zip_path, archive.directory, staging_directory / archive.directory, reporter)
        if mismatch := _find_count_mismatch(source, archive, staging_directory):
            raise InvalidArchiveError(f"{zip_path} {mismatch}.")
        (staging_directory / archive.directory).rename(root / archive.directory)
    except InvalidArchiveError as error:
        _delete_download(download_path)
        hint = "It was deleted; repeat the command." if zip_path == download_path else "Download it again."
        raise SkyablateError(f"{error} {hint}") from None
    finally:
        shutil.rmtree(staging_directory, ignore_errors=True)
    _delete_download(download_path)


def _find_count_mismatch(source: DatasetSource, archive: Archive, root: Path) -> str | None:
    """Describe the first split whose image count differs. Reading the splits also validates every label file."""
    for split, expected_count in archive.image_counts.items():
        try:
            image_count = len(source.read_split(split, str(root)).records)
        except SkyablateError as error:
            return f"cannot be read: {str(error).rstrip('.')}"
        if image_count != expected_count:
            return f"has {image_count:,} {split} images; expected {expected_count:,}"
    return None


def _download_file(url: str, path: Path, reporter: Reporter) -> None:
    """Download `url` to `path`, resuming a partial file. Retry if the connection drops after some progress."""
    for attempt in range(1, MAX_ATTEMPTS + 1):
        initial_size = _get_file_size(path)
        try:
            return _resume_download(url, path, reporter)
        except HTTPError as error:
            if error.code != HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE or not initial_size:
                raise DownloadError(f"the server returned {error.code} {error.reason}") from None
            if error.headers.get("Content-Range") == f"bytes */{initial_size}":
                return None
            _delete_download(path)
        except (OSError, HTTPException) as error:
            if getattr(error, "filename", None):  # a disk error, not a network error
                raise
            if _get_file_size(path) == initial_size or attempt == MAX_ATTEMPTS:
                raise DownloadError(str(getattr(error, "reason", error))) from None
    raise DownloadError(f"the file is incomplete after {MAX_ATTEMPTS} attempts")


def _resume_download(url: str, path: Path, reporter: Reporter) -> None:
    size, version_path = _get_file_size(path), Path(f"{path}.version")
    headers = {"Range": f"bytes={size}-"} if size else {}
    if size and version_path.is_file() and (version := version_path.read_text(encoding="utf-8")):
        headers["If-Range"] = version  # the server sends the whole file if it has changed
    with urlopen(Request(url, headers=headers), timeout=TIMEOUT_SECONDS) as response:
        if response.status != HTTPStatus.PARTIAL_CONTENT:
            size = 0
        elif not re.match(rf"bytes {size}-", response.headers.get("Content-Range", "")):
            _delete_download(path)
            raise HTTPException("the server's Content-Range differs from the requested range")
        total_size = 0 if response.length is None else size + response.length
        version_path.write_text(response.headers.get("ETag") or response.headers.get("Last-Modified", ""), "utf-8")
        stage = f"Downloading {url.rpartition('/')[2]}"
        with path.open("ab" if size else "wb") as file:
            while max(size, total_size) <= MAX_DOWNLOAD_BYTES and (chunk := response.read1(_CHUNK_BYTES)):
                try:
                    size += file.write(chunk)
                    file.flush()
                except OSError as error:  # a write error has no filename
                    raise OSError(error.errno, error.strerror, str(path)) from error
                reporter.report_progress(stage, size, total_size or size, f"{size / 1e6:,.0f} MB")
    if max(size, total_size) > MAX_DOWNLOAD_BYTES:
        _delete_download(path)
        raise SkyablateError(f"{url} is larger than {MAX_DOWNLOAD_BYTES / 1e9:g} GB, so it is not the dataset.")
    if size < total_size:
        raise HTTPException(f"the connection was lost after {size / 1e6:,.0f} of {total_size / 1e6:,.0f} MB")


def _get_file_size(path: Path) -> int:
    return path.stat().st_size if path.is_file() else 0


def _delete_download(path: Path) -> None:
    path.unlink(missing_ok=True)
    Path(f"{path}.version").unlink(missing_ok=True)


def _extract_directory(zip_path: Path, directory: str, output_directory: Path, reporter: Reporter) -> None:
    """Extract the members under `directory` of an untrusted zip file. All are validated before any is written."""
    try:
        with ZipFile(zip_path) as zip_file:
            _validate_members(zip_path, zip_file.infolist())
            if not (members := _select_members(directory, zip_file.infolist())):
                raise InvalidArchiveError(f"{zip_path} does not contain {directory}.")
            required_bytes = sum(member.file_size for member in members.values())
            if required_bytes > (free_bytes := shutil.disk_usage(zip_path.parent).free):
                raise SkyablateError(
                    f"Extracting {zip_path} needs {required_bytes / 1e9:.1f} GB; {free_bytes / 1e9:.1f} GB are free."
                )
            for file_count, (name, member) in enumerate(members.items(), 1):
                (output_directory / name).parent.mkdir(parents=True, exist_ok=True)
                # zipfile stops at the declared size, and then checks the member's CRC.
                with zip_file.open(member) as content, (output_directory / name).open("wb") as file:
                    shutil.copyfileobj(content, file)
                reporter.report_progress(f"Extracting {directory}", file_count, len(members))
    except (BadZipFile, EOFError, zlib.error) as error:
        raise InvalidArchiveError(f"{zip_path} is corrupt or is not a zip file ({error}).") from None


def _validate_members(zip_path: Path, members: list[ZipInfo]) -> None:
    for member in members:
        parts, prefix = re.split(r"[/\\]", member.filename), f"{zip_path} contains {member.filename!r}"
        if ".." in parts or not parts[0] or ":" in parts[0] or stat.S_ISLNK(member.external_attr >> 16):
            raise InvalidArchiveError(f"{prefix}, which could resolve outside the output directory.")
        # The other methods decompress a whole block at once, regardless of the declared size.
        if member.compress_type not in (ZIP_STORED, ZIP_DEFLATED) or member.flag_bits & 1:
            raise InvalidArchiveError(f"{prefix}, which is encrypted or not deflated.")
    size = sum(member.file_size for member in members)
    max_size = min(MAX_EXTRACTED_BYTES, MAX_COMPRESSION_RATIO * zip_path.stat().st_size)
    if len(members) > MAX_EXTRACTED_FILES or size > max_size:
        raise InvalidArchiveError(
            f"{zip_path} would extract to {len(members):,} files and {size / 1e6:,.0f} MB. The limits are "
            f"{MAX_EXTRACTED_FILES:,} files, {MAX_EXTRACTED_BYTES / 1e9:g} GB and {MAX_COMPRESSION_RATIO}x compression."
        )


def _select_members(directory: str, members: list[ZipInfo]) -> dict[str, ZipInfo]:
    """Return the members by path relative to `directory`, or else those in top-level images/ and annotations/."""
    paths = [(member.filename.replace("\\", "/").split("/"), member) for member in members if not member.is_dir()]
    paths = [(parts, member) for parts, member in paths if parts[0] != "__MACOSX" and all(parts)]
    return {
        "/".join(parts[parts.index(directory) + 1 :]): member for parts, member in paths if directory in parts[:-1]
    } or {"/".join(parts): member for parts, member in paths if parts[0] in ("images", "annotations")}
