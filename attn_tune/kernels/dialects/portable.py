"""What WebGPU, OpenCL, ROCm and Metal have in common: blocks with a barrier, and buffers of 32-bit words.

No block waits for another, and nothing needs a type narrower than 32 bits, so the kernels run on any such device.
"""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import tvm_ffi
from tvm import tirx
from tvm.script.ir_builder import IRBuilder
from tvm.tirx.script import builder as T

from attn_tune.kernels.addresses import (
    GATHER_FUNCTION,
    GATHERED,
    OFFSET_BITS,
    SCRATCH_FUNCTION,
    TABLE_FUNCTION,
    WORD_BYTES,
)
from attn_tune.kernels.dialects.arithmetic import bfloat16_bits, cos_sin_of_turns, float16_bits
from attn_tune.kernels.dialects.bindings import MOST_WORDS, Bindings
from attn_tune.kernels.dialects.dialect import Floats, Launch, Place, ScalarDialect
from attn_tune.kernels.dialects.fp8 import fp8_bits, widen_fp8
from attn_tune.kernels.emit import (
    Expr,
    as_expr,
    bits_as,
    cast,
    divide_up,
    emit,
    holding,
    kernel_scope,
    let,
    loop,
    minimum,
    pick,
    reinterpret,
    select,
    when,
)
from attn_tune.kernels.memory import Memory, current_binder, pointer_type
from attn_tune.problem.dtypes import FP8, item_bytes
from attn_tune.space.device import Device

MOST_BLOCKS = 65535  # in one launch: WebGPU's limit
ELEMENTWISE_THREADS = 256
NARROWED = {"float16": float16_bits, "bfloat16": bfloat16_bits, FP8: fp8_bits}


@dataclass(frozen=True)
class Rounds:
    """Launches that host code repeats."""

    count: Expr
    launches: Callable[[Expr], Sequence["Launch | Rounds"]]  # of one round, given its number


class PortableDialect(ScalarDialect):
    is_host = runs_in_step = False
    offset_type = "int64"
    most_bindings = 30  # Metal has 31, and the numbers take one

    def __init__(self, device: Device) -> None:
        super().__init__(device)
        self.lanes = device.lanes

    def launch(self, launches: Sequence[Launch | Rounds]) -> None:
        for launch in launches:
            if isinstance(launch, Rounds):
                with loop("round_number", let("rounds", launch.count)) as number:
                    self.launch(launch.launches(number))
            else:
                with when((blocks := let("blocks", as_expr(launch.blocks))) > 0):
                    self._launch(launch, blocks)

    def _launch(self, launch: Launch, blocks: Expr) -> None:
        place = Place(tirx.Var("block_number", "int32"), blocks, tirx.Var("thread_number", "int32"), launch.threads)
        self._bindings = Bindings(self.offset_type, self.most_bindings)
        with IRBuilder() as builder, T.prim_func():
            with kernel_scope(self.offset_type, "my_"), holding(current_binder, self._bindings):
                launch.body(place)
        body, buffers = _with_exact_constants(builder.get().body), self._bindings.pass_tensors(self)
        with T.launch_thread("blockIdx.x", blocks) as block, T.launch_thread("threadIdx.x", launch.threads) as thread:
            T.add_to_parent(tirx.Bind(place.block, block))
            T.add_to_parent(tirx.Bind(place.thread, thread))
            T.add_to_parent(self._bindings.resolved(body, buffers))

    def elementwise_blocks(self, count: Expr, units: Expr) -> tuple[Expr, int]:
        return minimum(divide_up(count, ELEMENTWISE_THREADS), MOST_BLOCKS), ELEMENTWISE_THREADS

    def buffers_of(self, memories: Sequence[Memory], written: int) -> list[tuple[Expr, Expr]]:
        addresses = (let("address", reinterpret("uint64", memory.pointer)) for memory in memories)
        return [
            (x, select(x == 0, -1, cast(x & cast(2**OFFSET_BITS - 1, "uint64"), self.offset_type))) for x in addresses
        ]

    def gathered(self, memories: Sequence[Memory]) -> tuple[Expr, list[Expr]]:
        starts = (let("start", T.call_packed(GATHER_FUNCTION, memory.pointer)) for memory in memories)
        return cast(GATHERED << OFFSET_BITS, "uint64"), [cast(start, self.offset_type) for start in starts]

    @contextmanager
    def borrowed(self, table: Sequence[int], floats: int) -> Iterator[tuple[Memory, Memory]]:
        """In host code: a table of int32 values, and float32 scratch, from the launcher."""

        def memory(name: str, dtype: str, number: Expr) -> Memory:
            address = cast(let("number", number), "uint64") << cast(OFFSET_BITS, "uint64")
            return Memory(let(name, reinterpret(pointer_type(dtype), address)), dtype)

        yield (
            memory("table", "int32", T.call_packed(TABLE_FUNCTION, *table)),
            memory("partials", "float32", T.call_packed(SCRATCH_FUNCTION, floats)),
        )

    def barrier(self) -> None:
        """All of a block's threads must reach it, by a path that no value of their own decides."""
        emit(T.tvm_storage_sync("shared"))

    def lane(self, thread: Expr) -> Expr:
        """This thread's number among those that can exchange values. They may be more than `lanes`."""
        return let("lane", thread & self.lanes - 1)

    def from_lane(self, value: Expr, lane: Expr) -> Expr:
        return let("from_lane", T.tvm_warp_shuffle(T.uint32(0), as_expr(value), lane, self.lanes, self.lanes))

    def vector(self, values: Sequence[Expr]) -> Expr:
        return values[0] if len(values) == 1 else pick(list(map(as_expr, values)), range(len(values)))

    @abstractmethod
    def widen_halves(self, word: Expr) -> Expr:
        """The two float16 values of a uint32, as a vector of float32."""

    def _unpack(self, word: Expr, dtype: str) -> Floats:
        if dtype == "float32":
            return [let("value", bits_as(word, "float32"))]
        if dtype == "bfloat16":
            return [let("value", bits_as(let("bits", bits), "float32")) for bits in (word << 16, word >> 16 << 16)]
        if dtype == "float16":
            pair = let("pair", self.widen_halves(word))
            return [pick([pair], [0]), pick([pair], [1])]

        def widen_half(bits: Expr) -> Expr:
            return self._unpack(let("bits", cast(bits, "uint32")), "float16")[0]

        return [let("value", widen_fp8(word >> 8 * i & 0xFF, widen_half)) for i in range(WORD_BYTES)]

    def _pack(self, values: Floats, dtype: str) -> Expr:
        values = [let("value", as_expr(value)) for value in values]
        if dtype == "float32":
            return let("word", bits_as(values[0], "uint32"))
        parts = (cast(NARROWED[dtype](value), "uint32") << i * 32 // len(values) for i, value in enumerate(values))
        return let("word", sum(parts))

    def load_floats(self, memory: Memory, offset: Expr, count: int, aligned: bool = False) -> Floats:
        per_word = WORD_BYTES // item_bytes(memory.dtype)
        if not aligned or count < per_word:
            offset = let("offset", offset)
            elements = [let("element", memory.load(offset + i)) for i in range(count)]
            return elements if per_word == 1 else [self._unpack(bits, memory.dtype)[0] for bits in elements]
        at_once = min(count // per_word, MOST_WORDS)
        runs = [self._bindings.load_words(memory, offset + i, at_once) for i in range(0, count, at_once * per_word)]
        return [value for words in runs for word in words for value in self._unpack(word, memory.dtype)]

    def store_floats(self, memory: Memory, offset: Expr, values: Floats, aligned: bool = False) -> None:
        per_word, offset = WORD_BYTES // item_bytes(memory.dtype), let("offset", offset)
        assert len(values) % per_word == 0
        words = [self._pack(values[i : i + per_word], memory.dtype) for i in range(0, len(values), per_word)]
        at_once = min(len(words), MOST_WORDS) if aligned else 1
        for i in range(0, len(words), at_once):
            self._bindings.store_words(memory, offset + i * per_word, self.vector(words[i : i + at_once]), at_once)

    def exp2(self, value: Expr) -> Expr:
        return T.exp2(as_expr(value))

    def cos_sin(self, turns: Memory, pair: Expr, count: int, position: Expr) -> tuple[Floats, Floats]:
        """WGSL's own cos and sin need only have 11 bits."""
        at_once = min(2 * count, MOST_WORDS)
        runs = [self._bindings.load_words(turns, 2 * pair + i, at_once) for i in range(0, 2 * count, at_once)]
        lows, highs = self.unzip([word for words in runs for word in words])
        pairs = [cos_sin_of_turns(_turn_fraction(low, high, position)) for low, high in zip(lows, highs, strict=True)]
        return [cos for cos, _ in pairs], [sin for _, sin in pairs]


def _turn_fraction(low: Expr, high: Expr, position: Expr) -> Expr:
    """As dialect.turn_fraction, with no 64-bit product: the low word's carry is within 2^-24 turns in float32."""
    carried = cast(cast(low >> 8, "float32") * 2.0**-24 * cast(position, "float32"), "int32")
    wrapped = high * cast(position, "uint32") + cast(carried, "uint32")
    return let("turns", cast(cast(wrapped, "int32"), "float32") * 2.0**-32)


def _with_exact_constants(body: tirx.Stmt) -> tirx.Stmt:
    """In host code. TVM prints seven digits of a float, so the rest is added as a second constant.

    Infinity and NaN become parameters: WGSL has no literal for them, and a compiler in a fast-math mode would fold a
    comparison with one.
    """
    special: dict[str, Expr] = {}

    def exact(constant: tirx.FloatImm) -> Expr:
        if not math.isfinite(value := constant.value):
            name = "not_a_number" if math.isnan(value) else "highest" if value > 0 else "lowest"
            if name not in special:
                special[name] = let(name, constant)
            return special[name]
        printed = float(np.float32(f"{value:.6e}"))
        rest = float(np.float32(value)) - printed
        return tirx.Add(as_expr(printed), as_expr(rest)) if rest else constant

    return tvm_ffi.structural_map(body, (tirx.FloatImm, exact))


class WebGpuDialect(PortableDialect):
    dlpack_device, offset_type, most_bindings = 15, "int32", 8

    def lane(self, thread: Expr) -> Expr:
        return let("lane", T.call_extern("int32", "subgroupExclusiveAdd", 1))

    def widen_halves(self, word: Expr) -> Expr:
        return T.call_pure_extern("float32x2", "unpack2x16float", word)


class OpenClDialect(PortableDialect):
    dlpack_device = 4
    prelude = "float2 widen_halves(uint word) { return vload_half2(0, (const half*)&word); }\n"  # needs no cl_khr_fp16

    def widen_halves(self, word: Expr) -> Expr:
        return T.call_pure_extern("float32x2", "widen_halves", word)


class MetalDialect(PortableDialect):
    dlpack_device = 8

    def widen_halves(self, word: Expr) -> Expr:
        return cast(reinterpret("float16x2", word), "float32")


class RocmDialect(MetalDialect):
    dlpack_device = 10
    SHARED_ACCESSES_DONE = 0xC07F  # s_waitcnt lgkmcnt(0)

    def barrier(self) -> None:
        """TVM's is a bare s_barrier, which on these chips does not wait for a thread's own accesses."""
        emit(T.call_llvm_intrin("void", "llvm.amdgcn.s.waitcnt", as_expr(self.SHARED_ACCESSES_DONE)))
        super().barrier()
