"""Times what a user waits for outside a kernel: imports, first calls, and commands on a large database.

Every figure is the median of several new processes, on the CPU target.
"""

import json
import math
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from itertools import islice, product
from pathlib import Path
from statistics import median

import click
from harness import Report, Script

from attn_tune.commands.options import json_option
from attn_tune.errors import AttnTuneError
from attn_tune.kernels.families import FAMILIES, default_config
from attn_tune.problem.dtypes import FP8
from attn_tune.problem.workload import Workload
from attn_tune.space.config import Config
from attn_tune.space.device import Peaks
from attn_tune.store.connection import for_writing
from attn_tune.store.database import Database
from attn_tune.store.records import OK, Trial
from attn_tune.targets import open_target
from attn_tune.targets.compiling import fingerprint
from attn_tune.tuner.candidates import Candidates
from attn_tune.tuner.search import TRIALS

# The clock starts after the tensor library and tvm_ffi are imported.
TIMED = """
import time, numpy as np, tvm_ffi
q, k = np.zeros((1, 1, 32, 128), np.float16), np.zeros((1, 300, 8, 128), np.float16)
start = time.perf_counter()
import attn_tune as at
{}
print(time.perf_counter() - start)
"""
FIRST_CALL = TIMED.format("at.attention(q, k, k)")
# The clock starts after attn-tune's own modules are imported too.
FIRST_LOOKUP = TIMED.format("""
lookup, start = at.lookup, time.perf_counter()
lookup({"q_heads": 32, "kv_heads": 8, "head_dim": 128, "batch": [{"q_len": %d, "kv_len": 300}]}, "cpu")
""")
# Each spec is a choice of these, and has a workload of each shape.
SPECS = {
    "kv_dtype": (None, FP8),
    "window": (None, 1024),
    "kv_heads": (8, 4, 2, 1),
    "dtype": ("float16", "bfloat16"),
    "layout": ("paged", "dense"),
    "group": (4, 1, 2, 6, 7, 8, 16),
    "head_dim": (128, 64, 96, 256),
}
SHAPES = [{"count": n, "q_len": q, "kv_len": k} for q in (1, 64) for n in (1, 8) for k in (512, 2048, 8192)]
INSERT = """
    INSERT INTO trials (device_id, workload_id, fingerprint, family, knobs, time_us, stage, status)
    VALUES (?, ?, ?, ?, ?, ?, 'search', 'ok')
"""


def fill(path: Path, trials: int) -> None:
    """Made-up times of random configs from the shipped space: a search's budget and a winner for each workload."""
    device, rng = open_target("cpu").device, random.Random(0)
    pools: dict[tuple[int, int], list[Config]] = {}
    specs = (dict(zip(SPECS, values, strict=True)) for values in product(*SPECS.values()))
    with for_writing(path) as connection:
        connection.execute("PRAGMA synchronous = OFF")
        connection.execute("PRAGMA journal_mode = OFF")
        database = Database(connection, path)
        for spec, shape in islice(product(specs, SHAPES), math.ceil(trials / TRIALS)):
            entry = spec | {"causal": True, "batch": [shape]}
            workload = Workload.from_json({"q_heads": entry.pop("group") * spec["kv_heads"], **entry})
            subject = database.subject(device, Peaks(0, 2e4, 1e5, 1e5), workload, fingerprint("llvm"))
            default = default_config(workload.spec, workload.shape, device)
            if (key := (workload.spec.group, workload.spec.head_dim)) not in pools:
                pools[key] = list(Candidates(workload, device, {"cpu": FAMILIES["cpu"].space()}))
            tried = rng.choices(pools[key], k=TRIALS)
            connection.execute("BEGIN")
            connection.executemany(INSERT, [(*subject, x.family, x.key, rng.uniform(1e4, 3e4)) for x in tried])
            connection.commit()
            database.add_final(subject, Trial(default, OK, 1.2e4), [Trial(tried[0], OK, 1e4)], tried[0])


def run(folder: Path, *arguments: str) -> tuple[float, str]:
    """The seconds that a Python process takes, and its output."""
    environment = os.environ | {"ATTN_TUNE_DB": "results.db", "ATTN_TUNE_CACHE": "cache"}
    start = time.perf_counter()
    done = subprocess.run([sys.executable, *arguments], cwd=folder, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise AttnTuneError(done.stderr)
    return time.perf_counter() - start, done.stdout


@click.command(cls=Script)
@click.option("--trials", type=click.IntRange(1, 10**6), multiple=True, default=[10**5, 10**6], show_default=True)
@click.option("--repeats", type=click.IntRange(1), default=3, show_default=True)
@click.option("--only", default="", help="Keeps the rows whose names hold this text.")
@json_option
def main(trials: tuple[int, ...], repeats: int, only: str, as_json: bool) -> None:
    report = Report(open_target("cpu"), as_json)

    def add(name: str, seconds: Callable[[], float]) -> None:
        if only in name:
            report.add(name, lambda: {"seconds": median(seconds() for _ in range(repeats))})

    def inside(code: str) -> float:
        return json.loads(run(folder, "-c", code)[1])

    def command(*arguments: str) -> float:
        return run(folder, "-c", "from attn_tune.commands import main; main()", *arguments)[0]

    def cold_call() -> float:
        shutil.rmtree(folder / "cache", ignore_errors=True)
        return inside(FIRST_CALL)

    def warm_call() -> float:
        inside(FIRST_CALL)
        return inside(FIRST_CALL)

    def merge() -> float:
        (folder / "merged.db").unlink(missing_ok=True)
        return command("merge", "results.db", "--db", "merged.db")

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        add("import attn_tune", lambda: run(folder, "-c", "import attn_tune")[0])
        add("attn-tune --help", partial(command, "--help"))
        add("attn-tune targets", partial(command, "targets"))
        add("first call, cold cache", cold_call)
        add("first call, warm cache", warm_call)
        for count in trials:
            (folder / "results.db").unlink(missing_ok=True)
            fill(folder / "results.db", count)
            for phase, q_len in (("decode", 1), ("prefill", 300)):
                add(f"first look-up of a {phase}, {count} trials", partial(inside, FIRST_LOOKUP % q_len))
            add(f"first call, warm cache, {count} trials", warm_call)
            add(f"show, {count} trials", partial(command, "show"))
            add(f"explain, {count} trials", partial(command, "explain", "--target", "cpu", "--model", "llama3-8b"))
            add(f"merge, {count} trials", merge)
            add(f"report, {count} trials", partial(command, "report"))
    report.finish()


if __name__ == "__main__":
    main()
