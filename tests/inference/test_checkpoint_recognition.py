import shutil
from pathlib import Path

from skyablate.inference import checkpoint_recognition
from skyablate.inference.checkpoint_recognition import read_checkpoint_overrides

FIXTURES = Path(__file__).parents[1] / "fixtures" / "hosts"


def test_read_checkpoint_overrides_starts_one_child_process_per_file_version(monkeypatch, tmp_path):
    paths = []

    def call_in_process(function, path, reporter, preload):
        paths.append(path)
        return function(path, reporter)

    monkeypatch.setattr(checkpoint_recognition, "call_isolated", call_in_process)
    path = tmp_path / "best.pt"
    for family in ("yolov8", "yolo26"):
        shutil.copyfile(FIXTURES / f"{family}n.pt", path)
        assert read_checkpoint_overrides(path)[0] == read_checkpoint_overrides(path)[0] == f"model={family}s"
    assert paths == [path, path]
