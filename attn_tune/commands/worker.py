from contextlib import suppress
from functools import partial

import click

from attn_tune.commands.options import skip_pytorch, target_option


@click.command(short_help="Serve a device to searches on other machines.")
@target_option
@click.option("--rpc", required=True, metavar="[HOST:]PORT", help="The address of `search --rpc`.")
@click.option("--listen", metavar="[HOST:]PORT", help="Where searches reach it. [default: a free port on loopback]")
@click.option("--device", type=click.IntRange(0), default=0, metavar="N", help="Which of the target's devices.")
def worker(target: str | None, rpc: str, listen: str | None, device: int) -> None:
    """Serve a device to searches on other machines, until Ctrl-C.

    It runs whatever code it is sent, so let only people whom you trust reach its port.
    """
    skip_pytorch()
    from attn_tune.tuner.remote import Address, serve

    place = None if listen is None else Address.parse("--listen", listen)
    with suppress(KeyboardInterrupt):
        serve(target, device, Address.parse("--rpc", rpc), place, partial(click.echo, err=True))
