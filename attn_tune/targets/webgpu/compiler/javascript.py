"""Host code as JavaScript, so that a browser checks and launches a call exactly as this machine does.

Integers of every width are BigInts, and so are the addresses of kernels/addresses.py. A tensor is an array of a
DLTensor's fields, numbered as TVM numbers them, with arrays for its shape and strides.
"""

import json
import math
from collections.abc import Iterator
from typing import Any

from tvm import tirx

from attn_tune.kernels.addresses import GATHER_FUNCTION

Node = Any
OPERATORS = {
    **{"Add": "+", "Sub": "-", "Mul": "*", "Div": "/", "Mod": "%", "And": "&&", "Or": "||"},
    **{"EQ": "===", "NE": "!==", "LT": "<", "LE": "<=", "GT": ">", "GE": ">="},
    **{"BitwiseAnd": "&", "BitwiseOr": "|", "BitwiseXor": "^", "LShift": "<<", "RShift": ">>"},
}
PRELUDE = "const min = (a, b) => (a < b ? a : b), max = (a, b) => (a > b ? a : b), f32 = Math.fround;\n"


def host_script(function: tirx.PrimFunc) -> str:
    """A module whose default export takes an object with `gather` and `launch`, then the arguments."""
    printer = _Printer()
    parameters = ", ".join(["host", *map(printer.name, function.params)])
    return f"{PRELUDE}export default function ({parameters}) {{\n{printer.block(function.body)}}}\n"


def _is_float(node: Node) -> bool:
    return str(node.ty.dtype).startswith("float")


class _Printer:
    def __init__(self) -> None:
        self._names: dict[tirx.Var, str] = {}
        self._scalars: set[tirx.Var] = set()  # arrays of one element

    def name(self, variable: tirx.Var) -> str:
        return self._names.setdefault(variable, f"v{len(self._names)}")

    def block(self, body: Node) -> str:
        return "".join(f"{line}\n" for line in self._lines(body))

    def _lines(self, node: Node) -> Iterator[str]:
        value = self._value
        match node:
            case tirx.SeqStmt():
                for statement in node.seq:
                    yield from self._lines(statement)
            case tirx.AllocBuffer():
                self._scalars.add(node.buffer)
                yield f"let {self.name(node.buffer)};"
            case tirx.DeclBuffer():
                self._names[node.buffer] = self.name(node.data)
            case tirx.Bind():
                yield f"const {self.name(node.var)} = {value(node.value)};"
            case tirx.BufferStore() if node.buffer in self._scalars:
                yield f"{self.name(node.buffer)} = {value(node.value)};"
            case tirx.AssertStmt():
                message = json.dumps("".join(part.value for part in node.message_parts))
                yield f"if (!{value(node.condition)}) throw new RangeError({message});"
            case tirx.IfThenElse() if node.else_case is None:
                yield f"if ({value(node.condition)}) {{\n{self.block(node.then_case)}}}"
            case tirx.For():
                index, end = self.name(node.loop_var), value(node.min + node.extent)
                yield f"for (let {index} = {value(node.min)}; {index} < {end}; {index}++) {{\n{self.block(node.body)}}}"
            case tirx.Evaluate():
                yield f"{value(node.value)};"
            case _:
                raise NotImplementedError(f"host code with a {type(node).__name__} has no form in JavaScript")

    def _value(self, node: Node) -> str:
        value, kind = self._value, type(node).__name__
        match kind:
            case "Var":
                return self.name(node)
            case "IntImm":
                return json.dumps(bool(node.value)) if node.ty.dtype == "bool" else f"{node.value}n"
            case "FloatImm":
                return f"f32({json.dumps(node.value)})" if math.isfinite(node.value) else json.dumps(node.value)
            case "TensorLoad":
                index = "" if node.source in self._scalars else f"[{value(node.indices[0])}]"
                return self.name(node.source) + index
            case "Cast":
                return self._cast(node)
            case "Not":
                return f"(!{value(node.a)})"
            case "Min" | "Max":
                return f"{kind.lower()}({value(node.a)}, {value(node.b)})"
            case "Select":
                return f"({value(node.condition)} ? {value(node.true_value)} : {value(node.false_value)})"
            case "Call":
                return self._call(node.op.name.partition(".")[2], node.args)
        return f"{'f32' * _is_float(node)}({value(node.a)} {OPERATORS[kind]} {value(node.b)})"

    def _cast(self, node: Node) -> str:
        given, dtype = self._value(node.value), node.ty.dtype
        if _is_float(node):
            return f"f32(Number({given}))"
        whole = f"BigInt(Math.trunc({given}))" if _is_float(node.value) else f"BigInt({given})"
        return f"BigInt.as{'Uint' if str(dtype).startswith('u') else 'Int'}N({dtype.bits}, {whole})"

    def _call(self, name: str, arguments: list[Node]) -> str:
        if name == "tvm_call_packed" and arguments[0].value == GATHER_FUNCTION:
            return f"host.gather({self._value(arguments[1])})"
        if name == "call_ffi_kernel":
            return f"host.launch({json.dumps(arguments[0].value)}, {', '.join(map(self._value, arguments[1:]))})"
        forms = {
            "reinterpret": "{0}",  # between a pointer and its address
            "isnullptr": "(!{0})",
            "if_then_else": "({0} ? {1} : {2})",
            "tvm_struct_get": "{0}[{2}]",
            "large_uint_imm": "({1} << 32n | {0})",
        }
        return forms[name].format(*map(self._value, arguments))
