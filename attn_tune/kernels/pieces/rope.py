"""RoPE on runs of columns."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from attn_tune.kernels.dialects.dialect import Dialect, Floats
from attn_tune.kernels.emit import Expr, divide, let, select
from attn_tune.kernels.memory import Memory
from attn_tune.kernels.pieces.tile import Row, Tile

Loader = Callable[[Expr, int], Floats]  # (first column, count) of one row
Position = Callable[[Expr], Expr]  # of a pair


class Phase(NamedTuple):
    """The angles of consecutive pairs."""

    cos: Floats
    sin: Floats

    def turn(self, first: Floats, second: Floats) -> tuple[Floats, Floats]:
        parts = list(zip(first, second, self.cos, self.sin, strict=True))
        return (
            [let("turned", x * cos - y * sin) for x, y, cos, sin in parts],
            [let("turned", x * sin + y * cos) for x, y, cos, sin in parts],
        )


@dataclass(frozen=True)
class Rotator:
    dialect: Dialect
    turns: Memory
    factor: Expr
    rotary_dim: int
    interleaved: bool

    def phase(self, pair: Expr, count: int, position: Expr) -> Phase:
        """Of `count` pairs from `pair` on, which is a multiple of `count`. It includes the factor."""
        both = self.dialect.cos_sin(self.turns, pair, count, position)
        return Phase(*([let("phase", x * self.factor) for x in values] for values in both))

    def step(self, pair: Expr, count: int) -> Phase:
        """What turns their phase into that of the next position."""
        return Phase(*self.dialect.cos_sin(self.turns, pair, count, 1))

    def columns(self, load: Loader, column: Expr, count: int, position: Position, same_position: int = 0) -> Floats:
        """`count` columns of a row after rotation, from `column` on, which is a multiple of `count`.

        If pairs differ in position, `same_position` is how many in a row share one.
        """
        run = math.gcd(count, math.gcd(self.rotary_dim // 2, same_position) * (2 if self.interleaved else 1))
        return [
            value for i in range(0, count, run) for value in self._run(load, let("column", column + i), run, position)
        ]

    def _run(self, load: Loader, column: Expr, count: int, position: Position) -> Floats:
        rotates, pairs = column < self.rotary_dim, self.rotary_dim // 2
        if self.interleaved and count > 1:
            plain, pair = load(column, count), select(rotates, divide(column, 2), 0)
            turned = self.dialect.zip(*self.phase(pair, count // 2, position(pair)).turn(*self.dialect.unzip(plain)))
        else:
            is_second = (column & 1) == 1 if self.interleaved else column >= pairs
            gap = select(rotates, 1 if self.interleaved else pairs, 0)
            start = let("start", column - select(is_second, gap, 0))
            plain, pair = load(start, count), select(rotates, divide(start, 2 if self.interleaved else 1), 0)
            both = self.phase(pair, count, position(pair)).turn(plain, load(start + gap, count))
            turned = [select(is_second, second, first) for first, second in zip(*both, strict=True)]
        return [let("rotated", select(rotates, new, old)) for new, old in zip(turned, plain, strict=True)]


class TileRows:
    """Reads a tile's queries and keys as float32, rotated if the call asks for it."""

    def __init__(self, tile: Tile, dialect: Dialect) -> None:
        self._access, self._dialect, spec = tile.access, dialect, tile.access.spec
        self.rotator = None
        if rotation := tile.access.rotation:
            self.rotator = Rotator(dialect, rotation.turns, rotation.factor, spec.rotary_dim, spec.rope_interleaved)
            self._q_positions = rotation.q_positions
            self._kv_offset = let("kv_offset", rotation.kv_offsets.signed_or(0, tile.sequence))

    def query_position(self, row: Row) -> Expr:
        return self._q_positions.signed_or(self._kv_offset + row.position, *row.index[:-1])

    def key_position(self, key: Expr) -> Expr:
        return let("key_position", self._kv_offset + key)

    def query(self, row: Row, column: Expr, count: int) -> Floats:
        q = self._access.q
        return self._read(q, q.offset(*row.index), column, count, self.rotator and self.query_position(row))

    def key(self, key: Expr, offset: Expr, column: Expr, count: int) -> Floats:
        return self._read(self._access.k, offset, column, count, self.rotator and self.key_position(key))

    def value(self, offset: Expr, column: Expr, count: int) -> Floats:
        return self._read(self._access.v, offset, column, count, None)

    def _read(self, memory: Memory, offset: Expr, column: Expr, count: int, position: Expr) -> Floats:
        def load(first: Expr, columns: int) -> Floats:
            return self._dialect.load_floats(memory, offset + first, columns, self._access.spec.aligned)

        if self.rotator is None or position is None:
            return load(column, count)
        return self.rotator.columns(load, column, count, lambda _: position)
