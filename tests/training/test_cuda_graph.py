"""The fast step. Tests with a `device` parameter run its logic on the CPU too, where a replay is a plain call."""

import copy
from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from skyablate.builders import build_criterion, build_detector
from skyablate.config.groups import find_options
from skyablate.detection.box_losses import focal_eiou
from skyablate.models.weights import fork_rng
from skyablate.nn.kernels.norm_activation import apply_norm_activation, enable_cuda_kernels
from skyablate.structures import Batch, Targets
from skyablate.training import cuda_graph
from skyablate.training.cuda_graph import (
    FastStep,
    allocate_padded_batch,
    select_bucket_size,
    select_mode,
)
from skyablate.training.graph_recorder import GraphRecorder
from skyablate.training.step import compute_losses, forward_with_autocast, make_dummy_batch, sum_losses
from skyablate.utils.device import configure_backends
from skyablate.utils.progress import Reporter
from support import compose_settings, list_distinct_presets

PRESETS, DISTINCT_PRESETS = find_options()["model"], list_distinct_presets()
CPU, CUDA, META = torch.device("cpu"), torch.device("cuda", 0), torch.device("meta")
ON_BOTH_DEVICES = pytest.mark.parametrize("device", [CPU, pytest.param(CUDA, marks=pytest.mark.cuda)], ids=str)
SMALL = ("budget.narrow=0.125", "scale.depth=0.1", "batch_size=2")


class MessageRecorder(Reporter):
    def __init__(self):
        self.messages = []

    def report_message(self, message):
        self.messages.append(message)


class OperationTrace(TorchDispatchMode):
    """Records each operation with its tensors' shapes and its other arguments, and those that touch host tensors."""

    def __init__(self):
        super().__init__()
        self.calls, self.host_calls = [], []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        leaves = tree_leaves((args, kwargs, result))
        self.calls.append((operation, [leaf.shape if torch.is_tensor(leaf) else leaf for leaf in leaves]))
        if any(torch.is_tensor(leaf) and leaf.is_cpu and leaf.numel() for leaf in leaves):
            self.host_calls.append(operation)
        return result


@pytest.fixture
def stub_compiler(monkeypatch):
    """`compile=true` selects the fast step on a CPU. This keeps it from compiling."""
    monkeypatch.setattr(cuda_graph, "_compile_network", lambda: forward_with_autocast)


def move_batch(batch, device):
    return Batch(batch.images.to(device), Targets(*(tensor.to(device) for tensor in batch.targets)))


def make_batches(device, side=128):
    """Two label counts of one bucket, one of another bucket, a short batch and the first bucket again."""
    with fork_rng(0, "batches"):
        sizes = [(2, 7), (2, 40), (2, 150), (1, 9), (2, 11)]
        return [move_batch(make_dummy_batch(size, side, box_count), device) for size, box_count in sizes]


def build_fast_step(device, *overrides, precision="float32"):
    configure_backends()
    settings = compose_settings(*SMALL, *(["compile=true"] if device == CPU else []), *overrides)
    detector, criterion = build_detector(settings, 3).to(device), build_criterion(settings).to(device)
    scaler = torch.amp.GradScaler(device.type, init_scale=128.0, enabled=precision == "fp16")
    return FastStep(detector, criterion, settings, precision, device, scaler, MessageRecorder())


def accumulate_eagerly(step, batch, detector, criterion):
    with enable_cuda_kernels(step.uses_triton_kernels):
        terms = compute_losses(detector, criterion, batch, step.precision)
    step.scaler.scale(sum_losses(terms) * len(batch.images)).backward()
    return terms


def assert_matches_eager(step, batches, between_batches=lambda detector: None, tolerance=0.02):
    """Accumulate `batches` as the LightningModule does, and compare with a copy of the model in eager mode."""
    models = [torch.nn.ModuleList([step.detector, step.criterion])]
    models.append(copy.deepcopy(models[0]))
    for index, batch in enumerate(batches):
        step.invalidate_if_model_changed()
        torch.manual_seed(index)
        actual = step.accumulate_gradients(batch) or accumulate_eagerly(step, batch, *models[0])
        torch.manual_seed(index)
        torch.testing.assert_close(actual, accumulate_eagerly(step, batch, *models[1]), rtol=tolerance / 10, atol=1e-5)
        for model in models:
            between_batches(model[0])
            if index == 1:
                model.zero_grad()
    actual, expected = (
        torch.cat([parameter.grad.flatten() for parameter in model.parameters() if parameter.grad is not None])
        for model in models
    )
    assert (actual - expected).norm() < tolerance * expected.norm()
    torch.testing.assert_close(*(model.state_dict() for model in models), rtol=tolerance, atol=1e-3)


@pytest.mark.parametrize("preset", DISTINCT_PRESETS)
@pytest.mark.slow
def test_captured_step_has_fixed_shapes_and_no_host_read_or_copy(preset):
    """Tensors on the meta device have no values, so a host read or a value-dependent shape raises."""
    step = build_fast_step(META, f"model={preset}")
    step.allocate_gradients()
    traces = []
    for batch in make_batches(META)[:2]:
        padded = allocate_padded_batch(batch, select_bucket_size(len(batch.targets.boxes)))
        with OperationTrace() as trace:
            step.run_step(padded, is_compiled=False)
        traces.append(trace)
    assert traces[0].host_calls == []
    assert traces[0].calls == traces[1].calls
    assert any(operation is torch.ops.aten.convolution_backward.default for operation, _ in traces[0].calls)


def test_operation_trace_detects_a_host_copy():
    step = build_fast_step(META, "+attention={_target_:faulty_parts.UncapturableBlock,how:host_copy}")
    step.allocate_gradients()
    with OperationTrace() as trace:
        step.run_step(make_batches(META)[0], is_compiled=False)
    assert trace.host_calls


@pytest.mark.parametrize(
    "overrides", [*(f"model={name}" for name in DISTINCT_PRESETS), *(f"loss={name}" for name in find_options()["loss"])]
)
@pytest.mark.slow
def test_padding_changes_no_loss_or_gradient(overrides):
    settings = compose_settings(*SMALL, overrides)
    detector = build_detector(settings, 3)
    images, targets = make_batches(CPU)[0]
    predictions = forward_with_autocast(detector, images, "float32")
    outputs = [tensor for tensor in predictions if torch.is_tensor(tensor)]
    # A real box in the corner competes with the padding for its priors.
    targets.boxes[0] = torch.tensor([0.0, 0, 9, 7])
    for box_count in (len(targets.boxes), 0):
        batch = Batch(images, Targets(*(tensor[:box_count] for tensor in targets)))
        results = []
        for _, batch_targets in (batch, allocate_padded_batch(batch, 256)):
            criterion = build_criterion(settings)  # a loss can have state
            terms = criterion(predictions, batch_targets, detector.assigner.match(predictions, batch_targets))
            gradients = torch.autograd.grad(sum_losses(terms), outputs, retain_graph=True, materialize_grads=True)
            results.append((terms, gradients))
        torch.testing.assert_close(*results, rtol=1e-5, atol=1e-8)


@pytest.mark.parametrize(("box_count", "expected"), [(0, 256), (255, 256), (256, 512), (3000, 4096)])
def test_select_bucket_size_always_leaves_a_padding_row(box_count, expected):
    assert select_bucket_size(box_count) == expected


@pytest.mark.parametrize(
    ("overrides", "device", "expected"),
    [
        ((), CUDA, "cuda_graph"),
        ((), CPU, "eager"),
        (("compile=true",), CPU, "compiled"),
        (("compile=false",), CUDA, "eager"),
        (("devices=2",), CUDA, "eager"),
        (("trainer.detect_anomaly=true",), CUDA, "eager"),
    ],
)
def test_select_mode_captures_by_default_on_one_gpu(overrides, device, expected):
    assert select_mode(compose_settings(*overrides), device) == expected


@ON_BOTH_DEVICES
@pytest.mark.parametrize(
    "overrides",
    [
        "+attention._target_=torch.nn.Identity",
        "+attention._target_=faulty_parts.Slow",  # has dropout
        "loss._target_=faulty_parts.RunningMeanLoss",
        "loss=wiou",
        "head=decoupled",
    ],
)
@pytest.mark.slow
def test_fast_step_accumulates_what_eager_steps_do(stub_compiler, device, overrides):
    step = build_fast_step(device, overrides)
    assert_matches_eager(step, make_batches(device))
    assert (step.mode != "eager", step.reporter.messages) == (True, [])


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("preset", "precision"), [*((name, "bf16") for name in PRESETS), ("yolov5s", "fp16"), ("sky_n", "fp16")]
)
def test_fast_step_captures_every_preset(preset, precision):
    step = build_fast_step(CUDA, f"model={preset}", precision=precision)
    assert_matches_eager(step, make_batches(CUDA)[:3], tolerance=0.05)
    assert (step.mode, step.uses_triton_kernels, step.reporter.messages) == ("cuda_graph", True, [])


@ON_BOTH_DEVICES
def test_fast_step_captures_again_when_batch_norms_are_frozen(stub_compiler, device):
    step = build_fast_step(device)
    assert_matches_eager(step, make_batches(device)[:1] * 4, lambda detector: detector.backbone.eval())
    assert step.mode != "eager"


@pytest.mark.parametrize(
    "change",
    [
        lambda step, epoch: step.criterion.gains.update(box=epoch + 10.0),
        lambda step, epoch: setattr(step.criterion, "box_loss", partial(focal_eiou, gamma=epoch)),
        lambda step, epoch: step.detector.head.requires_grad_(epoch % 2 == 1),
    ],
)
@pytest.mark.slow
def test_fast_step_captures_again_after_a_change_per_epoch(stub_compiler, change):
    step, batch = build_fast_step(CPU, "head=anchor_free"), make_batches(CPU)[0]
    for epoch in range(5):
        for is_first_step in (True, False):
            step.invalidate_if_model_changed()
            step.accumulate_gradients(batch)
            assert (step.mode, step.setup_seconds > 0) == ("compiled", is_first_step)
        change(step, epoch)


def test_fast_step_falls_back_for_a_module_with_a_hook(stub_compiler):
    step = build_fast_step(CPU)
    step.detector.neck.register_forward_hook(lambda *_: None)
    assert step.accumulate_gradients(make_batches(CPU)[0]) is None
    assert "'neck' has a hook" in step.fallback_reason


@ON_BOTH_DEVICES
def test_fast_step_falls_back_if_a_callback_changes_the_model_at_every_step(stub_compiler, device):
    def halve_momentum(detector):
        detector.backbone.stem.norm.momentum /= 2

    step = build_fast_step(device)
    assert_matches_eager(step, make_batches(device), halve_momentum, tolerance=0.1)
    assert "at every step" in step.fallback_reason


@ON_BOTH_DEVICES
@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        ("+attention={_target_:faulty_parts.UncapturableBlock,how:python_state}", "call_count"),
        ("+attention={_target_:faulty_parts.UncapturableBlock,how:rebound_buffer}", "running_mean"),
        ("+attention={_target_:faulty_parts.UncapturableBlock,how:host_random}", "random numbers on the host"),
        ("loss._target_=faulty_parts.compute_count_normalized_loss", "loss terms differ"),
    ],
)
@pytest.mark.slow
def test_fast_step_falls_back_for_a_part_that_a_replay_would_get_wrong(stub_compiler, device, overrides, reason):
    step = build_fast_step(device, overrides)
    assert_matches_eager(step, make_batches(device)[:3])
    (message,) = step.reporter.messages
    assert (step.describe_execution_mode()["mode"], reason in message, reason in step.fallback_reason) == (
        "eager",
        True,
        True,
    )


@pytest.mark.cuda
@pytest.mark.parametrize("how", ["host_read", "host_copy", "synchronize"])
def test_fast_step_falls_back_for_a_part_that_cannot_be_captured(how):
    step = build_fast_step(CUDA, f"+attention={{_target_:faulty_parts.UncapturableBlock,how:{how}}}")
    assert_matches_eager(step, make_batches(CUDA)[:3])
    assert (step.mode, len(step.reporter.messages)) == ("eager", 1)
    # A failed capture must not leave the generator or the allocator in capture mode.
    assert torch.rand(4, device=CUDA).isfinite().all()
    next_step = build_fast_step(CUDA)
    assert_matches_eager(next_step, make_batches(CUDA)[:3])
    assert next_step.mode == "cuda_graph"


def test_fast_step_falls_back_if_a_later_capture_fails(stub_compiler, monkeypatch):
    captured_functions = []

    def capture_once(self, function):
        if captured_functions:
            raise torch.OutOfMemoryError("injected")
        captured_functions.append(function)
        return function

    monkeypatch.setattr(GraphRecorder, "capture", capture_once)
    step = build_fast_step(CPU)
    first, _, larger, *_ = make_batches(CPU)
    assert_matches_eager(step, [first, first, first, larger, first])
    assert (step.mode, len(step.reporter.messages)) == ("eager", 1)
    assert "OutOfMemoryError: injected" in step.fallback_reason


@pytest.mark.parametrize(
    ("fault", "reason"),
    [("forward", "injected"), ("backward", "injected"), ("wrong_gradient", "gradients differ")],
)
def test_fast_step_falls_back_if_compilation_fails_or_is_wrong(monkeypatch, fault, reason):
    def run_faulty_network(detector, images, precision):
        def corrupt_gradient(gradient):
            if fault == "backward":
                raise RuntimeError("injected")
            return -gradient

        predictions = forward_with_autocast(detector, images, precision)
        if fault == "forward":
            raise RuntimeError("injected")
        predictions.boxes.register_hook(corrupt_gradient)
        return predictions

    monkeypatch.setattr(cuda_graph, "_compile_network", lambda: run_faulty_network)
    step = build_fast_step(CPU)
    assert_matches_eager(step, make_batches(CPU)[:3])
    (message,) = step.reporter.messages
    assert (step.mode, reason in message) == ("eager", True)


@pytest.mark.slow
def test_fast_step_compiles_the_network_whole_and_once(monkeypatch):
    graphs = []

    def record_graph(graph, _inputs):
        graphs.append(graph)
        return graph

    compiled_network = torch.compile(forward_with_autocast, backend=record_graph, dynamic=False)
    monkeypatch.setattr(cuda_graph, "_compile_network", lambda: compiled_network)
    step = build_fast_step(CPU, "model=lsa_yolo")
    assert_matches_eager(step, make_batches(CPU), tolerance=0.05)
    torch.compiler.reset()
    assert (step.mode, len(graphs)) == ("compiled", 1)


@pytest.mark.cuda
@pytest.mark.parametrize("activation", [torch.nn.SiLU(), torch.nn.Mish(), torch.nn.LeakyReLU(0.1)], ids=str)
@pytest.mark.parametrize("shape", [(2, 24, 13, 9), (8, 80, 100, 100)], ids=str)
def test_triton_norm_activation_matches_torch_in_float64(activation, shape):
    torch.manual_seed(0)
    batch_size, channels, height, width = shape
    x = (3 * torch.randn(shape, device=CUDA) + 100).contiguous(memory_format=torch.channels_last)
    # As from a concatenation: a slice of a wider channels-last gradient.
    grad_y = torch.randn(batch_size, height, width, 2 * channels, device=CUDA).permute(0, 3, 1, 2)[:, channels:]
    norm = torch.nn.BatchNorm2d(channels, device=CUDA)
    norm.weight.data.normal_(), norm.bias.data.normal_()
    results = []
    for dtype in (torch.float32, torch.float64):
        inputs, layer = x.to(dtype).detach().requires_grad_(), copy.deepcopy(norm).to(dtype)
        with enable_cuda_kernels(dtype == torch.float32):
            y = apply_norm_activation(inputs, layer, activation)
        results.append([y, *torch.autograd.grad(y, [inputs, *layer.parameters()], grad_y.to(dtype)), *layer.buffers()])
    assert "Triton" in type(results[0][0].grad_fn).__name__
    for actual, expected in zip(*results, strict=True):
        assert (actual - expected).double().norm() <= 3e-3 * expected.double().norm()
