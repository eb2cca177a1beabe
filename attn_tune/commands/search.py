from pathlib import Path

import click

from attn_tune.commands.options import (
    PATH,
    Selection,
    db_option,
    json_option,
    selection_options,
    skip_pytorch,
    target_option,
)
from attn_tune.commands.printing import print_winners
from attn_tune.errors import AttnTuneError


def _numbers(_context: click.Context, _option: click.Parameter, text: str | None) -> list[int] | None:
    return None if text is None else [click.INT(number) for number in text.split(",")]


@click.command()
@target_option
@selection_options
@click.option("--trials", type=int, metavar="N", help="Trials for each workload, earlier ones included. [default: 64]")
@click.option("--minutes", type=float, metavar="N", help="Start no trial after about this long.")
@click.option("--space", type=PATH, help="A search space in TOML, or a folder of them.")
@click.option("--seed", type=int, default=0, metavar="N", help="Of the search's random choices.")
@click.option("--device", "devices", callback=_numbers, metavar="N,...", help="Which GPUs to measure on. [default: 0]")
@click.option("--rpc", metavar="[HOST:]PORT", help="Measure on the workers that join at this address.")
@db_option
@json_option
def search(
    selection: Selection,
    target: str | None,
    trials: int | None,
    minutes: float | None,
    space: Path | None,
    seed: int,
    devices: list[int] | None,
    rpc: str | None,
    db: Path | None,
    as_json: bool,
) -> None:
    """Tune workloads and store the winners.

    With no arguments: a small default set on the best device present, in about two minutes.
    """
    skip_pytorch()
    from attn_tune.targets import open_target, target_name
    from attn_tune.tuner import search as tuner

    is_host = (open_target().device.target if target is None else target_name(target)) == "llvm"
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
            devices=devices,
            rpc=rpc,
            progress=True,
        )
    except KeyboardInterrupt:
        raise AttnTuneError("interrupted; the finished trials are stored, and the same command resumes") from None
    print_winners(winners, as_json)
