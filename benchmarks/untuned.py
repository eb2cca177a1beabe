"""What it costs not to tune a shape: random shapes of a tuned model, each also tuned alone from an empty database.

`served` is the time of the look-up's config over that of the best, and `default` that of a device with no results.
All three are timed in turns, in one final. Run `attn-tune search --model M` first.
"""

import tempfile
from concurrent.futures import Future
from functools import partial
from pathlib import Path

import click
import numpy as np
from batches import random_batch
from harness import Figures, Report, Script

from attn_tune.commands.options import db_option, json_option, target_option
from attn_tune.errors import AttnTuneError, InputError
from attn_tune.kernels.families import FAMILIES
from attn_tune.measure.rig import check_timeable
from attn_tune.problem.grid import model_grid
from attn_tune.problem.models import read_model
from attn_tune.problem.workload import Workload
from attn_tune.runtime.sources import Tuned
from attn_tune.runtime.table import Choice, Table
from attn_tune.store.database import Database
from attn_tune.store.records import Trial
from attn_tune.targets import open_target
from attn_tune.tuner.exploration import explore
from attn_tune.tuner.finals import FINALISTS
from attn_tune.tuner.fleet import Fleet
from attn_tune.tuner.lab import Lab
from attn_tune.tuner.task import Task


def draw(rng: np.random.Generator, number: int, grid: list[Workload], most_keys: int) -> Workload:
    """With the heads and options of a workload of the model's grid."""
    batch = random_batch(rng, number, most_keys)
    decodes = batch["name"].startswith(("decode", "skewed", "verify"))
    alike = [workload for workload in grid if workload.name.startswith("decode" if decodes else "prefill")]
    return Workload.from_json(alike[rng.integers(len(alike))].to_json() | batch)


def compared(task: Task, choice: Choice, final: list[Trial]) -> Figures:
    times = {trial.config: trial.time_us for trial in final if trial.time_us}
    if failed := [x for x in final if x.config in (choice.config, task.default) and not x.time_us]:
        raise AttnTuneError(f"{failed[0].config}: {failed[0].error}")
    best = min(times, key=times.__getitem__)
    ratios = {"served": times[choice.config] / times[best], "default": times[task.default] / times[best]}
    return {"best_us": times[best], **ratios, "about": {"choice": str(choice), "best": str(best)}}


@click.command(cls=Script, help=__doc__)
@target_option
@click.option("--model", default="llama3-8b", show_default=True, metavar="M")
@click.option("--count", type=click.IntRange(1, 64), default=30, show_default=True, help="Shapes to draw.")
@click.option("--trials", type=click.IntRange(1), default=32, show_default=True, help="For each.")
@click.option("--keys", type=click.IntRange(1), default=2**17, show_default=True, help="About the most in a call.")
@click.option("--seed", type=click.IntRange(0), default=0, show_default=True)
@db_option
@json_option
def main(
    target: str | None, model: str, count: int, trials: int, keys: int, seed: int, db: Path | None, as_json: bool
) -> None:
    place, source, rng = open_target(target), Tuned(db), np.random.default_rng(seed)
    grid = model_grid(read_model(model), is_host=place.is_host)
    workloads = list({x.key: x for x in (draw(rng, number, grid, keys) for number in range(count))}.values())
    choices = [source.choose(workload.spec, workload.shape, place.device) for workload in workloads]
    if all(choice.kind == "default" for choice in choices):
        raise InputError(f"nothing like {model} was tuned on {place.device.name}; run attn-tune search --model {model}")
    report, spaces = Report(place, as_json), {name: family.space() for name, family in FAMILIES.items()}
    with (
        tempfile.TemporaryDirectory() as folder,
        Fleet.local(target, [0], partial(click.echo, err=True)) as fleet,
        Database.writing(Path(folder) / "alone.db") as database,
        Lab(fleet, database, lambda _: None) as lab,
    ):
        for workload in workloads:
            check_timeable(workload, fleet.facts)
        lab.admit(tasks := [Task.stored(workload, fleet.facts, database, spaces, trials) for workload in workloads])
        explore(tasks, lab, Table(place.device, [], ""), [], seed)
        entries = [
            (task, list(dict.fromkeys([task.default, choice.config, *(x.config for x in task.ranking[:FINALISTS])])))
            for task, choice in zip(tasks, choices, strict=True)
        ]
        rows: list[Figures] = []

        def figures(task: Task, choice: Choice, final: Future[list[Trial]]) -> Figures:
            rows.append(compared(task, choice, final.result()))
            return rows[-1]

        for task, choice, final in zip(tasks, choices, lab.finals(entries), strict=True):
            report.add(task.workload.name, partial(figures, task, choice, final))
    if rows:
        report.add("the worst", lambda: {f"worst_{name}": max(x[name] for x in rows) for name in ("served", "default")})
    report.finish(served=report.mean("served"), default=report.mean("default"))


if __name__ == "__main__":
    main()
