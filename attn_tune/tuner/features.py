"""What the cost model knows of a candidate: its knobs, the sizes that follow from them, and its workload."""

import math

import numpy as np

from attn_tune.kernels.families import FAMILIES, tiling_of
from attn_tune.kernels.gpu_rules import GpuTiling
from attn_tune.problem.dtypes import item_bytes
from attn_tune.problem.workload import Workload
from attn_tune.space.config import Config
from attn_tune.space.device import Device

KNOBS = sorted({name for family in FAMILIES.values() for name in family.space().knobs})


def features(workload: Workload, device: Device, config: Config) -> np.ndarray:
    """All as logarithms, so that one model serves workloads of any size."""
    spec, tiling = workload.spec, tiling_of(workload.spec, device, config)
    rows = sum(count * q_len for count, q_len, _ in workload.batch) * spec.q_heads
    tiles = (
        sum(count * math.ceil(q_len * spec.group / tiling.tile_rows) for count, q_len, _ in workload.batch)
        * spec.kv_heads
    )
    keys, slots = (
        min(float(workload.kv_lens.mean()), workload.window or math.inf),
        device.units * config.knobs["partitions"],
    )
    splits = max(min(slots // max(tiles, 1), keys // config.knobs["partition_keys"]), 1)
    resident = threads = 1
    if isinstance(tiling, GpuTiling):
        resident, threads = device.shared_bytes // tiling.shared_bytes, tiling.block_threads
    waves = tiles * splits / (device.units * resident)
    values = [
        *(config.knobs.get(name, 0) for name in KNOBS),
        1 + list(FAMILIES).index(config.family),
        tiling.tile_rows,
        rows / max(tiles * tiling.tile_rows, 1),  # the share of the tiles' rows that is real
        threads,
        resident,
        resident * threads,
        splits,
        keys / splits,
        tiles * splits / device.units,
        waves,
        waves / max(math.ceil(waves), 1),
        rows / (len(workload.q_lens) * spec.kv_heads),
        keys,
        spec.head_dim * item_bytes(spec.kv_dtype),
    ]
    return np.log2(np.maximum(values, 2.0**-8), dtype=np.float32)
