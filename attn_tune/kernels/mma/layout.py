"""Where a thread stands in an mma block, and where tiles lie in its shared memory. Their rows are whole lines."""

from dataclasses import dataclass
from typing import NamedTuple

from attn_tune.kernels.dialects.cuda import WARP, shared_address, sync_block, sync_threads, sync_warp
from attn_tune.kernels.dialects.dialect import Place
from attn_tune.kernels.emit import Expr, divide, let, remainder
from attn_tune.kernels.gpu_rules import LINE_BYTES
from attn_tune.kernels.memory import Memory
from attn_tune.kernels.mma.rules import MAX_WARPS, MmaTiling, operand_dtype
from attn_tune.kernels.pieces.copies import CHUNK_BYTES, LINE_CHUNKS, SharedRows


def advanced(address: Expr, chunks: int) -> Expr:
    """The swizzled address `chunks` further along the row, given one whose chunk has none of those bits set.

    All tiles start on a line, so an xor moves within the line, and the rest becomes an instruction's constant offset.
    """
    return (address ^ chunks % LINE_CHUNKS * CHUNK_BYTES) + chunks // LINE_CHUNKS * LINE_BYTES


class Step(NamedTuple):
    k: SharedRows
    v: SharedRows


@dataclass(frozen=True)
class Seat:
    tiling: MmaTiling
    shared: Memory
    shared_base: Expr  # its address as PTX wants it
    thread: Expr
    lane: Expr
    warp: Expr
    team: Expr
    team_warp: Expr
    dim_warp: Expr
    first_row: Expr  # of this warp, in the tile
    first_column: Expr  # of this warp, in the output

    @classmethod
    def of(cls, tiling: MmaTiling, place: Place, shared: Memory) -> "Seat":
        warp = let("warp", divide(place.thread, WARP))
        dim_warp = let("dim_warp", remainder(warp, tiling.dim_warps))
        team_warp = let("team_warp", remainder(warp, tiling.team_warps))
        return cls(
            tiling,
            shared,
            shared_address(shared),
            place.thread,
            let("lane", remainder(place.thread, WARP)),
            warp,
            let("team", divide(warp, tiling.team_warps)) if tiling.teams > 1 else 0,
            team_warp,
            dim_warp,
            let("warp_row", divide(team_warp, tiling.dim_warps) * tiling.warp_rows),
            let("warp_column", dim_warp * tiling.warp_dims),
        )

    @property
    def queries(self) -> SharedRows:
        return SharedRows(0, self.tiling.q_row_bytes, self.tiling.spec.dtype)

    def _step(self, slot: Expr, row_bytes: tuple[int, int], dtype: str) -> Step:
        tiling = self.tiling
        k = SharedRows(tiling.q_bytes + self.team * tiling.team_bytes + slot * tiling.stage_bytes, row_bytes[0], dtype)
        v = SharedRows(k.start + tiling.keys * k.row_step, row_bytes[1], dtype)
        return Step(k, k if tiling.spec.v_in_k else v)

    def stage(self, slot: Expr) -> Step:
        """Where a step arrives."""
        return self._step(slot, self.tiling.stage_row_bytes, self.tiling.spec.kv_dtype)

    def operands(self, slot: Expr) -> Step:
        """Where the products read it."""
        tiling = self.tiling
        row_bytes = tiling.k_row_bytes, tiling.v_row_bytes
        return self._step(tiling.stages if tiling.widens else slot, row_bytes, operand_dtype(tiling.spec))

    def sync_dim_warps(self) -> None:
        barrier = 1 + MAX_WARPS + divide(self.warp, self.tiling.dim_warps)
        sync_threads(barrier, self.tiling.dim_warps * WARP)

    def sync_team(self) -> None:
        if self.tiling.team_warps == 1:
            sync_warp()
        elif self.tiling.teams == 1:
            sync_block()
        else:
            sync_threads(1 + self.team, self.tiling.team_warps * WARP)
