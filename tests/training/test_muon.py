import pytest
import torch

from skyablate.training.module import DetectorModule
from skyablate.training.muon import Muon, orthogonalize
from skyablate.utils.progress import Reporter
from support import TINY, OperationRecorder, build_schedule, build_test_detector, compose_settings


@pytest.mark.parametrize("precision", ["float32", "bf16"])
@pytest.mark.parametrize("shape", [(32, 16, 3, 3), (64, 16, 1, 1)])
def test_muon_matches_torch_muon_for_kernels_and_adamw_for_biases(shape, precision):
    torch.manual_seed(0)
    start, bias_start = torch.randn(shape), torch.randn(8)
    kernel = torch.nn.Parameter(start.clone(memory_format=torch.channels_last))
    matrix, bias, other_bias = (torch.nn.Parameter(x.clone()) for x in (start.flatten(1), bias_start, bias_start))
    optimizers = [
        Muon([kernel, bias], lr=0.1, momentum=0.9, betas=[0.9, 0.99], weight_decay=0.1, compute_precision=precision),
        torch.optim.Muon([matrix], lr=0.1, momentum=0.9, weight_decay=0.1, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW([other_bias], lr=0.1, betas=(0.9, 0.99), weight_decay=0.1),
    ]
    for _ in range(3):
        kernel.grad, bias.grad = torch.randn_like(kernel), torch.randn(8)
        matrix.grad, other_bias.grad = kernel.grad.flatten(1).clone(), bias.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    assert (kernel.flatten(1) - matrix).norm() < 0.03 * (matrix - start.flatten(1) * 0.99**3).norm()
    torch.testing.assert_close(bias, other_bias)


@pytest.mark.parametrize(("outputs", "rows"), [(64, 32), (48, 24)])
def test_muon_in_blocks_matches_separate_kernels(outputs, rows):
    gradient = torch.randn(outputs, 16, 3, 3, generator=torch.Generator().manual_seed(0))

    def apply_step(gradients, block):
        kernels = [torch.nn.Parameter(torch.zeros_like(tensor)) for tensor in gradients]
        for kernel, tensor in zip(kernels, gradients, strict=True):
            kernel.grad = tensor.clone()
        Muon(kernels, lr=1, momentum=0.9, betas=[0.9, 0.99], weight_decay=0, block=block).step()
        return torch.cat(kernels)

    parts = apply_step(gradient.split(rows), None)
    assert (
        (apply_step([gradient], 32) - parts).norm()
        < 0.03 * parts.norm()
        < (apply_step([gradient], None) - parts).norm()
    )


@pytest.mark.parametrize("rank", [0, 1, 5, 32])
@pytest.mark.parametrize("size", [1e-6, 1.0, 1e3])
def test_orthogonalize_applies_the_polynomial_to_each_singular_value_in_float32(rank, size):
    rng = torch.Generator().manual_seed(rank)
    left, right = (torch.linalg.qr(torch.randn(n, 32, generator=rng, dtype=torch.float64)).Q for n in (32, 288))
    values = torch.logspace(0, -4, 32, dtype=torch.float64) * (torch.arange(32) < rank)
    actual = orthogonalize((left * values * size @ right.T).float()[None], "float32")[0]
    values = values / values.norm().clamp(min=1)
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    torch.testing.assert_close(actual.double(), left * values @ right.T, atol=2e-3, rtol=0)


@pytest.mark.parametrize("precision", ["float32", "bf16"])
@pytest.mark.parametrize("optimizer_name", ["muon", "auto"])
def test_configure_optimizers_orthogonalizes_in_the_precision_of_the_run(optimizer_name, precision):
    overrides = (*TINY, f"optimizer={optimizer_name}")
    settings = compose_settings(*overrides)
    schedule = build_schedule(settings, 0, epochs=10_000)  # long enough for `auto` to select MuSGD
    detector = build_test_detector(*overrides)
    module = DetectorModule(detector, settings, schedule, None, precision, torch.device("cpu"), Reporter())
    kernel = max(detector.parameters(), key=torch.numel)
    kernel.grad = torch.ones_like(kernel)
    optimizer = module.configure_optimizers()
    with OperationRecorder() as recorder:
        optimizer.step()
    assert ("_to_copy" in recorder.names) == (precision == "bf16")
