"""On WebGPU, OpenCL, ROCm and Metal: a group may be wider than a subgroup, and a later launch merges partitions.

Groups with different rows share each step's keys and values through shared memory.
"""

from collections.abc import Iterable
from functools import partial

from attn_tune.kernels.dialects.dialect import Floats, Launch, Place
from attn_tune.kernels.dialects.portable import PortableDialect, Rounds
from attn_tune.kernels.emit import (
    Expr,
    Local,
    Shared,
    any_of,
    divide,
    let,
    loop,
    remainder,
    stride_loop,
    when,
)
from attn_tune.kernels.pieces.access import Access
from attn_tune.kernels.pieces.grid import Grid, Stretch, Work, combine_many
from attn_tune.kernels.pieces.output import poisoned
from attn_tune.kernels.pieces.softmax import State
from attn_tune.kernels.pieces.tile import Tile
from attn_tune.kernels.simt.exchange import Exchange, LaneExchange, MemoryExchange
from attn_tune.kernels.simt.group import Group, partial_product
from attn_tune.kernels.simt.rules import QUAD, SimtTiling
from attn_tune.kernels.simt.staging import Stage, lanes_of_quad


def workgroup_launches(access: Access, tiling: SimtTiling, dialect: PortableDialect) -> list[Launch | Rounds]:
    def attend(place: Place, work: Work) -> None:
        quads, floats = Shared("quads", tiling.shared_quads, f"float32x{QUAD}"), Shared("floats", tiling.shared_floats)
        with work() as stretch:
            group = _WorkGroup(tiling, dialect, stretch.tile, place, quads, floats)
            if tiling.staged_widths:
                with when(stretch.first < stretch.end):
                    group.fetch(stretch.steps.first_key(stretch.first))
            with stride_loop("step", stretch.first, stretch.end, 1) as step:
                if tiling.staged_widths:
                    group.publish()
                    group.fetch(stretch.steps.first_key(step + 1))
                group.add_keys(let("first_key", stretch.steps.first_key(step) + group.team * tiling.keys))
            group.store(stretch)

    return Grid(access, tiling, dialect, tiling.step_keys).launches(tiling.threads, attend)


class _WorkGroup(Group):
    _dialect: PortableDialect

    def __init__(
        self, tiling: SimtTiling, dialect: PortableDialect, tile: Tile, place: Place, quads: Shared, floats: Shared
    ) -> None:
        super().__init__(tiling, dialect, tile, place)
        self._place, self._quads, self._floats = place, quads, floats
        self._exchange: Exchange = (
            LaneExchange(tiling, dialect, self._member, dialect.lane(place.thread))
            if tiling.shuffles
            else MemoryExchange(tiling, dialect, self._member, self._number, floats)
        )
        first, each, keys = self._exchange.first, self._exchange.each, tiling.keys
        rows = [self._scorer.row(self._first_row + divide(first, keys) + i) for i in range(max(each // keys, 1))]
        first_key = let("own_key", remainder(first, keys)) if each < keys else 0
        self._own = [(rows[i // keys], first_key + i % keys) for i in range(each)]  # the row and key of each score
        starts = 0, tiling.step_keys * tiling.spec.head_dim // QUAD
        places = zip(starts, tiling.staged_widths, strict=False)
        self._stages = [Stage(tiling, dialect, place.thread, quads, *each) for each in places]

    def _column(self, column: Expr) -> Expr:
        """Left as it is, so that a load shows which part of its address is constant."""
        return column

    def _row_start(self, offset: Expr) -> Expr:
        vector = self._tiling.vector
        return let("row", offset >> vector.bit_length() - 1) * vector if self._tiling.spec.aligned else offset

    def fetch(self, first_key: Expr) -> None:
        """Starts to read the block's step from `first_key` on, which may be past its last."""

        def read(is_key: bool, number: Expr, column: Expr) -> Floats:
            ((key, k, v),), _ = self._tile.locate_run(first_key + number, 1)
            if is_key:
                return self._reader.key(key, self._row_start(k), column, self._tiling.vector)
            return self._reader.value(self._row_start(v), column, self._tiling.vector)

        for stage, is_key in zip(self._stages, (True, False), strict=False):
            stage.fetch(partial(read, is_key))

    def publish(self) -> None:
        self._dialect.barrier()
        for stage in self._stages:
            stage.publish()
        self._dialect.barrier()

    def _staged(self, stage: Stage, index: int, columns: list[tuple[Expr, Expr]]) -> Floats:
        return stage.row(self.team * self._tiling.keys + index, [column for column, _ in columns])

    def add_keys(self, first_key: Expr) -> None:
        tiling, stages = self._tiling, self._stages
        found, bad = self._tile.locate_run(first_key, tiling.keys)
        self.bad.value = any_of(self.bad.value, bad)
        parts = Local("parts", (tiling.rows, tiling.keys))
        for index, (position, k, _) in enumerate(found):
            key = self._staged(stages[0], index, self._k_columns) if stages else self._key(position, self._row_start(k))
            for row, query in enumerate(self._queries):
                parts[row, index] = partial_product(query, key)
        # Staged values are read where they are used. Others arrive while the scores are exchanged.
        values: Iterable[Floats] = (
            (self._staged(stages[-1], index, self._v_columns) for index in range(tiling.keys))
            if stages
            else [self._value(self._row_start(v)) for _, _, v in found]
        )
        scores = Local("scores", (tiling.rows, tiling.keys))
        for number, score in enumerate(self._exchange.share(self._score(parts.elements(), first_key))):
            scores[divmod(number, tiling.keys)] = score
        self._accumulate(scores, values)

    def _score(self, parts: Floats, first_key: Expr) -> Floats:
        scorer, own = self._scorer, Local("own_scores", len(self._own))
        for i, (product, (row, key)) in enumerate(zip(self._exchange.sum_own(parts), self._own, strict=True)):
            own[i] = scorer.score(product, row, first_key, key)
        with when(scorer.needs_mask(self._seen_by_all, first_key, self._tiling.keys)):
            for i, (row, key) in enumerate(self._own):
                own[i] = scorer.masked(own[i], row, first_key + key)
        return own.elements()

    def store(self, stretch: Stretch) -> None:
        """One row of each group at a time, so that joining the teams' sums takes little shared memory."""
        tiling, dialect, per_row = self._tiling, self._dialect, self._tiling.spec.v_dim // QUAD
        bad = let("bad", any_of(self.bad.value, self._tile.bad))
        with loop("own_row", tiling.rows) as own_row:
            dialect.barrier()
            for row in range(tiling.rows):
                with when(own_row == row):
                    self._stage_sums(row, bad)
            dialect.barrier()
            with stride_loop("quad", self._place.thread, tiling.row_groups * per_row, tiling.threads) as quad:
                row_group, column = let("row_group", divide(quad, per_row)), let("column", remainder(quad, per_row))

                def load(team: Expr) -> State:
                    group = let("group", team * tiling.row_groups + row_group)
                    top, total = (let("weight", self._floats[2 * group + i]) for i in range(2))
                    return State(top, total, lanes_of_quad(self._quads[group * per_row + column]))

                row = let("row", row_group * tiling.rows + own_row)
                with when(row < self._tile.rows):
                    stretch.store(dialect, row, column * QUAD, combine_many(dialect, tiling.teams, load))

    def _stage_sums(self, row: int, bad: Expr) -> None:
        sums, vector, start = self._sums.row(row), self._tiling.vector, self._number * (self._tiling.spec.v_dim // QUAD)
        for part, (column, real) in enumerate(self._v_columns):
            with when(real):
                for i in range(0, vector, QUAD):
                    first = part * vector + i
                    self._quads[start + divide(column + i, QUAD)] = self._dialect.vector(sums[first : first + QUAD])
        with when(self._member == 0):
            self._floats[2 * self._number] = self._top[row]
            self._floats[2 * self._number + 1] = poisoned(self._tile.access, self._total[row], bad)
