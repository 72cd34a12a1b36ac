import copy
import math
from types import SimpleNamespace

import pytest
import torch

from skyablate.builders import build_optimizer_factory
from skyablate.training.callbacks import EmaCallback
from skyablate.training.lr_scheduler import build_parameter_groups
from skyablate.training.progress import TimeBudgetCallback
from support import build_schedule, build_test_detector, compose_settings


def get_parameter_groups(step, *overrides, batch_size=8):
    settings = compose_settings("budget=paper", *overrides)
    optimizer = build_optimizer_factory(settings)(build_parameter_groups(build_test_detector()))
    build_schedule(settings, step, batch_size=batch_size).set_hyperparameters(optimizer)
    return {group["role"]: group for group in optimizer.param_groups}


@pytest.mark.parametrize(
    ("step", "kernel_lr", "bias_lr", "momentum"),
    [
        (0, 0, 0.1, 0.8),
        (75, 0.00901 / 2, (0.1 + 0.00901) / 2, (0.8 + 0.937) / 2),
        (150, 0.00703, 0.00703, 0.937),
        (499, 0.00109, 0.00109, 0.937),
    ],
)
def test_schedule_warms_up_for_three_epochs_and_decays_linearly(step, kernel_lr, bias_lr, momentum):
    groups = get_parameter_groups(step)
    rates = [groups[role]["lr"] for role in ("kernels", "scales", "biases")]
    assert rates == pytest.approx([kernel_lr, kernel_lr, bias_lr])
    assert groups["kernels"]["momentum"] == pytest.approx(momentum)


def test_schedule_uses_the_overridden_learning_rate():
    assert get_parameter_groups(150, "optimizer.lr=0.02")["kernels"]["lr"] == pytest.approx(2 * 0.00703)


@pytest.mark.parametrize(("batch_size", "decay"), [(8, 5e-4), (128, 1e-3)])
def test_schedule_decays_only_kernels_in_proportion_to_the_update_size(batch_size, decay):
    groups = get_parameter_groups(200, batch_size=batch_size)
    assert {role: group["weight_decay"] for role, group in groups.items()} == {
        "kernels": pytest.approx(decay),
        "biases": 0,
        "scales": 0,
    }


def test_schedule_ramps_accumulation_to_64_images_over_at_least_100_steps():
    schedules = [
        build_schedule(compose_settings("budget=paper"), step, steps_per_epoch=5) for step in (0, 29, 100, 1000)
    ]
    assert [schedule.get_accumulation_length() for schedule in schedules] == [1, 3, 8, 8]


@pytest.mark.parametrize(
    ("scheduler", "expected_factors"), [("linear", [0.604, 0.505]), ("cosine", [0.657963, 0.505]), ("constant", [1, 1])]
)
def test_scheduler_option_sets_the_decay(scheduler, expected_factors):
    factors = [get_parameter_groups(step, f"scheduler={scheduler}")["kernels"]["lr"] / 0.01 for step in (200, 250)]
    assert factors == pytest.approx(expected_factors)


@pytest.mark.parametrize(("step", "seconds", "expected"), [(2, 5, 0.5), (4, 20, 1), (9, 75, 0.505), (9, 100, 0.01)])
def test_schedule_follows_the_time_budget(step, seconds, expected):
    optimizer = torch.optim.SGD([{"role": "kernels", "params": [torch.zeros(1)]}], lr=1)
    schedule = build_schedule(compose_settings("budget=paper", "schedule.hold=0.5"), step)
    schedule.progress = TimeBudgetCallback(10, 50, total_seconds=100)
    schedule.progress.load_state_dict({"spent": seconds, "steps": step, "step_seconds": 0})
    schedule.set_hyperparameters(optimizer)
    assert optimizer.param_groups[0]["lr"] == pytest.approx(expected)


def test_ema_callback_ramps_and_includes_batch_norm_statistics():
    detector = build_test_detector()
    module = SimpleNamespace(detector=detector, averaged_detector=copy.deepcopy(detector))
    ema = EmaCallback(0.9999, 2000)
    ema.on_train_start(SimpleNamespace(global_step=999), module)
    stem, averaged = detector.backbone.stem.norm, module.averaged_detector.backbone.stem.norm
    with torch.no_grad():
        stem.weight.fill_(3), stem.running_mean.fill_(10)
    for _ in range(2):  # the second batch has no optimizer step
        ema.on_train_batch_end(SimpleNamespace(global_step=1000), module)
    decay = 0.9999 * (1 - math.exp(-0.5))
    assert averaged.weight[0].item() == pytest.approx(decay + 3 * (1 - decay))
    assert averaged.running_mean[0].item() == pytest.approx(10 * (1 - decay))
