"""On CUDA: a group lies within a warp, and blocks draw tiles and merge their partitions in one launch."""

import operator
from collections.abc import Callable
from functools import partial

from attn_tune.kernels.dialects.cuda import CudaDialect, lane_reduce
from attn_tune.kernels.dialects.dialect import Launch, Place
from attn_tune.kernels.emit import Expr, Local, all_of, any_of, let, stride_loop, when
from attn_tune.kernels.memory import Memory
from attn_tune.kernels.pieces.access import Access
from attn_tune.kernels.pieces.block import Staging, Sums, block_launch
from attn_tune.kernels.pieces.tile import Tile
from attn_tune.kernels.simt.group import Group, partial_product
from attn_tune.kernels.simt.rules import SimtTiling


def warp_launch(access: Access, tiling: SimtTiling, dialect: CudaDialect) -> Launch:
    return block_launch(access, tiling, dialect, partial(_attend, tiling, dialect))


def _attend(
    tiling: SimtTiling, dialect: CudaDialect, tile: Tile, place: Place, shared: Memory, under_way: Callable[[], None]
) -> Sums:
    under_way()
    group = _WarpGroup(tiling, dialect, tile, place)
    steps, first, end = tile.steps(tiling.teams * tiling.keys)
    with stride_loop("step", first, end, 1) as step:
        group.add_keys(let("first_key", steps.first_key(step) + group.team * tiling.keys))
    return Sums(group.bad.value, group.stage)


class _WarpGroup(Group):
    def add_keys(self, first_key: Expr) -> None:
        found, bad = self._tile.locate_run(first_key, self._tiling.keys)
        self.bad.value = any_of(self.bad.value, bad)
        keys, values = [self._key(key, k) for key, k, _ in found], [self._value(v) for _, _, v in found]
        self._accumulate(self._score(keys, first_key), values)

    def _score(self, keys: list[list[Expr]], first_key: Expr) -> Local:
        scores = Local("scores", (len(self._rows), len(keys)))
        for row, query in enumerate(self._queries):
            for index, key in enumerate(keys):
                product = lane_reduce(operator.add, partial_product(query, key), self._tiling.threads_per_row)
                scores[row, index] = self._scorer.score(product, self._rows[row], first_key, index)
        with when(self._scorer.needs_mask(self._seen_by_all, first_key, len(keys))):
            for row, scored in enumerate(self._rows):
                for index in range(len(keys)):
                    scores[row, index] = self._scorer.masked(scores[row, index], scored, first_key + index)
        return scores

    def stage(self, staging: Staging) -> None:
        vector = self._tiling.vector
        for index in range(self._tiling.rows):
            row, sums = self._first_row + index, self._sums.row(index)
            for part, (column, real) in enumerate(self._v_columns):
                with when(all_of(real, row < self._tile.rows)):
                    staging.store_sums(self.team, row, column, sums[part * vector : (part + 1) * vector])
            with when(all_of(self._member == 0, row < self._tile.rows)):
                staging.store_weights(self.team, row, self._top[index], self._total[index])
