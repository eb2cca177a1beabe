"""CUDA: warps, shared memory, and conversions by PTX instruction."""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack

from tvm.script.ir_builder import IRBuilder
from tvm.tirx.script import builder as T

from attn_tune.kernels.dialects.dialect import Floats, Launch, Place, ScalarDialect, turn_fraction
from attn_tune.kernels.dialects.fp8 import narrow_fp8, widen_fp8
from attn_tune.kernels.emit import (
    Expr,
    Local,
    as_expr,
    bits_as,
    cast,
    divide,
    divide_up,
    emit,
    kernel_scope,
    let,
    minimum,
    negate,
    select,
    when,
)
from attn_tune.kernels.memory import Memory, Table
from attn_tune.problem.dtypes import FP8, item_bytes

WARP = 32
EMPTY = 0xFFFFFFFF  # a NaN that is never published
PTX_TYPES = {"float16": "f16", "bfloat16": "bf16"}
PREFETCH_LINES, LINE_WORDS = 2048, 32
ELEMENTWISE_THREADS, ELEMENTWISE_BLOCKS_PER_UNIT = 256, 8


def ptx(instruction: str, *operands: Expr) -> None:
    emit(T.ptx[instruction](*operands))


def ptx_value(instruction: str, dtype: str, *operands: Expr) -> Expr:
    result = Local("result", 1, dtype)
    ptx(instruction, result[0], *operands)
    return result[0]


def _all_lanes() -> Expr:
    return T.uint32(0xFFFFFFFF)


def _word_type(words: list[Expr]) -> str:
    return "u32" if len(words) == 1 else f"v{len(words)}.u32"


def peek(memory: Memory, offset: Expr, words: list[Expr]) -> None:
    """Loads up to four words that another block may be storing, into variables."""
    ptx(f"ld.relaxed.gpu.global.{_word_type(words)}", *words, memory.address(offset))


def poke(memory: Memory, offset: Expr, words: list[Expr]) -> None:
    ptx(f"st.relaxed.gpu.global.{_word_type(words)}", memory.address(offset), *words)


def shuffle_xor(value: Expr, mask: Expr) -> Expr:
    return let("other", T.tvm_warp_shuffle_xor(_all_lanes(), value, mask, WARP, WARP))


def lane_reduce(combine: Callable[[Expr, Expr], Expr], value: Expr, lanes: int) -> Expr:
    """Over each run of `lanes` neighbouring lanes; all of them get the result."""
    for level in range(lanes.bit_length() - 1):
        value = let("reduced", value)
        value = combine(value, shuffle_xor(value, 1 << level))
    return let("reduced", value)


def sync_warp() -> None:
    emit(T.cuda.warp_sync())


def sync_block() -> None:
    emit(T.cuda.cta_sync())


def sync_threads(barrier: Expr, threads: int) -> None:
    ptx("bar.sync", cast(barrier, "uint32"), threads)


def sync_cluster() -> None:
    ptx("barrier.cluster.arrive")
    ptx("barrier.cluster.wait")


def sync_block_any(condition: Expr) -> Expr:
    return let("in_any_thread", T.cuda.syncthreads_or(as_expr(condition))) != 0


def fence_for_async_readers() -> None:
    """Makes this thread's stores to shared memory visible to TMA and wgmma."""
    ptx("fence.proxy.async.shared::cta")


def shared_memory(size: int) -> Memory:
    """The block's shared memory, as bytes."""
    pool = T.SMEMPool()
    pool.commit(size)
    return Memory(IRBuilder.name("shared", pool.buf).data, "uint8", scope="shared.dyn")


def shared_address(memory: Memory) -> Expr:
    return let("shared_base", cast(T.cuda.cvta_generic_to_shared(memory.address(0)), "int32"))


def load_matrices(address: Expr, transposed: bool = False) -> list[Expr]:
    """Four 8 x 8 matrices of 16-bit values from shared memory. Each lane gives the address of one row."""
    words = Local("fragment", 4, "uint32").row()
    ptx(f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * transposed}.shared.b16", *words, cast(address, "uint32"))
    return words


def pack_halves(low: Expr, high: Expr, dtype: str) -> Expr:
    return ptx_value(f"cvt.rn.{PTX_TYPES[dtype]}x2.f32", "uint32", as_expr(high), as_expr(low))


def permute_bytes(first: Expr, second: Expr, selector: int) -> Expr:
    return ptx_value("prmt.b32", "uint32", first, second, cast(selector, "uint32"))


def halves_of(word: Expr) -> list[Expr]:
    """Unlike a shift, this becomes a part of the instruction that uses a half."""
    halves = Local("halves", 2, "uint16").row()
    ptx("mov.b32", *halves, word)
    return halves


def widen_half(bits: Expr) -> Expr:
    return ptx_value("cvt.f32.f16", "float32", cast(bits, "uint16"))


def fp8_pair_to_halves(bits: Expr) -> Expr:
    return ptx_value("cvt.rn.f16x2.e4m3x2", "uint32", cast(bits, "uint16"))


def _prefetch(tables: Sequence[Table], line: Expr) -> None:
    """The start of each row, into L2. That is coherent and reads nothing, so it need not wait for the last kernel."""
    for words, rows, row_words in tables:
        column = let("column", divide(line, rows))
        with when(column * LINE_WORDS < row_words):
            ptx("prefetch.global.L2", words.address((line - column * rows) * words.strides[0] + column * LINE_WORDS))


class CudaDialect(ScalarDialect):
    lanes, dlpack_device, is_host = WARP, 2, False

    def select_device(self, device_id: Expr) -> None:
        emit(T.call_packed("__tvm_set_device", self.dlpack_device, device_id))

    def launch(self, launches: Sequence[Launch]) -> None:
        overlaps = self.device.capability >= 90 and all(launch.overlaps for launch in launches)
        axes = ["blockIdx.x", *["clusterCtaIdx.x"] * any(launch.cluster > 1 for launch in launches), "threadIdx.x"]
        if overlaps:
            self.attributes["tirx.kernel_launch_params"] = [*axes, "tirx.use_programtic_dependent_launch"]
        for launch in launches:
            blocks = let("blocks", as_expr(launch.blocks))
            extents = {"blockIdx.x": blocks, "clusterCtaIdx.x": launch.cluster, "threadIdx.x": launch.threads}
            with ExitStack() as scopes:
                block, *_, thread = [scopes.enter_context(T.launch_thread(axis, extents[axis])) for axis in axes]
                with T.attr(0, "tirx.launch_bounds_min_blocks_per_sm", launch.resident), kernel_scope():
                    if launch.prefetch:
                        with when(block < -(-PREFETCH_LINES // launch.threads)):
                            _prefetch(launch.prefetch, let("line", block * launch.threads + thread))
                    if overlaps:
                        self._begin(launch.beside)
                    launch.body(Place(block, blocks, thread, launch.threads))
                    self.await_previous(launch.beside)  # the next kernel waits only for this one

    def _begin(self, beside: Expr) -> None:
        """A kernel lets the next one start only once all before itself have ended, or all but the one it is beside."""
        self.await_previous(negate(beside))
        if beside is not False:
            with when(beside):
                ptx("fence.acq_rel.gpu")  # in place of the wait, so that L1 holds nothing from before those ended
        ptx("griddepcontrol.launch_dependents")

    def await_previous(self, wanted: Expr) -> None:
        """Until the previous kernel of the stream has ended. Before sm_90 it always has."""
        if self.device.capability >= 90 and wanted is not False:
            with when(wanted):
                ptx("griddepcontrol.wait")

    def elementwise_blocks(self, count: Expr, units: Expr) -> tuple[Expr, int]:
        return minimum(divide_up(count, ELEMENTWISE_THREADS), units * ELEMENTWISE_BLOCKS_PER_UNIT), ELEMENTWISE_THREADS

    def load_floats(self, memory: Memory, offset: Expr, count: int, aligned: bool = False) -> Floats:
        size, offset = item_bytes(memory.dtype), let("offset", offset)
        if not aligned or count * size < 4:
            elements = [let("element", memory.load(offset + i)) for i in range(count)]
            return (
                elements if size == 4 else [self.unpack(cast(bits, "uint32"), memory.dtype, 1)[0] for bits in elements]
            )
        words, per_load = Local("words", count * size // 4, "uint32"), min(count * size // 4, 4)
        for word in range(0, words.shape[0], per_load):
            words[word] = memory.viewed_as("uint32").load(_in_words(offset, size) + word, per_load, aligned=True)
        return [value for word in words.row() for value in self.unpack(word, memory.dtype)]

    def unpack(self, word: Expr, dtype: str, count: int = 4) -> Floats:
        """The first `count` elements of a 32-bit word."""
        if dtype == "float32":
            return [let("value", bits_as(word, "float32"))]
        if dtype == "bfloat16":
            return [let("value", bits_as(bits, "float32")) for bits in (word << 16, word >> 16 << 16)[:count]]
        if dtype == "float16":
            return [widen_half(bits) for bits in (word, word >> 16)[:count]]
        if self.device.capability < 89:
            return [let("value", widen_fp8(word >> 8 * i & 0xFF, widen_half)) for i in range(count)]
        pairs = [fp8_pair_to_halves(bits) for bits in halves_of(word)[: (count + 1) // 2]]
        return [value for pair in pairs for value in self.unpack(pair, "float16", count)]

    def widen_fp8_word(self, word: Expr, dtype: str) -> list[Expr]:
        """Four FP8 values as words of a type that holds them exactly, as all three do. On sm_89 or later."""
        if dtype == "float16":
            return list(map(fp8_pair_to_halves, halves_of(word)))
        bits = [bits_as(value, "uint32") for value in self.unpack(word, FP8)]
        return bits if dtype == "float32" else [permute_bytes(bits[i], bits[i + 1], 0x7632) for i in (0, 2)]

    def store_words(self, memory: Memory, offset: Expr, values: list[Expr]) -> None:
        """One, two or four, in one store. The offset counts words."""
        words = Local("words", len(values), "uint32")
        for index, value in enumerate(values):
            words[index] = value
        memory.viewed_as("uint32").store(offset, words.vector(0, len(values)), aligned=True)

    def store_floats(self, memory: Memory, offset: Expr, values: Floats, aligned: bool = False) -> None:
        size, offset = item_bytes(memory.dtype), let("offset", offset)
        if not aligned or len(values) * size < 4:
            for i, value in enumerate(values):
                bits = value if size == 4 else cast(self.pack([value] * (4 // size), memory.dtype), memory.storage)
                memory.store(offset + i, bits)
            return
        words = [self.pack(values[first:][: 4 // size], memory.dtype) for first in range(0, len(values), 4 // size)]
        for first in range(0, len(words), 4):
            self.store_words(memory, _in_words(offset, size) + first, words[first:][:4])

    def pack_words(self, values: Floats, dtype: str) -> list[Expr]:
        """None of them is EMPTY: rounding to 16 bits gives another NaN."""
        count = 4 // item_bytes(dtype)
        words = [self.pack(values[first:][:count], dtype) for first in range(0, len(values), count)]
        return [let("word", minimum(word, cast(EMPTY - 1, "uint32")) if count == 1 else word) for word in words]

    def pack(self, values: Floats, dtype: str) -> Expr:
        """One 32-bit word."""
        values = [let("value", as_expr(value)) for value in values]
        if dtype == "float32":
            return bits_as(values[0], "uint32")
        if dtype != FP8:
            return pack_halves(values[0], values[1], dtype)
        if self.device.capability < 89:
            parts = [narrow_fp8(value) for value in values]
        else:
            parts = [ptx_value("cvt.rn.satfinite.e4m3x2.f32", "uint16", values[i + 1], values[i]) for i in (0, 2)]
        return sum(cast(part, "uint32") << i * 32 // len(parts) for i, part in enumerate(parts))

    def exp2(self, value: Expr) -> Expr:
        return T.exp2(as_expr(value))

    def cos_sin(self, turns: Memory, pair: Expr, count: int, position: Expr) -> tuple[Floats, Floats]:
        words, per_load = Local("frequency", 2 * count, "int32"), min(2 * count, 4)
        for word in range(0, 2 * count, per_load):
            words[word] = turns.load(2 * pair + word, per_load, aligned=True)
        angles = [turn_fraction(words[2 * i], words[2 * i + 1], position) * math.tau for i in range(count)]
        return [let("cos", T.cos(angle)) for angle in angles], [let("sin", T.sin(angle)) for angle in angles]

    def lane_sum(self, value: Expr) -> Expr:
        return ptx_value("redux_sync.add.s32", "int32", let("own", as_expr(value)), _all_lanes())

    def lane_max(self, value: Expr) -> Expr:
        return ptx_value("redux_sync.max.s32", "int32", let("own", as_expr(value)), _all_lanes())

    def lane_any(self, condition: Expr) -> Expr:
        return let("in_any_lane", T.cuda.any_sync(_all_lanes(), as_expr(condition))) != 0

    def lane_prefix(self, value: Expr, lane: Expr) -> Expr:
        value = as_expr(value)
        for step in (1, 2, 4, 8, 16):
            earlier = let("earlier", T.tvm_warp_shuffle_up(_all_lanes(), value, step, WARP, WARP))
            value = let("prefix", value + select(lane >= step, earlier, 0))
        return value

    def first_lane(self, condition: Expr) -> Expr:
        return let("first_lane", T.cuda.ffs_u32(T.cuda.ballot_sync(_all_lanes(), as_expr(condition))) - 1)

    def from_lane(self, value: Expr, lane: Expr) -> Expr:
        return let("from_lane", T.tvm_warp_shuffle(_all_lanes(), as_expr(value), lane, WARP, WARP))


def _in_words(offset: Expr, element_bytes: int) -> Expr:
    return offset if element_bytes == 4 else offset >> 2 // element_bytes
