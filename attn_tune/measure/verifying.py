"""Checks configs on a device against the reference, for `attn-tune verify`."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from attn_tune.errors import AttnTuneError
from attn_tune.kernels.families import families_for
from attn_tune.kernels.programs import Attention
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
        configs = list(family.configs(workload.spec, device, family.space()))
        cases.append((workload, configs[rng.integers(len(configs))]))
    return cases


def verify(cases: Sequence[Case], target: Target) -> Iterator[Verdict]:
    with Builders(target.device) as builders:
        builds = [builders.build(Attention(workload.spec, config)) for workload, config in cases]
        for (workload, config), build in zip(cases, builds, strict=True):
            try:
                function = target.load(build.result())
                Rig(workload, target, 1).check(Dispatcher.over(Pinned(target, config, lambda _, f=function: f)))  # type: ignore[misc]
                yield Verdict(workload, config, None)
            except AttnTuneError as error:
                yield Verdict(workload, config, str(error))
