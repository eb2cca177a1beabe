"""Where the rows of a step's keys and values are. They are found a step early, so that they can be prefetched."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from attn_tune.kernels.cpu.rules import CpuTiling
from attn_tune.kernels.dialects.cpu import prefetch
from attn_tune.kernels.emit import (
    Cell,
    Expr,
    Local,
    any_of,
    cast,
    divide,
    either,
    let,
    loop,
    remainder,
    repeat_while,
    select,
    stride_loop,
)
from attn_tune.kernels.memory import Memory
from attn_tune.kernels.pieces.tile import Tile

WHOLE_ROW = 2**16


class Prefetcher:
    """Asks for rows in step with the arithmetic: a burst would stall until most of it had arrived."""

    def __init__(self, fetch: Callable[[Expr], None], rows: int) -> None:
        self._fetch, self._rows, self._due, self._done = fetch, rows, Cell("due", 0), Cell("done", 0)

    def advance(self, share: float) -> None:
        """By so much of the rows. The shares add up to 1 at most."""
        self._due.value += int(share * self._rows * WHOLE_ROW)
        with repeat_while(self._done.value * WHOLE_ROW < self._due.value):
            self._fetch(self._done.value)
            self._done.value += 1


class Step(NamedTuple):
    """Under one head. `k` and `v` give the offsets of rows, by their number in the step."""

    first_key: Expr
    k: Callable[[Expr], Expr]
    v: Callable[[Expr], Expr]
    prefetcher: Prefetcher


class Addresses:
    """Holds two steps, under the first head of the tile."""

    def __init__(self, tiling: CpuTiling, tile: Tile) -> None:
        self._tiling, self._tile, self.bad = tiling, tile, Cell("bad", tile.bad)
        self._k, self._v = (Local(name, (2, tiling.keys), "int64") for name in ("k_rows", "v_rows"))

    def find(self, step: Expr, first_key: Expr) -> None:
        tile, access, keys, side = self._tile, self._tile.access, self._tiling.keys, let("side", step & 1)
        run = access.keys.run_length(keys)
        with either(tile.span.has(first_key, keys)) as (whole, edge):
            with whole(), stride_loop("first", 0, keys, run) as first:
                key = let("key", first_key + first)
                k, v, bad = tile.locate(key, tile.look_up(key))
                self.bad.value = any_of(self.bad.value, bad)
                with loop("index", run) as index:
                    self._k[side, first + index] = k + access.keys.further(access.k, index)
                    self._v[side, first + index] = v + access.keys.further(access.v, index)
            with edge(), loop("index", keys) as index:
                ((_, self._k[side, index], self._v[side, index]),), bad = tile.locate_run(first_key + index, 1)
                self.bad.value = any_of(self.bad.value, bad)

    def step(self, step: Expr, first_key: Expr, head: Expr) -> Step:
        access, spec, keys, heads = self._tile.access, self._tiling.spec, self._tiling.keys, self._tiling.tile_heads
        k, v = partial(_offset, access.k, self._k), partial(_offset, access.v, self._v)
        joined = access.joined_heads > 1

        def fetch(number: Expr) -> None:
            """This head's share of the next step, in the order of memory."""
            turn = let("turn", head * keys + number)
            index = select(joined, divide(turn, heads), number)
            row = step + 1, select(joined, remainder(turn, heads), head), index
            prefetch(access.k, k(*row), spec.head_dim)
            if not spec.v_in_k:
                prefetch(access.v, v(*row), spec.v_dim)

        return Step(first_key, partial(k, step, head), partial(v, step, head), Prefetcher(fetch, keys))


def _offset(memory: Memory, found: Local, step: Expr, head: Expr, index: Expr) -> Expr:
    return let("row", found[step & 1, index] + cast(head, "int64") * memory.strides[-1])
