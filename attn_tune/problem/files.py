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


def read_document(path: Path, parse: Callable[[bytes], Any]) -> Any:
    """Parses a file, and turns whatever goes wrong into an error that names it."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise InputError(f"it is larger than {MAX_FILE_BYTES >> 20} MiB")
        return parse(data)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except json.JSONDecodeError as error:
        raise InputError(f"{path}: it is not valid JSON: {error}") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: {error}") from None
