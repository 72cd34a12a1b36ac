"""timm backbones. Random weights in a local directory substitute for the hub."""

import copy

import pytest
import timm
import torch
from safetensors.torch import save_file

from skyablate.builders import build_detector, load_initial_weights
from skyablate.errors import SkyablateError
from skyablate.models.backbones.timm_norms import FusedBatchNormAct2d, replace_batch_norms, synchronize_batch_norms
from skyablate.models.weights import save_weights
from skyablate.runs.run_id import compute_run_id
from skyablate.training.lr_scheduler import build_parameter_groups
from support import build_schedule, build_test_detector, compose_settings

MODEL_NAME = "mobilenetv4_conv_small.e2400_r224_in1k"


def save_classifier(directory):
    classifier = timm.create_model(MODEL_NAME).eval()
    directory.mkdir()
    save_file(classifier.state_dict(), directory / "model.safetensors")
    return classifier


@pytest.fixture(autouse=True)
def hub_requests(monkeypatch):
    requests = []

    def fail_download(name, *args, **kwargs):
        requests.append(name)
        raise OSError("offline")

    monkeypatch.setattr(timm.models._builder, "load_state_dict_from_hf", fail_download)
    return requests


def test_timm_backbone_with_local_weights_reproduces_classifier_features(tmp_path):
    classifier = save_classifier(tmp_path / "weights")
    settings = compose_settings("model=sky_n", "pool=none", f"backbone.pretrained={tmp_path / 'weights'}")
    detector = build_detector(settings, 3).eval()
    load_initial_weights(detector, settings, resuming=False)
    images = torch.rand(1, 3, 64, 96)
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    expected = classifier.blocks[:3](classifier.bn1(classifier.conv_stem((images - mean) / std)))
    torch.testing.assert_close(
        detector.backbone(images)["p4"], expected, atol=1e-4 * expected.abs().max().item(), rtol=0
    )
    assert not [name for name in detector.state_dict() if "blocks.3" in name]


@pytest.mark.slow
def test_run_id_hashes_pretrained_weights_by_content(tmp_path):
    for name, content in {"a": b"1", "b": b"1", "c": b"2"}.items():
        (tmp_path / name).write_bytes(content)
    a, b, c = (
        compute_run_id(compose_settings("model=sky_n", f"backbone.pretrained={tmp_path / name}"), {}) for name in "abc"
    )
    assert a == b != c
    with pytest.raises(SkyablateError, match="neither a weights file nor"):
        compute_run_id(compose_settings("model=sky_n", f"backbone.pretrained={tmp_path}"), {})


def test_load_initial_weights_downloads_only_without_checkpoint_or_weights(tmp_path, hub_requests):
    settings = compose_settings("model=sky_n")
    detector = build_detector(settings, 3)
    save_weights(detector, "abc", tmp_path / "run.safetensors")
    load_initial_weights(detector, settings, resuming=True)
    transfer_settings = settings.model_copy(update={"weights": str(tmp_path / "run.safetensors")})
    load_initial_weights(detector, transfer_settings, resuming=False)
    assert hub_requests == []
    with pytest.raises(SkyablateError, match=r"cannot be loaded from the hub.*backbone\.pretrained=DIRECTORY"):
        load_initial_weights(detector, settings, resuming=False)


def test_timm_backbone_freezes_stages_and_scales_learning_rate():
    settings = compose_settings("model=sky_n", "backbone.frozen=p2", "backbone.lr_factor=0.25")
    detector = build_detector(settings, 3).train()
    initial_state = {name: tensor.clone() for name, tensor in detector.backbone.borrowed.net.state_dict().items()}
    optimizer = torch.optim.SGD(build_parameter_groups(detector), lr=1.0)
    build_schedule(settings, 100, epochs=10**6, steps_per_epoch=1).set_hyperparameters(optimizer)
    assert sorted({group["lr"] for group in optimizer.param_groups}) == pytest.approx([0.25, 1], abs=1e-3)
    detector(torch.rand(2, 3, 64, 64)).classes.square().sum().backward()
    optimizer.step()
    final_state = detector.backbone.borrowed.net.state_dict()
    changed_stages = {
        ".".join(name.split(".")[:2])
        for name in initial_state
        if not torch.equal(initial_state[name], final_state[name])
    }
    assert changed_stages == {"blocks.1", "blocks.2"}


def test_fused_batch_norm_features_gradients_and_statistics_equal_timm():
    torch.manual_seed(0)
    net = build_test_detector("model=sky_n", "backbone.pretrained=false").backbone.borrowed.net.train()
    assert type(net.blocks[0][0].bn1) is FusedBatchNormAct2d
    reference = timm.create_model(MODEL_NAME, features_only=True, out_indices=[3]).double()
    assert reference.load_state_dict(net.state_dict(), strict=False).unexpected_keys == []
    images, output_gradient = torch.rand(2, 3, 64, 96), torch.randn(2, 96, 4, 6)
    features, reference_features = net(images)[-1], reference(images.double())[-1]
    ((features + reference_features) * output_gradient).sum().backward()
    for actual, expected in [
        (features, reference_features),
        (net.conv_stem.weight.grad, reference.conv_stem.weight.grad),
        (net.blocks[0][0].bn1.running_var, reference.blocks[0][0].bn1.running_var),
    ]:
        assert (actual - expected).norm() < 0.02 * expected.norm()


def test_replace_batch_norms_preserves_state_options_and_hooks():
    norm, hook_outputs = timm.layers.BatchNormAct2d(4, eps=0.5, act_layer=torch.nn.SiLU).eval(), []
    norm.register_forward_hook(lambda _, __, output: hook_outputs.append(output))
    model, x = torch.nn.Sequential(norm), torch.randn(2, 4, 3, 3)
    expected_keys, expected = list(model.state_dict()), model(x)
    replace_batch_norms(model)
    assert (type(norm), type(model[0])) == (timm.layers.BatchNormAct2d, FusedBatchNormAct2d)
    assert list(model.state_dict()) == expected_keys
    assert torch.equal(model(x), expected)
    assert len(hook_outputs) == 2


def test_synchronize_batch_norms_preserves_activations_and_frozen_norms():
    detector, images = build_test_detector("model=sky_n").train(), torch.rand(2, 3, 64, 64)
    synchronized = copy.deepcopy(detector)
    synchronize_batch_norms(synchronized)
    assert not any(isinstance(module, torch.nn.BatchNorm2d) for module in synchronized.modules())
    assert not synchronized.backbone.borrowed.net.bn1.training
    torch.testing.assert_close(synchronized(images).classes, detector(images).classes, atol=1e-3, rtol=0)


def test_timm_backbone_does_not_freeze_random_weights():
    detector = build_test_detector("model=sky_n", "backbone.pretrained=false")
    assert all(parameter.requires_grad for parameter in detector.parameters())


@pytest.mark.parametrize("name", ["test_resnet", "test_efficientnet", "test_convnext"])
def test_timm_backbone_supports_other_families_and_keeps_their_activations(name):
    detector = build_test_detector(
        "model=sky_n", f"backbone.name={name}", "backbone.pretrained=false", "activation=mish"
    )
    pyramid = detector.backbone(torch.rand(2, 3, 64, 96))
    assert {level: tuple(x.shape[2:]) for level, x in pyramid.items()} == {"p3": (8, 12), "p4": (4, 6)}
    sum(x.sum() for x in pyramid.values()).backward()
    assert all(parameter.grad is not None for parameter in detector.backbone.parameters())
    assert not any(isinstance(module, torch.nn.Mish) for module in detector.backbone.borrowed.modules())


@pytest.mark.parametrize(
    ("name", "message"), [("resnet19", "no model named resnet19"), ("test_vit", "no feature map for p3")]
)
def test_timm_backbone_rejects_unsupported_model(name, message):
    with pytest.raises(SkyablateError, match=message):
        build_test_detector("model=sky_n", f"backbone.name={name}")
