"""The structure, size and initialization of the presets and their variants."""

import pytest
import torch

from skyablate.evaluation.profiling import count_flops, count_parameters
from skyablate.nn.attention import Cbam, Seca
from skyablate.nn.layers import C3
from support import build_test_detector


def find_module_names(module_type, detector):
    return [name for name, module in detector.named_modules() if isinstance(module, module_type)]


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["attention=cbam", "neck=aff", "neck=bifpn", "neck=awf", "block=lmfem"])
def test_initial_weights_of_common_layers_equal_the_baseline(variant):
    baseline, state = build_test_detector().state_dict(), build_test_detector(variant).state_dict()
    common_keys = [key for key in baseline if key in state and baseline[key].shape == state[key].shape]
    assert len(common_keys) > len(baseline) / 2
    assert [key for key in common_keys if not torch.equal(baseline[key], state[key])] == []


@pytest.mark.slow
def test_initial_weights_differ_between_seeds_and_between_layers():
    first, second = build_test_detector("model=lsa_yolo"), build_test_detector("model=lsa_yolo", "seed=1")
    kernels = [(a, b) for a, b in zip(first.parameters(), second.parameters(), strict=True) if a.ndim > 1]
    assert not any(torch.equal(a, b) for a, b in kernels)
    assert len({tuple(a.flatten()[:4].tolist()) for a, _ in kernels}) == len(kernels)


def test_placement_defaults_to_backbone_outputs():
    assert find_module_names(Cbam, build_test_detector("attention=cbam")) == [
        f"backbone.outputs.p{n}" for n in (3, 4, 5)
    ]


def test_placement_removes_bodies_with_identity_attention_but_not_with_none():
    assert len(find_module_names(C3, build_test_detector("attention=identity", "placement=two_stages"))) == 6
    assert len(find_module_names(C3, build_test_detector("attention=none", "placement=two_stages"))) == 8


def test_lsa_yolo_has_seca_instead_of_two_c3s_and_after_four_neck_nodes():
    detector = build_test_detector("model=lsa_yolo")
    neck_sites = [f"neck.{node}.output" for node in ("top_down.p4", "top_down.p3", "bottom_up.p4", "bottom_up.p5")]
    assert find_module_names(Seca, detector) == ["backbone.p2.body", "backbone.p5.body", *neck_sites]
    assert len(find_module_names(C3, detector)) == 6


def test_cspbia_yolo_has_seven_cbams():
    assert len(find_module_names(Cbam, build_test_detector("model=cspbia_yolo"))) == 7


def test_high_altitude_has_heads_at_strides_4_to_32_and_a_stride_64_stage():
    detector = build_test_detector("model=high_altitude").eval()
    assert detector.stride == 64
    assert detector(torch.zeros(1, 3, 64, 64)).grids == ((16, 16), (8, 8), (4, 4), (2, 2))


def test_activation_option_replaces_every_silu():
    detector = build_test_detector("model=lsa_yolo", "activation=mish", "head=decoupled", "refine=awf")
    assert find_module_names(torch.nn.Mish, detector)
    assert not find_module_names(torch.nn.SiLU, detector)


@pytest.mark.parametrize(("pool", "expected"), [("spp", ["down", "pool", "body"]), ("sppf", ["down", "body", "pool"])])
def test_pool_option_sets_the_order_of_the_last_stage(pool, expected):
    detector, call_order = build_test_detector(f"pool={pool}"), []
    for name, child in detector.backbone.p5.named_children():
        if not isinstance(child, torch.nn.Identity):
            child.register_forward_hook(lambda *_, name=name: call_order.append(name))
    detector(torch.zeros(2, 3, 64, 64))
    assert call_order == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("override", "num_classes", "expected"),
    [
        ("model=yolov5n", 10, 1_777_447),
        ("model=yolov5s", 10, 7_046_599),
        ("model=yolov5l", 10, 46_186_759),
        ("model=yolov5s_r3", 80, 7_468_157),
        ("model=yolox_tiny", 80, 5_055_855),
        ("model=yolov3", 80, pytest.approx(61.9e6, abs=0.05e6)),
        ("model=yolov4_tiny", 80, pytest.approx(6.06e6, abs=0.005e6)),
        ("model=yolov5l_r5", 10, pytest.approx(46.7e6, abs=0.05e6)),
        ("model=high_altitude", 1, pytest.approx(11e6, abs=0.4e6)),
        ("block=lmfem", 10, pytest.approx(5.45e6, rel=0.005)),  # from eq. 2 of LSA_YOLO
    ],
)
def test_parameter_count_equals_published_value(override, num_classes, expected):
    with torch.device("meta"):
        assert count_parameters(build_test_detector(override, "budget=paper", classes=num_classes)) == expected


@pytest.mark.slow
def test_msau_and_awf_costs_approximate_published_values():
    def measure_cost(*overrides):
        """Return the millions of parameters, and the GFLOPs at 640x640."""
        detector = build_test_detector("model=yolov5l_r5", "budget=paper", *overrides).eval()
        flops = count_flops(detector, torch.zeros(1, 3, 64, 64))["total"]
        return torch.tensor([count_parameters(detector) / 1e6, flops * 100 / 1e9])

    baseline_cost = measure_cost()
    assert baseline_cost[1] == pytest.approx(114.6, rel=0.01)
    msau_cost = measure_cost("attention=msau", "placement=backbone_blocks") - baseline_cost
    assert msau_cost.tolist() == pytest.approx([7.53, 26.3], rel=0.07)
    assert (measure_cost("neck=awf_light") - baseline_cost)[0] == pytest.approx(2.21, rel=0.07)
