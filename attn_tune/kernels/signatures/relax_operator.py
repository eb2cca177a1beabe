"""The signature that stands in for Relax's attention operators: the scale, the window, the inputs and the output.

Tensors are [batch, tokens, heads, dim]. In the variable-length form the batch axis is 1 long, and offsets follow.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

from tvm import tirx
from tvm.tirx.script import builder as T

from attn_tune.kernels.arguments import BATCH, INDEX_DTYPES, KV_LEN, OFFSETS, Q_LEN, Arguments, TensorArgument
from attn_tune.kernels.dialects.dialect import Dialect
from attn_tune.kernels.emit import Expr, absolute, cast, divide, let, maximum, minimum
from attn_tune.kernels.memory import Memory
from attn_tune.kernels.pieces.access import Access, LogSumExp, Mask
from attn_tune.kernels.pieces.keys import MAX_KEYS, DenseKeys, Keys, RaggedKeys
from attn_tune.kernels.programs import Program
from attn_tune.kernels.signatures.native import by_token_and_head
from attn_tune.kernels.signatures.routes import PlacedQueries, Route, emit_routes
from attn_tune.kernels.signatures.unpack import Unpacked
from attn_tune.problem.spec import Spec

# The first query's position under each causal_mask. With more queries than keys, TVM's BottomRight is not ours.
ALIGNMENTS: dict[str | None, Callable[[Expr, Expr], Expr]] = {
    None: lambda q_len, kv_len: kv_len - q_len,
    "TopLeft": lambda q_len, kv_len: 0,
    "BottomRight": lambda q_len, kv_len: absolute(kv_len - q_len),
}


@dataclass(frozen=True)
class RelaxAttention(Program):
    spec: Spec
    alignment: str | None
    routes: tuple[Route, ...]
    units: int

    @property
    def arguments(self) -> Arguments:
        """The scale and the window come before them all."""
        spec, floats = self.spec, (self.spec.dtype,)
        batch, q_len = BATCH if spec.layout == "dense" else 1, 1 if spec.decode else Q_LEN
        tensors = [
            TensorArgument("q", floats, (batch, q_len, spec.q_heads, spec.head_dim), rows=True),
            TensorArgument("k", floats, (batch, KV_LEN, spec.kv_heads, spec.head_dim), rows=True),
            TensorArgument("v", floats, (batch, KV_LEN, spec.kv_heads, spec.v_dim), rows=True),
        ]
        if spec.mask:
            tensors.append(TensorArgument("bias", (spec.mask,), (batch, spec.q_heads, q_len, KV_LEN), broadcasts=True))
        if spec.layout == "ragged":
            tensors += [TensorArgument(name, INDEX_DTYPES, (OFFSETS,)) for name in ("seqstart_q", "seqstart_k")]
        # Both are None. They are two since a browser takes no lengths from a buffer that may be written.
        tensors += [TensorArgument(name, ("int32",), (1,), optional=True) for name in ("no_lengths", "no_lse")]
        tensors.append(TensorArgument("out", floats, (batch, q_len, spec.q_heads, spec.v_dim), rows=True, written=True))
        return Arguments(tuple(tensors), {}, spec.aligned)

    def emit(self, dialect: Dialect) -> None:
        scale, window = (
            T.arg(name, tirx.Var(name, dtype)) for name, dtype in (("scale", "float32"), ("window", "int32"))
        )
        spec, given = self.spec, Unpacked(self.arguments, dialect)
        q, k, v, out = (given.memories[name] for name in ("q", "k", "v", "out"))
        batch, q_len, kv_len = given.sizes["batch"], given.sizes.get("q_len", 1), given.sizes["kv_len"]
        absent, place = given.indices("no_lengths"), ALIGNMENTS[self.alignment]
        keys: Keys
        if spec.layout == "dense":
            tokens = let("tokens", cast(minimum(cast(batch, "int64") * q_len, 2**30), "int32"))
            queries = PlacedQueries(batch, tokens, q_len, batch_axis=True, place=place)
            keys, keys_each = DenseKeys(batch, kv_len, absent, absent), kv_len
        else:
            q, k, v, out = (replace(memory, strides=memory.strides[1:]) for memory in (q, k, v, out))
            queries = PlacedQueries(batch, q_len, indptr=given.indices("seqstart_q"), place=place)
            keys, keys_each = RaggedKeys(kv_len, given.indices("seqstart_k")), divide(kv_len, maximum(batch, 1))
        window = let("window", minimum(window, MAX_KEYS)) if spec.window else None
        access = Access(
            spec,
            queries,
            keys,
            q,
            by_token_and_head(k, "NHD"),
            by_token_and_head(v, "NHD"),
            out,
            LogSumExp(Memory(given.memories["no_lse"].pointer, "float32", (0, 0, 0), optional=True), 1.0),
            scale,
            self.units,
            tables=tuple(given.table(name) for name in ("seqstart_q", "seqstart_k") if name in given.memories),
            window=window,
            mask=Mask(given.memories["bias"]) if spec.mask else None,
        )
        emit_routes(self.routes, dialect, given, access, minimum(keys_each, window) if spec.window else keys_each)
