"""A `${` in a path or a name stays text from the command line to the part that receives it."""

import pytest

from skyablate.config.composer import Composer
from skyablate.config.instantiate import instantiate_partial
from skyablate.config.overrides import normalize_override
from skyablate.inference.overrides import InferenceOverrides
from support import compose_settings


def compose_normalized(*overrides):
    return Composer().compose_settings([normalize_override(override) for override in overrides])


@pytest.mark.parametrize("path", ["/set ${x}", "/${seed}", "/a${", r"/a\${x}", r"/a\\${x}%20", "/无人机${a.b}/${c:d}"])
def test_data_root_reaches_reader_unchanged(path):
    settings = compose_normalized("data=visdrone", f"data.root={path}")
    for values, overrides in (
        (settings.model_dump(), []),
        (compose_settings("data=visdrone").model_dump(), [f"data.root={path}"]),
    ):
        data = InferenceOverrides(overrides, ["data"]).apply_to(values, {}, {}).data
        assert instantiate_partial("data", {**data, "_target_": "argparse.Namespace"})().root == path


def test_names_are_literal_unless_they_refer_to_a_key():
    names = ["data.names=['a${x}',b]", "wandb.group=${x}-${epochs}", "backbone.pretrained=/${seed}"]
    settings = compose_normalized("model=sky_n", "data=yolo", "data.root='/${y}'", "epochs=3", *names)
    assert (settings.data["root"], settings.data["names"]) == ("/${y}", ["a${x}", "b"])
    assert (settings.wandb.group, settings.backbone["pretrained"]) == ("${x}-3", "/${seed}")


def test_stored_value_does_not_read_environment():
    values = compose_settings("data=visdrone").model_dump()
    values["data"]["root"] = "/${oc.env:HOME}"
    assert InferenceOverrides([], []).apply_to(values, {}, {}).data["root"] == "/${oc.env:HOME}"


def test_config_directory_is_literal(tmp_path):
    (directory := tmp_path / "c ${x}" / "attention").mkdir(parents=True)
    (directory / "mine.yaml").write_text("_target_: torch.nn.Identity")
    assert Composer([directory.parent]).compose_settings(["attention=mine"]).attention == {
        "_target_": "torch.nn.Identity"
    }
