"""Merges a tile's partitions inside the launch that computed them, in parallel, on CUDA.

Partial results announce themselves. Between calls every word of the scratch is EMPTY, a NaN that no partition stores;
a merging thread reads its words until none is, and puts EMPTY back. So a merge waits for one store and one load, and
for no fence or flag.

Blocks take numbers as they finish, and each merges the share of the tile that has its number. A block stays to do so
only if all the others have started, and so are sure to finish; the shares of those that left go to the last one to
start. No order of scheduling can deadlock. When other work is waiting, only the last to finish stays, and merges all.
The order of every sum follows from the partition count alone, so results are repeatable.
"""

import operator
from collections.abc import Callable

from attn_tune.kernels.dialects.cuda import EMPTY, WARP, CudaDialect, peek, poke, ptx_value, shuffle_xor
from attn_tune.kernels.emit import (
    INFINITY,
    Cell,
    Expr,
    Local,
    all_of,
    any_of,
    bits_as,
    cast,
    divide,
    let,
    loop,
    maximum,
    minimum,
    negate,
    remainder,
    repeat_while,
    select,
    stride_loop,
    tree,
    when,
)
from attn_tune.kernels.family import MAX_PARTITIONS_OF_TILE
from attn_tune.kernels.memory import Memory
from attn_tune.kernels.pieces.division import quotient
from attn_tune.kernels.pieces.output import store_row
from attn_tune.kernels.pieces.partials import Partials
from attn_tune.kernels.pieces.softmax import State, base_of
from attn_tune.kernels.pieces.tile import Tile

STARTED, FINISHED = 0, 16  # the two halves of a tile's counter
MOST_MERGED_ALONE = 16
PARTITIONS_PER_LANE = MAX_PARTITIONS_OF_TILE // WARP
LEVELS = WARP.bit_length() - 1


def _field(word: Expr, shift: int) -> Expr:
    return cast(word >> shift & 0xFFFF, "int32")


class Rendezvous:
    def __init__(self, tile: Tile, dialect: CudaDialect, thread: Expr, threads: int) -> None:
        """Announces that this partition has started. `threads` threads will merge, of which this is `thread`."""
        assert tile.access.split is not None
        self._tile, self._dialect, self._split = tile, dialect, tile.access.split
        self._thread, self._threads = thread, threads
        self._at_start = self._count(STARTED)

    def _count(self, field: int) -> Expr:
        before = Cell("counted", 0, "uint32")
        with when(all_of(self._tile.partition.count > 1, self._thread == 0)):
            counter = self._split.counters.address(self._tile.partition.first_slot)
            before.value = ptx_value("atom.relaxed.gpu.global.add.u32", "uint32", counter, cast(1 << field, "uint32"))
        return before.value

    def finish(self) -> None:
        """Before the partition is stored, which hides the wait for the counter."""
        self._at_finish = self._count(FINISHED)

    def merge(self, work_waits: Expr, mailbox: Memory, synchronize: Callable[[], None]) -> None:
        """After the partition is stored."""
        count = self._tile.partition.count
        with when(count > 1):
            with when(self._thread == 0):
                number = let("number", _field(self._at_finish, FINISHED))
                patient = any_of(negate(work_waits), count > MOST_MERGED_ALONE)
                stays = any_of(number == count - 1, all_of(patient, _field(self._at_finish, STARTED) == count))
                left = select(_field(self._at_start, STARTED) == count - 1, _field(self._at_start, FINISHED), 0)
                mailbox.store(mailbox.base, select(stays, number, -1))
                mailbox.store(mailbox.base + 1, select(patient, left, number))
                with when(number == count - 1):
                    self._split.counters.store(self._tile.partition.first_slot, 0)
            synchronize()
            own, inherited = (let(name, mailbox.load(mailbox.base + i)) for i, name in enumerate(("own", "inherited")))
            with when(own >= 0):
                self._merge_shares(own, inherited)

    def _merge_shares(self, own: Expr, inherited: Expr) -> None:
        """Share `own`, and the first `inherited` ones. A share is whole turns of a warp.

        In a turn, enough lanes share each run of columns that all its partitions are loaded in one round trip.
        """
        tile, count, columns = self._tile, self._tile.partition.count, self._dialect.columns
        lane, runs = self._thread & WARP - 1, tile.access.spec.v_dim // columns
        levels = let("levels", sum(cast(count > PARTITIONS_PER_LANE << i, "int32") for i in range(LEVELS)))
        per_turn, all_runs = let("per_turn", WARP >> levels), let("all_runs", tile.rows * runs)
        share = quotient((all_runs + per_turn - 1 >> LEVELS - levels) + count - 1, count)
        with stride_loop("turn", divide(self._thread, WARP), (inherited + 1) * share, self._threads // WARP) as turn:
            turn = select(turn < inherited * share, turn, turn + (own - inherited) * share)
            run, member = let("run", turn * per_turn + (lane & per_turn - 1)), let("member", lane >> LEVELS - levels)
            row = let("row", divide(minimum(run, all_runs - 1), runs))
            column = let("column", remainder(run, runs) * columns)
            partitions = [member + (i << levels) for i in range(PARTITIONS_PER_LANE)]
            states = self._collect(
                [(x, let("exists", all_of(run < all_runs, x < count))) for x in partitions], row, column
            )
            state = self._across_lanes(states, levels)
            with when(all_of(member == 0, run < all_runs)):
                store_row(tile, self._dialect, row, column, state)

    def _collect(self, partitions: list[tuple[Expr, Expr]], row: Expr, column: Expr) -> list[State]:
        """The states of those that exist, once they have arrived. The others have no weight."""
        scratch, partials, columns = self._split.partials, Partials(self._tile, self._dialect), self._dialect.columns
        words, places = Local("words", (len(partitions), 2 + columns), "uint32", fill=0), []
        for i, (partition, exists) in enumerate(partitions):
            sums, weights = (let("place", offset) for offset in partials.offsets(partition, row, column))
            places.append((exists, [(weights, words.row(i)[:2]), (sums, words.row(i)[2:])]))
        waiting = Cell("waiting", True)
        with repeat_while(waiting.value):
            for exists, pieces in places:
                with when(exists):
                    for offset, targets in pieces:
                        peek(scratch, offset, targets)
            every_word = [word for i in range(len(partitions)) for word in words.row(i)]
            waiting.value = tree(maximum, every_word) == cast(EMPTY, "uint32")
        states = []
        for i, (exists, pieces) in enumerate(places):
            with when(exists):
                for offset, targets in pieces:
                    poke(scratch, offset, [cast(EMPTY, "uint32")] * len(targets))
            top, *rest = (let("partial", bits_as(word, "float32")) for word in words.row(i))
            states.append(State.of([let("top", select(exists, top, -INFINITY)), *rest]))
        return states

    def _across_lanes(self, states: list[State], levels: Expr) -> State:
        """Agrees on the top first, so that each state is weighed only once."""
        top = Cell("top", tree(maximum, [state.top for state in states]))
        with loop("level", levels, unroll=1) as level:
            top.value = maximum(top.value, shuffle_xor(top.value, WARP // 2 >> level))
        base = base_of(top.value)
        weights = [let("weight", self._dialect.exp2(state.top - base)) for state in states]
        columns = zip(*(state.fields[1:] for state in states), strict=True)
        sums = [Cell("sum", tree(operator.add, list(map(operator.mul, column, weights)))) for column in columns]
        with loop("level", levels, unroll=1) as level:
            for cell in sums:
                cell.value += shuffle_xor(cell.value, WARP // 2 >> level)
        return State.of([top.value, *(cell.value for cell in sums)])
