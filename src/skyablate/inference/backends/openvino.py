"""The OpenVINO backend."""

import os
import threading
from pathlib import Path
from typing import Any

from skyablate.config.schema import ScoringSettings
from skyablate.errors import SkyablateError
from skyablate.inference.backends.base import OUTPUT_NAMES, InferenceBackend
from skyablate.inference.model_card import ModelCard
from skyablate.ops.nms import FloatArray
from skyablate.records import Pixels


def import_openvino() -> Any:
    """Import the optional library with its telemetry disabled. It reads the variable during the import."""
    os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")
    import openvino

    return openvino


class OpenVinoBackend(InferenceBackend):
    """Runs an .xml file on the CPU. `precision` applies to the unquantized layers: auto, bf16 or float32."""

    runtime = "OpenVINO"

    def __init__(
        self, path: Path, card: ModelCard, scoring: ScoringSettings, num_threads: int, num_streams: int, precision: str
    ) -> None:
        super().__init__(card.stride, scoring)
        ov = import_openvino()
        core = ov.Core()
        if precision == "auto":
            precision = "bf16" if "BF16" in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES") else "float32"
        options = {
            "INFERENCE_PRECISION_HINT": "bf16" if precision == "bf16" else "f32",
            "INFERENCE_NUM_THREADS": num_threads,
            "NUM_STREAMS": str(num_streams),
            "ENABLE_CPU_PINNING": False,
        }
        try:
            processor = ov.preprocess.PrePostProcessor(core.read_model(path))
            processor.input().tensor().set_element_type(ov.Type.u8).set_layout(ov.Layout("NHWC"))
            processor.input().model().set_layout(ov.Layout("NCHW"))
            processor.input().preprocess().convert_element_type(ov.Type.f32).scale(255)
            self.compiled_model = core.compile_model(processor.build(), "CPU", options)
        except RuntimeError as error:
            raise SkyablateError(f"OpenVINO cannot load {path}: {str(error).strip().splitlines()[-1]}") from None
        self.num_streams, self._thread_local = num_streams, threading.local()
        self.device_description = f"{core.get_property('CPU', 'FULL_DEVICE_NAME').strip()}, {num_threads} threads"
        self.precision = precision if not card.int8 else "int8" if precision == "float32" else f"int8 and {precision}"

    def to_input(self, batch: Pixels) -> Pixels:
        return batch

    def forward(self, inputs: Pixels) -> tuple[FloatArray, FloatArray]:
        if not hasattr(self._thread_local, "request"):
            self._thread_local.request = self.compiled_model.create_infer_request()
        outputs = self._thread_local.request.infer([inputs], share_inputs=True)
        return outputs[OUTPUT_NAMES[0]], outputs[OUTPUT_NAMES[1]]
