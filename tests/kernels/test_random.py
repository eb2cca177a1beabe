"""All of each search space is right, not only its defaults. ATTN_TUNE_TEST_SEEDS=first:end draws other cases."""

import json
import os
from dataclasses import replace

import numpy as np
import pytest
from places import named

from attn_tune.kernels.families import FAMILIES, is_legal
from attn_tune.measure.cases import random_case
from attn_tune.space.config import Config

DRAWS = {
    "cpu": 8,
    "emulator-simt": 2,
    "emulator80-simt": 1,
    "emulator-mma": 6,
    "emulator-wgmma": 6,
    "gpu-simt": 40,
    "gpu-mma": 60,
    "gpu-wgmma": 60,
}
MOST_TRIES = 100_000


def seeds(usual: int) -> range:
    return range(*map(int, os.environ.get("ATTN_TUNE_TEST_SEEDS", str(usual)).split(":")))


def random_config(rng, family, spec, device):
    knobs = FAMILIES[family].space().knobs
    for _ in range(MOST_TRIES):
        config = Config.of(family, {name: values[rng.integers(len(values))] for name, values in knobs.items()})
        if is_legal(spec, device, config):
            return config
    pytest.fail(f"{family} serves {spec}, but no config of its space is legal")


@pytest.mark.parametrize(
    ("place", "seed"),
    [named(name, seed, id=f"{name}-{seed}") for name, usual in DRAWS.items() for seed in seeds(usual)],
    indirect=["place"],
)
def test_random_case_and_config(place, seed):
    rng = np.random.default_rng([seed, place.target.device.capability, *place.family.encode()])
    workload = random_case(rng)
    while place.refusal(workload.spec):
        workload = random_case(rng)
    print(json.dumps(workload.to_json()))

    def choose(spec, shape, device):
        return random_config(np.random.default_rng(seed), place.family, spec, device)

    replace(place, choose=choose).check_workload(workload, seed)
