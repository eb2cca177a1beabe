"""Where the database and the cache are."""

import os
from pathlib import Path

import platformdirs

NAME = "attn-tune"


def database_path(given: Path | None = None) -> Path:
    path = given or os.environ.get("ATTN_TUNE_DB") or platformdirs.user_data_path(NAME, False) / "results.db"
    return Path(path).expanduser().absolute()


def cache_folder() -> Path:
    return Path(os.environ.get("ATTN_TUNE_CACHE") or platformdirs.user_cache_path(NAME, False)).expanduser()
