"""Markdown parsing for the manual: code blocks, commands, code spans, headings and links."""

import re
import shlex
from functools import cache
from pathlib import Path

from markdown_it import MarkdownIt

REPOSITORY_ROOT = Path(__file__).parents[2]
README = REPOSITORY_ROOT / "README.md"
PAGES = [README, *sorted(REPOSITORY_ROOT.glob("docs/*.md"))]
WALKTHROUGHS = REPOSITORY_ROOT / "docs" / "walkthroughs.md"
MIGRATION = REPOSITORY_ROOT / "docs" / "migration.md"


def read_section(page, heading):
    """Return the text of `page` from the second-level `heading` to the next second-level heading."""
    return page.read_text("utf-8").split(f"\n## {heading}\n")[1].split("\n## ")[0]


@cache
def _parse_tokens(page, section=None):
    text = read_section(page, section) if section else page.read_text("utf-8")
    if page == MIGRATION:
        # The first column of each table contains other projects' commands.
        text = re.sub(r"(?m)^\| [^|]*\|", "| |", text)
    block_tokens = MarkdownIt().enable("table").parse(text)
    return [token for block_token in block_tokens for token in (block_token, *(block_token.children or ()))]


def extract_code_blocks(page, *languages, section=None):
    tokens = _parse_tokens(page, section)
    return [token.content for token in tokens if token.type == "fence" and token.info in languages]


def extract_block_commands(page, section=None):
    """Return the argument list of each line in the shell blocks and in the blocks without a language."""
    text = "".join(extract_code_blocks(page, "", "sh", "bash", section=section)).replace("\\\n", " ")
    return [command for line in text.splitlines() if (command := shlex.split(line, comments=True))]


def extract_code_spans(page):
    return list(dict.fromkeys(token.content for token in _parse_tokens(page) if token.type == "code_inline"))


def extract_span_commands(page):
    spans = extract_code_spans(page)
    return [shlex.split(span) for span in spans if span.startswith(("skyablate ", "make ", "python "))]


def extract_links(page):
    tokens = _parse_tokens(page)
    return [token.attrs.get("href") or token.attrs["src"] for token in tokens if token.type in ("link_open", "image")]


def extract_anchors(page):
    """Return the anchors that GitHub generates from the headings of `page`."""
    tokens = _parse_tokens(page)
    headings = [tokens[index + 1].content for index, token in enumerate(tokens) if token.type == "heading_open"]
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
