"""Our kernels in the call that creates TVM's PagedKVCache, which takes each kernel at a fixed place."""

from dataclasses import dataclass, replace
from enum import IntEnum

import numpy as np
import tvm
from tvm import relax
from tvm.relax.frontend.nn.llm.kv_cache import AttnKind, RopeMode

from attn_tune.errors import InputError
from attn_tune.integrations.relax.library import Library, fixed, short_q_lens, usual_q_lens
from attn_tune.integrations.relax.rope import rope_of_kernel
from attn_tune.kernels.programs import Pages, Program, Scatter
from attn_tune.kernels.signatures.tvm_cache import PAGE_SIZE, CacheAttention
from attn_tune.kernels.signatures.tvm_cache_steps import CacheAppend, CacheMerge, CacheSplit
from attn_tune.problem.fields import whole
from attn_tune.problem.rope import Rope
from attn_tune.problem.spec import Spec
from attn_tune.runtime.options import rope_constants
from attn_tune.targets import open_target

CREATE = "vm.builtin.paged_attention_kv_cache_create"
SLIDING_LAYERS_ROPE = 1, 10000  # the scale and the base that TVM gives their cached keys, whatever the model's are


class Slot(IntEnum):
    SIZES = 0
    Q_HEADS = 2
    KV_HEADS = 3
    HEAD_DIM = 4
    V_DIM = 5
    LAYER_KINDS = 6
    ROPE_MODE = 8
    ROPE_SCALE = 9
    ROPE_THETA = 10
    ROPE_FACTORS = 11
    LIKE = 12  # a tensor of the cache's type
    APPEND = 13
    RAGGED = 15
    PREFILL = 16
    DECODE = 17
    SLIDING_PREFILL = 18
    SLIDING_DECODE = 19
    PAGED_TREE = 20
    RAGGED_TREE = 21
    MLA = 22
    MERGES = 23
    SPLIT = 24


def creates_cache(call: relax.Call) -> bool:
    callee = call.args[0] if call.op == tvm.ir.Op.get("relax.call_pure_packed") else None
    return isinstance(callee, relax.ExternFunc) and callee.global_symbol == CREATE


def with_our_kernels(call: relax.Call, module: tvm.IRModule, library: Library) -> relax.Call:
    """Raises InputError if they cannot stand in for those that the cache has."""
    callee, *arguments = call.args
    backend, ragged, *_ = arguments[Slot.RAGGED].fields
    if backend.value != "tirx":
        raise InputError(f"its kernels are from {backend.value}; only a TIRPagedKVCache takes ours")
    if isinstance(ragged, relax.ExternFunc):  # the pass has been here
        return call
    cache = _Cache(arguments, module, library)
    programs = cache.latent_programs() if arguments[Slot.MLA].fields else cache.plain_programs()
    for slot, own in programs.items():
        functions = [library.function(program) for program in own]
        if slot in (Slot.APPEND, Slot.SPLIT):
            (arguments[slot],) = functions
        else:
            arguments[slot] = relax.Tuple(functions if slot == Slot.MERGES else [backend, *functions])
    return relax.Call(call.op, [callee, *arguments], call.attrs, call.ty_args)


@dataclass(frozen=True)
class _Cache:
    arguments: list[relax.Expr]
    module: tvm.IRModule
    library: Library

    @property
    def _has_sliding_layers(self) -> bool:
        return AttnKind.MHA_SLIDING in map(fixed, self.arguments[Slot.LAYER_KINDS].values)

    def _spec(self) -> Spec:
        heads_and_widths = (self.arguments[slot].value for slot in range(Slot.Q_HEADS, Slot.V_DIM + 1))
        dtype = str(self.arguments[Slot.LIKE].ty.dtype)
        return Spec(*heads_and_widths, dtype, dtype, "paged", "HND", PAGE_SIZE, "csr", causal=True)  # type: ignore

    def _attention(self, spec: Spec, rope: Rope | None = None, sliding: bool = False) -> list[Program]:
        window = whole("the layers' window", fixed(self.arguments[Slot.SIZES][-1]), 1) if spec.window else 0
        spec = replace(spec, page_size=1 if sliding else spec.page_size, rotary_dim=spec.head_dim if rope else 0)
        # Trees are small and few models slide, so those kernels are not worth a portfolio's time to compile.
        routes = self.library.routes(spec, short_q_lens(spec) if spec.mask else usual_q_lens(spec) if window else ())
        return [CacheAttention(spec, routes, self.library.device.units, sliding, window, _turns(rope))]

    def _merges(self, *specs: Spec) -> list[Program]:
        return [CacheMerge(spec.dtype, spec.q_heads, spec.v_dim, self.library.device.units) for spec in specs]

    def latent_programs(self) -> dict[Slot, list[Program]]:
        """New tokens attend to each other with heads of their own, whose widths only TVM's kernel shows."""
        paged = replace(self._spec(), kv_layout="NHD", v_in_k=True)
        k, v = (tensor.ty.shape for tensor in self.module[self.arguments[Slot.RAGGED].fields[1]].params[2:4])
        ragged = _ragged(replace(paged, kv_heads=int(k[1]), head_dim=int(k[2]), v_dim=int(v[2]), v_in_k=False))
        return {
            Slot.RAGGED: self._attention(ragged),
            Slot.MLA: self._attention(paged),
            Slot.MERGES: self._merges(paged, ragged),
        }

    def plain_programs(self) -> dict[Slot, list[Program]]:
        paged, mode, units = self._spec(), self.arguments[Slot.ROPE_MODE].value, self.library.device.units
        if paged.v_dim != paged.head_dim:
            raise InputError("its keys and values differ in width, which TVM's pages cannot hold")
        if self._has_sliding_layers and self.library.is_for_browsers:
            raise InputError("on WebGPU, TVM gives all layers the page lists of the sliding ones, and so wrong results")
        long_rope = isinstance(self.arguments[Slot.ROPE_FACTORS].ty, relax.TensorType)
        rope = None if mode == RopeMode.NONE or long_rope else rope_of_kernel(self.module[self.arguments[Slot.SPLIT]])
        inline = self._inline(rope, paged) if mode == RopeMode.INLINE else None
        decode, tree = paged.with_one_query_each(), replace(paged, causal=False, mask="bool")
        moved = Scatter(paged.dtype, paged.kv_heads, paged.head_dim, paged.v_dim, None)
        programs: dict[Slot, list[Program]] = {
            Slot.APPEND: [CacheAppend(replace(moved, pages=Pages(paged.dtype, "HND", PAGE_SIZE)), units)],
            Slot.RAGGED: self._attention(_ragged(paged), inline),
            Slot.PREFILL: self._attention(paged, inline),
            Slot.DECODE: self._attention(decode, inline),
            Slot.SLIDING_PREFILL: self._attention(replace(paged, window=True), inline, sliding=True),
            Slot.SLIDING_DECODE: self._attention(decode, inline, sliding=True),
            Slot.PAGED_TREE: self._attention(tree),  # TVM refuses trees with inline RoPE
            Slot.RAGGED_TREE: self._attention(_ragged(tree)),
            Slot.MERGES: self._merges(paged),
        }
        split = replace(moved, q_heads=paged.q_heads)
        if mode == RopeMode.NORMAL and rope:
            split = replace(split, rotary_dim=rope.width(paged.head_dim), rope_interleaved=rope.interleaved)
            programs[Slot.SPLIT] = [CacheSplit(split, units, _turns(rope))]
        elif mode != RopeMode.NORMAL and not long_rope:
            programs[Slot.SPLIT] = [CacheSplit(split, units)]
        return programs

    def _inline(self, rope: Rope | None, spec: Spec) -> Rope:
        if rope is None or rope.interleaved or rope.rotary_dim != spec.head_dim:
            raise InputError("with this scaling or rotary_dim, what its inline RoPE computes is not a plain rotation")
        scale_and_base = self.arguments[Slot.ROPE_SCALE].value, self.arguments[Slot.ROPE_THETA].value
        if self._has_sliding_layers and scale_and_base != SLIDING_LAYERS_ROPE:
            raise InputError("its inline RoPE has other frequencies in sliding layers than in the rest")
        return rope


def _ragged(paged: Spec) -> Spec:
    return replace(paged, layout="ragged", kv_layout="NHD", page_size=1, page_list="table")


def _turns(rope: Rope | None) -> tuple[int, ...]:
    if rope is None:
        return ()
    return tuple(np.from_dlpack(rope_constants(rope, 0, open_target("cpu"))["rope_turns"]).tolist())
