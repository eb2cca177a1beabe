"""A warpgroup's two matrix products, on wgmma. They run asynchronously: `finish` waits for them."""

from tvm.tirx.script import builder as T

from attn_tune.kernels.dialects.cuda import PTX_TYPES, load_matrices, pack_halves, ptx
from attn_tune.kernels.emit import Expr, Local, cast, emit, let
from attn_tune.kernels.gpu_rules import LINE_BYTES
from attn_tune.kernels.pieces.copies import swizzled
from attn_tune.kernels.pieces.fragments import Half
from attn_tune.kernels.wgmma.rules import WgmmaTiling
from attn_tune.kernels.wgmma.sizes import PANEL, SWIZZLE_ROWS

# TVM's own barrier for registers fails on array elements.
PIN = """
__forceinline__ __device__ void pin(float& x) { asm volatile("" : "+f"(x) :: "memory"); }
__forceinline__ __device__ void pin(unsigned& x) { asm volatile("" : "+r"(x) :: "memory"); }
"""
ADDRESS_BITS = 0x3FFF  # in a cluster, an address's high bits name the block
STEP = 16  # along the inner axis, in one instruction


def _descriptor(address: Expr, panel_bytes: int = 16) -> Expr:
    """Sizes count 16 bytes. From bit 0: the address; from 16: between panels, if transposed; from 32: between rows."""
    swizzle_and_sizes = 1 << 62 | (SWIZZLE_ROWS * LINE_BYTES >> 4) << 32 | (panel_bytes >> 4) << 16
    return let("descriptor", T.uint64(swizzle_and_sizes) + cast(cast(address >> 4 & ADDRESS_BITS, "uint32"), "uint64"))


def _instruction(columns: int, dtype: str) -> str:
    return f"wgmma.mma_async.sync.aligned.m64n{columns}k16.f32.{PTX_TYPES[dtype]}.{PTX_TYPES[dtype]}"


def _columns(descriptor: Expr, step: int, rows: int) -> Expr:
    panel, column = divmod(step * STEP, PANEL)
    return descriptor + T.uint64(panel * rows * LINE_BYTES + 2 * column >> 4)


def pin(*arrays: Local) -> None:
    """Keeps the compiler from moving uses of these registers across the start or the end of a product."""
    for array in arrays:
        for element in array.elements():
            emit(T.cuda.func_call("pin", element, source_code=PIN))


def finish(result: Local, still_running: int = 0) -> None:
    ptx("wgmma.wait_group.sync.aligned", still_running)
    pin(result)


class Products:
    def __init__(self, tiling: WgmmaTiling) -> None:
        self._tiling = tiling
        self.scores = Local("scores", (1, tiling.keys // 8, 4))
        self.weights = Local("weights", (tiling.keys // STEP, 4), "uint32")
        self.sums = Local("sums", (tiling.group_dims // 8, 4), fill=0.0)
        self._held_queries: list[list[Expr]] = []

    def hold_queries(self, q_address: Expr, first_row: Expr, lane: Expr) -> None:
        """With few keys in a step, reading the queries from shared memory takes longer than the product does."""
        for step in range(self._tiling.held_dims // STEP):
            panel, column = divmod(step * STEP, PANEL)
            start = q_address + panel * self._tiling.tile_rows * LINE_BYTES
            address = swizzled(first_row + (lane & 15), column // 8 + (lane >> 4), LINE_BYTES, start)
            self._held_queries.append(load_matrices(address))

    def start_scores(self, q_address: Expr, k_address: Expr) -> None:
        tiling, q, k = self._tiling, _descriptor(q_address), _descriptor(k_address)
        ptx("wgmma.fence.sync.aligned")
        for step in range(tiling.score_dims // STEP):  # after the operands: accumulate, two signs, two transposes
            held = step < len(self._held_queries)  # an operand in registers has no transpose
            left = self._held_queries[step] if held else [_columns(q, step, tiling.tile_rows)]
            operands = *left, _columns(k, step, tiling.keys), step > 0, 1, 1, *([0] if held else [0, 0])
            ptx(_instruction(tiling.keys, tiling.spec.dtype), *self.scores.elements(), *operands)
        ptx("wgmma.commit_group.sync.aligned")

    def start_sums(self, v_address: Expr) -> None:
        tiling, v = self._tiling, _descriptor(v_address, self._tiling.keys * LINE_BYTES)
        pin(self.sums, self.weights)
        ptx("wgmma.fence.sync.aligned")
        for step in range(tiling.keys // STEP):  # V is transposed, so a step is 16 of its rows
            values = v + T.uint64(step * STEP * LINE_BYTES >> 4)
            ptx(
                _instruction(tiling.group_dims, tiling.value_dtype),
                *self.sums.elements(),
                *self.weights.row(step),
                values,
                True,
                1,
                1,
                1,
            )
        ptx("wgmma.commit_group.sync.aligned")

    def round_weights(self) -> None:
        """Two neighbouring accumulators, packed in pairs, are one step's left operand."""
        scores = self.scores.elements()
        for index in range(len(scores) // 2):
            self.weights[divmod(index, 4)] = pack_halves(
                scores[2 * index], scores[2 * index + 1], self._tiling.value_dtype
            )

    def row_sums(self, where: Half, part: int) -> list[Expr]:
        return self.sums.row(part)[2 * where[1] :][:2]

    def scale_sums(self, where: Half, factor: Expr) -> None:
        for part in range(self.sums.shape[0]):
            for element in (2 * where[1], 2 * where[1] + 1):
                self.sums[part, element] *= factor
