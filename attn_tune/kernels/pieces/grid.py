"""Hands a call's tiles to blocks that cannot wait for each other, in launches that are all short.

A block takes one partition of one tile, and a second launch merges the partitions. A driver resets a GPU that stays in
one launch for a second or two, so host code cuts a large call both ways: the tiles into waves, and a partition's keys
into stretches, which pass their sums on through the partition's slot. It knows only bounds on the lengths; a block that
finds nothing to do ends at once.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from copy import copy
from dataclasses import dataclass, replace
from functools import partial

from attn_tune.kernels.dialects.dialect import Dialect, Launch, Place
from attn_tune.kernels.dialects.portable import MOST_BLOCKS, Rounds
from attn_tune.kernels.emit import (
    INFINITY,
    Cell,
    Expr,
    all_of,
    any_of,
    below,
    cast,
    clamp,
    divide,
    divide_up,
    last_at_most,
    let,
    loop,
    maximum,
    minimum,
    remainder,
    select,
    stride_loop,
    when,
)
from attn_tune.kernels.family import MAX_PARTITIONS_OF_TILE, Tiling
from attn_tune.kernels.pieces.access import Access
from attn_tune.kernels.pieces.division import Sequence
from attn_tune.kernels.pieces.output import fill_padding, store_row
from attn_tune.kernels.pieces.partials import Partials
from attn_tune.kernels.pieces.softmax import RunningState, State, combine, combine_in_loop
from attn_tune.kernels.pieces.span import Steps
from attn_tune.kernels.pieces.tile import Partition, Tile

# Multiplications of one block, and of one unit, in one launch. At 3 billion a second, which a unit of a laptop's GPU
# exceeds, the second takes a fifth of a second.
BLOCK_WORK, UNIT_WORK = 2**26, 2**29
LEAST_ROWS = 4  # fewer rows take as long, since they wait for their keys
MOST_STEPS = 1024  # of a block in one launch. Mesa's software device abandons a thread's loops after 65,535 turns
MERGE_THREADS, STATES_AT_ONCE = 64, 4


def combine_many(dialect: Dialect, count: Expr, load: Callable[[Expr], State]) -> State:
    """Several at a time, so that their loads overlap."""

    def several(turn: Expr) -> State:
        indices = [let("index", turn * STATES_AT_ONCE + i) for i in range(STATES_AT_ONCE)]
        states = [(index < count, load(let("index", minimum(index, count - 1)))) for index in indices]
        return combine(dialect, [replace(x, top=let("top", select(real, x.top, -INFINITY))) for real, x in states])

    if isinstance(count, int) and count <= STATES_AT_ONCE:
        return combine(dialect, [load(index) for index in range(count)])
    return combine_in_loop(dialect, divide_up(count, STATES_AT_ONCE), several)


@dataclass(frozen=True)
class Stretch:
    """The steps from `first` up to `end` of a tile's partition."""

    tile: Tile
    steps: Steps
    first: Expr
    end: Expr
    continues: Expr  # an earlier stretch
    is_last: Expr

    def store(self, dialect: Dialect, row: Expr, column: Expr, state: State) -> None:
        tile, partition = copy(self.tile), self.tile.partition
        if tile.access.split:
            tile.partition = replace(partition, count=let("parts", select(self.is_last, partition.count, 2)))
            so_far = RunningState(state)
            with when(self.continues):
                so_far.value = combine(dialect, [Partials(tile, dialect).load(partition.number, row, column), state])
            state = so_far.value
        Partials(tile, dialect).store(row, column, state)


class Grid:
    """Made in host code. A block takes `step_keys` keys at a time."""

    def __init__(self, access: Access, tiling: Tiling, dialect: Dialect, step_keys: int) -> None:
        self._access, self._tiling, self._dialect, self._step_keys = access, tiling, dialect, step_keys
        queries, spec, split = access.queries, access.spec, access.split
        key_work = max(tiling.most_rows, LEAST_ROWS) * (spec.head_dim + spec.v_dim)
        self._stretch_steps = min(max(BLOCK_WORK // (key_work * step_keys), 1), MOST_STEPS)
        self._each = let("tiles_each", divide_up(queries.each * spec.group, tiling.tile_rows))
        tiles = self._first_tile(queries.batch, queries.tokens) if queries.listed else queries.batch * self._each
        self._tiles = let("tiles", select(queries.batch > 0, tiles, 0) * spec.kv_heads)

        keys = self._most_keys()
        self._partitions = self._most_partitions(keys)
        self._stretches: Expr = 1
        most_tiles = divide(MOST_BLOCKS, self._partitions)
        if split:
            keys = let("keys", maximum(divide(keys, self._partitions), 2 * minimum(keys >> 1, split.least_keys)))
            # The last stretch takes all that is left. Where the bits matter, that must be no more than a stretch.
            spare = tiling.tile_rows + 4 * step_keys if spec.batch_invariant else 0
            self._stretches = let("stretches", maximum(divide_up(keys + spare, self._stretch_steps * step_keys), 1))
            room = divide(maximum(split.slots, access.units), self._partitions)  # see SimtTiling.scratch_size
            most_tiles = select(self._partitions * self._stretches > 1, minimum(most_tiles, room), most_tiles)
        tile_keys = cast(divide(keys, self._stretches) + 1, "float32") * cast(self._partitions, "float32")
        affordable = cast(access.units, "float32") * (UNIT_WORK / key_work) / tile_keys
        most_tiles = let("most_tiles", clamp(cast(minimum(affordable, float(MOST_BLOCKS)), "int32"), 1, most_tiles))
        self._waves = let("waves", divide_up(self._tiles, most_tiles))
        self._wave_tiles = let("wave_tiles", divide_up(self._tiles, maximum(self._waves, 1)))

    def _most_keys(self) -> Expr:
        access, capacity = self._access, self._access.keys.capacity
        if access.window is None:
            return let("keys", capacity)
        reach = minimum(access.window, divide_up(capacity, 2)) * 2 if not access.spec.causal else access.window
        sinks = 0 if access.sink_tokens is None else minimum(access.sink_tokens, capacity - minimum(reach, capacity))
        return let("keys", minimum(capacity, reach + sinks))

    def _most_partitions(self, keys: Expr) -> Expr:
        if not (split := self._access.split):
            return 1
        if self._access.spec.batch_invariant:
            wanted = divide(split.slots_each, self._access.spec.kv_heads)
        else:
            wanted = minimum(maximum(divide(split.slots, maximum(self._tiles, 1)), split.blocks), split.slots)
        return let("most_partitions", clamp(minimum(wanted, divide(keys, split.least_keys)), 1, MAX_PARTITIONS_OF_TILE))

    def _first_tile(self, sequence: Expr, first_token: Expr) -> Expr:
        """Among ragged sequences. It leaves each one room for its tiles, and needs no sum over those before it."""
        return divide(first_token * self._access.spec.group, self._tiling.tile_rows) + sequence

    def launches(self, threads: int, attend: Callable[[Place, "Work"], None]) -> list[Launch | Rounds]:
        def of_wave(wave: Expr) -> list[Launch | Rounds]:
            first = let("first_tile", wave * self._wave_tiles)
            tiles = let("tiles_now", minimum(self._wave_tiles, self._tiles - first))

            def of_stretch(number: Expr) -> list[Launch]:
                def body(place: Place) -> None:
                    attend(place, partial(self._stretch, place, first, number))

                return [Launch(tiles * self._partitions, threads, body)]

            if not self._access.split:
                return [*of_stretch(0)]
            blocks = select(self._partitions > 1, minimum(tiles * self._merge_blocks, MOST_BLOCKS), 0)
            merge = Launch(blocks, MERGE_THREADS, partial(self._merge, first, tiles))
            return [Rounds(self._stretches, of_stretch), merge]

        launches: list[Launch | Rounds] = [Rounds(self._waves, of_wave)]
        if self._access.queries.listed:
            blocks = select(self._access.queries.ragged, self._access.units, 0)
            launches.append(Launch(blocks, MERGE_THREADS, self._pad))
        return launches

    @contextmanager
    def _tile(self, first_tile: Expr, index: Expr, partition: Expr) -> Iterator[Tile]:
        """The tile at `index` in its wave, if there is one. The last go first: under a causal mask they are longest."""
        access, rows, kv_heads = self._access, self._tiling.tile_rows, self._access.spec.kv_heads
        number = let("number", self._tiles - 1 - first_tile - index)
        owner, own = self._owner(let("tile", divide(number, kv_heads)))
        sequence, count = Sequence.read(access, rows, owner), 1
        if access.split:
            count = let("partitions", clamp(divide(sequence.tile_keys, access.split.least_keys), 1, self._partitions))
        with when(all_of(below(own, sequence.tiles), partition < count)):
            part = Partition(partition, count, let("first_slot", index * self._partitions))
            kv_head, first_row = let("kv_head", remainder(number, kv_heads)), let("first_row", own * rows)
            yield Tile(access, owner, (sequence.queries, sequence.keys), kv_head, first_row, rows, part)

    def _owner(self, tile: Expr) -> tuple[Expr, Expr]:
        """The sequence, and the tile's number within it."""
        queries = self._access.queries
        if not queries.listed:
            owner = let("sequence", divide(tile, self._each))
            return owner, let("own", tile - owner * self._each)

        def first_tile(sequence: Expr) -> Expr:
            return self._first_tile(sequence, queries.extent(sequence).start)

        owner = last_at_most(tile, queries.batch, first_tile)
        return owner, let("own", tile - first_tile(owner))

    @contextmanager
    def _stretch(self, place: Place, first_tile: Expr, number: Expr) -> Iterator[Stretch]:
        index = let("index", divide(place.block, self._partitions))
        with self._tile(first_tile, index, let("partition", place.block - index * self._partitions)) as tile:
            steps, first, end = tile.steps(self._step_keys)
            first = let("first", first + number * self._stretch_steps)
            is_last = let("is_last", any_of(number == self._stretches - 1, end - first <= self._stretch_steps))
            with when(any_of(number == 0, first < end)):
                own_end = let("end", select(is_last, end, first + self._stretch_steps))
                yield Stretch(tile, steps, first, own_end, number > 0, is_last)

    @property
    def _merge_blocks(self) -> int:
        return -(-self._tiling.most_rows * self._access.spec.v_dim // (self._dialect.columns * MERGE_THREADS))

    def _merge(self, first_tile: Expr, tiles: Expr, place: Place) -> None:
        dialect, parts = self._dialect, self._access.spec.v_dim // self._dialect.columns
        with stride_loop("share", place.block, tiles * self._merge_blocks, place.blocks) as share:
            with self._tile(first_tile, let("index", divide(share, self._merge_blocks)), 0) as tile:
                part = let("part", remainder(share, self._merge_blocks) * MERGE_THREADS + place.thread)
                row, column = let("row", divide(part, parts)), let("column", remainder(part, parts) * dialect.columns)
                with when(all_of(tile.partition.count > 1, row < tile.rows)):
                    load = partial(Partials(tile, dialect).load, row=row, column=column)
                    store_row(tile, dialect, row, column, combine_many(dialect, tile.partition.count, load))

    def _pad(self, place: Place) -> None:
        """Last of all, since offsets that are out of order spoil every row."""
        queries, broken = self._access.queries, Cell("broken", False)
        with loop("sequence", queries.batch) as sequence:
            broken.value = any_of(broken.value, queries.extent(sequence).bad)
        fill_padding(self._access, self._dialect, place, broken.value)


Work = Callable[[], AbstractContextManager[Stretch]]  # entered by all threads of a block, or by none
