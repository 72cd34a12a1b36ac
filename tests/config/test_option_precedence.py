"""A user's option takes precedence over a built-in option of the same name."""

from pathlib import Path

from skyablate.config.composer import Composer
from skyablate.config.groups import read_options
from skyablate.config.schema import Settings
from support import compose_settings

EXAMPLE_CONF_DIRECTORY = Path(__file__).parents[2] / "examples" / "coordinate_attention" / "conf"


def write_option(directory, name, text):
    path = directory / f"{name}.yaml"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return directory


def test_composer_prefers_the_coordinate_option_of_the_user():
    settings = Composer([EXAMPLE_CONF_DIRECTORY]).compose_settings(["attention=coordinate"])
    assert settings.attention["_target_"] == "coordinate_attention.CoordinateAttention"
    assert Settings.from_stored_dict(settings.model_dump(), "config.yaml").attention == settings.attention
    assert compose_settings("attention=coordinate").attention["_target_"].startswith("skyablate.")


def test_composer_and_read_options_prefer_the_first_directory(tmp_path):
    directories = [
        write_option(tmp_path / name, "attention/seca", f"# The {name} one.\n_target_: {name}.Part\n")
        for name in ("first", "second")
    ]
    assert Composer(directories).compose_settings(["model=lsa_yolo"]).attention == {"_target_": "first.Part"}
    descriptions = {option.name: option.description for option in read_options("attention", *directories)}
    assert descriptions["seca"] == "The first one."


def test_composer_ignores_a_primary_config_in_the_directory_of_the_user(tmp_path):
    write_option(tmp_path, "config", "unrelated: 1\n")
    assert Composer([tmp_path]).compose_settings([]) == compose_settings()
