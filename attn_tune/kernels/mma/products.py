"""A warp's two matrix products, on mma.m16n8k16.

In a 16 x 8 accumulator, element e of a lane is row lane / 4 + 8 (e / 2) and column 2 (lane % 4) + e % 2. Two
neighbouring accumulators of weights, rounded and packed in pairs, are the left operand of the second product.

ldmatrix moves 16-bit units, so FP8 arrives with its columns in another order. Queries are loaded in the same order as
the keys, which leaves their products unchanged, and the output's columns are put right when they are stored.
"""

from collections.abc import Iterator

from attn_tune.kernels.dialects.cuda import PTX_TYPES, CudaDialect, fp8_pair_to_halves, pack_halves, ptx, ptx_value
from attn_tune.kernels.dialects.dialect import Floats
from attn_tune.kernels.emit import Expr, Local, bits_as, cast, let
from attn_tune.kernels.mma.layout import Seat, advanced
from attn_tune.kernels.pieces.copies import CHUNK_BYTES, swizzled
from attn_tune.problem.dtypes import item_bytes

Fragment = list[Expr]


def _mma(dtype: str, accumulator: Fragment, left: Fragment, right: Fragment) -> None:
    kind = PTX_TYPES[dtype]
    ptx(f"mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32", *accumulator, *left, *right, *accumulator)


def _load_matrices(address: Expr, transposed: bool = False) -> Fragment:
    words = Local("fragment", 4, "uint32").row()
    ptx(f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * transposed}.shared.b16", *words, cast(address, "uint32"))
    return words


def _permute(first: Expr, second: Expr, selector: int) -> Expr:
    return ptx_value("prmt.b32", "uint32", first, second, cast(selector, "uint32"))


class Products:
    def __init__(self, seat: Seat, dialect: CudaDialect) -> None:
        self._seat, self._dialect, self._tiling, self._spec = seat, dialect, seat.tiling, seat.tiling.spec
        tiling, lane = seat.tiling, seat.lane
        self.row_tiles = tiling.warp_rows // 16
        self.sums = Local("sums", (self.row_tiles, tiling.warp_dims // 8, 4), fill=0.0)
        first_chunk = seat.first_column * item_bytes(self._spec.kv_dtype) >> 4
        self._q_lane = let(
            "q_lane", seat.shared_base + swizzled(seat.first_row + (lane & 15), lane >> 4, tiling.q_row_bytes)
        )
        self._k_lane = let(
            "k_lane", seat.shared_base + swizzled((lane >> 4) * 8 + (lane & 7), lane >> 3 & 1, tiling.k_row_bytes)
        )
        self._v_lane = let(
            "v_lane", seat.shared_base + swizzled(lane & 15, first_chunk + (lane >> 4), tiling.v_row_bytes)
        )
        self._held_queries: dict[tuple[int, int], Fragment] = {}
        if tiling.q_in_registers:
            tiles = [(row_tile, step) for row_tile in range(self.row_tiles) for step in range(tiling.score_dims // 16)]
            self._held_queries = {tile: self._queries(*tile) for tile in tiles}

    def _queries(self, row_tile: int, step: int) -> Fragment:
        """16 rows by columns 16 step to 16 step + 15."""
        seat, row_bytes = self._seat, self._tiling.q_row_bytes
        if held := self._held_queries.get((row_tile, step)):
            return held
        if not self._spec.fp8:
            return _load_matrices(advanced(self._q_lane, 2 * step) + row_tile * 16 * row_bytes)
        words = Local("fragment", (2, 2), "uint32")  # columns 4 (lane % 4) to 4 (lane % 4) + 3 of two rows
        for half in range(2):
            row = seat.first_row + row_tile * 16 + half * 8 + (seat.lane >> 2)
            offset = swizzled(row, 2 * step + (seat.lane >> 1 & 1), row_bytes) + (seat.lane & 1) * (CHUNK_BYTES // 2)
            words[half, 0] = seat.shared.viewed_as("uint32").load(offset >> 2, 2, aligned=True)
        return [words[0, 0], words[1, 0], words[0, 1], words[1, 1]]

    def _widened(self, word: Expr, dtype: str) -> Fragment:
        """Four FP8 values as two pairs. Both 16-bit types hold them exactly."""
        if dtype == "float16":
            return [fp8_pair_to_halves(word), fp8_pair_to_halves(word >> 16)]
        bits = [bits_as(value, "uint32") for value in self._dialect.unpack(word, self._spec.kv_dtype)]
        return [_permute(bits[i], bits[i + 1], 0x7632) for i in (0, 2)]

    def scores(self, slot: Expr) -> Local:
        """Q K^T, as [row tile, 8 keys, element]."""
        tiling, dtype = self._tiling, self._spec.dtype
        scores = Local("scores", (self.row_tiles, tiling.keys // 8, 4), fill=0.0)
        k_lane, steps = let("k_address", self._k_lane + self._seat.k_tile(slot)), tiling.fragment_dims // 16
        for part in range(tiling.score_dims // tiling.fragment_dims):
            queries = [[self._queries(tile, part * steps + i) for tile in range(self.row_tiles)] for i in range(steps)]
            for pair in range(tiling.keys // 16):
                words = _load_matrices(advanced(k_lane, 2 * part) + pair * 16 * tiling.k_row_bytes)
                for step in range(steps):
                    for half in range(2):
                        keys = self._widened(words[2 * half + step], dtype) if self._spec.fp8 else words[2 * half :][:2]
                        for tile in range(self.row_tiles):
                            _mma(dtype, scores.row(tile, 2 * pair + half), queries[step][tile], keys)
        return scores

    def add_values(self, weights: Local, slot: Expr) -> None:
        """sums += weights V."""
        tiling, dtype = self._tiling, "float16" if self._spec.fp8 else self._spec.dtype
        v_lane = let("v_address", self._v_lane + self._seat.v_tile(slot))
        for pair in range(tiling.keys // 16):
            packed = [
                [
                    pack_halves(weights[tile, 2 * pair + i, e], weights[tile, 2 * pair + i, e + 1], dtype)
                    for i in (0, 1)
                    for e in (0, 2)
                ]
                for tile in range(self.row_tiles)
            ]
            for part in range(tiling.warp_dims // tiling.fragment_dims):
                words = _load_matrices(advanced(v_lane, 2 * part) + pair * 16 * tiling.v_row_bytes, transposed=True)
                for number, values in enumerate(self._value_fragments(words)):
                    for tile in range(self.row_tiles):
                        _mma(
                            dtype, self.sums.row(tile, part * tiling.fragment_dims // 8 + number), packed[tile], values
                        )

    def _value_fragments(self, words: Fragment) -> list[Fragment]:
        """Right operands of 8 columns each. With FP8: the even and then the odd ones of 16."""
        if not self._spec.fp8:
            return [words[:2], words[2:]]
        pairs = [self._widened(_permute(word, word, 0x3120), "float16") for word in words]
        return [[pairs[first][parity], pairs[first + 1][parity]] for first in (0, 2) for parity in (0, 1)]

    def scale_sums(self, row_tile: int, half: int, factor: Expr) -> None:
        for part in range(self.sums.shape[1]):
            for element in (2 * half, 2 * half + 1):
                self.sums[row_tile, part, element] *= factor

    def row_sums(self, row_tile: int, half: int) -> Iterator[tuple[Expr, Floats]]:
        """This lane's runs of columns in one row: where each starts in the output, and its sums."""
        interleaved = 2 if self._spec.fp8 else 1
        for part in range(0, self.sums.shape[1], interleaved):
            sums = [self.sums[row_tile, part + i, 2 * half + e] for e in (0, 1) for i in range(interleaved)]
            yield self._seat.first_column + 8 * part + (self._seat.lane & 3) * len(sums), sums
