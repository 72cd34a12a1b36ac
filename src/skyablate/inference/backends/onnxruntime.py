"""The ONNX Runtime backend."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from skyablate.config.schema import ScoringSettings
from skyablate.errors import SkyablateError
from skyablate.inference.backends.base import INPUT_NAME, OUTPUT_NAMES, InferenceBackend
from skyablate.inference.model_card import ModelCard
from skyablate.ops.nms import FloatArray
from skyablate.records import Pixels


def import_onnxruntime() -> Any:
    """Import the optional library with its telemetry disabled. It reads the variable during the import."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    return onnxruntime


class OnnxRuntimeBackend(InferenceBackend):
    """Runs an .onnx file on the CPU, with `num_threads` divided among `num_streams` concurrent callers."""

    runtime = "ONNX Runtime"

    def __init__(self, path: Path, card: ModelCard, scoring: ScoringSettings, num_threads: int, num_streams: int):
        super().__init__(card.stride, scoring)
        onnxruntime = import_onnxruntime()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = max(num_threads // num_streams, 1)
        options.log_severity_level = 4  # errors are raised instead
        # Idle threads would otherwise spin on the cores that decode and draw.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        try:
            self.session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        except Exception as error:  # ONNX Runtime's errors have no common base class
            raise SkyablateError(f"ONNX Runtime cannot load {path}: {str(error).strip().splitlines()[-1]}") from None
        self.num_streams, self.device_description = num_streams, f"CPU, {num_threads} threads"
        self.precision = "int8" if card.int8 else "float32"

    @staticmethod
    def to_input(batch: Pixels) -> FloatArray:
        """Convert `batch` to an exported graph's input: float32 (batch, 3, height, width), from 0 to 1."""
        return np.divide(batch.transpose(0, 3, 1, 2), np.float32(255), order="C")

    def forward(self, inputs: FloatArray) -> tuple[FloatArray, FloatArray]:
        boxes, scores = self.session.run(OUTPUT_NAMES, {INPUT_NAME: inputs})
        return boxes, scores
