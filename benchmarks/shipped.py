"""Regenerates the results that ship in db/: tunes the presets on this device, and writes their winners.

The file keeps its rows for other presets, so they can be tuned a few at a time. The database is the usual one, so an
interrupted run resumes, and presets that are already tuned cost nothing.
"""

import json
import re
from pathlib import Path

import click
from harness import Script

from attn_tune.commands.options import PATH, db_option, target_option
from attn_tune.kernels.families import is_legal
from attn_tune.problem.files import read_document
from attn_tune.problem.grid import model_grid
from attn_tune.problem.models import read_model
from attn_tune.problem.presets import PRESETS
from attn_tune.store.atomic import write_atomically
from attn_tune.store.results import parse_results, results_document
from attn_tune.targets import open_target
from attn_tune.tuner.search import TRIALS, search

FOLDER = Path(__file__).parents[1] / "db"


@click.command(cls=Script, help=__doc__)
@target_option
@click.option("--model", "models", type=click.Choice(list(PRESETS)), multiple=True, help="[default: all]")
@click.option("--trials", type=int, default=TRIALS, show_default=True, help="For each workload.")
@click.option("--minutes", type=float, help="Start no trial after about this long.")
@click.option("-o", "--output", type=PATH, default=FOLDER, metavar="DIR", help="[default: db/]")
@db_option
def main(
    target: str | None, models: tuple[str, ...], trials: int, minutes: float | None, output: Path, db: Path | None
) -> None:
    place = open_target(target)
    device = place.device
    file = output / f"{re.sub('[^a-z0-9]+', '-', f'{device.name} {device.units}'.lower()).strip('-')}.json"
    before = read_document(file, lambda data: parse_results(json.loads(data), ""))[1] if file.exists() else []
    workloads = [x for model in models or PRESETS for x in model_grid(read_model(model), is_host=place.is_host)]
    winners = search(workloads, target, trials=trials, minutes=minutes, db=db, progress=True)
    results = [*(x for x in before if is_legal(x.spec, device, x.config)), *(winner.result for winner in winners)]
    document = results_document(device, {(result.spec, result.shape): result for result in results}.values())
    write_atomically(file, json.dumps(document).replace('{"name": ', '\n{"name": ').encode() + b"\n")
    click.echo(f"{file}: {len(document['table'])} results, {len(winners)} of them from this search")


if __name__ == "__main__":
    main()
