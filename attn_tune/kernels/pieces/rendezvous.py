"""Merges a tile's partitions inside the launch that computed them, in parallel, on CUDA.

Partial results announce themselves. Between calls every word of the scratch is EMPTY, a NaN that no partition stores;
a merging thread reads its words until none is, and puts EMPTY back. So a merge waits for one store and one load, and
for no fence or flag.

Blocks take numbers as they finish, and each merges a share of the tile. A block stays to do so only if all the others
have started, and so are sure to finish: no order of scheduling can deadlock. When other work is waiting and the merge
is small, only the last to finish stays. The order of every sum follows from the partition count alone, so results are
repeatable.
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
    remainder,
    repeat_while,
    select,
    tree,
    when,
)
from attn_tune.kernels.family import MAX_PARTITIONS_OF_TILE
from attn_tune.kernels.memory import Memory
from attn_tune.kernels.pieces.output import store_row
from attn_tune.kernels.pieces.partials import Partials
from attn_tune.kernels.pieces.softmax import State, base_of
from attn_tune.kernels.pieces.tile import Tile

# The bytes of a tile's counter. The last block to start sets STAYING_FROM to one more than the blocks finished by then.
STARTED, FINISHED, STAYING_FROM = 0, 8, 16
MOST_MERGED_ALONE = 8192  # sums, over all partitions
PARTITIONS_PER_LANE = MAX_PARTITIONS_OF_TILE // WARP
LEVELS = WARP.bit_length() - 1


def _field(word: Expr, shift: int) -> Expr:
    return cast(word >> shift & 0xFF, "int32")


class Rendezvous:
    """`threads` threads merge, of which this is `thread`. Without scratch no tile is split, and it does nothing."""

    def __init__(self, tile: Tile, dialect: CudaDialect, thread: Expr, threads: int, turns_at_once: int = 1) -> None:
        self._tile, self._dialect, self._split = tile, dialect, tile.access.split
        self._thread, self._threads, self._turns_at_once = thread, threads, turns_at_once
        self._speaks = all_of(tile.partition.count > 1, thread == 0)
        self._at_finish = Cell("at_finish", 0, "uint32")

    def _atomic(self, operation: str, *operands: Expr) -> Expr:
        assert self._split is not None
        counter = self._split.counters.address(self._tile.partition.first_slot)
        return ptx_value(
            f"atom.relaxed.gpu.global.{operation}", "uint32", counter, *(cast(x, "uint32") for x in operands)
        )

    def start(self) -> None:
        """One thread waits here for a round trip or two."""
        if self._split:
            with when(self._speaks):
                word = Cell("word", self._atomic("add.u32", 1 << STARTED) + cast(1 << STARTED, "uint32"))
                pending = Cell("pending", _field(word.value, STARTED) == self._tile.partition.count)
                with repeat_while(pending.value):
                    marked = word.value + cast(_field(word.value, FINISHED) + 1 << STAYING_FROM, "uint32")
                    found = self._atomic("cas.b32", word.value, marked)
                    pending.value = found != word.value
                    word.value = found

    def finish(self) -> None:
        """Before the partition is stored, which hides the wait for the counter."""
        if self._split:
            with when(self._speaks):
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
            with when(rank >= 0):
                self._merge_share(rank, mergers)

    def _merge_share(self, rank: Expr, mergers: Expr) -> None:
        """In a warp's turn, enough lanes share each run of columns that all its partitions come in one round trip."""
        tile, count, columns, at_once = (
            self._tile,
            self._tile.partition.count,
            self._dialect.columns,
            self._turns_at_once,
        )
        lane, runs = self._thread & WARP - 1, tile.access.spec.v_dim // columns
        levels = let("levels", sum(cast(count > PARTITIONS_PER_LANE << i, "int32") for i in range(LEVELS)))
        per_turn, all_runs = let("per_turn", WARP >> levels), let("all_runs", tile.rows * runs)
        member, stride = (
            let("member", lane >> LEVELS - levels),
            let("stride", mergers * per_turn * (self._threads // WARP)),
        )
        first = Cell("first_run", (rank + mergers * divide(self._thread, WARP)) * per_turn)
        with repeat_while(first.value < all_runs):
            turns, wanted = [], []
            for turn in range(at_once):
                run = let("run", first.value + turn * stride + (lane & per_turn - 1))
                row, column = (
                    let("row", divide(minimum(run, all_runs - 1), runs)),
                    let("column", remainder(run, runs) * columns),
                )
                turns.append((run < all_runs, row, column))
                for partition in (member + (i << levels) for i in range(PARTITIONS_PER_LANE)):
                    wanted.append((let("exists", all_of(run < all_runs, partition < count)), partition, row, column))
            states = self._collect(wanted)
            for turn, (real, row, column) in enumerate(turns):
                state = self._across_lanes(states[turn * PARTITIONS_PER_LANE :][:PARTITIONS_PER_LANE], levels)
                with when(all_of(member == 0, real)):
                    store_row(tile, self._dialect, row, column, state)
            first.value += at_once * stride

    def _collect(self, wanted: list[tuple[Expr, Expr, Expr, Expr]]) -> list[State]:
        """Each (exists, partition, row, column), once it has arrived. One that does not exist has no weight."""
        assert self._split is not None
        scratch, partials, empty = self._split.partials, Partials(self._tile, self._dialect), cast(EMPTY, "uint32")
        words = Local("words", (len(wanted), 2 + self._dialect.columns), "uint32", fill=0)
        missing, pieces = [Cell("missing", exists) for exists, *_ in wanted], []
        for i, (_, *where) in enumerate(wanted):
            sums, weights = (let("place", offset) for offset in partials.offsets(*where))
            pieces.append([(weights, words.row(i)[:2]), (sums, words.row(i)[2:])])
        with repeat_while(any_of(*(cell.value for cell in missing))):
            for cell, own in zip(missing, pieces, strict=True):
                with when(cell.value):
                    for offset, targets in own:
                        peek(scratch, offset, targets)
            for i, cell in enumerate(missing):
                cell.value = tree(maximum, words.row(i)) == empty
        states = []
        for i, (exists, *_) in enumerate(wanted):
            with when(exists):
                for offset, targets in pieces[i]:
                    poke(scratch, offset, [empty] * len(targets))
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
