"""What the partitions of a tile pass each other within one launch, on CUDA.

Parcels announce themselves. Between calls every word of the scratch is EMPTY, a NaN that no partition stores; a
merging thread reads its words until none is, and puts EMPTY back. So a merge waits for one store and one load, and for
no fence or flag.

A merge's time follows its bytes, so a partition passes its own output, in the output's type. A slot holds those rows,
then a top and a total for each run of columns. One warp reads a run, and so can empty its weights too.
"""

from typing import NamedTuple

from attn_tune.kernels.dialects.cuda import EMPTY, CudaDialect, peek, poke
from attn_tune.kernels.emit import (
    INFINITY,
    Cell,
    Expr,
    Local,
    all_of,
    any_of,
    bits_as,
    cast,
    let,
    maximum,
    negate,
    remainder,
    repeat_while,
    select,
    tree,
    when,
)
from attn_tune.kernels.family import slot_floats
from attn_tune.kernels.pieces.output import normalized
from attn_tune.kernels.pieces.softmax import State
from attn_tune.kernels.pieces.tile import Tile
from attn_tune.problem.dtypes import item_bytes

PARCEL_WORDS, WEIGHT_WORDS = 4, 2


class Wanted(NamedTuple):
    exists: Expr
    partition: Expr
    parcel: Expr  # counted through the tile's rows


class Parcels:
    def __init__(self, tile: Tile, dialect: CudaDialect) -> None:
        spec, split = tile.access.spec, tile.access.split
        assert split is not None
        self._tile, self._dialect, self._spec, self.scratch = tile, dialect, spec, split.partials
        self._per_word = 4 // item_bytes(spec.dtype)
        self.columns = PARCEL_WORDS * self._per_word
        self.run_columns = self.columns * (1 if spec.v_dim // self.columns % 2 else 2)
        self._slot_words = slot_floats(split.slot_rows, spec.v_dim)
        self._weights_start = split.slot_rows * (spec.v_dim // self._per_word)

    def _slot(self, partition: Expr) -> Expr:
        return (self._tile.partition.first_slot + partition) * self._slot_words

    def own_row(self, row: Expr) -> Expr:
        """Where a row of this partition starts in the scratch."""
        return self._slot(self._tile.partition.number) + row * (self._spec.v_dim // self._per_word)

    def send_weights(self, row: Expr, run: Expr, top: Expr, total: Expr) -> None:
        number = row * (self._spec.v_dim // self.run_columns) + run
        offset = self._slot(self._tile.partition.number) + self._weights_start + WEIGHT_WORDS * number
        poke(self.scratch, offset, self._dialect.pack_words([top, total], "float32"))

    def send(self, row: Expr, column: Expr, state: State) -> None:
        words = self._dialect.pack_words(normalized(state), self._spec.dtype)
        poke(self.scratch, self.own_row(row) + (column >> self._per_word - 1), words)
        with when(remainder(column, self.run_columns) == 0):
            self.send_weights(row, column >> self.run_columns.bit_length() - 1, state.top, state.total)

    def _pieces(self, wanted: Wanted) -> list[tuple[Expr, slice]]:
        """The offsets of a parcel's weights and of its values, and where their words go."""
        slot, run = self._slot(wanted.partition), wanted.parcel >> self.run_columns // self.columns - 1
        return [
            (let("weights", slot + self._weights_start + WEIGHT_WORDS * run), slice(WEIGHT_WORDS)),
            (let("values", slot + PARCEL_WORDS * wanted.parcel), slice(WEIGHT_WORDS, None)),
        ]

    def collect(self, turns: list[list[Wanted]]) -> list[Local]:
        """The words of each turn's parcels, once all of the warp's have arrived.

        While a partition's parcel of the first turn is late, its others are not polled, which would crowd the cache.
        """
        words = [Local("words", (len(turn), WEIGHT_WORDS + PARCEL_WORDS), "uint32", fill=0) for turn in turns]
        pieces = [[self._pieces(wanted) for wanted in turn] for turn in turns]
        missing = [[Cell("missing", wanted.exists) for wanted in turn] for turn in turns]
        late, going = [Cell("late", False) for _ in turns[0]], Cell("going", True)
        cells = [(turn, i) for turn in range(len(turns)) for i in range(len(late))]
        with repeat_while(going.value):
            for turn, i in cells:
                with when(all_of(missing[turn][i].value, turn == 0 or negate(late[i].value))):
                    for offset, part in pieces[turn][i]:
                        peek(self.scratch, offset, words[turn].row(i)[part])
            for turn, i in cells:
                missing[turn][i].value = tree(maximum, words[turn].row(i)) == cast(EMPTY, "uint32")
            for cell, first in zip(late, missing[0], strict=True):
                cell.value = first.value
            going.value = self._dialect.lane_any(any_of(*(missing[turn][i].value for turn, i in cells)))
        return words

    def opened(self, wanted: Wanted, words: list[Expr]) -> State:
        """Its sums are the partition's output, and so still lack the total. One that does not exist has no weight."""
        top, total = (let("weight", bits_as(word, "float32")) for word in words[:WEIGHT_WORDS])
        values = [value for word in words[WEIGHT_WORDS:] for value in self._dialect.unpack(word, self._spec.dtype)]
        return State(let("top", select(wanted.exists, top, -INFINITY)), total, values)

    def empty(self, wanted: Wanted) -> None:
        with when(wanted.exists):
            for (offset, _), count in zip(self._pieces(wanted), (WEIGHT_WORDS, PARCEL_WORDS), strict=True):
                poke(self.scratch, offset, [cast(EMPTY, "uint32")] * count)
