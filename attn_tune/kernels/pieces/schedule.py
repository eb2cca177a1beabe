"""Divides a call into tiles, on the device and by total keys, with no planning step.

Every block reads all the lengths and so reaches the same plan. A sequence gets partitions in proportion to its keys,
such that the call has about `slots` of them: one long sequence among short ones is spread over the whole device.
Items are numbered by sequence, then by tile from the last (under a causal mask the longest), KV head and partition.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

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
    let,
    maximum,
    minimum,
    negate,
    remainder,
    repeat_while,
    select,
    stride_loop,
    when,
)
from attn_tune.kernels.pieces.access import Access
from attn_tune.kernels.pieces.queries import Extent
from attn_tune.kernels.pieces.tile import Partition, Tile

MAX_PARTITIONS_OF_TILE = 128


def most_items(access: Access, tile_rows: int) -> Expr:
    """A bound that the host can compute."""
    queries, spec = access.queries, access.spec
    tiles = queries.batch * divide_up(queries.each * spec.group, tile_rows)
    if queries.indptr is not None:
        tiles = select(queries.ragged, divide(queries.tokens * spec.group, tile_rows) + queries.batch, tiles)
    tiles = let("tiles", tiles * spec.kv_heads)
    if access.split is None:
        return tiles
    # Partitions of split tiles never exceed the slots, and a lone sequence's tiles are all split or all whole.
    slots = access.split.slots
    return let("most_items", select(queries.batch == 1, maximum(tiles, slots), tiles + slots))


@dataclass(frozen=True)
class _Sequence:
    queries: Extent
    keys: Extent
    tiles: Expr  # under each KV head
    tile_keys: Expr  # a bound on the keys that one of them sees


class Schedule:
    def __init__(self, access: Access, dialect: Dialect, place: Place, tile_rows: int, bound: Expr) -> None:
        self._access, self._dialect, self._place, self._tile_rows, self._bound = (
            access,
            dialect,
            place,
            tile_rows,
            bound,
        )
        self._lane = let("lane", remainder(place.thread, dialect.lanes))
        batch = access.queries.batch
        work, broken = Cell("work", 0, "int64"), Cell("broken", False)
        with stride_loop("sequence", self._lane, batch, dialect.lanes, unroll=2) as index:
            sequence = self._read(index)
            work.value += cast(sequence.tiles, "int64") * cast(sequence.tile_keys, "int64")
            broken.value = any_of(broken.value, sequence.queries.bad)
        #: With q_indptr out of order no row has an owner, and no tile is handed out.
        self.broken = access.queries.indptr is not None and let("broken", dialect.lane_any(broken.value))
        if split := access.split:
            keys = cast(maximum(dialect.lane_sum(work.value), 1), "float32") * float(access.spec.kv_heads)
            # The quarter lets an exact share round down to itself, and is too little to add a partition overall.
            wanted = (cast(split.slots, "float32") + 0.25) / keys
            self._partitions_per_key = let("per_key", minimum(wanted, 1.0001 / cast(split.least_keys, "float32")))

    def _read(self, index: Expr) -> _Sequence:
        access = self._access
        queries, keys = access.queries.extent(index), access.keys.extent(index)
        tile_keys = keys.length
        if access.window is not None:
            reach = minimum(access.window, keys.length >> (0 if access.spec.causal else 1))
            sinks = 0 if access.sink_tokens is None else minimum(access.sink_tokens, keys.length - reach)
            tile_keys = minimum(keys.length, (reach if access.spec.causal else 2 * reach) + sinks)
        tiles = let("tiles", divide_up(queries.length * access.spec.group, self._tile_rows))
        return _Sequence(queries, keys, tiles, let("tile_keys", tile_keys))

    def _partitions(self, sequence: _Sequence) -> Expr:
        if self._access.split is None:
            return 1
        wanted = cast(cast(sequence.tile_keys, "float32") * self._partitions_per_key, "int32")
        return let("partitions", clamp(wanted, 1, MAX_PARTITIONS_OF_TILE))

    @contextmanager
    def tiles(self) -> Iterator[Tile]:
        """A loop over this block's tiles."""
        dialect, lane, batch = self._dialect, self._lane, self._access.queries.batch
        item = Cell("item", self._place.block)
        # The search only moves forward, a lane per sequence: the first of those sequences, and what lies before it.
        cursor = Cell("cursor", select(self.broken, batch, 0))
        items_before, slots_before = Cell("items_before", 0), Cell("slots_before", 0)
        with repeat_while(all_of(item.value < self._bound, cursor.value < batch)):
            sequence = self._read(let("index", minimum(cursor.value + lane, batch - 1)))
            partitions = self._partitions(sequence)
            items = let(
                "items",
                select(cursor.value + lane < batch, sequence.tiles * self._access.spec.kv_heads * partitions, 0),
            )
            slots = let("slots", select(partitions > 1, items, 0))
            items_through = let("items_through", items_before.value + dialect.lane_prefix(items, lane))
            slots_through = let("slots_through", slots_before.value + dialect.lane_prefix(slots, lane))
            items_after = dialect.from_lane(items_through, dialect.lanes - 1)
            found = let("found", item.value < items_after)
            with when(negate(found)):
                cursor.value += dialect.lanes
                items_before.value = items_after
                slots_before.value = dialect.from_lane(slots_through, dialect.lanes - 1)
            with when(found):
                owner = dialect.first_lane(item.value < items_through)
                number = let("number", item.value - dialect.from_lane(items_through - items, owner))
                yield self._tile(
                    let("sequence", cursor.value + owner), number, dialect.from_lane(slots_through - slots, owner)
                )
                item.value += self._place.blocks

    def _tile(self, index: Expr, item: Expr, first_slot: Expr) -> Tile:
        sequence, kv_heads = self._read(index), self._access.spec.kv_heads
        partitions = self._partitions(sequence)
        tile = let("tile", divide(item, partitions))
        partition = Partition(
            let("partition", item - tile * partitions), partitions, let("first_slot", first_slot + tile * partitions)
        )
        first_row = let("first_row", (sequence.tiles - 1 - divide(tile, kv_heads)) * self._tile_rows)
        kv_head = let("kv_head", remainder(tile, kv_heads))
        return Tile(
            self._access, index, (sequence.queries, sequence.keys), kv_head, first_row, self._tile_rows, partition
        )
