"""Merges a tile's partitions inside the launch that computed them, in parallel, on CUDA.

Blocks take numbers as they finish, and each merges a share of the tile. A block stays to do so only if all the others
have started, and so are sure to finish: no order of scheduling can deadlock. When other work is waiting and the merge
is small, only the last to finish stays. The order of every sum follows from the partition count alone, so results are
repeatable.

Behind a block's keys an atomic takes over a microsecond, so each is issued well before its answer is needed.
"""

import operator
from collections.abc import Callable

from attn_tune.kernels.dialects.cuda import WARP, CudaDialect, ptx_value, shuffle_xor
from attn_tune.kernels.emit import (
    Cell,
    Expr,
    all_of,
    cast,
    clamp,
    divide,
    either,
    let,
    loop,
    maximum,
    remainder,
    repeat_while,
    select,
    tree,
    when,
)
from attn_tune.kernels.family import MAX_PARTITIONS_OF_TILE
from attn_tune.kernels.memory import Memory
from attn_tune.kernels.pieces.output import store_row
from attn_tune.kernels.pieces.parcels import Parcels, Wanted
from attn_tune.kernels.pieces.softmax import State, base_of
from attn_tune.kernels.pieces.tile import Tile

# The bytes of a tile's counter. The last block to start sets STAYING_FROM to one more than the blocks finished by then.
STARTED, FINISHED, STAYING_FROM = 0, 8, 16
MOST_MERGED_ALONE = 8192  # sums, over all partitions
LEVELS = 4  # of shuffles. Two lanes are left for the parcels of a run
FEW_PER_LANE, MANY_PER_LANE, MOST_TURNS = 2, MAX_PARTITIONS_OF_TILE >> LEVELS, 4


def _field(word: Expr, shift: int) -> Expr:
    return cast(word >> shift & 0xFF, "int32")


class Rendezvous:
    """`threads` threads merge, of which this is `thread`. Without scratch no tile is split, and it does nothing."""

    def __init__(self, tile: Tile, dialect: CudaDialect, thread: Expr, threads: int, most_rows: int) -> None:
        self._tile, self._dialect, self._split = tile, dialect, tile.access.split
        self._thread, self._threads, self._most_rows = thread, threads, most_rows
        self._speaks = all_of(tile.partition.count > 1, thread == 0)
        self._expected, self._found, self._at_finish = (Cell(x, 0, "uint32") for x in ("expected", "found", "finish"))

    def _atomic(self, operation: str, *operands: Expr) -> Expr:
        assert self._split is not None
        counter = self._split.counters.address(self._tile.partition.first_slot)
        return ptx_value(
            f"atom.relaxed.gpu.global.{operation}", "uint32", counter, *(cast(x, "uint32") for x in operands)
        )

    def start(self) -> None:
        if self._split:
            with when(self._speaks):
                self._expected.value = self._found.value = self._atomic("add.u32", 1 << STARTED)

    def _try_to_mark(self, word: Expr) -> None:
        self._expected.value = word
        marked = self._expected.value + cast(_field(self._expected.value, FINISHED) + 1 << STAYING_FROM, "uint32")
        self._found.value = self._atomic("cas.b32", self._expected.value, marked)

    def mark(self) -> None:
        """Once, between `start` and `finish`."""
        if self._split:
            with when(all_of(self._speaks, _field(self._found.value, STARTED) == self._tile.partition.count - 1)):
                self._try_to_mark(self._found.value + cast(1 << STARTED, "uint32"))

    def finish(self) -> None:
        """Before the partition is stored."""
        if self._split:
            with when(self._speaks):
                with repeat_while(self._found.value != self._expected.value):
                    self._try_to_mark(self._found.value)
                self._at_finish.value = self._atomic("add.u32", 1 << FINISHED)

    def merge(self, work_waits: Expr, mailbox: Memory, synchronize: Callable[[], None]) -> None:
        """After the partition is stored."""
        if not self._split:
            return
        tile, count = self._tile, self._tile.partition.count
        with when(count > 1):
            with when(self._thread == 0):
                number, staying_from = (
                    let("field", _field(self._at_finish.value, x)) for x in (FINISHED, STAYING_FROM)
                )
                alone = all_of(work_waits, count * tile.rows * tile.access.spec.v_dim <= MOST_MERGED_ALONE)
                first = let("first_merger", select(alone, count - 1, staying_from - 1))
                mailbox.store(mailbox.base, select(first < 0, -1, number - first))
                mailbox.store(mailbox.base + 1, count - first)
                with when(number == count - 1):
                    self._split.counters.store(tile.partition.first_slot, 0)
            synchronize()
            rank, mergers = (let(name, mailbox.load(mailbox.base + i)) for i, name in enumerate(("rank", "mergers")))
            parcels = Parcels(tile, self._dialect)
            each = self._most_rows * tile.access.spec.v_dim // parcels.columns // self._threads
            with when(rank >= 0), either(count <= FEW_PER_LANE << LEVELS) as (few, many):
                with few():
                    self._merge_share(parcels, rank, mergers, FEW_PER_LANE, clamp(each // FEW_PER_LANE, 1, MOST_TURNS))
                with many():
                    self._merge_share(parcels, rank, mergers, MANY_PER_LANE, 1)

    def _merge_share(self, parcels: Parcels, rank: Expr, mergers: Expr, per_lane: int, at_once: int) -> None:
        """In a warp's turn, enough lanes share each parcel that all its partitions come in one round trip."""
        tile, count, lane = self._tile, self._tile.partition.count, self._thread & WARP - 1
        levels = let("levels", sum(cast(count > per_lane << i, "int32") for i in range(LEVELS)))
        per_row, per_turn = tile.access.spec.v_dim // parcels.columns, let("per_turn", WARP >> levels)
        member, end = let("member", lane << levels >> WARP.bit_length() - 1), let("end", tile.rows * per_row)
        partitions = [let("partition", member + (i << levels)) for i in range(per_lane)]
        stride = let("stride", mergers * per_turn * (self._threads // WARP))
        first = Cell("first_parcel", (rank + mergers * divide(self._thread, WARP)) * per_turn)
        with repeat_while(first.value < end):
            own = [let("parcel", first.value + turn * stride + (lane & per_turn - 1)) for turn in range(at_once)]
            turns = [[Wanted(all_of(x < end, p < count), p, x) for p in partitions] for x in own]
            for turn, (parcel, wanted, words) in enumerate(zip(own, turns, parcels.collect(turns), strict=True)):
                with when(turn == 0 or first.value + turn * stride < end):
                    state = self._across_lanes([parcels.opened(x, words.row(i)) for i, x in enumerate(wanted)], levels)
                    with when(all_of(member == 0, parcel < end)):
                        row, column = divide(parcel, per_row), remainder(parcel, per_row) * parcels.columns
                        store_row(tile, self._dialect, let("row", row), let("column", column), state)
                    for one in wanted:
                        parcels.empty(one)
            first.value += at_once * stride

    def _across_lanes(self, outputs: list[State], levels: Expr) -> State:
        """Agrees on the top first, so that each partition is weighed only once."""
        top = Cell("top", tree(maximum, [output.top for output in outputs]))
        with loop("level", levels, unroll=1) as level:
            top.value = maximum(top.value, shuffle_xor(top.value, WARP // 2 >> level))
        base = base_of(top.value)
        weights = [let("weight", self._dialect.exp2(output.top - base) * output.total) for output in outputs]
        columns = [list(map(operator.mul, x, weights)) for x in zip(*(output.sums for output in outputs), strict=True)]
        sums = [Cell("sum", tree(operator.add, terms)) for terms in (weights, *columns)]
        with loop("level", levels, unroll=1) as level:
            for cell in sums:
                cell.value += shuffle_xor(cell.value, WARP // 2 >> level)
        return State.of([top.value, *(cell.value for cell in sums)])
