"""PyTorch's attention back ends. They cannot read pages, so they are given contiguous keys and values, untimed."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention

from attn_tune.bench.peers.contract import Backend, Call, Inputs, is_plain
from attn_tune.bench.peers.gathering import Gatherer
from attn_tune.problem.inputs import indptr
from attn_tune.problem.workload import Workload

_MAX_FOLDED_Q_LEN = 16  # Longer queries fill a tile without the help of their group's other heads.
_MAX_CUDNN_SHAPES = 16  # cuDNN compiles a plan per shape, and so many launches lose to one varlen call.
_MAX_MATH_ELEMENTS = 1 << 26  # The math back end stores all scores, and K and V for each query head, in float32.
_MASK_ALIGNMENT = 16  # PyTorch copies a mask on every call unless its rows are aligned.


def backends(workload: Workload, target: str, stream: int) -> dict[str, Backend]:
    """The back ends worth trying. A `-folded` one moves the heads that share a KV head into the query axis."""
    spec = workload.spec
    if not is_plain(workload) or (target == "cuda" and not use_stream(stream)):
        return {}
    gatherer = Gatherer(workload)
    shapes = gatherer.shapes
    kernels = {"flash": SDPBackend.FLASH_ATTENTION}
    if target == "cuda":
        kernels["efficient"] = SDPBackend.EFFICIENT_ATTENTION
        if len(shapes) <= _MAX_CUDNN_SHAPES:
            kernels["cudnn"] = SDPBackend.CUDNN_ATTENTION
    math_elements = spec.q_heads * workload.kv_lens * (workload.q_lens + spec.head_dim + spec.v_dim)
    if math_elements.sum() <= _MAX_MATH_ELEMENTS:
        kernels["math"] = SDPBackend.MATH

    found: dict[str, Backend] = {}
    for name, kernel in kernels.items():
        native_masks = target == "cuda" and name in ("flash", "efficient")
        found[f"torch-{name}"] = _Sdpa(gatherer, kernel, native_masks, max_folded_q_len=0)
        # Folding several queries takes a mask tensor, which flash attention on CUDA refuses.
        limit = 1 if (target, name) == ("cuda", "flash") else _MAX_FOLDED_Q_LEN
        if spec.group > 1 and any(q_len <= limit for q_len, _ in shapes):
            found[f"torch-{name}-folded"] = _Sdpa(gatherer, kernel, native_masks, limit)
    if target == "cuda" and spec.dtype != "float32":
        found["torch-varlen"] = partial(_varlen, gatherer, False)
        if spec.group > 1 and (workload.q_lens == 1).all():
            found["torch-varlen-folded"] = partial(_varlen, gatherer, True)
    return found


def use_stream(stream: int) -> bool:
    """Makes a raw CUDA stream PyTorch's current one. False if this build of PyTorch has no CUDA."""
    if not torch.cuda.is_available():
        return False
    torch.cuda.set_stream(torch.cuda.ExternalStream(stream) if stream else torch.cuda.default_stream())
    return True


class _Sdpa:
    """One `scaled_dot_product_attention` call for each set of sequences with equal lengths."""

    def __init__(self, gatherer: Gatherer, kernel: SDPBackend, native_masks: bool, max_folded_q_len: int) -> None:
        self._gatherer = gatherer
        self._workload = gatherer.workload
        self._kernel = kernel
        self._native_masks = native_masks
        self._max_folded_q_len = max_folded_q_len
        self._masks: dict[tuple[int, int], torch.Tensor] = {}

    def __call__(self, inputs: Inputs) -> Call:
        launches = [self._bind(*batch) for batch in self._gatherer.by_shape(inputs)]

        def assemble(parts: Sequence[torch.Tensor]) -> torch.Tensor:
            heads, dim = self._workload.spec.q_heads, self._workload.spec.v_dim
            out = parts[0].new_empty(int(self._workload.q_lens.sum()), heads, dim)
            for rows, part in zip(self._gatherer.query_rows, parts, strict=True):
                out[rows] = part.reshape(len(rows), heads, -1, dim).transpose(1, 2)
            return out

        def launch_all() -> list[torch.Tensor]:
            with sdpa_kernel(self._kernel):
                return [launch() for launch in launches]

        return keeping_outputs(launch_all, assemble)

    def _bind(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> Callable[[], torch.Tensor]:
        """The call for tensors of `[sequences, heads, tokens, dim]`."""
        q_len, kv_len, group = q.shape[2], k.shape[2], self._workload.spec.group
        folds = group if q_len <= self._max_folded_q_len else 1
        mask, is_causal = self._masking(q, kv_len, folds)
        if folds > 1:
            q = q.view(*k.shape[:2], group * q_len, -1)
        elif group > 1 and self._kernel == SDPBackend.EFFICIENT_ATTENTION:
            # This kernel has no `enable_gqa`, but takes a head stride of zero.
            q = q.view(-1, group, *q.shape[2:])
            k, v = (tensor.flatten(0, 1)[:, None].expand(-1, group, -1, -1) for tensor in (k, v))
        return partial(
            scaled_dot_product_attention,
            *(q, k, v),
            attn_mask=mask,
            is_causal=is_causal,
            scale=self._workload.score_scale,
            enable_gqa=q.shape[1] != k.shape[1],
        )

    def _masking(self, q: torch.Tensor, kv_len: int, folds: int) -> tuple[torch.Tensor | None, bool]:
        """The cheapest `attn_mask` and `is_causal` that hide the right keys."""
        causal, window, q_len = self._workload.spec.causal, self._workload.window, q.shape[2]
        windowed = window is not None and window < max(q_len, kv_len)
        if not windowed and (q_len == 1 or not causal):
            return None, False
        if not windowed and folds == 1:
            if q_len == kv_len:
                return None, True
            if self._native_masks:
                return causal_lower_right(q_len, kv_len), False
        if (q_len, kv_len) not in self._masks:
            positions = torch.arange(kv_len - q_len, kv_len, device=q.device).repeat(folds)[:, None]
            keys = torch.arange(kv_len, device=q.device)
            mask = q.new_zeros(folds * q_len, kv_len + -kv_len % _MASK_ALIGNMENT)[:, :kv_len]
            if causal:
                mask.masked_fill_(keys > positions, -torch.inf)
            if window is not None:
                mask.masked_fill_((keys <= positions - window) | (keys >= positions + window), -torch.inf)
            self._masks[q_len, kv_len] = mask
        return self._masks[q_len, kv_len], False


def _varlen(gatherer: Gatherer, fold: bool, inputs: Inputs) -> Call:
    """The whole batch in one call of flash attention over packed sequences."""
    workload, spec = gatherer.workload, gatherer.workload.spec
    q, k, v = gatherer.packed(inputs)
    folds = spec.group if fold else 1
    q = q.unflatten(1, (-1, folds)).transpose(1, 2).flatten(0, 1).contiguous()
    q_lens, kv_lens = workload.q_lens * folds, gatherer.kv_lens
    offsets = [torch.from_numpy(indptr(lens)).to(q.device) for lens in (q_lens, kv_lens)]
    masked = bool((workload.q_lens > 1).any())
    reach = workload.window - 1 if masked and workload.window is not None else None
    causal = masked and spec.causal
    # The operator under `varlen_attn`, which would add a launch of its own and whose arguments vary by release.
    launch = partial(
        torch.ops.aten._flash_attention_forward,
        *(q, k, v, *offsets, int(q_lens.max()), int(kv_lens.max())),
        dropout_p=0.0,
        is_causal=causal,
        return_debug_mask=False,
        scale=workload.score_scale,
        window_size_left=reach,
        window_size_right=0 if causal else reach,
    )
    return keeping_outputs(launch, lambda outputs: outputs[0].unflatten(0, (-1, folds)).transpose(1, 2).flatten(1, 2))


def keeping_outputs(
    launch: Callable[[], Sequence[torch.Tensor]], assemble: Callable[[Sequence[torch.Tensor]], torch.Tensor]
) -> Call:
    """Keeps the outputs that PyTorch allocates in `run`, and leaves their assembly to `result`."""
    outputs: list[torch.Tensor] = []

    def run() -> None:
        outputs.clear()  # Freed first, so that a captured run reuses the memory of the warm-up.
        outputs.extend(launch())

    def result() -> torch.Tensor:
        out = assemble(outputs).contiguous()
        if out.is_cuda:
            torch.cuda.current_stream().synchronize()
        return out

    return Call(run, result)
