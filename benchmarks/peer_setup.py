"""Imported first by each script that runs in the peer's environment: disables downloads and keeps the thread count."""

import os
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import MagicMock

import matplotlib
import numpy as np

settings_directory = Path("peer-settings").absolute()
# Each peer would otherwise download a font.
for font_directory in (settings_directory, settings_directory / "Ultralytics"):
    font_directory.mkdir(exist_ok=True)
    shutil.copy(Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf"), font_directory / "Arial.ttf")
os.environ.update(
    YOLO_OFFLINE="1",
    YOLO_AUTOINSTALL="false",
    YOLOv5_AUTOINSTALL="false",
    YOLO_CONFIG_DIR=str(settings_directory),
    YOLOV5_CONFIG_DIR=str(settings_directory),
    TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD="1",
)

# With `--peer-path` the peers run in skyablate's environment. Hide the two that would add work to their training.
sys.modules.update(albumentations=None, wandb=None)
if not hasattr(np, "trapz"):  # removed in NumPy 2.4
    np.trapz = np.trapezoid
if not find_spec("roboflow"):  # imported by yolov5, and only used for downloads
    sys.modules.update(dict.fromkeys(("roboflow", "roboflow.core", "roboflow.core.version"), MagicMock()))

import torch  # noqa: E402 (the settings above are read on import)

thread_count = torch.get_num_threads()

import yolov5.utils.general  # noqa: E402, F401

# Importing the peer can lower the number of threads; both sides get the same.
torch.set_num_threads(thread_count)
