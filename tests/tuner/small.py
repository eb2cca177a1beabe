"""A search that needs one build: its space varies only a knob that is passed with each call."""

import json
import sqlite3
import time
from contextlib import closing, suppress

import psutil
from runtime.examples import DECODE, WITHOUT_TORCH, default

import attn_tune as at
from attn_tune.store.places import database_path

PATIENCE = 300
# A shell starts background jobs, and so perhaps the tests, with Ctrl-C ignored.
LAUNCH = f"""{WITHOUT_TORCH}
import signal; signal.signal(signal.SIGINT, signal.default_int_handler)
from attn_tune.commands import main; main()
"""


def wait_until(condition):
    end = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < end
        time.sleep(0.02)


def has_ended(process):
    with suppress(psutil.NoSuchProcess):
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    return True


def write_space(folder, partition_keys):
    at.Dispatcher().warmup([DECODE], "cpu")  # builders find it in the cache
    knobs = default(DECODE).knobs | {"partition_keys": list(partition_keys)}
    lines = ['family = "cpu"', "[knobs]", *(f"{name} = {values}" for name, values in knobs.items())]
    (path := folder / "space.toml").write_text("\n".join(lines))
    return path


def stored(stage="search"):
    """The (partition_keys, status) of each trial, as another connection sees them."""
    with closing(sqlite3.connect(database_path(), timeout=120)) as connection:
        if not connection.execute("PRAGMA user_version").fetchone()[0]:
            return []
        rows = connection.execute("SELECT knobs, status FROM trials WHERE stage = ? ORDER BY id", [stage])
        return [(json.loads(knobs)["partition_keys"], status) for knobs, status in rows]
