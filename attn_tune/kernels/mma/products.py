"""A warp's two matrix products, on mma.m16n8k16.

In a 16 x 8 accumulator, element e of a lane is row lane / 4 + 8 (e / 2) and column 2 (lane % 4) + e % 2. Two
neighbouring accumulators of weights, rounded and packed in pairs, are the left operand of the second product.

The warps that divide a wide head also divide Q K^T: each takes every dim_warps-th fragment of columns, and they add up
their parts through shared memory.

ldmatrix moves 16-bit units, so FP8 arrives with its columns in another order. Queries are loaded in the same order as
the keys, which leaves their products unchanged, and the output's columns are put right when they are stored.
"""

import operator
from collections.abc import Iterator
from itertools import product

from attn_tune.kernels.dialects.cuda import (
    PTX_TYPES,
    WARP,
    CudaDialect,
    load_matrices,
    pack_halves,
    permute_bytes,
    ptx,
)
from attn_tune.kernels.dialects.dialect import Floats
from attn_tune.kernels.emit import Expr, Local, let, tree
from attn_tune.kernels.mma.layout import Seat, advanced
from attn_tune.kernels.pieces.copies import CHUNK_BYTES, swizzled

Fragment = list[Expr]


def _mma(dtype: str, accumulator: Fragment, left: Fragment, right: Fragment) -> None:
    kind = PTX_TYPES[dtype]
    ptx(f"mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32", *accumulator, *left, *right, *accumulator)


class Products:
    """Of 16-bit keys and values. Subclasses change how fragments are read and multiplied."""

    interleaved = 1  # accumulators whose columns alternate in the output

    def __init__(self, seat: Seat, dialect: CudaDialect) -> None:
        self._seat, self._dialect, self._tiling, self._spec = seat, dialect, seat.tiling, seat.tiling.spec
        tiling, lane, own = seat.tiling, seat.lane, 2 * seat.dim_warp
        self._row_tiles, self._parts = (
            range(tiling.warp_rows // 16),
            range(tiling.warp_score_dims // tiling.fragment_dims),
        )
        self.sums = Local("sums", (len(self._row_tiles), tiling.warp_dims // 8, 4), fill=0.0)
        self._first_chunk = seat.first_column * tiling.operand_bytes >> 4
        places = {
            "q_lane": (seat.first_row + (lane & 15), own + (lane >> 4), tiling.q_row_bytes),
            "k_lane": ((lane >> 4) * 8 + (lane & 7), own + (lane >> 3 & 1), tiling.k_row_bytes),
            "v_lane": (lane & 15, self._first_chunk + (lane >> 4), tiling.v_row_bytes),
        }
        self._q_lane, self._k_lane, self._v_lane = (
            let(x, seat.shared_base + swizzled(*at)) for x, at in places.items()
        )
        held = product(self._row_tiles, self._parts) if tiling.q_in_registers else ()
        self._held_queries = {where: self._load_queries(*where) for where in held}

    def _load_queries(self, row_tile: int, part: int) -> Fragment:
        """16 rows by the columns of this warp's `part`-th fragment of keys."""
        tiling = self._tiling
        return load_matrices(advanced(self._q_lane, 2 * tiling.dim_warps * part) + row_tile * 16 * tiling.q_row_bytes)

    def _add_scores(self, scores: Local, pair: int, queries: list[Fragment], words: Fragment) -> None:
        """For the `pair`-th 16 keys. `words` are a fragment of each 8."""
        for half, tile in product((0, 1), self._row_tiles):
            _mma(self._spec.dtype, scores.row(tile, 2 * pair + half), queries[tile], words[2 * half :][:2])

    def _own_scores(self, slot: Expr) -> Local:
        tiling, k_lane = self._tiling, let("k_address", self._k_lane + self._seat.operands(slot).k.start)
        scores = Local("scores", (len(self._row_tiles), tiling.keys // 8, 4), fill=0.0)
        for part in self._parts:
            queries = [self._held_queries.get((x, part)) or self._load_queries(x, part) for x in self._row_tiles]
            for pair in range(tiling.keys // 16):
                words = load_matrices(advanced(k_lane, 2 * tiling.dim_warps * part) + pair * 16 * tiling.k_row_bytes)
                self._add_scores(scores, pair, queries, words)
        return scores

    def scores(self, slot: Expr) -> Local:
        """Q K^T, as [row tile, 8 keys, element]."""
        seat, tiling, scores = self._seat, self._tiling, self._own_scores(slot)
        if tiling.dim_warps == 1:
            return scores
        floats, quads = seat.shared.viewed_as("float32"), list(product(*map(range, scores.shape[:2])))
        first_warp = seat.warp - seat.dim_warp
        start = let("exchange", tiling.pipeline_bytes // 4 + (first_warp * len(quads) * WARP + seat.lane) * 4)

        def place(dim_warp: Expr, number: int) -> Expr:
            return start + (dim_warp * len(quads) + number) * WARP * 4

        for number, quad in enumerate(quads):
            self._dialect.store_floats(floats, place(seat.dim_warp, number), scores.row(*quad), aligned=True)
        seat.sync_dim_warps()
        for number, quad in enumerate(quads):
            parts = [
                self._dialect.load_floats(floats, place(x, number), 4, aligned=True) for x in range(tiling.dim_warps)
            ]
            for element, terms in enumerate(zip(*parts, strict=True)):
                scores[(*quad, element)] = tree(operator.add, terms)
        return scores

    def add_values(self, weights: Local, slot: Expr) -> None:
        """sums += weights V."""
        tiling, dtype = self._tiling, "float16" if self._tiling.operand_bytes == 1 else self._spec.dtype
        v_lane = let("v_address", self._v_lane + self._seat.operands(slot).v.start)
        for pair in range(tiling.keys // 16):
            places = [(2 * pair + i, e) for i in (0, 1) for e in (0, 2)]
            packed = [
                [pack_halves(weights[x, i, e], weights[x, i, e + 1], dtype) for i, e in places] for x in self._row_tiles
            ]
            for part in range(tiling.warp_dims // tiling.fragment_dims):
                words = load_matrices(advanced(v_lane, 2 * part) + pair * 16 * tiling.v_row_bytes, transposed=True)
                for number, values in enumerate(self._value_fragments(words), part * tiling.fragment_dims // 8):
                    for tile in self._row_tiles:
                        _mma(dtype, self.sums.row(tile, number), packed[tile], values)

    def _value_fragments(self, words: Fragment) -> list[Fragment]:
        """Right operands of 8 columns each."""
        return [words[:2], words[2:]]

    def scale_sums(self, row_tile: int, half: int, factor: Expr) -> None:
        for part in range(self.sums.shape[1]):
            for element in (2 * half, 2 * half + 1):
                self.sums[row_tile, part, element] *= factor

    def row_sums(self, row_tile: int, half: int) -> Iterator[tuple[Expr, Floats]]:
        """This lane's runs of columns in one row: where each starts in the output, and its sums."""
        for part in range(0, self.sums.shape[1], self.interleaved):
            sums = [self.sums[row_tile, part + i, 2 * half + e] for e in (0, 1) for i in range(self.interleaved)]
            yield self._seat.first_column + 8 * part + (self._seat.lane & 3) * len(sums), sums


class Fp8Products(Products):
    interleaved = 2

    def _load_queries(self, row_tile: int, part: int) -> Fragment:
        """Two left operands. In each a lane has columns 4 (lane % 4) to 4 (lane % 4) + 3 of two rows."""
        seat, words = self._seat, Local("fragment", (2, 2, 2), "uint32")
        for step, half in product((0, 1), repeat=2):
            row = seat.first_row + row_tile * 16 + half * 8 + (seat.lane >> 2)
            chunk = 4 * (part * self._tiling.dim_warps + seat.dim_warp) + 2 * step + (seat.lane >> 1 & 1)
            offset = swizzled(row, chunk, self._tiling.q_row_bytes) + (seat.lane & 1) * (CHUNK_BYTES // 2)
            words[step, half, 0] = seat.shared.viewed_as("uint32").load(offset >> 2, 2, aligned=True)
        return [words[step, half, i] for step, i, half in product((0, 1), repeat=3)]

    def _add_scores(self, scores: Local, pair: int, queries: list[Fragment], words: Fragment) -> None:
        for step in (0, 1):
            widened = [x for word in words[step::2] for x in self._dialect.widen_fp8_word(word, self._spec.dtype)]
            super()._add_scores(scores, pair, [x[4 * step :][:4] for x in queries], widened)

    def _value_fragments(self, words: Fragment) -> list[Fragment]:
        """The even and then the odd columns of each 16."""
        pairs = [self._dialect.widen_fp8_word(permute_bytes(word, word, 0x3120), "float16") for word in words]
        return [[pairs[first][parity], pairs[first + 1][parity]] for first in (0, 2) for parity in (0, 1)]
