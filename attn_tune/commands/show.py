from pathlib import Path

import click

from attn_tune.commands.options import db_option, json_option, matching, only_option, skip_pytorch, target_with
from attn_tune.commands.printing import print_winners


@click.command(short_help="List the winners.")
@target_with(help="Only this target's devices.")
@only_option
@db_option
@json_option
def show(target: str | None, only: tuple[str, ...], db: Path | None, as_json: bool) -> None:
    """List the winners, with their gain over the default and their share of the hardware's limit."""
    skip_pytorch()
    from attn_tune.store.database import read_winners
    from attn_tune.store.places import database_path
    from attn_tune.store.records import in_listing_order
    from attn_tune.targets import target_name

    wanted = target and target_name(target)
    winners = [winner for winner in read_winners(db) if wanted in (None, winner.device.target)]
    if not winners:
        click.echo(
            f"{database_path(db)} has no winners{f' for {wanted}' if wanted else ''}; run attn-tune search", err=True
        )
    winners = matching(winners, lambda winner: winner.workload.name, only)
    print_winners(in_listing_order(winners), as_json)
