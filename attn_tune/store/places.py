"""Where the database and the cache are."""

import os
from pathlib import Path

import platformdirs

from attn_tune.errors import InputError

NAME = "attn-tune"


def database_path(given: Path | None = None) -> Path:
    path = given or os.environ.get("ATTN_TUNE_DB") or platformdirs.user_data_path(NAME, False) / "results.db"
    return Path(path).expanduser().absolute()


def existing_database(given: Path | None) -> Path | None:
    """For commands that only read: a mistyped path must not pass for an empty database."""
    if given and not database_path(given).exists():
        raise InputError(f"the database {database_path(given)} does not exist")
    return given


def cache_folder() -> Path:
    return Path(os.environ.get("ATTN_TUNE_CACHE") or platformdirs.user_cache_path(NAME, False)).expanduser()
