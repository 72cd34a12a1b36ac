"""Combinations of the options in `conf/`, which are discovered by listing its directories."""

import re
from itertools import combinations, product

import pytest
import torch
import yaml

from skyablate.builders import build_criterion, build_detector, build_optimizer_factory
from skyablate.config.groups import CONF_DIRECTORY, NETWORK_GROUPS, find_options
from skyablate.errors import SkyablateError
from skyablate.runs.store import list_runs
from skyablate.structures import Batch, Targets
from skyablate.training.lr_scheduler import build_parameter_groups
from skyablate.training.step import compute_losses
from support import (
    TINY,
    OperationRecorder,
    build_test_detector,
    compose_settings,
    list_distinct_presets,
    make_random_batch,
)

GROUPS = [group for group in (*sorted(NETWORK_GROUPS), "assigner", "loss", "criterion") if group != "scale"]
OPTIONS = {group: [f"{group}={name}" for name in find_options()[group]] for group in GROUPS}
# A neck such as `aff` only selects another neck and a fusion or refine option, whose pairs are covered separately.
NECK_PRESETS = [
    f"neck={path.stem}"
    for path in CONF_DIRECTORY.glob("neck/*.yaml")
    if set(yaml.safe_load(path.read_text())) == {"defaults"}
]
PAIRWISE_OPTIONS = {**OPTIONS, "neck": [option for option in OPTIONS["neck"] if option not in NECK_PRESETS]}

# In these pairs, one option requires a site, a stride or a kind of prior that the other lacks.
TIMM_BACKBONES = ("backbone=timm", "backbone=mobilenet")
STAGE_PLACEMENTS = ("placement=two_stages", "placement=two_stages_and_neck")
INVALID_PAIRS = {
    *map(frozenset, product(TIMM_BACKBONES, [*STAGE_PLACEMENTS, "placement=backbone_blocks"])),
    *map(frozenset, product(TIMM_BACKBONES, [option for option in OPTIONS["levels"] if "p6" in option])),
    *map(frozenset, product(STAGE_PLACEMENTS, ["levels=p2_p4", "levels=p3_p4"])),
    *map(frozenset, product(["head=dfl", "head=dfl_light"], ["assigner=anchors"])),
    *map(frozenset, product(["head=nms_free"], set(OPTIONS["assigner"]) - {"assigner=task_aligned"})),
}
# Each pair of groups whose options cannot affect each other. The other pairs are all tested.
INDEPENDENT_GROUPS = {
    # A box loss receives only decoded boxes and their targets.
    *map(frozenset, product(["loss"], set(GROUPS) - {"assigner", "criterion"})),
    # An attention module receives one feature map and keeps its shape. `placement` selects that map.
    *map(frozenset, product(["attention"], ["backbone", "levels", "neck", "body", "head"])),
    # A head receives only the neck's outputs.
    *map(frozenset, product(["head"], ["backbone", "body"])),
}


def build_covering_array(options, strength):
    """Return rows of one option per group, such that each valid combination of `strength` options is in some row.

    Combinations of `INDEPENDENT_GROUPS` are not required.
    """
    groups = sorted(options, key=lambda group: -len(options[group]))
    uncovered = {
        frozenset(combination): dict(zip(subset, combination, strict=True))
        for subset in combinations(groups, strength)
        if frozenset(subset) not in INDEPENDENT_GROUPS
        for combination in product(*(options[group] for group in subset))
        if frozenset(combination) not in INVALID_PAIRS
    }

    def is_effective(combination, row):
        """Return whether `row` tests `combination`. With `attention=none`, the placement has no effect."""
        has_placement = any(option.startswith("placement=") for option in combination)
        return not has_placement or "attention=none" in combination or "attention=none" not in row

    def count_new_combinations(option, row):
        if any({option, other} in INVALID_PAIRS for other in row):
            return -1
        candidates = (frozenset((option, *others)) for others in combinations(row, strength - 1))
        return sum(candidate in uncovered and is_effective(candidate, (option, *row)) for candidate in candidates)

    rows = []
    while uncovered:
        required, fixed_options = next(iter(uncovered.items()))
        row = dict(fixed_options)
        # The second pass revises each greedy choice, given all the others.
        for group in [group for group in groups if group not in fixed_options] * 2:
            others = [option for key, option in row.items() if key != group]
            choices = [option for option in options[group] if is_effective(required, [option])]
            offset = len(rows) % len(choices)  # rotates the tie-breaking order
            row[group] = max(
                choices[offset:] + choices[:offset], key=lambda option: count_new_combinations(option, others)
            )
        rows.append(overrides := tuple(row[group] for group in options))
        for combination in map(frozenset, combinations(overrides, strength)):
            if is_effective(combination, overrides):
                uncovered.pop(combination, None)
    return rows


SINGLE_OPTION_ROWS = build_covering_array(OPTIONS, 1)
PAIRWISE_ROWS = [pytest.param(row, marks=pytest.mark.slow) for row in build_covering_array(PAIRWISE_OPTIONS, 2)]


def run_backward(settings, detector, precision="float32", device="cpu"):
    images, targets = make_random_batch(128)
    batch = Batch(images.to(device), Targets(*(field.to(device) for field in targets)))
    loss = sum(compute_losses(detector, build_criterion(settings), batch, precision).values())
    loss.backward()
    return loss


@pytest.mark.parametrize("overrides", [*SINGLE_OPTION_ROWS, *PAIRWISE_ROWS], ids=" ".join)
def test_options_combine_with_finite_gradients_for_every_parameter(overrides):
    settings = compose_settings(*overrides, "budget.narrow=0.125")
    detector = build_detector(settings, 3)
    assert run_backward(settings, detector).isfinite()
    gradients = {name: parameter.grad for name, parameter in detector.named_parameters() if parameter.requires_grad}
    assert [name for name, gradient in gradients.items() if gradient is None or not gradient.isfinite().all()] == []


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("overrides", SINGLE_OPTION_ROWS, ids=" ".join)
def test_options_are_deterministic_and_use_no_adaptive_pooling(monkeypatch, overrides, device):
    settings = compose_settings(*overrides, "budget.narrow=0.125")

    def compute_gradients():
        detector = build_detector(settings, 3).to(device)
        run_backward(settings, detector, device=device)
        return torch.cat([parameter.grad.flatten() for parameter in detector.parameters() if parameter.requires_grad])

    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    try:
        with OperationRecorder() as operations:
            gradients = compute_gradients()
        assert torch.equal(gradients, compute_gradients())
    finally:
        torch.use_deterministic_algorithms(False)
    assert "convolution_backward" in operations.names
    assert [name for name in operations.names if "adaptive" in name] == []


@pytest.mark.slow
@pytest.mark.parametrize(
    "overrides",
    build_covering_array({group: OPTIONS[group] for group in ("neck", "attention", "block", "head")}, 1),
    ids=" ".join,
)
def test_options_put_every_parameter_in_one_optimizer_group_and_update_it(overrides):
    settings = compose_settings(*overrides, "optimizer=sgd", "optimizer.weight_decay=0", "optimizer.lr=1")
    detector = build_detector(settings, 3)
    groups = build_parameter_groups(detector)
    grouped_ids = [id(parameter) for group in groups for parameter in group["params"]]
    parameters = {name: value for name, value in detector.named_parameters() if name != "head.bin_values"}
    assert sorted(grouped_ids) == sorted(map(id, parameters.values()))

    initial_values = {name: parameter.detach().clone() for name, parameter in parameters.items()}
    optimizer = build_optimizer_factory(settings)(groups)
    for _ in range(3):
        optimizer.zero_grad()
        run_backward(settings, detector)
        optimizer.step()
    unchanged_names = [name for name, value in parameters.items() if torch.equal(value, initial_values[name])]
    # The task-aligned assigner may choose no cell of a coarse level, whose box branch then has no gradient.
    assert [name for name in unchanged_names if not re.match(r"head\.one_to_\w+\.p[45]\.boxes\.", name)] == []


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (("head=dfl", "assigner=anchors"), "one box per cell, not 3"),
        (("head=nms_free", "assigner=simota"), "needs assigner=task_aligned"),
        (("backbone=timm", "levels=p3_p6"), "no feature map for p6"),
        (("backbone=timm", "placement=backbone_blocks"), "matches no site"),
        (("levels=p3_p4", "placement=two_stages"), "matches no site"),
        (("placement.sites=[backbone.p9.body]",), r"'backbone\.p9\.body' matches no site.*backbone\.p3\.body"),
    ],
)
def test_build_detector_explains_incompatible_options(overrides, message):
    with pytest.raises(SkyablateError, match=message):
        build_test_detector("attention=se", *overrides)


@pytest.mark.slow
@pytest.mark.parametrize("model", list_distinct_presets())
def test_preset_trains_in_bf16_with_float32_loss(model):
    settings = compose_settings(f"model={model}", "budget.narrow=0.125")
    loss = run_backward(settings, build_detector(settings, 3), "bf16")
    assert loss.dtype == torch.float32
    assert loss.isfinite()


@pytest.mark.slow
@pytest.mark.parametrize(("model", "seeds"), [("lsa_yolo", (0, 0)), ("cspbia_yolo", (0, 0, 1))])
def test_trained_weights_are_bit_identical_only_for_equal_seeds(skyablate, tmp_path, model, seeds):
    weights = []
    for index, seed in enumerate(seeds):
        store = tmp_path / str(index)
        skyablate("train", *TINY, f"model={model}", f"seed={seed}", "wandb.mode=disabled", f"store={store}")
        weights.append(list_runs(store)[0].weights.read_bytes())
    assert [content == weights[0] for content in weights] == [seed == seeds[0] for seed in seeds]
