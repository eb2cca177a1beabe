"""The registry of kernel families."""

from attn_tune.kernels.cpu.rules import CpuTiling
from attn_tune.kernels.family import Tiling
from attn_tune.kernels.mma.rules import MmaTiling
from attn_tune.kernels.simt.rules import SimtTiling
from attn_tune.kernels.wgmma.rules import WgmmaTiling
from attn_tune.problem.spec import Spec
from attn_tune.problem.workload import Shape
from attn_tune.space.config import Config
from attn_tune.space.device import Device

# Without measurements, a call goes to the first one that serves it and wants it.
FAMILIES: dict[str, type[Tiling]] = {
    family.family: family for family in (WgmmaTiling, MmaTiling, SimtTiling, CpuTiling)
}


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
