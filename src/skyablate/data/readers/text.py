"""Read label files, and quote their content in error messages."""

from pathlib import Path

from skyablate.errors import SkyablateError, wrap_os_errors

MAX_LABEL_BYTES = 2_000_000_000


def read_bytes(path: Path) -> bytes:
    with wrap_os_errors(f"read {path}"):
        if path.stat().st_size > MAX_LABEL_BYTES:
            raise SkyablateError(f"{path} is larger than {MAX_LABEL_BYTES / 1e9:g} GB, the limit for a label file.")
        return path.read_bytes()


def read_head(path: Path) -> bytes:
    """Read the first 64 KiB, which is enough to detect a file's format."""
    with path.open("rb") as file:
        return file.read(65_536)


def read_text(path: Path) -> str:
    try:
        return read_bytes(path).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line_number = error.object.count(b"\n", 0, error.start) + 1
        raise SkyablateError(f"{path}, line {line_number}: this is not UTF-8 text. Save it as UTF-8.") from error


def read_lines(path: Path) -> dict[int, str]:
    """Return the stripped, non-blank lines by 1-based line number."""
    return {number: line for number, line in enumerate(map(str.strip, read_text(path).splitlines()), 1) if line}


def quote_value(value: object) -> str:
    text = str(value)
    return repr(text if len(text) <= 80 else f"{text[:77]}...")
