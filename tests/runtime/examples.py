"""Small calls, devices and databases that many tests share, so that they also share compiled kernels."""

import json
import os
import sqlite3
import subprocess
import sys
import textwrap
from contextlib import closing
from functools import cache

import numpy as np
from click.testing import CliRunner

from attn_tune.commands import main
from attn_tune.kernels.families import default_config
from attn_tune.problem.call import Call
from attn_tune.problem.inputs import make_inputs
from attn_tune.problem.workload import Workload
from attn_tune.space.config import Config
from attn_tune.space.device import Device, Peaks
from attn_tune.store.database import Database
from attn_tune.store.places import database_path
from attn_tune.store.records import OK, Trial
from attn_tune.targets import open_target
from attn_tune.targets.compiling import fingerprint

GPU = Device("cuda", "Made-up GPU", "sm_80", 108, 32, 163 * 1024)
CPU = open_target("llvm").device
PEAKS = Peaks(1.0, 1e6, 1e8, 1e7)
PUBLIC = {"dense": "attention", "ragged": "varlen_attention", "paged": "paged_attention"}
WITHOUT_TORCH = "import sys; sys.modules['torch'] = None\n"  # tvm_ffi would spend seconds importing it


def workload(*lengths: tuple[int, int], **fields: object) -> Workload:
    """With a (q_len, kv_len) for each sequence."""
    batch = [{"q_len": q_len, "kv_len": kv_len} for q_len, kv_len in lengths]
    return Workload.from_json({"q_heads": 4, "kv_heads": 2, "head_dim": 64, "batch": batch, **fields})


DECODE = workload((1, 300), (1, 41), name="decode")
DENSE = workload((3, 20), (3, 20), name="dense", layout="dense")
RAGGED = workload((3, 20), (2, 33), name="ragged", layout="ragged", causal=True)


@cache
def inputs(of: Workload) -> Call:
    return make_inputs(of)


def arguments(call: Call, convert=np.copy) -> dict:
    """The keyword arguments of the public call."""
    names = {"k": "k_pages", "v": "v_pages"} if call.layout == "paged" else {}
    return {names.get(name, name): convert(array) for name, array in call.arrays.items()} | call.options


def run(calls, call: Call, convert=np.copy, **changes):
    """`calls` is the package or a dispatcher."""
    return getattr(calls, PUBLIC[call.layout])(**arguments(call, convert) | changes)


def default(of: Workload, device: Device = CPU, **knobs: object) -> Config:
    config = default_config(of.spec, of.shape, device)
    return Config.of(config.family, config.knobs | knobs)


def plant(of: Workload, config: Config, device=CPU, version: str | None = None, db=None, default_us=20.0) -> None:
    """Stores a final that `config` won in 10 µs."""
    with Database.writing(database_path(db)) as database:
        subject = database.subject(device, PEAKS, of, version or fingerprint(device.target))
        database.add_final(subject, Trial(Config("default", ()), OK, default_us), [Trial(config, OK, 10.0)], config)


def shrink_grid(patch, queries=(1,)) -> None:
    """Exports are then quick: beside the winners' kernels they have only those of so many queries a sequence."""
    for name, sizes in ("QUERIES_EACH", queries), ("SMALL_TILES", ()), ("PROMPTS", ()), ("LONGEST", ()):
        patch.setattr(f"attn_tune.runtime.portfolio.{name}", sizes)


def sql(path, query: str) -> list[tuple]:
    with closing(sqlite3.connect(path)) as connection, connection:
        return connection.execute(query).fetchall()


def python(code: str, *argv: object, **environment: object) -> str:
    """Runs code in a new process that can import the tests' modules, and returns what it printed."""
    done = subprocess.run(
        [sys.executable, "-P", "-c", WITHOUT_TORCH + textwrap.dedent(code), *map(str, argv)],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)} | {k: str(x) for k, x in environment.items()},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def cli(*argv: object, status: int = 0):
    """Runs the command line in this process. An exception that a user would see as a traceback fails the test."""
    result = CliRunner().invoke(main, list(map(str, argv)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def workload_file(folder, *cases: Workload):
    (path := folder / "workloads.json").write_text(json.dumps([case.to_json() for case in cases]))
    return path
