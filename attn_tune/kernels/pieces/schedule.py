"""Hands a call's tiles to its blocks.

An item is one partition of one tile. A sequence's tiles go from the last, which under a causal mask is the longest.
A block starts on the item of its own number. Unless it has a stripe, a dealer gives it the next ones, usually by
tickets, so that the work is balanced however long the items take.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

from attn_tune.kernels.dialects.dialect import Dialect, Place
from attn_tune.kernels.emit import (
    Cell,
    Expr,
    all_of,
    any_of,
    cast,
    clamp,
    divide,
    divide_up,
    is_constant,
    let,
    minimum,
    negate,
    remainder,
    repeat_while,
    select,
    when,
)
from attn_tune.kernels.family import MAX_PARTITIONS_OF_TILE, Tiling
from attn_tune.kernels.pieces.access import Access
from attn_tune.kernels.pieces.division import Budget, Division, Found, Sequence, Survey, quotient
from attn_tune.kernels.pieces.stripes import Stripes
from attn_tune.kernels.pieces.tile import Partition, Tile
from attn_tune.kernels.pieces.uneven import Uneven
from attn_tune.problem.dtypes import item_bytes


def block_count(access: Access, tiling: Tiling) -> Expr:
    """As many as the device holds at once, unless the host can tell that there are fewer items.

    A call of few tiles gets only the blocks that it aims for: with idle ones among them, the hardware would put two
    working blocks on some multiprocessors and none on others.
    """
    queries, spec = access.queries, access.spec
    tiles = queries.batch * divide_up(queries.each * spec.group, tiling.item_rows)
    if queries.listed:
        tiles = select(queries.ragged, divide(queries.tokens * spec.group, tiling.item_rows) + queries.batch, tiles)
    items = cast(tiles * access.dealt_heads, "int64")
    per_unit: Expr = tiling.resident
    if access.split:
        few = all_of(
            2 * items <= cast(access.units * access.split.blocks, "int64"),
            not spec.batch_invariant or queries.batch == 1,
        )
        per_unit = select(few, access.split.blocks, per_unit)
        items *= cast(clamp(divide(access.keys.capacity, access.split.least_keys), 1, MAX_PARTITIONS_OF_TILE), "int64")
    return let("blocks", cast(clamp(items, 1, cast(access.units * per_unit, "int64")), "int32"))


class Dealer(Protocol):
    def next_item(self, item: Expr, more: Expr) -> Expr:
        """`more` is the same in all blocks: whether there may be more items than blocks."""

    def ran_out(self, item: Expr, items: Expr) -> None:
        """This block was dealt `item`, but there are only so many."""


class Strides:
    def __init__(self, place: Place) -> None:
        self._blocks = place.blocks

    def next_item(self, item: Expr, more: Expr) -> Expr:
        return item + self._blocks

    def ran_out(self, item: Expr, items: Expr) -> None:
        pass


class Schedule:
    def __init__(
        self, access: Access, tiling: Tiling, dialect: Dialect, place: Place, budget: Budget | None = None
    ) -> None:
        self._access, self._place, self._tile_rows = access, place, tiling.item_rows
        self._cached_bytes, lane = tiling.cached_bytes, let("lane", remainder(place.thread, dialect.lanes))
        survey = self._survey = Survey.take(access, dialect, tiling.item_rows, lane)
        budget = budget or Budget.of(access, place.blocks, survey.tiles, dialect.is_host)
        # A CPU merges in a second pass over the items, which a stripe's would have to repeat.
        self._division = Division(access, survey, budget, place.blocks, tiling, not dialect.is_host)
        plan = self._division.stripes
        self._stripes = plan and Stripes(access, dialect, tiling.item_rows, plan, place, lane)
        self._uneven = Uneven(access, dialect, tiling.item_rows, survey, self._division, lane, place.blocks)
        self.broken = survey.broken
        self._more, self._in_stripe = Cell("more", False), Cell("in_stripe", False)

    @property
    def more(self) -> Expr:
        """Whether there may be more items than blocks, which are then dealt."""
        return self._more.value

    @property
    def striped(self) -> Expr:
        return self._division.striped

    @property
    def in_stripe(self) -> Expr:
        """Whether this block's stripe goes on after this item."""
        return self._in_stripe.value

    @contextmanager
    def tiles(self, dealer: Dealer) -> Iterator[Tile]:
        """A loop over this block's tiles."""
        item, going, division = Cell("item", self._place.block), Cell("going", True), self._division
        with repeat_while(going.value):
            found = Found()
            if division.even is not False:
                with when(division.even):
                    self._compute(item.value, found)
            if self._stripes:
                with when(division.striped):
                    self._in_stripe.value = self._stripes.find(found)
            with when(negate(any_of(division.even, division.striped))):
                self._uneven.find(item.value, found, self._more)
            with when(negate(found.exists.value)):
                dealer.ran_out(item.value, found.items.value)
            with when(found.exists.value):
                yield self._tile(found)
                item.value = dealer.next_item(item.value, self.more)
            going.value = all_of(found.exists.value, any_of(self.more, self.in_stripe))

    def _compute(self, item: Expr, found: Found) -> None:
        survey, partitions, heads = self._survey, self._division.even_partitions, self._access.dealt_heads
        whole, before = self._division.whole_tiles, 0  # the tiles before the run of like ones that the item is in
        found.items.value = survey.tiles * partitions - (0 if whole is None else whole * (partitions - 1))
        found.exists.value, self._more.value = item < found.items.value, found.items.value > self._place.blocks
        if whole is not None:
            before, partitions = (let("run", select(item < whole, *x)) for x in ((0, whole), (1, partitions)))
        tile = quotient(item - before, partitions)
        found.divide(item - before - tile * partitions, partitions, tile * partitions)
        found.cut_equally()
        with when(found.exists.value):
            head, own_tile = self._interleaved(before + tile)
            found.sequence.value, found.number.value = divide(head, heads), own_tile * heads + remainder(head, heads)

    def _interleaved(self, turn: Expr) -> tuple[Expr, Expr]:
        """The KV head, counted through the batch, and the tile under it.

        Heads go in groups whose keys about fit the cache, each group's longest tiles first. The groups are equal: a
        small last one would start its long tiles too late.
        """
        spec, tiles = self._access.spec, self._survey.most_tiles
        if is_constant(tiles):  # a decode's tiles are equally long, and neighbours share their reads best
            return divide(turn, tiles), remainder(turn, tiles)
        heads = let("heads", self._access.queries.batch * self._access.dealt_heads)
        key_share = (spec.head_dim + spec.v_dim) * item_bytes(spec.kv_dtype) / self._cached_bytes
        loads = cast(self._survey.longest, "float32") * cast(heads, "float32") * key_share
        together = let("together", quotient(heads - 1, let("groups", clamp(cast(loads + 0.5, "int32"), 1, heads))) + 1)
        first = let("first_head", quotient(turn, together * tiles) * together)
        within, count = let("within", turn - first * tiles), let("count", minimum(together, heads - first))
        tile = quotient(within, count)
        return let("head", first + within - tile * count), tile

    def _tile(self, found: Found) -> Tile:
        index, number, kv_heads = let("sequence", found.sequence.value), found.number.value, self._access.dealt_heads
        sequence = Sequence.read(self._access, self._tile_rows, index)
        whole = is_constant(sequence.tiles) and sequence.tiles == 1
        first_row = 0 if whole else let("first_row", (sequence.tiles - 1 - divide(number, kv_heads)) * self._tile_rows)
        cells = found.partition, found.partitions, found.first_slot, found.start, found.stop
        partition = Partition(*(cell.value for cell in cells))
        kv_head = let("kv_head", remainder(number, kv_heads))
        return Tile(
            self._access, index, (sequence.queries, sequence.keys), kv_head, first_row, self._tile_rows, partition
        )
