from pathlib import Path

import click

from attn_tune.commands.options import PATH, Selection, db_option, json_option, selection_options, target_option
from attn_tune.commands.printing import print_winners
from attn_tune.errors import AttnTuneError


@click.command()
@target_option
@selection_options
@click.option("--trials", type=int, metavar="N", help="Trials for each workload, earlier ones included. [default: 64]")
@click.option("--minutes", type=float, metavar="N", help="Start no trial after about this long.")
@click.option("--space", type=PATH, help="A search space in TOML, or a folder of them.")
@click.option("--seed", type=int, default=0, metavar="N", help="Of the search's random choices.")
@db_option
@json_option
def search(
    selection: Selection,
    target: str | None,
    trials: int | None,
    minutes: float | None,
    space: Path | None,
    seed: int,
    db: Path | None,
    as_json: bool,
) -> None:
    """Tune workloads and store the winners.

    With no arguments: a small default set on the best device present, in about two minutes.
    """
    from attn_tune.targets import open_target
    from attn_tune.tuner import search as tuner

    is_host = open_target(target).is_host
    workloads = selection.workloads(is_host) if selection.given or selection.only else None
    try:
        winners = tuner.search(
            workloads,
            target,
            trials=tuner.TRIALS if trials is None else trials,
            minutes=minutes,
            space=space,
            seed=seed,
            db=db,
            progress=True,
        )
    except KeyboardInterrupt:
        raise AttnTuneError("interrupted; the finished trials are stored, and the same command resumes") from None
    print_winners(winners, as_json)
