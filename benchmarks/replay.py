"""Replays the search on the times that sweep.py recorded, with no device.

For each workload: the median over seeds of the trials that the search takes, from an empty database, to come within 3%
of the sweep's best, beside those of a random search. `blind` is the search without its starting points, which are
often that good already. A search that ends before it gets there counts as one trial more than the sweep has configs.
"""

import json
import random
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

import click
from harness import Script

from attn_tune.commands.options import PATH, json_option
from attn_tune.commands.printing import print_json, print_table
from attn_tune.errors import InputError
from attn_tune.kernels.families import is_legal
from attn_tune.problem.files import read_document
from attn_tune.problem.workload import Workload
from attn_tune.runtime.table import Table
from attn_tune.space.config import Config
from attn_tune.space.device import Device, Peaks
from attn_tune.space.search_space import SearchSpace
from attn_tune.store.database import Subject
from attn_tune.store.records import OK, Trial
from attn_tune.store.results import device_from_json, malformed_as_input_error
from attn_tune.tuner.exploration import explore
from attn_tune.tuner.task import Task

BLIND_STARTS = 3  # as many as a search has: one for each family


@dataclass
class Sweep:
    workload: Workload
    device: Device
    peaks: Peaks
    spaces: dict[str, SearchSpace]
    times: dict[Config, float | None]  # the default's first
    near: float  # times the best

    @classmethod
    def each_in(cls, document: Any, near: float) -> Iterator["Sweep"]:
        with malformed_as_input_error():
            device, peaks = device_from_json(document["device"]), Peaks(**document["peaks"])
            for entry in document["sweeps"]:
                spaces = {
                    family: SearchSpace(family, {name: tuple(values) for name, values in knobs.items()})
                    for family, knobs in entry["spaces"].items()
                }
                times = {
                    Config.of(family, dict(zip(sorted(spaces[family].knobs), values, strict=True))): time_us
                    for family, *values, time_us in entry["default_first"]
                }
                sweep = cls(Workload.from_json(entry["workload"]), device, peaks, spaces, times, near)
                legal = all(is_legal(sweep.workload.spec, device, config) for config in times)
                if not legal or not times.keys() >= set(sweep.task(1).candidates):
                    raise InputError("the families' knobs or rules have changed; record it again with sweep.py")
                yield sweep

    def task(self, budget: int) -> Task:
        floor_us = self.peaks.floor_us(self.workload)
        task = Task(self.workload, self.device, Subject(0, 0, ""), self.spaces, budget, floor_us)
        task.default = next(iter(self.times))
        return task

    @property
    def best_us(self) -> float:
        return min(filter(None, self.times.values()))

    @property
    def enough_us(self) -> float:
        return self.near * self.best_us

    def trials_to_near(self, order: Iterable[Config]) -> int:
        limit = self.enough_us
        near = (number for number, config in enumerate(order, 1) if (self.times[config] or 2 * limit) <= limit)
        return next(near, len(self.times) + 1)


class RecordedLab:
    capacity = 1

    def __init__(self, sweep: Sweep) -> None:
        self._sweep, self._enough_us, self.out_of_time = sweep, sweep.enough_us, False

    def measure(self, jobs: Iterable[tuple[Task, Config]]) -> list[Future[Trial | None]]:
        """Ends the search once it is near the best: the rest would change no figure."""
        outcomes: list[Future[Trial | None]] = []
        for task, config in jobs:
            time_us = self._sweep.times[config]
            task.trials[config] = Trial(config, OK if time_us else "crash", time_us)
            outcomes.append(Future())
            outcomes[-1].set_result(task.trials[config])
            self.out_of_time = task.best_us <= self._enough_us
        return outcomes


def searched(sweep: Sweep, trials: int, seed: int, blind: bool) -> int:
    task = sweep.task(trials)
    if blind:
        starts = random.Random(seed).sample(list(task.candidates), min(BLIND_STARTS, len(task.candidates)))
        task.starting_points = lambda known: starts
    explore([task], RecordedLab(sweep), Table(sweep.device, [], ""), [], seed)
    return sweep.trials_to_near(task.trials)


def figures(sweep: Sweep, trials: int, seeds: int) -> dict[str, Any]:
    configs, default_us = list(sweep.times), next(iter(sweep.times.values()))
    at_random = (random.Random(seed).sample(configs, len(configs)) for seed in range(seeds))
    return {
        "workload": sweep.workload.name,
        "configs": len(configs),
        "near": sum(time_us <= sweep.enough_us for time_us in filter(None, sweep.times.values())),
        "default": default_us and round(default_us / sweep.best_us, 3),
        "search": median(searched(sweep, trials, seed, blind=False) for seed in range(seeds)),
        "blind": median(searched(sweep, trials, seed, blind=True) for seed in range(seeds)),
        "random": median(map(sweep.trials_to_near, at_random)),
    }


@click.command(cls=Script, help=__doc__)
@click.argument("file", type=PATH)
@click.option("--trials", type=click.IntRange(1), default=64, show_default=True)
@click.option("--seeds", type=click.IntRange(1), default=20, show_default=True)
@click.option("--percent", type=click.FloatRange(0), default=3, show_default=True, help="From the best, at most.")
@json_option
def main(file: Path, trials: int, seeds: int, percent: float, as_json: bool) -> None:
    sweeps = read_document(file, lambda data: list(Sweep.each_in(json.loads(data), 1 + percent / 100)))
    rows = [figures(sweep, trials, seeds) for sweep in sweeps]
    if as_json:
        print_json(rows)
        return
    headings = ("workload", ">configs", f">within {percent:g}%", ">default ÷ best", ">search", ">blind", ">random")
    cells = ([str(x) for x in row.values()] for row in rows)
    print_table(f"Trials to come within {percent:g}% of the best", headings, cells)


if __name__ == "__main__":
    main()
