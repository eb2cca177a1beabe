"""What the cost model knows of a candidate: its knobs, how it fills the device, and its workload."""

import math
from typing import NamedTuple

import numpy as np

from attn_tune.kernels.families import FAMILIES, tiling_of
from attn_tune.problem.dtypes import item_bytes
from attn_tune.problem.workload import Workload
from attn_tune.space.config import Config
from attn_tune.space.device import Device


class _Sizes(NamedTuple):
    """Of one build."""

    tile_rows: int
    tiles: int  # in the call
    threads: int  # in a block
    resident: int  # blocks on a unit
    buffer_bytes: int  # of a block: what its pipeline can have on the way


class Features:
    """All as logarithms, so that one model serves workloads of any size."""

    def __init__(self, workload: Workload, device: Device) -> None:
        self._workload, self._device = workload, device
        self._knobs = sorted({name for family in FAMILIES.values() for name in family.space().knobs})
        self._keys = min(float(workload.kv_lens.mean()), workload.window or math.inf)
        self._skew = float(workload.kv_lens.max() / max(workload.kv_lens.mean(), 1))
        self._sizes: dict[Config, _Sizes] = {}

    def _sizes_of(self, build: Config) -> _Sizes:
        if build not in self._sizes:
            spec = self._workload.spec
            tiling = tiling_of(spec, self._device, build)
            items = int((-(-self._workload.q_lens * spec.group // tiling.item_rows)).sum()) * spec.kv_heads
            tiles = items * (tiling.item_rows // tiling.tile_rows)
            threads, buffer_bytes = getattr(tiling, "block_threads", 1), getattr(tiling, "shared_bytes", 0)
            self._sizes[build] = _Sizes(tiling.tile_rows, max(tiles, 1), threads, tiling.resident, buffer_bytes)
        return self._sizes[build]

    def __call__(self, config: Config) -> np.ndarray:
        spec, shape, units, knobs = self._workload.spec, self._workload.shape, self._device.units, config.knobs
        tile_rows, tiles, threads, resident, buffer_bytes = self._sizes_of(config.build)
        rows, fits_at_once = shape.queries * spec.q_heads, tiles <= units * resident
        aim = min(knobs["blocks"], resident, knobs["partitions"]) if fits_at_once else knobs["partitions"]
        splits = max(min(units * aim // tiles, self._keys // knobs["partition_keys"]), 1)
        waves = tiles * splits / (units * resident)
        active = min(tiles * splits / units, resident)  # blocks on a unit at a time
        values = [
            *(knobs.get(name, 0) for name in self._knobs),
            1 + list(FAMILIES).index(config.family),
            tile_rows,
            rows / (tiles * tile_rows),  # the share of the tiles' rows that is real
            threads,
            resident,
            active * threads,
            active * buffer_bytes,
            splits,
            self._keys / splits,
            tiles * splits / units,
            waves,
            waves / math.ceil(waves),
            rows / (shape.batch * spec.kv_heads),
            self._keys,
            self._skew,
            spec.head_dim * item_bytes(spec.kv_dtype),
        ]
        return np.log2(np.maximum(values, 2.0**-8), dtype=np.float32)
