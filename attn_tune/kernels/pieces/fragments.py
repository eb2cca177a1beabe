"""The online softmax on tensor-core accumulators, whose layout mma and wgmma have in common.

Scores are [16 rows, 8 keys, element]. Element e of a lane is row lane / 4 + 8 (e / 2) and key 2 (lane % 4) + e % 2: a
lane has two rows of each 16, called halves, and a quarter of their keys.
"""

import operator
from collections.abc import Callable
from itertools import product

from attn_tune.kernels.dialects.cuda import CudaDialect, lane_reduce, ptx
from attn_tune.kernels.emit import (
    INFINITY,
    Cell,
    Expr,
    Local,
    absolute,
    all_of,
    any_of,
    either,
    let,
    maximum,
    minimum,
    negate,
    select,
    tree,
    when,
)
from attn_tune.kernels.pieces.scores import ScoredRow, Scorer
from attn_tune.kernels.pieces.softmax import base_of, outgrown, raise_top
from attn_tune.kernels.pieces.tile import Tile
from attn_tune.problem.dtypes import item_bytes

ROW_LANES = 4  # lanes that hold one row
SECTOR_BYTES = 32
HUGE = 2.0**20  # past it, a product that is scaled inside the exponent's FMA strays from its rounded maximum
Half = tuple[int, int]  # which 16 rows, and which 8 of them
Change = Callable[[Expr, ScoredRow, int], Expr]  # of a score, given its row and its key's offset


class FragmentRows:
    """Of one warp. Rows past `real_rows` exist in no tile, and get no softmax."""

    def __init__(
        self, tile: Tile, dialect: CudaDialect, lane: Expr, first_row: Expr, rows: int, real_rows: int
    ) -> None:
        self._dialect, self._lane, self._first_row, self._scorer = dialect, lane, first_row, Scorer(tile, dialect)
        halves = [(row_tile, half) for row_tile in range(rows // 16) for half in (0, 1)]
        self.halves, self._idle_halves = halves[: -(-real_rows // 8)], halves[-(-real_rows // 8) :]
        self._rows = {where: self._scorer.row(self.number(where)) for where in self.halves}
        self._seen_by_all, spec = tile.seen_by_all(first_row, rows), tile.access.spec
        self._mask = tile.access.mask
        self._may_spare_exponents = spec.softcap and spec.dtype != "float32" and not spec.decode
        self.top, self._total = Local("top", (rows // 16, 2), fill=-INFINITY), Local("total", (rows // 16, 2), fill=0.0)

    def number(self, where: Half) -> Expr:
        """Of this lane's row, in the tile."""
        return self._first_row + 16 * where[0] + 8 * where[1] + (self._lane >> 2)

    def total(self, where: Half) -> Expr:
        return lane_reduce(operator.add, self._total[where], ROW_LANES)

    def expect(self, first_key: Expr, keys: int) -> None:
        """Asks the cache for these keys' part of the mask, whose loads would otherwise wait for memory in each step."""
        if (mask := self._mask) is None or mask.sees:
            return
        per_sector = SECTOR_BYTES // item_bytes(mask.values.dtype)
        with when(all_of(first_key >= 0, self._scorer.meets_mask(first_key, keys))):
            for row, further in product(self._rows.values(), range(0, keys + 1, ROW_LANES * per_sector)):
                key = first_key + minimum(further + (self._lane & 3) * per_sector, keys - 1)
                ptx("prefetch.global.L1", mask.values.address(self._scorer.nearest_mask_offset(row, key)))

    @staticmethod
    def _elements(scores: Local, where: Half) -> list[tuple[tuple[int, int, int], int]]:
        """A row's scores in this lane: the index of each, and how far its key is from the lane's first."""
        return [((where[0], part, 2 * where[1] + e), 8 * part + e) for part in range(scores.shape[1]) for e in (0, 1)]

    def weigh(
        self,
        scores: Local,
        first_key: Expr,
        rescale: Callable[[Half, Expr], None],
        before_exponents: Callable[[], None] = lambda: None,
    ) -> None:
        """Turns products into weights. If the rows' references move, `rescale` gets the factor for each row's sums."""
        indices = {where: [index for index, _ in self._elements(scores, where)] for where in self.halves}
        pending = self._score(scores, first_key)
        best = {where: let("best", tree(maximum, [scores[i] for i in own]) * pending) for where, own in indices.items()}
        moves = [outgrown(self.top[where], best[where]) for where in self.halves]
        factor = None if self._scorer.factor is None else Cell("pending", pending)
        huge = [absolute(x) > HUGE for x in best.values() if factor]
        with when(self._dialect.lane_any(any_of(*moves, *huge))):
            for where, own in indices.items():
                row_best = lane_reduce(maximum, best[where], ROW_LANES)
                self.top[where], shrink = raise_top(self._dialect, self.top[where], row_best)
                self._total[where] *= shrink
                rescale(where, shrink)
                for index in own if factor else ():
                    scores[index] *= pending
            if factor:
                factor.value = 1.0
        before_exponents()
        for where, own in indices.items():
            base = base_of(self.top[where])
            for index in own:
                scores[index] = self._dialect.exp2((scores[index] * factor.value if factor else scores[index]) - base)
            self._total[where] += tree(operator.add, [scores[index] for index in own])
        for where in self._idle_halves:
            for index, _ in self._elements(scores, where):
                scores[index] = 0.0

    def _score(self, scores: Local, first_key: Expr) -> Expr:
        """Returns the positive factor that the scores still lack. Applying it with the exponent saves a pass."""
        scorer, factor, keys = self._scorer, self._scorer.factor, 8 * scores.shape[1]
        lane_key = let("lane_key", first_key + (self._lane & 3) * 2)
        elements = [(row, *element) for where, row in self._rows.items() for element in self._elements(scores, where)]
        clear = let("clear", self._seen_by_all.has(first_key, keys))

        def change(new: Change) -> None:
            for row, index, offset in elements:
                scores[index] = new(scores[index], row, offset)

        def change_either(condition: Expr, quick: Change, general: Change) -> None:
            if condition is False:
                return change(general)
            with either(condition) as branches:
                for branch, new in zip(branches, (quick, general), strict=True):
                    with branch():
                        change(new)

        if factor is None:
            change_either(
                self._may_spare_exponents and self._below_cap([scores[index] for _, index, _ in elements], clear),
                lambda product, row, offset: scorer.score(product, row, lane_key, offset, below_cap=True),
                lambda product, row, offset: scorer.score(product, row, lane_key, offset),
            )
        else:
            with when(factor <= 0.0):
                change(lambda product, *_: product * factor)
        if (under_mask := scorer.meets_mask(first_key, keys)) is not False:
            with when(under_mask):
                change_either(
                    scorer.has_run(first_key, keys),
                    lambda score, row, offset: scorer.masked_in_run(score, row, lane_key, offset),
                    lambda score, row, offset: scorer.masked_anywhere(score, row, lane_key + offset),
                )
        with when(negate(clear)):
            for where, row in self._rows.items():
                span = row.span.counted_from(lane_key)
                for index, offset in self._elements(scores, where):
                    scores[index] = select(span.has(offset), scores[index], -INFINITY)
        return 1.0 if factor is None else let("pending", select(factor > 0.0, factor, 1.0))

    def _below_cap(self, products: list[Expr], clear: Expr) -> Expr:
        """Only where all keys are seen, since what an unused slot holds must not decide how others are rounded."""
        return all_of(clear, negate(self._dialect.lane_any(negate(self._scorer.are_below_cap(products)))))
