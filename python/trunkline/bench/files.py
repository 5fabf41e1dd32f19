"""The files that users name, and what to tell them when one is wrong."""

import gzip
import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any


class UsageError(Exception):
    """A mistake in the options or in an input file. Its message is all that the user sees."""


def read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
        return (gzip.decompress(data) if path.suffix == ".gz" else data).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UsageError(
            f"{path}, line {line}: not UTF-8 text. Save it as UTF-8; name a gzipped file *.gz"
        ) from None
    except (OSError, EOFError, zlib.error) as error:
        raise UsageError(f"cannot read {path}: {_reason(error)}") from None


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(f"cannot write {path}: {_reason(error)}") from None


def write_json(path: Path | None, record: dict[str, Any]) -> None:
    """JSON has no infinity, so the error of a NaN output becomes null."""
    if path:
        finite = json.loads(json.dumps(record), parse_constant=lambda _: None)
        with writing(path):
            path.write_text(json.dumps(finite, indent=2) + "\n", encoding="utf-8")


def require_writable(path: Path) -> None:
    """Finds out before a long run, and leaves the path as it was."""
    with writing(path):
        existed = path.is_symlink() or path.exists()
        path.open("a").close()
    if not existed:
        path.unlink()


def parse_json(text: str, path: Path, first_line: int = 1) -> Any:
    try:
        return json.loads(text.rstrip())
    except json.JSONDecodeError as error:
        where = f"{path}, line {first_line + error.lineno - 1}, column {error.colno}"
        raise UsageError(f"{where}: not valid JSON ({error.msg})") from None
    except RecursionError:
        where = f"{path}, from line {first_line}"
        raise UsageError(f"{where}: the JSON is nested too deeply") from None


def field(record: Any, key: str) -> Any:
    if not isinstance(record, dict):
        raise ValueError(f"expected a JSON object, found {quote(record)}")
    if key not in record:
        raise ValueError(f'"{key}" is missing')
    return record[key]


def is_whole(value: Any) -> bool:
    """Data frames export 512 as 512.0. A float too large to be exact has lost digits."""
    return type(value) is int or (type(value) is float and value % 1 == 0 and abs(value) < 2**53)


def whole(value: Any, what: str, least: int) -> int:
    if not is_whole(value) or value < least:
        raise ValueError(f"{what} must be a whole number of {least} or more, not {quote(value)}")
    return int(value)


def quote(value: Any) -> str:
    """Encodes no more than it shows, so no depth of nesting can exhaust the stack."""
    text = ""
    for piece in json.JSONEncoder().iterencode(value):
        text += piece
        if len(text) > 40:
            return text[:37] + "..."
    return text


def _reason(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error)
