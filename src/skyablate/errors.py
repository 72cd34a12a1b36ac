"""Errors that the command line prints as one message, without a traceback."""

import re
import traceback
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from difflib import get_close_matches


class SkyablateError(Exception):
    """An error that the user can fix. The message names the file, line or key."""


def format_suggestion(name: str, valid_names: Iterable[str]) -> str:
    """Return ` Did you mean 'x'?` for the closest match of `name` in `valid_names`, or an empty string."""
    matches = get_close_matches(name, list(valid_names), n=1)
    return f" Did you mean '{matches[0]}'?" if matches else ""


def format_truncated_list(names: Sequence[str], max_count: int) -> str:
    """Join the first `max_count` of `names` and count the remainder, as in `a, b and 3 more`."""
    return ", ".join(names[:max_count]) + (f" and {len(names) - max_count:,} more" if len(names) > max_count else "")


@contextmanager
def wrap_os_errors(action: str) -> Iterator[None]:
    """Convert an `OSError` in the block to `SkyablateError("Cannot {action}: ...")`."""
    try:
        yield
    except OSError as error:
        raise SkyablateError(f"Cannot {action}: {error.strerror}.") from error


def collapse_whitespace(message: object) -> str:
    return " ".join(str(message).split())


def format_error(error: BaseException) -> str:
    """Format `error` as one line. An unexpected error includes its file and line, which may be in user code."""
    if isinstance(error, SkyablateError):
        return str(error)
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror}."
    frames = traceback.extract_tb(error.__traceback__)
    non_library_frames = [frame for frame in frames if not re.search(r"-packages[/\\](?!skyablate)", frame.filename)]
    location = "".join(f" ({frame.filename}, line {frame.lineno})" for frame in non_library_frames[-1:])
    return f"{type(error).__name__}: {collapse_whitespace(error)}{location}"
