"""The registry of kernel families: attn-tune's own, and those that other packages name in an entry point."""

import logging
from collections.abc import Iterator
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from attn_tune.kernels.cpu.rules import CpuTiling
from attn_tune.kernels.family import Tiling
from attn_tune.kernels.mma.rules import MmaTiling
from attn_tune.kernels.simt.rules import SimtTiling
from attn_tune.kernels.wgmma.rules import WgmmaTiling
from attn_tune.problem.spec import Spec
from attn_tune.problem.workload import Shape
from attn_tune.space.config import RUN_TIME_KNOBS, Config
from attn_tune.space.device import Device

ENTRY_POINTS = "attn_tune.families"
OWN: tuple[type[Tiling], ...] = (WgmmaTiling, MmaTiling, SimtTiling, CpuTiling)


def _installed() -> Iterator[type[Tiling]]:
    """Other packages' families. One that is broken must not stop the others from serving."""
    names = {family.family for family in OWN}
    for entry in sorted(metadata.entry_points(group=ENTRY_POINTS), key=lambda entry: entry.name):
        try:
            family = entry.load()
            if not issubclass(family, Tiling) or family.family in names:
                raise TypeError("it must be a subclass of Tiling with a name of its own")
            if not family.space().knobs.keys() >= set(RUN_TIME_KNOBS):
                raise TypeError(f"its space must have the knobs {', '.join(RUN_TIME_KNOBS)}")
        except Exception as error:
            logging.getLogger("attn_tune").warning("attn-tune cannot use the family %s: %s", entry.value, error)
        else:
            names.add(family.family)
            yield family


# Without measurements, a call goes to the first one that serves it and wants it. So another package's must win one.
FAMILIES: dict[str, type[Tiling]] = {family.family: family for family in (*OWN, *_installed())}


def outside_sources() -> list[Path]:
    """The files of other packages' families: all that lie in the packages of their rules and generators."""
    modules = [name for x in FAMILIES.values() if x not in OWN for name in (x.__module__, x.generator)]
    found = filter(None, map(find_spec, {name.rpartition(".")[0] or name for name in modules}))
    return [
        file
        for spec in found
        for place in spec.submodule_search_locations or [str(spec.origin)]
        for file in (Path(place).rglob("*.py") if spec.submodule_search_locations else [Path(place)])
    ]


def families_on(device: Device) -> list[type[Tiling]]:
    return [family for family in FAMILIES.values() if device.target in family.targets]


def families_for(spec: Spec, device: Device) -> list[type[Tiling]]:
    return [family for family in families_on(device) if not family.refusal(spec, device)]


def default_config(spec: Spec, shape: Shape, device: Device) -> Config:
    family = next(family for family in families_for(spec, device) if family.wants(spec, shape, device))
    return family.default(spec, shape, device)


def is_legal(spec: Spec, device: Device, config: Config) -> bool:
    family = FAMILIES.get(config.family)
    return family is not None and device.target in family.targets and family.is_legal(spec, device, config)


def tiling_of(spec: Spec, device: Device, config: Config) -> Tiling:
    return FAMILIES[config.family](spec, device, **config.build_knobs)
