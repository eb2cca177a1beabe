"""Merges a tile's partitions inside the launch that computed them, in parallel, on CUDA.

A tile has as many shares as partitions. A block that finishes stays to merge its part of those that are left, but only
if it has seen that all the others have started, and so are sure to finish: no order of scheduling can deadlock. The
last to finish takes all that remain. When other work is waiting and the merge is small, no other stays. The order of
every sum follows from the partition count alone, so results are repeatable.

Behind a block's keys a round trip to the counter takes over a microsecond, so each starts well before it is needed.
"""

import operator
from collections.abc import Callable

from attn_tune.kernels.dialects.cuda import WARP, CudaDialect, peek, ptx_value, shuffle_xor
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
    minimum,
    negate,
    remainder,
    repeat_while,
    select,
    tree,
    when,
)
from attn_tune.kernels.family import MAX_PARTITIONS_OF_TILE
from attn_tune.kernels.memory import Memory
from attn_tune.kernels.pieces.division import quotient
from attn_tune.kernels.pieces.output import store_row
from attn_tune.kernels.pieces.parcels import Parcels, Wanted
from attn_tune.kernels.pieces.schedule import Schedule
from attn_tune.kernels.pieces.softmax import State, base_of
from attn_tune.kernels.pieces.tile import Tile
from attn_tune.problem.fields import INT32_MAX

STARTED, FINISHED, TAKEN = 0, 8, 16  # the fields of a tile's counter: blocks, blocks and shares
MOST_MERGED_ALONE = 8192  # sums, over all partitions
LEVELS = 4  # of shuffles. Two lanes are left for the parcels of a run
FEW_PER_LANE, MANY_PER_LANE, MOST_TURNS = 2, MAX_PARTITIONS_OF_TILE >> LEVELS, 4


def most_left_alone(schedule: Schedule) -> Expr:
    """In the middle of its stripe a block would wait for others that are at the start of theirs."""
    return select(schedule.in_stripe, INT32_MAX, select(schedule.more, MOST_MERGED_ALONE, 0))


def _field(word: Expr, shift: int) -> Expr:
    return cast(word >> shift & 0xFF, "int32")


class Rendezvous:
    """`threads` threads merge, of which this is `thread`. Without scratch no tile is split, and it does nothing."""

    def __init__(self, tile: Tile, dialect: CudaDialect, thread: Expr, threads: int, most_rows: int) -> None:
        self._tile, self._dialect, self._split = tile, dialect, tile.access.split
        self._thread, self._threads, self._most_rows = thread, threads, most_rows
        self._speaks = all_of(tile.partition.count > 1, thread <= 0)
        self._seen, self._at_finish = Cell("seen", 0, "uint32"), Cell("at_finish", 0, "uint32")
        self._takes = Cell("takes", 0)
        self._speaks_early = all_of(self._speaks, negate(tile.access.beside))  # else the scratch is still in use

    def _add(self, amount: Expr) -> Expr:
        """If ptxas saw that the address is the same in all lanes, it would share out the answer, and wait for it."""
        assert self._split is not None
        counter = self._split.counters.address(self._tile.partition.first_slot + self._thread)
        return ptx_value("atom.relaxed.gpu.global.add.u32", "uint32", counter, cast(amount, "uint32"))

    def start(self) -> None:
        if self._split:
            with when(self._speaks_early):
                self._add(1 << STARTED)

    def glance(self) -> None:
        """Looks whether the others have started, which spares `finish` the wait if they have."""
        if self._split:
            with when(self._speaks_early):
                self._look()

    def _look(self) -> None:
        assert self._split is not None
        peek(self._split.counters, self._tile.partition.first_slot, [self._seen.value])

    def finish(self, most_alone: Expr) -> None:
        """Before the partition is stored. A merge of so many sums is left to the last to finish."""
        if not self._split:
            return
        tile, count, seen = self._tile, self._tile.partition.count, self._seen
        if tile.access.beside is not False:
            self._dialect.await_previous(all_of(tile.access.beside, count > 1))
            with when(all_of(self._speaks, tile.access.beside)):
                self._add(1 << STARTED)
        with when(self._speaks):
            with when(count * tile.rows * tile.access.spec.v_dim > most_alone):
                with when(_field(seen.value, STARTED) < count):
                    self._look()
                left = maximum(count - cast(seen.value >> TAKEN, "int32"), 1)
                fair = quotient(left - 1, count - _field(seen.value, FINISHED)) + 1
                self._takes.value = select(_field(seen.value, STARTED) == count, fair, 0)
            self._at_finish.value = self._add((1 << FINISHED) + (self._takes.value << TAKEN))

    def merge(self, mailbox: Memory, synchronize: Callable[[], None], often_alone: Expr = False) -> None:
        """After the partition is stored.

        A partition at the end of a stripe starts late, and its block `often_alone` has the whole merge. More partitions
        for each lane then save it round trips.
        """
        if not self._split:
            return
        tile, count = self._tile, self._tile.partition.count
        with when(count > 1):
            with when(self._thread == 0):
                last = let("last", _field(self._at_finish.value, FINISHED) == count - 1)
                first = let("first_share", cast(self._at_finish.value >> TAKEN, "int32"))
                mailbox.store(mailbox.base, first)
                mailbox.store(mailbox.base + 1, select(last, count, first + self._takes.value))
                with when(last):
                    self._split.counters.store(tile.partition.first_slot, 0)
            synchronize()
            shares, parcels = (
                [let("share", mailbox.load(mailbox.base + i)) for i in (0, 1)],
                Parcels(tile, self._dialect),
            )
            each = self._most_rows * tile.access.spec.v_dim // parcels.columns // self._threads
            with either(count <= select(often_alone, FEW_PER_LANE, FEW_PER_LANE << LEVELS)) as (few, many):
                with few():
                    self._merge_shares(parcels, shares, FEW_PER_LANE, clamp(each // FEW_PER_LANE, 1, MOST_TURNS))
                with many():
                    self._merge_shares(parcels, shares, MANY_PER_LANE, 1)

    def _merge_shares(self, parcels: Parcels, shares: list[Expr], per_lane: int, at_once: int) -> None:
        """In a warp's turn, enough lanes share each parcel that all its partitions come in one round trip."""
        tile, count, lane = self._tile, self._tile.partition.count, self._thread & WARP - 1
        levels = let("levels", sum(cast(count > per_lane << i, "int32") for i in range(LEVELS)))
        per_row, per_turn = tile.access.spec.v_dim // parcels.columns, let("per_turn", WARP >> levels)
        per_share = let("per_share", (quotient(tile.rows * per_row - 1, count) | per_turn - 1) + 1)
        member, stride = let("member", lane << levels >> WARP.bit_length() - 1), per_turn * (self._threads // WARP)
        partitions = [let("partition", member + (i << levels)) for i in range(per_lane)]
        first = Cell("first_parcel", shares[0] * per_share + divide(self._thread, WARP) * per_turn)
        end = let("end", minimum(shares[1] * per_share, tile.rows * per_row))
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
