"""The loading warps: keys and values by TMA, and queries, whose rows are packed from several heads, by cp.async."""

from collections.abc import Callable
from dataclasses import dataclass

from tvm.script.ir_builder import IRBuilder
from tvm.tirx.script import builder as T

from attn_tune.kernels.dialects.cuda import WARP, CudaDialect, fence_for_async_readers, ptx, sync_warp
from attn_tune.kernels.emit import (
    Expr,
    all_of,
    cast,
    divide,
    emit,
    let,
    loop,
    maximum,
    negate,
    reinterpret,
    require,
    select,
    shared_out,
    when,
)
from attn_tune.kernels.gpu_rules import LINE_BYTES
from attn_tune.kernels.memory import Memory, pointer_type
from attn_tune.kernels.pieces.access import Access
from attn_tune.kernels.pieces.copies import LINE_CHUNKS, await_copies, commit_copies, copy_row, swizzled
from attn_tune.kernels.pieces.tile import Tile
from attn_tune.kernels.wgmma.rings import QUERY_WARPS, Cursor
from attn_tune.kernels.wgmma.rules import PANEL, WgmmaTiling
from attn_tune.problem.spec import ALIGNMENT_BYTES

COPY = "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
SWIZZLE_128_BYTES, FETCH_128_BYTES = 3, 2
MAX_STRIDE = 2**39
NOWHERE = -1  # a page outside the tensor: nothing is read, and zeros arrive


@dataclass(frozen=True)
class TensorMap:
    handle: Expr
    panels: int

    @classmethod
    def encode(cls, name: str, access: Access, cache: Memory, width: int, panels: int, run_keys: int) -> "TensorMap":
        """In host code. The axes are column, token, head, and page or sequence."""
        *outer, token, head = (cast(stride, "int64") for stride in cache.strides)
        (count, tokens), strides = access.keys.axes, [token, head, *(outer or [cast(0, "int64")])]
        rising = all_of(*(all_of(stride >= 0, stride < MAX_STRIDE) for stride in strides))
        require(
            rising, f"{name} must have rows that start at multiples of {ALIGNMENT_BYTES} bytes, at rising addresses"
        )
        addresses = [
            reinterpret("uint64", memory.pointer) + cast(2 * memory.base, "uint64") for memory in (cache, access.q)
        ]
        data = reinterpret(pointer_type(cache.dtype), select(all_of(count > 0, tokens > 0), *addresses))  # never null
        extents = width, maximum(tokens, 1), access.spec.kv_heads, maximum(count, 1)
        handle = IRBuilder.name(f"{name}_map", T.Bind(T.tvm_stack_alloca("tensormap", 1), T.handle("tensormap")))
        operands = *extents, *(2 * stride for stride in strides), PANEL, run_keys, 1, 1, 1, 1, 1, 1
        layout = {
            "descriptor_dtype": "uint16",
            "rank": 4,
            "swizzle": SWIZZLE_128_BYTES,
            "l2_promotion": FETCH_128_BYTES,
        }
        emit(T.tensormap_encode_tiled(handle, let(f"{name}_data", data), *operands, **layout))
        return cls(handle, panels)


def load_steps(
    tiling: WgmmaTiling,
    dialect: CudaDialect,
    tile: Tile,
    source: TensorMap,
    cursor: Cursor,
    lane: Expr,
    on_step: Callable[[Expr, Expr], None] | None = None,
) -> Expr:
    """Copies a tile's keys or values, from its last step to its first. Each lane copies the keys of one page.

    `on_step` is told whether the step is the last one, and whether a page of it is bad. Returns the number of steps.
    """
    steps, first, end = tile.steps(tiling.keys)
    copies, count = lane < tiling.keys // tiling.run_keys, let("count", end - first)
    with loop("turn", count, unroll=1) as turn:
        key = let("key", steps.first_key(end - 1 - turn) + lane * tiling.run_keys)
        seen = let("seen", all_of(copies, tile.span.meets(key, tiling.run_keys), key < tile.keys.length))
        (*outer, token), bad = tile.access.keys.locate(tile.sequence, tile.keys, key, tile.look_up(key, seen))
        page = let("page", select(all_of(seen, negate(bad)), outer[0] if outer else 0, NOWHERE))
        if on_step:
            on_step(turn == count - 1, bad is not False and dialect.lane_any(all_of(seen, bad)))
        cursor.wait()
        with when(lane == 0):
            ptx("mbarrier.arrive.expect_tx.shared.b64", cursor.signal, source.panels * tiling.keys * LINE_BYTES)
        sync_warp()
        with when(copies):
            for panel in range(source.panels):
                target = cast(cursor.address + (panel * tiling.keys + lane * tiling.run_keys) * LINE_BYTES, "uint32")
                ptx(COPY, target, T.address_of(source.handle), panel * PANEL, token, tile.kv_head, page, cursor.signal)
        sync_warp()
        cursor.advance()
    return count


def load_queries(tiling: WgmmaTiling, tile: Tile, cursor: Cursor, thread: Expr) -> None:
    q, widths, workers = tile.access.q, (tiling.spec.head_dim, tiling.score_dims), QUERY_WARPS * WARP // LINE_CHUNKS
    cursor.wait()
    for row in shared_out("row", divide(thread, LINE_CHUNKS), workers, tiling.tile_rows, tiling.tile_rows, 2):
        target = cursor.address + swizzled(row, thread & LINE_CHUNKS - 1, LINE_BYTES)
        copy_row(
            thread, q, q.offset(*tile.row(row).index), row < tile.rows, widths, target, tiling.tile_rows * LINE_BYTES
        )
    commit_copies()
    await_copies(0)
    fence_for_async_readers()
    cursor.pass_on()
