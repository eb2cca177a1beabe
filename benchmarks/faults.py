"""Does to real searches and calls, on the CPU, what happens to them in service. Exits with 1 if anything is lost."""

import json
import os
import random
import signal
import sqlite3
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from importlib import import_module
from pathlib import Path
from typing import Any

import click
import numpy as np
import psutil
from harness import Script

import attn_tune as at
from attn_tune.commands.printing import print_json
from attn_tune.errors import AttnTuneError
from attn_tune.kernels.families import default_config
from attn_tune.targets import open_target

# A shell starts background jobs with Ctrl-C ignored.
COMMAND = """
import signal; from attn_tune.commands import main
signal.signal(signal.SIGINT, signal.default_int_handler); print("started", flush=True); main()
"""
SIGNALS = (signal.SIGKILL, signal.SIGINT, signal.SIGTERM)
POINTS, TRIALS, QUICK_TRIALS = 998, 24, 3  # so few trials that no search stalls
WORKER_SECONDS, SEARCH_SECONDS = 10, 900
MOST_GROWTH_MB = 16

seed_option = click.option("--seed", default=0)
quick_option = click.option("--quick", is_flag=True, help="A space so small that it needs no cost model.")


def require(condition: object, fault: str) -> None:
    if not condition:
        raise AttnTuneError(fault)


def workload(number: int) -> dict[str, Any]:
    return {"q_heads": 4, "kv_heads": 2, "head_dim": 64, "batch": [{"q_len": 1, "kv_len": 300 + 16 * number}]}


class Searches:
    """On one database. Their space has one build and many run-time values, so that trials are stored in quick turns."""

    def __init__(self, folder: Path, quick: bool) -> None:
        points, self.budget = (QUICK_TRIALS - 1, QUICK_TRIALS) if quick else (POINTS, TRIALS)  # the default is one
        self._folder, self.db = folder, folder / "results.db"
        first = at.Workload.from_json(workload(0))
        knobs = default_config(first.spec, first.shape, open_target("cpu").device).knobs
        lines = [
            f"{name} = {values}" for name, values in (knobs | {"partition_keys": list(range(1, points + 1))}).items()
        ]
        (folder / "space.toml").write_text("\n".join(['family = "cpu"', "[knobs]", *lines]))

    @contextmanager
    def running(self, number: int) -> Iterator[subprocess.Popen[str]]:
        (self._folder / f"{number}.json").write_text(json.dumps([workload(number)]))
        options = f"--target cpu --workloads {number}.json --space space.toml --trials {self.budget} --db results.db"
        with subprocess.Popen(
            [sys.executable, "-c", COMMAND, "search", *options.split()],
            cwd=self._folder,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        ) as search:
            try:
                assert search.stdout is not None
                search.stdout.readline()
                yield search
                output = search.communicate(timeout=SEARCH_SECONDS)[0]
            finally:
                search.kill()
        require("Traceback" not in output, output)
        require(search.returncode <= 0 or "interrupted" in output or "Aborted" in output, output)
        deadline = time.monotonic() + WORKER_SECONDS
        while _has_workers(search.pid):
            require(time.monotonic() < deadline, "a worker outlives its search")
            time.sleep(0.1)

    def trials(self) -> list[tuple[Any, ...]]:
        """Also checks the file, and that no trial failed or was repeated."""
        with closing(sqlite3.connect(self.db, timeout=SEARCH_SECONDS)) as connection:
            require(connection.execute("PRAGMA integrity_check").fetchone() == ("ok",), "the database is damaged")
            if connection.execute("PRAGMA user_version").fetchone() == (0,):
                return []
            sql = "SELECT workload_id, knobs, status FROM trials WHERE stage = 'search' ORDER BY id"
            rows = connection.execute(sql).fetchall()
        require(all(status == "ok" for *_, status in rows), "a trial failed")
        require(len(set(rows)) == len(rows), "a trial was repeated")
        return rows

    def is_tuned(self, number: int) -> bool:
        return at.Dispatcher(self.db).lookup(workload(number), "cpu").kind == "exact"


def _has_workers(parent: int) -> bool:
    """A worker's command line ends with its parent's number, also once it is an orphan."""
    commands = (process.info["cmdline"] or [] for process in psutil.process_iter(["cmdline"]))
    return any("attn_tune.measure.worker" in command and command[-1] == str(parent) for command in commands)


@contextmanager
def new_searches(quick: bool) -> Iterator[Searches]:
    with tempfile.TemporaryDirectory() as folder:
        yield Searches(Path(folder), quick)


main = click.Group(help=__doc__)


@main.command(cls=Script)
@click.option("--count", default=50)
@quick_option
@seed_option
def kills(count: int, quick: bool, seed: int) -> None:
    """Ends searches at random moments, by three signals in turn, and resumes each until it has a winner."""
    rng, killed, number = random.Random(seed), 0, 0
    with new_searches(quick) as searches:
        start = time.monotonic()
        with searches.running(number):
            pass
        seconds = time.monotonic() - start
        while killed < count or not searches.is_tuned(number):
            number += searches.is_tuned(number)
            with searches.running(number) as search:
                with suppress(subprocess.TimeoutExpired):
                    search.wait(rng.uniform(0, seconds) if killed < count else SEARCH_SECONDS)
                before = searches.trials()
                if search.poll() is None:
                    os.killpg(search.pid, SIGNALS[killed % len(SIGNALS)])
                    killed += 1
            require(searches.trials()[: len(before)] == before, "trials were lost")
        print_json({"kills": killed, "workloads": number + 1, "trials": len(searches.trials())})


def check_call(calls: Any, batch: int, kv_len: int, values: Any) -> None:
    """With equal scores the result is the mean of the values, which count up from 0."""
    keys = values[:batch, :kv_len]
    out = calls.attention(values[:batch, :1] * 0, keys, keys)
    require(abs(float(out[-1, 0, 0, 0]) - (kv_len - 1) / 2) < 0.01 * kv_len, f"a call on {kv_len} keys is wrong")


def counting_values(batch: int, kv_len: int) -> np.ndarray:
    return np.tile(np.arange(kv_len, dtype=np.float32)[:, None, None], (batch, 1, 1, 8))


@main.command(cls=Script)
@click.option("--count", default=8)
@quick_option
def crowd(count: int, quick: bool) -> None:
    """Starts searches together on a new database, while this process keeps reading it anew and serving."""

    def search(number: int) -> None:
        with searches.running(number):
            pass

    with new_searches(quick) as searches, ThreadPoolExecutor(count) as threads:
        running, served = [threads.submit(search, number) for number in range(count)], 0
        while not all(x.done() for x in running):
            searches.is_tuned(served % count)
            check_call(at.Dispatcher(searches.db), 1, 9, counting_values(1, 9))
            served += 1
            time.sleep(0.02)
        for number, outcome in enumerate(running):
            outcome.result()
            require(searches.is_tuned(number), f"search {number} has no winner")
        require(len(searches.trials()) == count * searches.budget, "trials were lost")
        print_json({"searches": count, "trials": count * searches.budget, "served": served})


@main.command(cls=Script)
@click.option("--count", default=10**6)
@click.option("--threads", default=4)
@click.option("--library", type=click.Choice(["numpy", "torch"]), default="numpy")
@seed_option
def calls(count: int, threads: int, library: str, seed: int) -> None:
    """Calls with more shapes than there is room for plans. Memory is read after each tenth, and must stay flat."""
    values, megabytes = import_module(library).asarray(counting_values(8, 1024)), []

    def call_often(rng: random.Random) -> None:
        for _ in range(count // 10 // threads):
            check_call(at, rng.randint(1, 8), rng.randint(1, 1024), values)

    generators = [random.Random(f"{seed} {number}") for number in range(threads)]
    for _ in range(10):
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(call_often, generators))
        megabytes.append(round(psutil.Process().memory_info().rss / 1e6, 1))
    print_json({"calls": count, "megabytes": megabytes})
    require(max(megabytes[5:]) - max(megabytes[:5]) < MOST_GROWTH_MB, "memory grows")


if __name__ == "__main__":
    main()
