"""Finds the module that makes an export fail, by exporting the network's submodules one at a time."""

import io
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from skyablate.inference.backends.onnxruntime import import_onnxruntime
from skyablate.inference.backends.openvino import import_openvino
from skyablate.inference.export.graph import trace_module

MAX_RELATIVE_ERROR = 1e-3  # of an output's largest magnitude
NamedModule = tuple[str, nn.Module]
Call = tuple[tuple[Any, ...], dict[str, Any]]  # the positional and keyword arguments of one `forward`


class _FlatModule(nn.Module):
    """Adapts `module` to flat tensor inputs and outputs. The tensors replace those of `call`, in order."""

    def __init__(self, module: nn.Module, call: Call) -> None:
        super().__init__()
        self.module = module
        self.leaves, self.structure = tree_flatten(call)

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        copies = (tensor.clone() for tensor in tensors)  # the module may change its input in place
        leaves = [next(copies) if isinstance(leaf, Tensor) else leaf for leaf in self.leaves]
        arguments, keywords = tree_unflatten(leaves, self.structure)
        return tuple(y for y in _get_tensors(self.module(*arguments, **keywords)) if y.is_floating_point())


def find_failing_modules(network: nn.Module, images: Sequence[Tensor], export_format: str) -> list[NamedModule]:
    """Return the innermost module that fails to export, and then the modules that contain it, from the inside out.

    `images` are two inputs (1, 3, h, w) of different sizes: one to trace and one to verify. The list is empty if every
    submodule exports on its own.
    """
    calls = _record_calls(network, images)
    failing_modules: list[NamedModule] = []
    path, module = "", network
    while True:
        for child_path, child in _iterate_testable_children(path, module, calls):
            if not _is_exportable(child, calls[child], export_format):
                path, module = child_path, child
                failing_modules.insert(0, (path, module))
                break
        else:
            return failing_modules


def _record_calls(network: nn.Module, images: Sequence[Tensor]) -> dict[nn.Module, list[Call]]:
    """Return the arguments of each module's first call, for each of `images`."""

    def record_call(image_index: int, module: nn.Module, *call: Any) -> None:
        if len(calls[module]) == image_index:
            calls[module].append(tree_map_only(Tensor, torch.clone, call))

    calls: dict[nn.Module, list[Call]] = defaultdict(list)
    # TorchScript modules accept no hooks, so a fault inside one is attributed to its parent.
    modules = [module for module in network.modules() if not isinstance(module, torch.jit.ScriptModule)]
    for image_index, image in enumerate(images):
        hook = partial(record_call, image_index)
        handles = [module.register_forward_pre_hook(hook, with_kwargs=True) for module in modules]
        try:
            with torch.no_grad():
                network(image)
        finally:
            for handle in handles:
                handle.remove()
    return calls


def _iterate_testable_children(
    path: str, module: nn.Module, calls: dict[nn.Module, list[Call]]
) -> Iterator[NamedModule]:
    """Yield the nearest descendants whose two calls differ only in their tensors. A `ModuleList` has no calls."""
    for name, child in module.named_children():
        child_path = f"{path}.{name}" if path else name
        constants = [tree_map_only(Tensor, lambda _: None, call) for call in calls[child]]
        if len(constants) == 2 and repr(constants[0]) == repr(constants[1]):
            yield child_path, child
        else:
            yield from _iterate_testable_children(child_path, child, calls)


def _is_exportable(module: nn.Module, calls: Sequence[Call], export_format: str) -> bool:
    """Return whether `module`, traced with the first of `calls`, gives torch's outputs for the second."""
    flat_module = _FlatModule(module, calls[0]).eval()
    examples, inputs = map(_get_tensors, calls)
    dynamic_axes = {
        f"input_{index}": [axis for axis, length in enumerate(example.shape) if length != tensor.shape[axis]]
        for index, (example, tensor) in enumerate(zip(examples, inputs, strict=True))
    }
    with torch.no_grad():
        expected_outputs = [output.numpy() for output in flat_module(*inputs)]
    arrays = {name: tensor.contiguous().numpy() for name, tensor in zip(dynamic_axes, inputs, strict=True)}
    try:
        graph = trace_module(flat_module, examples, input_names=list(dynamic_axes), dynamic_axes=dynamic_axes)
        return all(
            actual.shape == expected.shape
            and np.abs(actual - expected).max() <= MAX_RELATIVE_ERROR * np.abs(expected).max() + 1e-6
            for actual, expected in zip(_run_graph(graph, arrays, export_format), expected_outputs, strict=True)
        )
    except Exception:  # the module, the exporter and the runtimes have no common error class
        return False


def _run_graph(graph: bytes, inputs: dict[str, Any], export_format: str) -> Sequence[Any]:
    """Run the serialized ONNX `graph` in the runtime of `export_format`. Tracing drops the inputs that are unused."""
    if export_format == "openvino":
        ov = import_openvino()
        model = ov.compile_model(ov.convert_model(io.BytesIO(graph)), "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
        return model({name: inputs[name] for port in model.inputs for name in port.names & set(inputs)}).to_tuple()
    onnxruntime = import_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # errors are raised instead
    session = onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
    return session.run(None, {port.name: inputs[port.name] for port in session.get_inputs()})


def _get_tensors(values: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]
