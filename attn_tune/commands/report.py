from pathlib import Path

import click

from attn_tune.commands.options import PATH, db_option, json_option, matching, only_option, skip_pytorch
from attn_tune.commands.printing import print_json
from attn_tune.errors import AttnTuneError, InputError


@click.command(short_help="Write one offline HTML page of plots.")
@click.option("-o", "--output", type=PATH, default="attn-tune-report.html", show_default=True, metavar="FILE")
@only_option
@db_option
@json_option
def report(output: Path, only: tuple[str, ...], db: Path | None, as_json: bool) -> None:
    """Write one offline HTML page of plots: the roofline, the search's progress, the knobs and the failures."""
    skip_pytorch()
    from attn_tune.store.atomic import write_atomically
    from attn_tune.store.database import Database, read
    from attn_tune.store.places import database_path

    if not (names := matching(read(db, Database.names), str, only)):
        raise InputError(f"{database_path(db)} has no trials to report; run attn-tune search")
    if output.exists() and (not output.is_file() or output.samefile(database_path(db))):
        raise InputError(f"cannot write the report to {output}: it is the database, or no plain file")

    from attn_tune.report.page import render

    page = render(read(db, lambda x: x.winners(names=names)), read(db, lambda x: x.histories(names=names)))
    try:
        write_atomically(output.resolve(), page.encode())
    except OSError as error:
        raise AttnTuneError(f"cannot write the report to {output}: {error.strerror}") from None
    if as_json:
        print_json({"file": str(output)})
    else:
        click.echo(output)
