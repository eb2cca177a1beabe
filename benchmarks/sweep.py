"""Measures every config of a space on a few workloads, and writes the times for replay.py.

The space is the shipped one with values left out at random, but for the defaults', until little more than --configs
remain. Trials go into the database, so the same command resumes.
"""

import json
import random
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import click
from harness import Script

from attn_tune.commands.options import PATH, Selection, db_option, selection_options, target_option
from attn_tune.kernels.families import FAMILIES, default_config, families_for
from attn_tune.measure.rig import check_timeable
from attn_tune.problem.workload import Workload, read_workloads
from attn_tune.space.config import RUN_TIME_KNOBS
from attn_tune.space.device import Device
from attn_tune.space.search_space import SearchSpace
from attn_tune.store.atomic import write_atomically
from attn_tune.store.database import Database
from attn_tune.store.places import database_path
from attn_tune.targets.compiling import fingerprint
from attn_tune.tuner.candidates import Candidates
from attn_tune.tuner.fleet import Fleet
from attn_tune.tuner.lab import Lab
from attn_tune.tuner.task import Task

# Short and long decode, wide heads, and prefill.
UNLIKE = (
    "decode/llama3-70b-tp8/16x4096",
    "decode/gemma4-e2b/1x8192",
    "verify/llama3-8b/1x4on8192",
    "prefill/llama3-8b/ragged",
)
DEFAULT_FAMILY_SHARE = 0.6  # of the configs


def thinned(workload: Workload, device: Device, family: str, least: int, rng: random.Random) -> SearchSpace:
    """Knobs with the most values lose one first, and run-time knobs a little later, since they cost no build."""
    knobs, kept = dict(FAMILIES[family].space().knobs), FAMILIES[family].default(workload.spec, workload.shape, device)
    spare = [(name, value) for name, values in knobs.items() for value in values if value != kept.knobs[name]]
    rng.shuffle(spare)
    while spare:
        spare.remove(entry := max(spare, key=lambda x: len(knobs[x[0]]) - (x[0] in RUN_TIME_KNOBS)))
        fewer = knobs | {entry[0]: tuple(value for value in knobs[entry[0]] if value != entry[1])}
        left = Candidates(workload, device, {family: SearchSpace(family, fewer)})
        knobs = fewer if len(left) >= least else knobs
    return SearchSpace(family, knobs)


def spaces_for(workload: Workload, device: Device, configs: int, seed: int) -> dict[str, SearchSpace]:
    """The default's family comes first, and the others share what it leaves."""
    first = default_config(workload.spec, workload.shape, device).family
    others = [family.family for family in families_for(workload.spec, device) if family.family != first]
    rng = random.Random(seed)
    spaces = {first: thinned(workload, device, first, int(configs * DEFAULT_FAMILY_SHARE) if others else configs, rng)}
    for done, family in enumerate(others):
        missing = configs - len(Candidates(workload, device, spaces))
        spaces[family] = thinned(workload, device, family, max(-(-missing // (len(others) - done)), 1), rng)
    return spaces


def described(task: Task) -> dict[str, Any]:
    """A time is null where the config failed. Knobs are in alphabetical order."""
    trials = [task.trials[config] for config in dict.fromkeys([task.default, *task.candidates])]
    return {
        "workload": task.workload.to_json(),
        "spaces": {name: dict(space.knobs) for name, space in task.spaces.items()},
        "default_first": [
            [x.config.family, *x.config.knobs.values(), x.time_us and round(x.time_us, 3)] for x in trials
        ],
    }


@click.command(cls=Script, help=__doc__)
@target_option
@selection_options
@click.option("--configs", type=click.IntRange(1), default=500, show_default=True, help="At least, for each workload.")
@click.option("--seed", type=click.IntRange(0), default=0, show_default=True)
@click.option("-o", "--output", type=PATH, required=True, metavar="FILE")
@db_option
def main(selection: Selection, target: str | None, configs: int, seed: int, output: Path, db: Path | None) -> None:
    say = partial(click.echo, err=True)
    with (
        Fleet.local(target, [0], say) as fleet,
        Database.writing(database_path(db)) as database,
        Lab(fleet, database, lambda _: None) as lab,
    ):
        device, peaks, tasks = fleet.facts.device, fleet.facts.peaks, []
        usual = [x for x in read_workloads(Path(__file__).with_name("workloads.json")) if x.name in UNLIKE]
        for workload in selection.workloads(device.target == "llvm") if selection.given else usual:
            check_timeable(workload, fleet.facts)
            tasks.append(Task.stored(workload, fleet.facts, database, spaces_for(workload, device, configs, seed), 0))
            say(f"{workload.name}: {len(tasks[-1].candidates)} configs of {len(tasks[-1].candidates.settings)} builds")
        lab.admit(tasks)
        jobs = [(task, x) for task in tasks for x in dict.fromkeys([task.default, *task.candidates])]
        for outcome in lab.measure(job for job in jobs if job[1] not in job[0].trials):
            outcome.result()
    about = {"device": asdict(device), "peaks": peaks._asdict(), "fingerprint": fingerprint(device.target)}
    text = json.dumps(about | {"sweeps": list(map(described, tasks))}, separators=(",", ":"))
    write_atomically(output, text.replace('],["', '],\n["').encode() + b"\n")
    for task in tasks:
        say(f"{task.workload.name}: best {task.best_us:.2f} µs, {len(task.trials) - len(task.ranking)} failed")


if __name__ == "__main__":
    main()
