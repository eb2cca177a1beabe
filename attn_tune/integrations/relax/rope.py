"""Finds a cache's RoPE by watching TVM's kernel rotate.

The scaling, the pairing and the rotary width are arguments of no call: they exist only inside that kernel's code. And
some of TVM's scalings, such as its YaRN, turn the two columns of a pair by different angles, which no Rope does.
"""

import math
from collections.abc import Callable

import numpy as np
import tvm
from tvm.tirx import PrimFunc

from attn_tune.problem.reference import rotate
from attn_tune.problem.rope import Rope

# Each angle refines the frequency that those before it gave. At powers of two the kernel's float32 angles are exact.
PROBES = 16 ** np.arange(7)
CHECKS = np.array([0, 3, 77, 2**9, 2**14, 2**21])
TOLERANCE = 0.02  # a few roundings of bfloat16

Rotate = Callable[[np.ndarray, np.ndarray], np.ndarray]  # a row at each of some positions


def rope_of_kernel(split: PrimFunc) -> Rope | None:
    """None if the kernel does anything but a rotation."""
    turn, columns = _compiled(split), np.arange(int(split.params[0].ty.shape[2]))
    width = 2 * math.ceil(np.flatnonzero((turn(np.ones(len(columns)), PROBES) != 1).any(axis=0)).max(initial=1) / 2)
    row = np.cos(columns * 2.0)
    expected = turn(row, CHECKS)
    for interleaved in (False, True):
        pairs = columns[:width].reshape(-1, 2).T if interleaved else columns[:width].reshape(2, -1)
        turned, frequencies = turn(np.isin(columns, pairs[0]), PROBES), np.zeros(width // 2)
        for position, (cos, sin) in zip(PROBES, turned[:, pairs], strict=True):
            frequencies += np.angle((cos + 1j * sin) * np.exp(-1j * position * frequencies)) / position
        rope = Rope(frequencies=frequencies.tolist(), interleaved=interleaved)
        if np.abs(rotate(np.tile(row, (len(CHECKS), 1)), CHECKS[:, None], rope) - expected).max() < TOLERANCE:
            return rope
    return None


def _compiled(split: PrimFunc) -> Rotate:
    """For the CPU, whatever the module's target is."""
    with tvm.target.Target("llvm") as target:
        kernel = tvm.tirx.build(split.without_attr("target").with_attr("global_symbol", "split"), target)["split"]
    qkv, _, *parts, _ = (parameter.ty for parameter in split.params)
    dtype, heads, width = str(qkv.dtype), *map(int, qkv.shape[1:])

    def turn(row: np.ndarray, positions: np.ndarray) -> np.ndarray:
        rows = np.tile(row, (len(positions), heads, 1)).astype(np.float32).astype(dtype)
        results = [tvm.runtime.empty((len(positions), int(part.shape[1]), width), dtype) for part in parts]
        kernel(tvm.runtime.tensor(rows), tvm.runtime.tensor(positions.astype(np.int32)), *results, 1)
        return results[0].numpy()[:, 0].astype(np.float64)

    return turn
