"""Reading the small text files that users write."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from attn_tune.errors import InputError

MAX_FILE_BYTES = 16 * 2**20


def as_path(name: str, value: Any) -> Path:
    if not isinstance(value, str | os.PathLike):
        raise InputError(f"{name} is {value!r:.60}; it must be a path")
    return Path(value)


def parse_json(data: bytes | str) -> Any:
    """JSON has one type of number, so 4096.0 and 1e5 are whole numbers."""
    return json.loads(data, parse_float=_number, object_pairs_hook=_object)


def _number(text: str) -> int | float:
    return int(number) if (number := float(text)).is_integer() and abs(number) < 2**53 else number


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    entries: dict[str, Any] = {}
    for key, value in pairs:
        if (first := entries.setdefault(key, value)) is not value and first != value:
            raise InputError(f"{key!r:.60} is given twice, as {first!r:.60} and as {value!r:.60}")
    return entries


def read_document(path: Path, parse: Callable[[bytes], Any], most_bytes: int = MAX_FILE_BYTES) -> Any:
    """Parses a file, and turns whatever goes wrong into an error that names it."""
    try:
        with path.open("rb") as file:
            data = file.read(most_bytes + 1)
        if len(data) > most_bytes:
            raise InputError(f"it is larger than {most_bytes:,} bytes")
        return parse(data)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except json.JSONDecodeError as error:
        raise InputError(f"{path}: it is not valid JSON: {error}") from None
    except RecursionError:
        raise InputError(f"{path}: it is nested too deeply") from None
    except ValueError as error:
        raise InputError(f"{path}: {error}") from None
