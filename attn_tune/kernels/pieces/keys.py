"""KV addressing: how many keys a sequence has, and where each one is."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

from attn_tune.kernels.emit import Expr, any_of, below, cast, divide, let, minimum, negate, remainder, select
from attn_tune.kernels.memory import Indices, Memory
from attn_tune.kernels.pieces.queries import Extent, checked_extent

MAX_KEYS = 2**30  # so that a position plus a window fits 32 bits


class Keys(ABC):
    """Finding a key takes two steps, so that a kernel can look up the next page while it works on this one."""

    @property
    @abstractmethod
    def capacity(self) -> Expr:
        """A bound on one sequence's keys, which the host can compute."""

    @property
    @abstractmethod
    def axes(self) -> tuple[Expr, Expr]:
        """How many pages or sequences k and v have, and how many tokens each of those."""

    @abstractmethod
    def extent(self, sequence: Expr) -> Extent:
        """`length` counts the keys; `start` means something only to this class."""

    def run_length(self, keys: int) -> int:
        """Of `keys` keys that start at a multiple of `keys`, how many in a row share one look-up."""
        return keys

    @staticmethod
    def further(memory: Memory, keys: int) -> Expr:
        """What the offset of a row of k or v gains over `keys` keys of one run."""
        return cast(memory.strides[-2], "int64") * keys

    def look_up(self, extent: Extent, key: Expr, wanted: Expr = True) -> list[Expr]:
        return []

    @abstractmethod
    def locate(self, sequence: Expr, extent: Extent, key: Expr, entry: list[Expr]) -> tuple[tuple[Expr, ...], Expr]:
        """The key's index in k and v, and whether `entry` was bad. The index is inside the arrays either way."""


@dataclass(frozen=True)
class DenseKeys(Keys):
    batch: Expr
    tokens: Expr
    starts: Indices
    ends: Indices

    @property
    def axes(self) -> tuple[Expr, Expr]:
        return self.batch, self.tokens

    @property
    def capacity(self) -> Expr:
        return self.tokens

    def extent(self, sequence: Expr) -> Extent:
        return checked_extent(self.starts.at_or(0, sequence), self.ends.at_or(self.capacity, sequence), self.capacity)

    def locate(self, sequence: Expr, extent: Extent, key: Expr, entry: list[Expr]) -> tuple[tuple[Expr, ...], Expr]:
        return (sequence, extent.start + key), False


@dataclass(frozen=True)
class RaggedKeys(Keys):
    tokens: Expr
    indptr: Indices

    @property
    def axes(self) -> tuple[Expr, Expr]:
        return 1, self.tokens

    @property
    def capacity(self) -> Expr:
        return self.tokens

    def extent(self, sequence: Expr) -> Extent:
        return checked_extent(self.indptr.at(sequence), self.indptr.at(sequence + 1), self.tokens)

    def locate(self, sequence: Expr, extent: Extent, key: Expr, entry: list[Expr]) -> tuple[tuple[Expr, ...], Expr]:
        return (extent.start + key,), False


@dataclass(frozen=True)
class PagedKeys(Keys):
    """`table` is [batch, listed], or with `indptr` a flat list of that length."""

    page_size: int
    pages: Expr
    table: Indices
    listed: Expr
    length: Callable[[Expr, Expr], Expr]  # of a sequence, given it and the number of pages listed for it
    indptr: Indices | None = None

    @property
    def axes(self) -> tuple[Expr, Expr]:
        return self.pages, self.page_size

    def _room(self, listed: Expr) -> Expr:
        return select(self.pages > 0, minimum(listed, MAX_KEYS // self.page_size) * self.page_size, 0)

    @property
    def capacity(self) -> Expr:
        return self._room(self.listed)

    def extent(self, sequence: Expr) -> Extent:
        """`start` is the sequence's row of the table, or where its part of the flat list begins."""
        own = Extent(sequence, self.listed)
        if self.indptr is not None:
            own = checked_extent(self.indptr.at(sequence), self.indptr.at(sequence + 1), self.listed)
        keys = checked_extent(0, self.length(sequence, own.length), self._room(own.length))
        return Extent(own.start, keys.length, any_of(own.bad, keys.bad))

    def run_length(self, keys: int) -> int:
        return math.gcd(keys, self.page_size)

    def look_up(self, extent: Extent, key: Expr, wanted: Expr = True) -> list[Expr]:
        column = divide(key, self.page_size)
        index = (extent.start, column) if self.indptr is None else (extent.start + column,)
        return self.table.fetch(*index, wanted=wanted)

    def locate(self, sequence: Expr, extent: Extent, key: Expr, entry: list[Expr]) -> tuple[tuple[Expr, ...], Expr]:
        page = let("page", Indices.join(entry))
        inside = let("inside", below(page, self.pages))
        return (select(inside, page, 0), remainder(key, self.page_size)), negate(inside)
