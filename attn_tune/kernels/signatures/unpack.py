"""Host code that takes a call's DLPack tensors apart and checks them against a table of arguments.

TVM's own buffer binding is not used: it knows no optional, broadcast or int32-or-int64 arguments, and assumes an
alignment that it does not check.
"""

import math
from enum import IntEnum
from functools import partial

from tvm import tirx
from tvm.ir import PointerType, PrimType
from tvm.tirx.script import builder as T

from attn_tune.kernels.arguments import ALIGNED_ROWS, Arguments, Size, TensorArgument
from attn_tune.kernels.dialects.dialect import Dialect
from attn_tune.kernels.emit import (
    Expr,
    absolute,
    all_of,
    any_of,
    cast,
    guarded,
    let,
    maximum,
    negate,
    reinterpret,
    require,
    select,
)
from attn_tune.kernels.memory import Indices, Memory, Table, pointer_type
from attn_tune.kernels.pieces.access import HeadValues
from attn_tune.problem.dtypes import FP8, item_bytes
from attn_tune.problem.spec import ALIGNMENT_BYTES

MAX_EXTENT = 2**30
UNSIGNED = 1
# DLPack's type codes. NumPy cannot export bfloat16 and FP8, so they may also arrive as unsigned integers.
TYPE_CODES = {
    "int32": (0,),
    "int64": (0,),
    "float16": (2,),
    "float32": (2,),
    "bool": (6,),
    "bfloat16": (4, UNSIGNED),
    FP8: (10, UNSIGNED),
}


class _Field(IntEnum):
    """Of a DLTensor, as tvm_struct_get numbers them."""

    DATA = 1
    SHAPE = 2
    STRIDES = 3
    RANK = 4
    TYPE_CODE = 5
    TYPE_BITS = 6
    BYTE_OFFSET = 8
    DEVICE_ID = 9
    DEVICE_TYPE = 10


def _identifier(name: str) -> str:
    """A kernel's parameters keep their names in CUDA source, where "outs[0]" would declare an array."""
    return name.replace("[", "_").replace("]", "")


def _reach(extents: list[Expr], strides: list[Expr]) -> Expr:
    """From the first element to the last."""
    return sum((extent - 1) * stride for extent, stride in zip(extents, strides, strict=True))


def _gapless_run(data: Expr, extents: list[Expr], strides: list[Expr], item_size: int) -> tuple[Expr, Expr]:
    """The addresses that a tensor is sure to cover: all of it if it has no gaps, else its first row."""
    count = let("count", math.prod(extents))
    run = select(any_of(count == 0, _reach(extents, strides) + 1 == count), count, extents[-1])
    return data, data + cast(run * item_size, "uint64")


class Unpacked:
    """Declares the function's parameters, and offers each tensor as Memory and each size and scalar as a value."""

    def __init__(self, arguments: Arguments, dialect: Dialect) -> None:
        self._aligned = arguments.aligned and not dialect.is_host
        self._dialect = dialect
        handles = {tensor.name: T.arg(f"{tensor.name}_tensor", T.handle()) for tensor in arguments.tensors}
        self.scalars = {name: T.arg(name, tirx.Var(name, dtype)) for name, dtype in arguments.scalars.items()}
        self.sizes: dict[str, Expr] = {}
        self.memories: dict[str, Memory] = {}
        self.device_id: Expr = None
        self._bits: dict[str, Expr] = {}
        self._extents: dict[str, list[Expr]] = {}
        self._indices: dict[str, Indices] = {}
        self._runs: dict[str, tuple[Expr, Expr]] = {}
        for tensor in arguments.tensors:
            self._unpack(tensor, handles[tensor.name])
        dialect.select_device(self.device_id)

    def indices(self, name: str) -> Indices:
        if name not in self._indices:
            memory, wide = self.memories[name], let(f"{name}_wide", cast(self._bits[name] == 64, "int32"))
            strides = [stride << cast(wide, "int64") for stride in memory.strides]
            reach = sum(absolute(stride) * extent for stride, extent in zip(strides, self._extents[name], strict=True))
            require(reach < 2**31, f"{name} must span less than 8 GiB")
            strides = [let(f"{name}_stride", cast(stride, "int32")) for stride in strides]
            words = Memory(memory.pointer, "int32", tuple(strides), optional=memory.optional)
            self._indices[name] = Indices(words, wide != 0)
        return self._indices[name]

    def table(self, name: str) -> Table:
        words, (*rows, length) = self.indices(name).words, (cast(extent, "int32") for extent in self._extents[name])
        row_words = select(
            all_of(words.present, *(x > 0 for x in (*rows, length))), (length - 1) * words.strides[-1] + 1, 0
        )
        return Table(words, let(f"{name}_rows", maximum(rows[0], 1)) if rows else 1, let(f"{name}_words", row_words))

    def head_values(self, name: str, dtype: str) -> HeadValues | None:
        if name not in self.memories:
            return None
        memory, bits = self.memories[name], let(f"{name}_bits", cast(self._bits[name], "int32"))
        return HeadValues(Memory(memory.pointer, dtype, memory.strides), bits == 32)

    def require_apart(self, written: str, read: str) -> None:
        """Views with gaps may interleave without overlapping, so of them only the first rows are compared."""
        (start, end), (its_start, its_end) = self._runs[written], self._runs[read]
        apart = any_of(end <= its_start, its_end <= start, start == end, its_start == its_end)
        require(apart, f"{written} overlaps {read}; it must have memory of its own")

    def _unpack(self, tensor: TensorArgument, handle: Expr) -> None:
        name, given = tensor.name, let("given", negate(T.isnullptr(handle)))
        if not tensor.optional:
            require(given, f"{name} is missing")
        elif tensor.if_absent:
            first, second = tensor.if_absent
            require(
                any_of(given, self.sizes[first] == self.sizes[second]), f"without {name}, {first} must equal {second}"
            )
        given = given if tensor.optional else True

        def field(which: _Field, dtype: str) -> Expr:
            return let(which.name.lower(), guarded(given, tirx.tvm_struct_get(handle, 0, int(which), dtype), 0))

        def address(which: _Field) -> Expr:
            pointer = tirx.tvm_struct_get(handle, 0, int(which), PointerType(PrimType("void"), "global"))
            return let("address", guarded(given, reinterpret("uint64", pointer), 0))

        def check(condition: Expr, message: str) -> None:
            require(any_of(negate(given), condition), f"{name} must {message}")

        if self.device_id is None:
            self.device_id = field(_Field.DEVICE_ID, "int32")
        here = all_of(
            field(_Field.DEVICE_TYPE, "int32") == self._dialect.dlpack_device,
            field(_Field.DEVICE_ID, "int32") == self.device_id,
        )
        check(here, "be on the kernel's kind of device, and on the same one as the other tensors")
        code, bits, rank = (
            field(_Field.TYPE_CODE, "uint8"),
            field(_Field.TYPE_BITS, "uint8"),
            field(_Field.RANK, "int32"),
        )
        types = [all_of(code == c, bits == 8 * item_bytes(dtype)) for dtype in tensor.dtypes for c in TYPE_CODES[dtype]]
        check(
            all_of(any_of(*types), rank <= len(tensor.shape) if tensor.broadcasts else rank == len(tensor.shape)),
            f"be {tensor.needs}",
        )

        extents, strides = self._axes(tensor, given, rank, address(_Field.SHAPE), address(_Field.STRIDES))
        check(all_of(*map(partial(self._matches, tensor), tensor.shape, extents)), f"be {tensor.needs}")
        base, offset = address(_Field.DATA), field(_Field.BYTE_OFFSET, "uint64")
        data = let("data", self._dialect.address_of(base, offset))
        self._extents[name] = extents
        empty = any_of(*(extent == 0 for extent in extents))
        if tensor.rows:
            check(any_of(empty, strides[-1] == 1), "have a contiguous last axis")
            self._runs[name] = _gapless_run(data, extents, strides, item_bytes(tensor.dtypes[0]))
        if tensor.written:
            distinct = (any_of(extent == 1, stride != 0) for extent, stride in zip(extents, strides, strict=True))
            check(any_of(empty, all_of(*distinct)), "not be a broadcast view, since the call writes to it")
        if tensor.rows and self._aligned:
            starts = [cast(data, "int64"), *(stride * item_bytes(tensor.dtypes[0]) for stride in strides[:-1])]
            aligned = all_of(*((start & ALIGNMENT_BYTES - 1) == 0 for start in starts))
            check(any_of(empty, aligned), f"{ALIGNED_ROWS} {ALIGNMENT_BYTES} bytes")
        size = select(empty, 0, (_reach(extents, strides) + 1) * cast(bits >> 3, "int64"))
        pointer = self._dialect.pointer_to(_identifier(name), tensor.dtypes[0], base, offset, size)
        self.memories[name], self._bits[name] = (
            Memory(pointer, tensor.dtypes[0], tuple(strides), optional=tensor.optional),
            bits,
        )

    def _axes(
        self, tensor: TensorArgument, given: Expr, rank: Expr, shape: Expr, strides: Expr
    ) -> tuple[list[Expr], list[Expr]]:
        """Extents and strides. An axis that is missing or 1 long gets stride 0, so that it broadcasts."""
        shape_array, stride_array = (
            Memory(let("array", reinterpret(pointer_type("int64"), x)), "int64") for x in (shape, strides)
        )
        extents: list[Expr] = []
        steps: list[Expr] = []
        compact = cast(1, "int64")
        for back in range(1, len(tensor.shape) + 1):
            exists = all_of(given, not tensor.broadcasts or rank >= back)
            extent = let("extent", guarded(exists, shape_array.load(rank - back), 1))
            stride = guarded(all_of(exists, strides != 0), stride_array.load(rank - back), compact)
            extents.insert(0, extent)
            steps.insert(0, let(f"{_identifier(tensor.name)}_stride", select(extent > 1, stride, 0)))
            compact = compact * extent
        return extents, steps

    def _matches(self, tensor: TensorArgument, wanted: int | Size, extent: Expr) -> Expr:
        if isinstance(wanted, Size) and wanted.name not in self.sizes:
            self.sizes[wanted.name] = let(wanted.name, cast(extent, "int32") - wanted.plus)
            return all_of(extent >= wanted.plus, extent < MAX_EXTENT)
        value = wanted if isinstance(wanted, int) else cast(self.sizes[wanted.name] + wanted.plus, "int64")
        return any_of(extent == value, tensor.broadcasts and extent == 1)
