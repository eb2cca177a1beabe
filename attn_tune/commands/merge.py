from pathlib import Path

import click

from attn_tune.commands.options import PATH, db_option, json_option
from attn_tune.commands.printing import print_json


@click.command()
@click.argument("sources", nargs=-1, required=True, type=PATH, metavar="DATABASE...")
@db_option
@json_option
def merge(sources: tuple[Path, ...], db: Path | None, as_json: bool) -> None:
    """Add the trials of other databases to yours. Doing it twice changes nothing."""
    from attn_tune.store import merging
    from attn_tune.store.places import database_path, existing_database

    destination, added = database_path(db), []
    for source in [database_path(existing_database(source)) for source in sources]:
        added.append({"source": str(source), "new_trials": (count := merging.merge(source, destination))})
        click.echo(f"{source}: {count} new trials in {destination}", err=as_json)
    if as_json:
        print_json(added)
