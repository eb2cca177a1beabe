"""The loading warps: keys and values by TMA, and queries, whose rows are packed from several heads, by cp.async."""

from collections.abc import Callable
from dataclasses import dataclass

from tvm.script.ir_builder import IRBuilder
from tvm.tirx.script import builder as T

from attn_tune.kernels.arguments import ALIGNED_ROWS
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
    remainder,
    require,
    select,
    spread,
    stride_loop,
    when,
)
from attn_tune.kernels.gpu_rules import LINE_BYTES
from attn_tune.kernels.memory import Memory, pointer_type
from attn_tune.kernels.pieces.access import Access
from attn_tune.kernels.pieces.copies import (
    CHUNK_BYTES,
    LINE_CHUNKS,
    await_copies,
    commit_copies,
    copy_queries,
    key_policy,
)
from attn_tune.kernels.pieces.tile import Tile
from attn_tune.kernels.wgmma.orders import Order
from attn_tune.kernels.wgmma.rings import Cursor, Ring, Rings
from attn_tune.kernels.wgmma.rules import WgmmaTiling
from attn_tune.kernels.wgmma.sizes import PANEL
from attn_tune.problem.spec import ALIGNMENT_BYTES

COPY = "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes{}.L2::cache_hint"
PREFETCH = "cp.async.bulk.prefetch.tensor.4d.L2.global.L2::cache_hint"
SWIZZLE_128_BYTES, FETCH_128_BYTES = 3, 2
MAX_STRIDE = 2**39
NOWHERE = -1  # a page outside the tensor: nothing is read, and zeros arrive


@dataclass(frozen=True)
class TensorMap:
    handle: Expr
    panels: int

    @classmethod
    def encode(cls, access: Access, run_keys: int, name: str, cache: Memory, width: int, panels: int) -> "TensorMap":
        """In host code. The axes are column, token, head, and page or sequence."""
        *outer, token, head = (cast(stride, "int64") for stride in cache.strides)
        (count, tokens), strides = access.keys.axes, [token, head, *(outer or [cast(0, "int64")])]
        rising = all_of(*(all_of(stride >= 0, stride < MAX_STRIDE) for stride in strides))
        require(rising, f"{name} must {ALIGNED_ROWS} {ALIGNMENT_BYTES} bytes, at rising addresses")
        addresses = [
            reinterpret("uint64", memory.pointer) + cast(2 * memory.base, "uint64") for memory in (cache, access.q)
        ]
        data = reinterpret(pointer_type(cache.dtype), select(all_of(count > 0, tokens > 0), *addresses))  # never null
        extents = width, maximum(tokens, 1), access.spec.kv_heads, maximum(count, 1)
        handle = IRBuilder.name(f"{name}_map", T.Bind(T.tvm_stack_alloca("tensormap", 1), T.handle("tensormap")))
        steps = [
            select(extent == 1, ALIGNMENT_BYTES, 2 * stride)
            for extent, stride in zip(extents[1:], strides, strict=True)
        ]
        operands = *extents, *steps, PANEL, run_keys, 1, 1, 1, 1, 1, 1
        layout = {
            "descriptor_dtype": "uint16",
            "rank": 4,
            "swizzle": SWIZZLE_128_BYTES,
            "l2_promotion": FETCH_128_BYTES,
        }
        emit(T.tensormap_encode_tiled(handle, let(f"{name}_data", data), *operands, **layout))
        return cls(handle, panels)

    def prefetch(self) -> None:
        ptx("prefetch.tensormap", T.address_of(self.handle))


class StepLoader:
    """One warp's copies of keys or of values into a ring. Each lane copies the keys of one page."""

    def __init__(
        self,
        tiling: WgmmaTiling,
        dialect: CudaDialect,
        source: TensorMap,
        rings: Rings,
        ring: Ring,
        rank: Expr,
        lane: Expr,
    ) -> None:
        self._tiling, self._dialect, self._source, self._lane = tiling, dialect, source, lane
        self._cursor, self._shared = Cursor(ring, fills=True), ring.shared
        self._edge = Cursor(rings.edge, fills=False) if ring is rings.v else None
        self._opened, self._leads = rings.opened, ring is rings.k
        self._has_run = lane < tiling.keys // tiling.run_keys
        self._issues = all_of(self._has_run, tiling.cluster == 1 or remainder(lane, tiling.cluster) == rank)

    def load(self, order: Order, on_step: Callable[[Expr], None] = lambda _: None) -> Expr:
        """From the tile's last step to its first. Returns their number.

        `on_step` is told whether a step is the final one.
        """
        tiling, tile, lane, cursor = self._tiling, order.tile, self._lane, self._cursor
        steps, first, end = tile.steps(tiling.keys)
        count = let("count", end - first)
        kv_head, policy = let("kv_head", divide(tile.kv_head, tiling.readers)), key_policy(tile, tiling.readers)
        with loop("turn", count, unroll=1) as turn:
            first_key = steps.first_key(end - 1 - turn)
            (token, page, bad), used = self._run(tile, first_key), let("used", tile.keys.length - first_key)
            on_step(turn == count - 1)
            if self._leads and bad is not False:
                with when(all_of(self._dialect.lane_any(bad), lane == 0)):  # whose arrival publishes it
                    order.mark_bad()
            with when(not self._leads or turn > 0):
                self._opened.wait()
            cursor.wait()
            signal = let(
                "signal", select(used < tiling.keys, self._edge.awaited, cursor.signal) if self._edge else cursor.signal
            )
            with when(lane == 0):
                ptx("mbarrier.arrive.expect_tx.shared.b64", signal, self._source.panels * tiling.keys * LINE_BYTES)
            sync_warp()
            with when(self._issues):
                self._copy((token, kv_head, page), signal, policy)
                with when(tiling.prefetch > 0 and turn + tiling.prefetch < count):
                    self._prefetch(tile, steps.first_key(end - 1 - turn - tiling.prefetch), kv_head, policy)
            sync_warp()
            if self._edge:
                with when(used < tiling.keys):
                    self._clear_after(used, self._edge)
            cursor.advance()
        return count

    def _run(self, tile: Tile, first_key: Expr) -> tuple[Expr, Expr, Expr]:
        """Where this lane's keys of a step start, as a token and a page, and whether that page is bad."""
        length = self._tiling.run_keys
        key = let("key", first_key + self._lane * length)
        seen = let("seen", all_of(self._has_run, tile.span.meets(key, length), key < tile.keys.length))
        (*outer, token), bad = tile.access.keys.locate(tile.sequence, tile.keys, key, tile.look_up(key, seen))
        page = let("page", select(all_of(seen, negate(bad)), outer[0] if outer else 0, NOWHERE))
        return token, page, bad is not False and all_of(seen, bad)

    def _prefetch(self, tile: Tile, first_key: Expr, kv_head: Expr, policy: Expr) -> None:
        """Where wide keys leave room for few stages, these alone would not cover the memory's latency."""
        token, page, _ = self._run(tile, first_key)
        for panel in range(self._source.panels):
            ptx(PREFETCH, T.address_of(self._source.handle), panel * PANEL, token, kv_head, page, policy)

    def _copy(self, place: tuple[Expr, ...], signal: Expr, policy: Expr) -> None:
        """This lane's run of keys, to every block of the cluster."""
        tiling, source = self._tiling, T.address_of(self._source.handle)
        blocks = [cast(2**tiling.cluster - 1, "uint16")] if tiling.cluster > 1 else []
        for panel in range(self._source.panels):
            target = self._cursor.address + (panel * tiling.keys + self._lane * tiling.run_keys) * LINE_BYTES
            operands = cast(target, "uint32"), source, panel * PANEL, *place, signal, *blocks, policy
            ptx(COPY.format(".multicast::cluster" * len(blocks)), *operands)

    def _clear_after(self, used: Expr, edge: Cursor) -> None:
        """TMA also copies what follows a sequence's last key. Its weight is 0, but 0 x NaN is NaN.

        So such a step's copies report to this warp, which passes the slot on once those values are zeros.
        """
        keys, words = self._tiling.keys, self._shared.viewed_as("uint32")
        edge.wait()
        edge.advance()
        with stride_loop("chunk", used * LINE_CHUNKS + self._lane, keys * LINE_CHUNKS, WARP) as chunk:
            for panel in range(self._source.panels):
                offset = self._cursor.offset + panel * keys * LINE_BYTES + chunk * CHUNK_BYTES
                words.store(offset >> 2, spread(cast(0, "uint32"), 4), aligned=True)
        fence_for_async_readers()
        sync_warp()
        with when(self._lane == 0):
            ptx("mbarrier.arrive.shared.b64", self._cursor.signal)
        sync_warp()


def load_queries(tiling: WgmmaTiling, tile: Tile, cursor: Cursor, thread: Expr, threads: int) -> None:
    size, steps = (tiling.tile_rows, tiling.score_dims), (LINE_BYTES, tiling.tile_rows * LINE_BYTES)
    cursor.wait()
    copy_queries(tile, thread, threads, size, cursor.address, steps)
    commit_copies()
    await_copies(0)
    fence_for_async_readers()
    cursor.pass_on()
