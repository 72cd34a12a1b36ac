"""Check that the pages, headings, options, keys and flags that the manual names exist."""

import inspect
import re

import pytest
import torch
from pytorch_lightning import Trainer
from typer.main import get_command

from docs.pages import PAGES, README, REPOSITORY_ROOT, extract_anchors, extract_code_spans, extract_links, read_section
from skyablate.cli.main import app
from skyablate.config.groups import list_groups, read_options
from support import build_test_detector, compose_settings

OPTIONS_PAGE = REPOSITORY_ROOT / "docs" / "options.md"
THIRD_PARTY_FLAGS = {"--img", "--fp16"}  # YOLOv5's and trtexec's
FILE_NAMES = {"data.yaml", "classes.txt", "scoring.py", "scale.py"}  # these have the form of config keys


def parse_model_table():
    """Return the parameter count, in millions and as text, of each preset in the README's model table."""
    return dict(re.findall(r"(?m)^\| `(\w+)` \|.*\| ([\d.]+) M \|", read_section(README, "Models")))


@pytest.mark.parametrize("page", [*PAGES, REPOSITORY_ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_page_links_resolve(page):
    for link in (link for link in extract_links(page) if "://" not in link):
        relative_path, _, anchor = link.partition("#")
        target = page.parent / relative_path if relative_path else page
        assert target.exists(), link
        assert not anchor or anchor in extract_anchors(target), link


def test_readme_lists_every_page():
    table = read_section(README, "Documentation")
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in table] == []


def test_readme_lists_every_model():
    assert sorted(parse_model_table()) == sorted(list_groups()["model"])


@pytest.mark.slow
def test_readme_parameter_counts_match_the_models():
    for preset, documented_count in parse_model_table().items():
        overrides = ["backbone.pretrained=false"] if preset.startswith("sky_") else []
        with torch.device("meta"):  # initializing full-size weights takes longer than building the modules
            detector = build_test_detector(f"model={preset}", "budget=paper", *overrides)
        assert f"{sum(tensor.numel() for tensor in detector.parameters()) / 1e6:.2f}" == documented_count, preset


def test_options_page_lists_every_option_with_the_default_first():
    group_rows = re.findall(r"(?m)^\| `(\w+)` \|(.*?)\|", read_section(OPTIONS_PAGE, "Groups"))
    preset_cells = re.findall(r"(?m)^\| (?!`model`)(`.*?)\|", read_section(OPTIONS_PAGE, "Presets"))
    documented_options = {}
    for group, cell in [*group_rows, ("model", "".join(preset_cells))]:
        default, *alternatives = re.findall(r"`(\w+)`", cell)
        documented_options[group] = [default, *sorted(alternatives)]
    assert documented_options == list_groups()


def test_documented_options_and_keys_exist():
    groups, defaults = list_groups(), compose_settings().model_dump()
    sections = {name for name, value in defaults.items() if isinstance(value, dict)} | {"crops"}
    known_keys = FILE_NAMES | {f"{name}.{key}" for name in sections for key in defaults[name] or ()}
    known_keys |= {f"trainer.{name}" for name in (*inspect.signature(Trainer).parameters, *dir(Trainer))}
    for group in groups:
        known_keys |= {setting.partition("=")[0] for option in read_options(group) for setting in option.settings}
    for page in PAGES:
        for token in (token for span in extract_code_spans(page) for token in span.split()):
            key, _, value = token.partition("=")
            if key in groups and re.fullmatch(r"[\w,]+", value):
                assert set(value.split(",")) <= set(groups[key]), f"{page.name}: {token}"
            elif key.partition(".")[0] in sections and re.fullmatch(r"\w+(\.[a-z]\w*)+", key):
                assert key in known_keys, f"{page.name}: {token}"


def test_documented_flags_exist():
    commands = list(get_command(app).commands.values())
    commands += [subcommand for command in commands for subcommand in getattr(command, "commands", {}).values()]
    parameters = [parameter for command in commands for parameter in command.params]
    known_flags = {flag for parameter in parameters for flag in (*parameter.opts, *parameter.secondary_opts)}
    for script in REPOSITORY_ROOT.glob("benchmarks/*.py"):
        known_flags |= set(re.findall(r'add_argument\(\s*"(--[\w-]+)"', script.read_text("utf-8")))
    documented_flags = {span.split()[0] for page in PAGES for span in extract_code_spans(page) if span.startswith("--")}
    assert documented_flags - known_flags - THIRD_PARTY_FLAGS <= {"--help"}
