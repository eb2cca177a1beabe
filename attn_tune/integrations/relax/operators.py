"""R.nn.attention and R.nn.attention_var_len, as calls of our kernels."""

import tvm
from tvm import relax

from attn_tune.errors import InputError
from attn_tune.integrations.relax.library import Library, fixed
from attn_tune.kernels.pieces.keys import MAX_KEYS
from attn_tune.kernels.signatures.relax_operator import ALIGNMENTS, RelaxAttention
from attn_tune.kernels.signatures.routes import Route
from attn_tune.problem.dtypes import FLOATS
from attn_tune.problem.fields import one_of, whole
from attn_tune.problem.spec import Spec

PLAIN, BIASED, VARIABLE = (f"relax.nn.attention{suffix}" for suffix in ("", "_bias", "_var_len"))


def is_attention(call: relax.Call) -> bool:
    return isinstance(call.op, tvm.ir.Op) and call.op.name in (PLAIN, BIASED, VARIABLE)


def as_kernel_call(call: relax.Call, library: Library) -> relax.Call:
    """Raises InputError if there is no kernel for it."""
    attrs, alignment = call.attrs, call.attrs.causal_mask
    if alignment is not None:
        alignment = one_of("causal_mask", str(alignment), [name for name in ALIGNMENTS if name])
    window = None if attrs.window_size is None else min(whole("window_size", attrs.window_size.value, 1), MAX_KEYS)
    spec = _spec(call, window)
    spec, routes = _routes(spec, call, alignment, window, library)
    scale = spec.head_dim**-0.5 if attrs.scale is None else attrs.scale.value
    # A kernel's scratch belongs to its stream, and RewriteCUDAGraph captures on a new one. It leaves out any call that
    # takes a builtin's result.
    nothing = relax.call_pure_packed("vm.builtin.null_value", ty_args=relax.AnyType())
    inputs = list(call.args)[:5]  # the greatest lengths, which follow the offsets, are not needed
    arguments = [tvm.tirx.FloatImm("float64", scale), relax.prim_value(window or 0), *inputs, nothing, nothing]
    kernel = library.function(RelaxAttention(spec, alignment, routes, library.device.units))
    return relax.call_dps_packed(kernel, arguments, call.ty)


def _spec(call: relax.Call, window: int | None) -> Spec:
    q, k, v = (argument.ty for argument in call.args[:3])
    sizes = {"q_heads": q.shape[2], "kv_heads": k.shape[2], "head_dim": q.shape[3], "v_dim": v.shape[3]}
    if symbolic := [name for name, size in sizes.items() if fixed(size) is None]:
        raise InputError(f"{symbolic[0]} is symbolic; only the batch and the lengths may be")
    if fixed(v.shape[2]) != fixed(k.shape[2]) or not str(q.dtype) == str(k.dtype) == str(v.dtype):
        raise InputError("query, key and value must have one type, and key and value the same heads")
    return Spec(
        **{name: size.value for name, size in sizes.items()},
        dtype=str(q.dtype),
        kv_dtype=str(q.dtype),
        layout="ragged" if call.op.name == VARIABLE else "dense",
        causal=call.attrs.causal_mask is not None,
        window=window is not None,
        mask=one_of("type of bias:", str(call.args[3].ty.dtype), FLOATS) if call.op.name == BIASED else None,
    )


def _routes(
    spec: Spec, call: relax.Call, alignment: str | None, window: int | None, library: Library
) -> tuple[Spec, tuple[Route, ...]]:
    """With the spec that the function as a whole has."""
    batch, q_len, kv_len = (fixed(call.args[tensor].ty.shape[axis]) for tensor, axis in ((0, 0), (0, 1), (1, 1)))
    if spec.layout == "ragged":
        offsets = call.args[3].ty.shape
        batch = (fixed(offsets[0]) or 1) - 1 if isinstance(offsets, relax.ShapeExpr) else None
        q_len, kv_len = (-(-total // batch) if total and batch else None for total in (q_len, kv_len))
    decode = spec.with_one_query_each()
    decodes = decode.decode and alignment != "TopLeft"  # there a lone query is not its sequence's last
    if decodes and q_len == 1:
        return decode, library.routes(decode, (), batch, kv_len, window)
    routes = library.routes(spec, [q_len] if q_len else (), batch, kv_len, window)
    return spec, routes + (library.routes(decode, (), batch, kv_len, window) if decodes and q_len is None else ())
