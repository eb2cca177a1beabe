from dataclasses import asdict
from typing import Any

import click

from attn_tune.commands.options import json_option, skip_pytorch
from attn_tune.commands.printing import print_json, print_table
from attn_tune.errors import TargetUnavailableError


@click.command()
@json_option
def targets(as_json: bool) -> None:
    """List the targets, with each one's device or what it lacks."""
    skip_pytorch()
    from attn_tune.kernels.families import families_on
    from attn_tune.targets import BACKENDS, open_target
    from attn_tune.targets.compiling import fingerprint

    found: list[dict[str, Any]] = []
    rows = []
    for name in BACKENDS:
        try:
            device = open_target(name).device
            fingerprint(name)  # which needs the target's compiler
        except TargetUnavailableError as error:
            found.append({"target": name, "available": False, "lacks": str(error)})
            rows.append((name, f"unavailable: {error}"))
        else:
            families = [family.family for family in families_on(device)]
            found.append(asdict(device) | {"available": True, "families": families})
            rows.append((name, f"{device.name}: {device.arch}, {device.units} units; families {', '.join(families)}"))
    if as_json:
        print_json(found)
    else:
        print_table("", ("target", "device"), rows)
