"""Float32 products on tensor cores, at float32's accuracy.

A number is the sum of two TF32 numbers, and a product is three mma.m16n8k8: high x high, low x high and high x low.
Tensor cores round their sums toward zero, an error that would grow with the number of keys, so each step's sums start
from zero and are added to the running ones by ordinary additions.
"""

import operator
from itertools import product

from attn_tune.kernels.dialects.cuda import ptx
from attn_tune.kernels.emit import Expr, Local, bits_as, cast, let, tree
from attn_tune.kernels.gpu_rules import LINE_BYTES
from attn_tune.kernels.mma.products import Fragment, Products
from attn_tune.kernels.pieces.copies import swizzled

DROPPED_BITS = 13


def _split(words: Fragment, rounded: bool) -> Fragment:
    """The high parts, then the low ones. Tensor cores drop the low bits themselves, so truncating is cheaper."""
    high = [let("high", word + cast(1 << DROPPED_BITS - 1, "uint32")) if rounded else word for word in words]
    kept = [bits_as(word & cast(2**32 - 2**DROPPED_BITS, "uint32"), "float32") for word in high]
    return high + [let("low", bits_as(bits_as(x, "float32") - y, "uint32")) for x, y in zip(words, kept, strict=True)]


def _multiply(products: list[tuple[list[Fragment], Fragment, Fragment]]) -> None:
    """Each is the sums for its three terms, and its split operands. Term by term, so that no mma waits for the last."""
    for term, (left_part, right_part) in enumerate(((1, 0), (0, 1), (0, 0))):
        for sums, left, right in products:
            operands = *left[4 * left_part :][:4], *right[2 * right_part :][:2]
            ptx("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32", *sums[term], *operands, *sums[term])


class Float32Products(Products):
    interleaved = 4

    def _own_scores(self, slot: Expr) -> Local:
        shape = len(self._row_tiles), self._tiling.keys // 8, 4
        self._small = [Local("small_terms", shape, fill=0.0) for _ in range(2 if shape[0] * shape[1] < 4 else 1)]
        scores = super()._own_scores(slot)
        for index in product(*map(range, shape)):
            scores[index] += tree(operator.add, [small[index] for small in self._small])
        return scores

    def _add_scores(self, scores: Local, pair: int, queries: list[Fragment], words: Fragment) -> None:
        left, terms = [_split(x, rounded=True) for x in queries], (self._small[0], self._small[-1], scores)
        right = [_split(words[2 * half :][:2], rounded=False) for half in (0, 1)]
        places = product(self._row_tiles, (0, 1))
        _multiply([([x.row(tile, 2 * pair + half) for x in terms], left[tile], right[half]) for tile, half in places])

    def add_values(self, weights: Local, slot: Expr) -> None:
        """A lane weighs key 2 (lane % 4) and the next. It reads four columns of each, one for each accumulator."""
        seat, tiling, words = self._seat, self._tiling, self._seat.shared.viewed_as("uint32")
        eights, chunk = range(tiling.keys // 8), self._first_chunk + (seat.lane >> 2)
        start = seat.operands(slot).v.start
        rows = [let("v_row", start + swizzled(2 * (seat.lane & 3) + i, chunk, tiling.v_row_bytes)) for i in (0, 1)]
        left = {
            (tile, eight): _split([bits_as(weights[tile, eight, e], "uint32") for e in (0, 2, 1, 3)], rounded=True)
            for tile in self._row_tiles
            for eight in eights
        }
        for line in range(tiling.warp_dims // 32):
            fresh = Local("fresh_sums", (len(self._row_tiles), 4, 4), fill=0.0)
            for eight in eights:
                values = Local("values", (2, 4), "uint32")
                for i, row in enumerate(rows):
                    values[i, 0] = words.load(
                        row + line * LINE_BYTES + 8 * eight * tiling.v_row_bytes >> 2, 4, aligned=True
                    )
                right = [_split([values[0, column], values[1, column]], rounded=False) for column in range(4)]
                places = product(self._row_tiles, range(4))
                _multiply([([fresh.row(tile, x)] * 3, left[tile, eight], right[x]) for tile, x in places])
            for tile, column, element in product(self._row_tiles, range(4), range(4)):
                self.sums[tile, 4 * line + column, element] += fresh[tile, column, element]
