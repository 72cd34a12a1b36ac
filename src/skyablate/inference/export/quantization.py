"""Static INT8 quantization: per-channel weights, and activation ranges that are calibrated on training images.

Only convolutions are quantized. Gates, sums and box decoding are cheap, and lose the most accuracy in 8 bits.
"""

import logging
from collections.abc import Iterator, Sequence
from functools import cache

import numpy as np
import onnx

from skyablate.config.schema import Settings
from skyablate.data.decoding import decode_image
from skyablate.data.preprocessing import Preprocessor, pad_images
from skyablate.inference.backends.base import INPUT_NAME, InferenceBackend
from skyablate.inference.backends.onnxruntime import OnnxRuntimeBackend, import_onnxruntime
from skyablate.inference.export.graph import write_graph
from skyablate.inference.loading import ModelSource, load_backend
from skyablate.ops.nms import FloatArray
from skyablate.records import Pixels, Split
from skyablate.utils.progress import Reporter

CALIBRATION_IMAGE_COUNT, TRIAL_IMAGE_COUNT = 128, 16
# A crop of a larger input gives the same ranges in a fraction of the time and memory.
MAX_CALIBRATION_SIDE = 768
# Candidate numbers of leading convolutions to keep in float. They have few channels, and their error propagates.
FLOAT_LAYER_COUNTS = (0, 1, 2, 4, 8, 16)
SCORE_ERROR_TOLERANCE, TOP_SCORES_PER_IMAGE = 0.05, 100
# A depthwise convolution or a spatial gate has fewer input channels, so its rounding errors do not average out.
MIN_IN_CHANNELS = 3


def read_calibration_images(settings: Settings, stride: int, split: Split, reporter: Reporter) -> list[Pixels]:
    """Return random images of `split`, preprocessed, cropped and padded to `stride`: each (1, height, width, 3)."""
    preprocessor, rng, images = Preprocessor(settings), np.random.default_rng(0), []
    indices = rng.permutation(len(split.records))[:CALIBRATION_IMAGE_COUNT]
    for index in indices:
        image = preprocessor(decode_image(split.records[index].image.path, settings.raster))
        top, left = (rng.integers(max(side - MAX_CALIBRATION_SIDE, 0) + 1) for side in image.shape[:2])
        images.append(pad_images([image[top : top + MAX_CALIBRATION_SIDE, left : left + MAX_CALIBRATION_SIDE]], stride))
        reporter.report_progress("Reading training images", len(images), len(indices))
    return images


def write_int8(
    graph: onnx.ModelProto, reference: InferenceBackend, images: list[Pixels], target: ModelSource, reporter: Reporter
) -> dict[str, int]:
    """Quantize `graph` to `target`, with the fewest leading float layers that keep its scores near `reference`'s."""
    quantizer = Quantizer(graph, target, images, reporter)
    expected_scores = _compute_scores(reference, images[:TRIAL_IMAGE_COUNT])
    counts = [count for count in FLOAT_LAYER_COUNTS if count <= len(quantizer.convolution_names) / 2]

    @cache
    def measure_error(float_layer_count: int, weight_bits: int) -> float:
        write_graph(quantizer.quantize_graph(float_layer_count, weight_bits), target)
        reporter.report_progress("Selecting layers", counts.index(float_layer_count), len(counts))
        scores = _compute_scores(load_backend(target, "float32")[0], images[:TRIAL_IMAGE_COUNT])
        return _compute_relative_error(expected_scores, scores)

    # With 8-bit weights, the accumulators overflow on x86 processors without VNNI.
    weight_bits = min((7, 8), key=lambda bits: measure_error(0, bits))
    float_layer_count = next((n for n in counts if measure_error(n, weight_bits) <= SCORE_ERROR_TOLERANCE), None)
    if float_layer_count is None:  # later layers cause the error, so accept a slower model only for a large gain
        min_error = min(measure_error(count, weight_bits) for count in counts)
        float_layer_count = next((count for count in counts if measure_error(count, weight_bits) <= 1.2 * min_error), 0)
    write_graph(quantizer.quantize_graph(float_layer_count, weight_bits), target)
    return {"calibration_images": len(images), "weight_bits": weight_bits, "first_in_float": float_layer_count}


class Quantizer:
    """Inserts QuantizeLinear and DequantizeLinear nodes for `target.format`. It writes files beside `target.path`."""

    def __init__(self, graph: onnx.ModelProto, target: ModelSource, images: list[Pixels], reporter: Reporter) -> None:
        self._format, self._float_path = target.format, target.path.with_name("float.onnx")
        onnx.save(graph, self._float_path)
        self._inner_nodes = _find_inner_nodes(graph.graph)
        in_channels = {weight.name: weight.dims[1] for weight in graph.graph.initializer if len(weight.dims) > 2}
        self.convolution_names = [
            node.name
            for node in self._inner_nodes
            if node.op_type == "Conv" and in_channels.get(node.input[1], 0) >= MIN_IN_CHANNELS
        ]
        self._inputs = _iterate_inputs(images, reporter)

    def get_next(self) -> dict[str, FloatArray] | None:
        """Return the next calibration input. This implements ONNX Runtime's `CalibrationDataReader`."""
        return next(self._inputs, None)

    def quantize_graph(self, float_layer_count: int, weight_bits: int) -> onnx.ModelProto:
        """Quantize all but the first `float_layer_count` of `convolution_names`. Only the first call calibrates."""
        import_onnxruntime()
        from onnxruntime import quantization

        names, options = self.convolution_names[float_layer_count:], {}
        if self._format == "openvino":
            # OpenVINO applies the activation in float, and quantizes only the input of the next convolution.
            options = {"OpTypesToExcludeOutputQuantization": ["Conv"], "QuantizeBias": False}
        else:
            names = self._add_consumers(names)
        # `quantize_static` logs advice to preprocess the graph, which a traced graph does not need.
        logging.disable(logging.WARNING)
        try:
            quantization.quantize_static(
                self._float_path,
                int8_path := self._float_path.with_name("int8.onnx"),
                self,
                op_types_to_quantize=["Conv", "Relu"],
                nodes_to_quantize=names,
                per_channel=True,
                reduce_range=weight_bits == 7,
                activation_type=quantization.QuantType.QUInt8,
                # Averaging the per-image extremes makes the ranges robust to one outlier.
                extra_options={"CalibMovingAverage": True, **options},
                calibration_cache_path=self._float_path.with_name("ranges.json"),
            )
        finally:
            logging.disable(logging.NOTSET)
        return onnx.load(int8_path)

    def _add_consumers(self, names: Sequence[str]) -> list[str]:
        """Add the Conv and Relu nodes that read an output of `names`, since ONNX Runtime quantizes those outputs.

        A ReLU is then fused, so that no range is spent on negative values. A depthwise convolution between two
        quantized tensors would otherwise be quantized at load time, with one scale for all its channels.
        """
        selected, quantized_outputs = set(names), set[str]()
        for node in self._inner_nodes:
            if node.name in selected or (node.op_type in ("Conv", "Relu") and node.input[0] in quantized_outputs):
                selected.add(node.name)
                quantized_outputs.update(node.output)
        return sorted(selected)


def _iterate_inputs(images: Sequence[Pixels], reporter: Reporter) -> Iterator[dict[str, FloatArray]]:
    for index, image in enumerate(images):
        reporter.report_progress("Calibrating", index, len(images))
        yield {INPUT_NAME: OnnxRuntimeBackend.to_input(image)}


def _find_inner_nodes(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """Return the nodes whose output reaches a convolution, in order. The other nodes compute the predictions."""
    required_tensors, nodes = set[str](), []
    for node in reversed(graph.node):  # the nodes are sorted topologically
        if is_inner := not required_tensors.isdisjoint(node.output):
            nodes.append(node)
        if is_inner or node.op_type == "Conv":
            required_tensors.update(node.input)
    return nodes[::-1]


def _compute_scores(backend: InferenceBackend, images: Sequence[Pixels]) -> list[FloatArray]:
    return [backend.forward(backend.to_input(image))[1].ravel() for image in images]


def _compute_relative_error(expected: Sequence[FloatArray], actual: Sequence[FloatArray]) -> float:
    """Return the relative L2 error of `actual`, over each image's highest `expected` scores."""
    top_indices = [np.argsort(scores)[-TOP_SCORES_PER_IMAGE:] for scores in expected]
    expected_top, actual_top = (
        np.concatenate(list(map(np.take, scores, top_indices))) for scores in (expected, actual)
    )
    return float(np.linalg.norm(actual_top - expected_top) / np.linalg.norm(expected_top))
