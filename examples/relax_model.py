"""Compiles two Relax functions with attn-tune's kernels: plain attention, and a layer over TVM's paged KV cache.

python examples/relax_model.py [cpu|cuda]
"""

import sys

import numpy as np
import tvm
from tvm import relax, tirx
from tvm.relax.frontend.nn.llm.kv_cache import RopeMode, TIRPagedKVCache
from tvm_ffi import Shape

from attn_tune.integrations.relax import UseTunedAttention

Q_HEADS, KV_HEADS, HEAD_DIM = 8, 2, 64


def build_module(target: tvm.target.Target) -> tvm.IRModule:
    builder, tokens = relax.BlockBuilder(), tirx.Var("tokens", "int64")
    q, k, v = (
        relax.Var(name, relax.TensorType((1, tokens, heads, HEAD_DIM), "float16"))
        for name, heads in (("q", Q_HEADS), ("k", KV_HEADS), ("v", KV_HEADS))
    )
    with builder.function("attention", [q, k, v]):
        builder.emit_func_output(relax.op.nn.attention(q, k, v, causal_mask="BottomRight"))
    with builder.function("create_cache", []):
        cache = TIRPagedKVCache(
            attn_kind="mha",
            max_batch_size=4,
            max_total_seq_len=4096,
            prefill_chunk_size=1024,
            page_size=16,
            support_sliding_window=0,
            layer_partition=relax.ShapeExpr([0, 1]),
            num_hidden_layers=1,
            num_attention_heads=Q_HEADS,
            num_key_value_heads=KV_HEADS,
            qk_head_dim=HEAD_DIM,
            v_head_dim=HEAD_DIM,
            mla_original_qk_head_dim=0,
            mla_original_v_head_dim=0,
            rope_mode=RopeMode.NONE,
            rope_scale=1,
            rope_theta=10000,
            rope_scaling={},
            rope_ext_factors=relax.prim_value(0),
            rotary_dim=HEAD_DIM,
            enable_disaggregation=False,
            dtype="float16",
            target=target,
        )
        builder.emit_func_output(cache._expr)
    return builder.finalize()


def main(device_name: str = "cpu") -> None:
    device = tvm.device(device_name)
    target = tvm.target.Target.from_device(device)
    module = UseTunedAttention(target)(build_module(target))  # all that attn-tune adds to a build
    machine = relax.VirtualMachine(tvm.compile(module, target), device)

    qkv = np.random.default_rng(0).standard_normal((301, Q_HEADS + 2 * KV_HEADS, HEAD_DIM)).astype(np.float16)
    parts = np.split(qkv[None], [Q_HEADS, Q_HEADS + KV_HEADS], axis=2)
    at_once = machine["attention"](*(tvm.runtime.tensor(part.copy(), device) for part in parts)).numpy()[0]

    cache, builtin = machine["create_cache"](), lambda name: tvm.get_global_func(f"vm.builtin.{name}")
    builtin("kv_state_add_sequence")(cache, 0)
    for name, rows in (("prefill", slice(0, 200)), ("next chunk", slice(200, 300)), ("decode", slice(300, 301))):
        out = tvm.runtime.empty(at_once[rows].shape, "float16", device)
        builtin("kv_state_begin_forward")(cache, Shape([0]), Shape([out.shape[0]]))
        builtin("attention_kv_cache_attention_with_fused_qkv")(
            cache, 0, HEAD_DIM**-0.5, tvm.runtime.tensor(qkv[rows], device), out
        )
        builtin("kv_state_end_forward")(cache)
        difference = np.abs(out.numpy() - at_once[rows]).max()
        print(f"{name}: through the cache, within {difference:.1e} of attention over all tokens at once")
        assert difference < 4e-3


if __name__ == "__main__":
    main(*sys.argv[1:])
