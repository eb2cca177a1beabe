"""WebGPU under TVM's web runtime. The kernels are the same; host code runs in WebAssembly, and has no launcher of ours.

A tensor's `data` is there the number of a buffer, and too narrow to carry an offset, so offsets are kept beside the
pointers. Scratch comes from the runtime's pool, and all else from the functions that its JavaScript half registers.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate, combinations
from typing import NamedTuple

from tvm import ir, tirx
from tvm.tirx.script import builder as T

from attn_tune.kernels.addresses import OFFSET_BITS, WORD_BYTES
from attn_tune.kernels.dialects.dialect import Launch
from attn_tune.kernels.dialects.portable import WebGpuDialect
from attn_tune.kernels.dialects.workspace import allocate, release, static_word
from attn_tune.kernels.emit import Cell, Expr, Local, any_of, cast, emit, let, reinterpret, require, select, when
from attn_tune.kernels.memory import Memory, pointer_type
from attn_tune.problem.spec import ALIGNMENT_BYTES
from attn_tune.space.device import Device

DEVICE_FUNCTIONS, CREATE_SHADER = "wasm.WebGPUDeviceAPI", "wasm.WebGPUCreateShader"
ALLOCATE, UPLOAD, COPY = "deviceAllocDataSpace", "deviceCopyToGPU", "deviceCopyWithinGPU"  # among the first's
PREFIX = "attn_tune."


class _Span(NamedTuple):
    """Bytes of a buffer, as int64."""

    start: Expr
    size: Expr


class TvmWebDialect(WebGpuDialect):
    most_bindings = 10  # that runtime does not start on a device with fewer

    def __init__(self, device: Device) -> None:
        super().__init__(device)
        self._spans: dict[Expr, _Span] = {}

    def select_device(self, device_id: Expr) -> None:
        self._device_id = device_id
        for function in (ALLOCATE, UPLOAD, COPY):
            self.define(PREFIX + function, DEVICE_FUNCTIONS, function)

    def address_of(self, data: Expr, offset: Expr) -> Expr:
        return (data << cast(OFFSET_BITS, "uint64")) + offset

    def pointer_to(self, name: str, dtype: str, data: Expr, offset: Expr, size: Expr) -> Expr:
        pointer = let(name, reinterpret(pointer_type(dtype), data))
        self._spans[pointer] = _Span(cast(offset, "int64"), cast(let("size", size), "int64"))
        return pointer

    def define(self, name: str, maker: str, *arguments: str) -> None:
        """Makes what `maker` returns the global function `name`: TIR calls a function only by its name."""
        with when((done := static_word("int32")).load(0) == 0):  # the runtime has one thread
            function = let("function", tirx.call_intrin("handle", "tirx.tvm_call_packed", maker, *arguments))
            text = Local("text", 2, "uint32")  # a TVMFFIByteArray of wasm32
            characters = let("characters", reinterpret(pointer_type("uint8"), ir.StringImm(name)))
            text[0], text[1] = cast(reinterpret("uint64", characters), "uint32"), len(name)
            status = T.call_extern("int32", "TVMFFIFunctionSetGlobal", T.address_of(text[0]), function, 1)
            require(let("status", status) == 0, f"{name} could not be registered")
            done.store(0, 1)

    @contextmanager
    def borrowed(self, table: Sequence[int], floats: int) -> Iterator[tuple[Memory, Memory]]:
        """Scratch may go back to the pool at once, since all work runs in the order in which it was queued."""
        nothing, table_size, size = cast(0, "uint64"), WORD_BYTES * len(table), WORD_BYTES * floats
        values = self.pointer_to("table", "int32", _resident(table_size, table) if table else nothing, 0, table_size)
        scratch = allocate(self.dlpack_device, self._device_id, size) if floats else nothing
        yield Memory(values, "int32"), Memory(self.pointer_to("partials", "float32", scratch, 0, size), "float32")
        if floats:
            release(self.dlpack_device, self._device_id, scratch)

    def _launch(self, launch: Launch, blocks: Expr) -> None:
        self._gathered: Expr = None
        super()._launch(launch, blocks)
        if self._gathered is not None:
            release(self.dlpack_device, self._device_id, self._gathered)

    def buffers_of(self, memories: Sequence[Memory], written: int) -> list[tuple[Expr, Expr]]:
        """A tensor that is absent or empty gets a stand-in: WebGPU binds nothing smaller than an element."""
        found = []
        for memory in memories:
            number, span = _number(memory), self._spans[memory.pointer]
            bound = Cell("bound", number)
            with when(any_of(number == 0, span.size == 0)):
                bound.value = _resident(ALIGNMENT_BYTES)
            found.append((let("bound", bound.value), select(number == 0, -1, cast(span.start, self.offset_type))))
        for first, second in combinations(range(len(memories)), 2):
            if first < written:
                names = (memories[x].pointer.name for x in (first, second))
                message = "{} shares a buffer with {}; on WebGPU a tensor that is written needs one of its own"
                require(found[first][0] != found[second][0], message.format(*names))
        return found

    def gathered(self, memories: Sequence[Memory]) -> tuple[Expr, list[Expr]]:
        """Copies take whole words."""
        spans, last = [self._spans[memory.pointer] for memory in memories], WORD_BYTES - 1
        sizes = [
            let("size", select(any_of(_number(memory) == 0, size == 0), 0, (start & last) + size + last & ~last))
            for memory, (start, size) in zip(memories, spans, strict=True)
        ]
        *places, total = (let("place", x) for x in accumulate(sizes, initial=cast(0, "int64")))
        self._gathered, starts = allocate(self.dlpack_device, self._device_id, total), []
        for memory, (start, _), size, place in zip(memories, spans, sizes, places, strict=True):
            with when(size > 0):
                into = reinterpret("handle", self._gathered)
                emit(_on_device(COPY, memory.pointer, start & ~last, into, place, size))
            starts.append(select(_number(memory) == 0, -1, cast(place + (start & last), self.offset_type)))
        return self._gathered, starts


def _on_device(function: str, *arguments: Expr) -> Expr:
    return tirx.call_intrin("float64", "tirx.tvm_call_packed", PREFIX + function, *arguments)  # a JavaScript number


def _resident(size: int, words: Sequence[int] = ()) -> Expr:
    """The number of a buffer that is made on first use. It is never freed, so it does not come from the pool."""
    with when((kept := static_word("int32")).load(0) == 0):
        kept.store(0, cast(let("made", _on_device(ALLOCATE, size)), "int32"))
        if words:
            values = Local("values", len(words), "int32")
            for index, word in enumerate(words):
                values[index] = word
            emit(_on_device(UPLOAD, T.address_of(values[0]), kept.load(0), 0, size))
    return let("number", cast(kept.load(0), "uint64"))


def _number(memory: Memory) -> Expr:
    return let("number", reinterpret("uint64", memory.pointer))
