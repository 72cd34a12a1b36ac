import io
import os
import socket
import stat
import subprocess
import threading
import zipfile
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from data.dataset_writers import SPLITS, VAL, extract_boxes, snapshot_directory, write_dataset, write_file
from processes import build_make_command
from skyablate.data import download
from skyablate.data.readers import hit_uav, visdrone

ALL_SPLITS = {**SPLITS, "test": {"x": VAL["v0"]}}
IMAGE_COUNTS = {split: len(images) for split, images in ALL_SPLITS.items()}
VAL_ZIP = "VisDrone2019-DET-val.zip"


def build_zip(entries, method=zipfile.ZIP_STORED):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", method) as archive:
        for name, content in entries.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def read_files(directory, prefix):
    return {f"{prefix}/{path.relative_to(directory)}": path.read_bytes() for path in sorted(directory.rglob("*.*"))}


@pytest.fixture(scope="module")
def archives(tmp_path_factory):
    root = write_dataset(tmp_path_factory.mktemp("visdrone"), "visdrone", ALL_SPLITS)
    hit_uav_splits = {split: {stem: [("Car", 1, 1, 9, 9)] for stem in images} for split, images in ALL_SPLITS.items()}
    hit_uav_files = read_files(
        write_dataset(tmp_path_factory.mktemp("hit_uav"), "voc", hit_uav_splits), "HIT-UAV/normal_xml"
    )
    return {
        "HIT-UAV.zip": build_zip({**hit_uav_files, "HIT-UAV/rotate_xml/x.xml": "<"}),
        **{
            archive.filename: build_zip(read_files(root / next(iter(archive.image_counts)), archive.directory))
            for archive in download.SOURCES["visdrone"].archives
        },
    }


class ArchiveRequestHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, name = self.server, self.path[1:]
        server.requests.append((name, self.headers["Range"]))
        if name not in server.files:
            return self.send_error(404)
        content = server.files[name]
        version = f'"{hash(content)}"'
        is_resumed = server.accepts_ranges and self.headers["Range"] and self.headers["If-Range"] == version
        start = int(self.headers["Range"][6:-1]) if is_resumed else 0
        self.send_response(206 if is_resumed else 200)
        self.send_header("ETag", version)
        self.send_header("Content-Length", len(content) - start)
        self.send_header("Content-Range", f"bytes {start}-{len(content) - 1}/{len(content)}")
        self.end_headers()
        self.wfile.write(content[start:][: server.byte_limits.pop(0) if server.byte_limits else None])

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def server(archives, monkeypatch):
    """Serve the archives on loopback instead of the real URLs. `byte_limits` truncate the next responses."""
    with HTTPServer(("127.0.0.1", 0), ArchiveRequestHandler) as server:
        server.files, server.requests, server.byte_limits, server.accepts_ranges = dict(archives), [], [], True
        server.url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.delenv("SKYABLATE_MIRROR", raising=False)
        for name, source in download.SOURCES.items():
            small_archives = tuple(
                replace(archive, image_counts={split: IMAGE_COUNTS[split] for split in archive.image_counts})
                for archive in source.archives
            )
            monkeypatch.setitem(download.SOURCES, name, replace(source, base_url=server.url, archives=small_archives))
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def unreachable_url():
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{bound_socket.getsockname()[1]}"


@pytest.fixture
def root(tmp_path):
    return tmp_path / "sets" / "无人机 (1)"


@pytest.fixture
def run_download(skyablate, root):
    return lambda *arguments, name="visdrone": skyablate("data", "download", name, "--root", root, *arguments)


def assert_installed(result, root):
    assert result.status == 0, result.err
    assert {split: extract_boxes(visdrone.read(split, str(root))) for split in ALL_SPLITS} == ALL_SPLITS
    assert not (root / ".downloading").exists()


def test_download_installs_visdrone_once_and_prints_license(run_download, server, root):
    assert_installed(result := run_download(), root)
    assert "CC BY-NC-SA 3.0" in result.err and "10 train, 3 val, 1 test" in result.out
    assert_installed(run_download(), root)
    assert len(server.requests) == 3


def test_download_installs_only_axis_aligned_hit_uav_and_prints_license(run_download, root):
    assert "CC BY 4.0" in run_download(name="hit_uav").err
    assert [path.name for path in root.iterdir()] == ["normal_xml"]
    assert len(hit_uav.read("val", str(root)).records) == 3


def test_download_resumes_after_dropped_connection(run_download, server, root):
    server.byte_limits = [1000, 500]
    assert_installed(run_download(), root)
    assert server.requests[:3] == [(VAL_ZIP, None), (VAL_ZIP, "bytes=1000-"), (VAL_ZIP, "bytes=1500-")]


@pytest.mark.parametrize("event", ["nothing changes", "the file changes", "the server stops accepting ranges"])
def test_download_repeated_command_resumes_or_restarts(run_download, server, root, event):
    server.byte_limits = [1000, 0]
    assert "Repeat the command" in run_download().err
    assert not (root / "VisDrone2019-DET-val").exists()
    if event == "the file changes":
        server.files[VAL_ZIP] = b"a stub" + server.files[VAL_ZIP]
    server.accepts_ranges = event != "the server stops accepting ranges"
    assert_installed(run_download("--if-absent"), root)
    assert server.requests[2] == (VAL_ZIP, "bytes=1000-")


def test_download_offline_lists_required_files_and_then_uses_them(run_download, archives, root, unreachable_url):
    result = run_download("--mirror", unreachable_url)
    assert result.status == 2 and f"put them in {root}" in result.err
    filenames = [line.rpartition("/")[2] for line in result.err.splitlines() if line.startswith(f"  {unreachable_url}")]
    for name in filenames:
        write_file(root / name, archives[name])
    assert_installed(run_download("--mirror", unreachable_url, "--if-absent"), root)
    assert sorted(path.name for path in root.glob("*.zip")) == sorted(filenames)


def test_download_does_not_modify_existing_data(run_download, server, root):
    before = snapshot_directory(write_dataset(root, "visdrone", {"train": VAL, "val": VAL}))
    assert run_download("--if-absent").status == 0
    assert "has 3 train images; expected 10" in run_download().err
    assert (snapshot_directory(root), server.requests) == (before, [])


def make_symlink_entry(name):
    entry = zipfile.ZipInfo(name)
    entry.external_attr = (stat.S_IFLNK | 0o777) << 16
    return entry


@pytest.mark.parametrize(
    "entry",
    [
        "../escaped",
        "VisDrone2019-DET-val/../../../../escaped",
        "a\\..\\..\\escaped",
        "C:/escaped",
        "{}/escaped",
        make_symlink_entry,
    ],
)
def test_download_rejects_path_traversal_and_writes_nothing(run_download, server, tmp_path, entry):
    name = make_symlink_entry("VisDrone2019-DET-val/images") if entry is make_symlink_entry else entry.format(tmp_path)
    server.files[VAL_ZIP] = build_zip({"VisDrone2019-DET-val/a.txt": "", name: str(tmp_path)})
    result = run_download()
    assert result.status == 2 and "could resolve outside the output directory" in result.err
    assert not [path for path in tmp_path.rglob("*") if not path.is_dir() or path.is_symlink()]


@pytest.mark.parametrize(
    ("corrupt_archive", "message"),
    [
        (lambda _: b"<html>Sign in</html>", "is not a zip"),
        (lambda content: content[:400] + bytes([content[400] ^ 1]) + content[401:], "Bad CRC"),
        (lambda _: build_zip({"images/a.jpg": bytes(5_000_000)}, zipfile.ZIP_DEFLATED), "100x compression"),
        (lambda content: content.replace(b"/v2.", b"/.v2"), "has 2 val images; expected 3"),
    ],
    ids=["a web page", "a flipped bit", "a bomb", "a missing image"],
)
def test_download_rejects_invalid_archive_and_fetches_it_again(
    run_download, server, archives, root, corrupt_archive, message
):
    server.files[VAL_ZIP] = corrupt_archive(archives[VAL_ZIP])
    result = run_download()
    assert result.status == 2 and message in result.err
    assert not (root / "VisDrone2019-DET-val").exists()
    server.files = archives
    assert_installed(run_download(), root)


def test_download_reports_missing_or_oversized_file(run_download, server, monkeypatch):
    assert "404" in run_download("--mirror", f"{server.url}/gone").err
    monkeypatch.setattr(download, "MAX_DOWNLOAD_BYTES", 100)
    assert "so it is not the dataset" in run_download().err


@pytest.mark.slow
def test_make_downloads_absent_data_before_training(root, unreachable_url):
    process = subprocess.run(
        build_make_command("ablation", "DATA=visdrone", f"ROOT={root}"),
        cwd=Path(__file__).parents[2],
        env={**os.environ, "SKYABLATE_MIRROR": unreachable_url},
        capture_output=True,
        text=True,
    )
    assert (
        process.returncode
        and f"{unreachable_url}/{VAL_ZIP}" in process.stderr
        and f"put them in {root}" in process.stderr
    )
    assert "skyablate study" not in process.stdout
