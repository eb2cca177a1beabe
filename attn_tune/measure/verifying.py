"""Checks configs on a device against the reference, for `attn-tune verify`."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import tvm_ffi

from attn_tune.errors import AttnTuneError
from attn_tune.kernels.families import families_for
from attn_tune.kernels.programs import Program
from attn_tune.measure.builders import Builders
from attn_tune.measure.cases import edge_cases, random_case
from attn_tune.measure.rig import Rig
from attn_tune.problem.workload import Workload
from attn_tune.runtime.dispatcher import Dispatcher
from attn_tune.runtime.sources import Pinned
from attn_tune.space.config import Config
from attn_tune.space.device import Device
from attn_tune.targets.target import Target

Case = tuple[Workload, Config]


class Verdict(NamedTuple):
    workload: Workload
    config: Config
    fault: str | None


def standard_cases(device: Device, random_count: int, seed: int) -> list[Case]:
    """The edge cases on each family's default, then random workloads on random legal configs."""
    cases = [
        (w, family.default(w.spec, w.shape, device)) for w in edge_cases() for family in families_for(w.spec, device)
    ]
    rng = np.random.default_rng(seed)
    for workload in (random_case(rng) for _ in range(random_count)):
        families = families_for(workload.spec, device)
        family = families[rng.integers(len(families))]
        knobs = {name: int(rng.choice(values)) for name, values in family.space().knobs.items()}
        cases.append((workload, family.nearest_legal(workload.spec, device, Config.of(family.family, knobs))))
    return cases


def verify(cases: Sequence[Case], target: Target) -> Iterator[Verdict]:
    with Builders(target.device) as builders:

        def load(program: Program) -> tvm_ffi.Function:
            return target.load(builders.build(program).result())

        dispatchers = [Dispatcher.over(Pinned(target, config, load)) for _, config in cases]
        for (workload, _), dispatcher in zip(cases, dispatchers, strict=True):
            for program in dispatcher.programs([workload], target.device):
                builders.build(program)
        for (workload, config), dispatcher in zip(cases, dispatchers, strict=True):
            try:
                Rig(workload, target, 1).check(dispatcher)
                yield Verdict(workload, config, None)
            except AttnTuneError as error:
                yield Verdict(workload, config, str(error))
