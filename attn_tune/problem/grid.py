"""The workloads that stand for a model: a few points of decode and prefill for each kind of layer."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from attn_tune.errors import InputError
from attn_tune.problem.cost import cost_of
from attn_tune.problem.dtypes import FLOATS, item_bytes
from attn_tune.problem.fields import one_of, whole
from attn_tune.problem.layers import Layer
from attn_tune.problem.models import Model, read_model
from attn_tune.problem.workload import DEFAULTS, MAX_LENGTH, Workload

MAX_CACHE_BYTES = 1_200_000_000
# About 50 ms on two CPU cores.
MAX_HOST_CACHE_BYTES, MAX_HOST_OPERATIONS = 2**27, 2_500_000_000
_LAYER_KEYS = ("q_heads", "kv_heads", "head_dim", "v_dim", "v_in_k", "window", "softcap", "sinks")


class _Point(NamedTuple):
    phase: str
    sequences: int
    q_len: int
    kv_len: int

    def __str__(self) -> str:
        queries = f"{self.q_len}on" if self.phase in ("verify", "chunk") else ""
        return f"{self.sequences}x{queries}{self.kv_len}"

    def within(self, context: int) -> "_Point":
        """A prompt stays whole; other queries stay a small part of their sequence."""
        kv_len = min(self.kv_len, context)
        q_len = kv_len if self.phase == "prefill" else min(self.q_len, max(kv_len // 4, 1))
        return self._replace(q_len=q_len, kv_len=kv_len)

    def halved(self) -> "_Point":
        return self._replace(sequences=self.sequences // 2) if self.sequences > 1 else self.within(self.kv_len // 2)


_DEVICE_GRID = (
    _Point("decode", 1, 1, 1024),
    _Point("decode", 1, 1, 8192),
    _Point("decode", 1, 1, 65536),
    _Point("decode", 8, 1, 2048),
    _Point("decode", 64, 1, 4096),
    _Point("decode", 256, 1, 512),
    _Point("verify", 8, 4, 4096),
    _Point("prefill", 1, 128, 128),
    _Point("prefill", 4, 1024, 1024),
    _Point("prefill", 1, 8192, 8192),
    _Point("chunk", 1, 512, 8192),
)
_HOST_GRID = (
    _Point("decode", 1, 1, 512),
    _Point("decode", 1, 1, 4096),
    _Point("decode", 8, 1, 1024),
    _Point("prefill", 1, 512, 512),
    _Point("chunk", 1, 64, 2048),
)
_DEFAULT_MODEL = "llama3-8b"
_DEVICE_DEFAULTS = (
    _Point("decode", 1, 1, 8192),
    _Point("decode", 32, 1, 2048),
    _Point("verify", 8, 4, 4096),
    _Point("prefill", 1, 2048, 2048),
)
_HOST_DEFAULTS = (_Point("decode", 1, 1, 4096), _Point("decode", 8, 1, 256), _Point("prefill", 1, 256, 256))


def model_grid(
    model: Model,
    *,
    tensor_parallel: int = 1,
    dtype: str | None = None,
    kv_dtype: str | None = None,
    layout: str = "paged",
    kv_layout: str = "NHD",
    page_size: int = 16,
    max_context: int | None = None,
    is_host: bool = False,
) -> list[Workload]:
    """What one device runs when it serves `model`. Without `dtype`: the model's own, or a workload file's default."""
    whole("tensor_parallel", tensor_parallel, 1)
    context = model.context or MAX_LENGTH
    if max_context is not None:
        context = min(context, whole("max_context", max_context, 1))
    if dtype is None:
        dtype = one_of(f"dtype in the config of {model.name}:", model.dtype or DEFAULTS["dtype"], FLOATS)
    storage = {"dtype": dtype, "kv_dtype": kv_dtype, "layout": layout, "kv_layout": kv_layout, "page_size": page_size}
    name = model.name + (f"-tp{tensor_parallel}" if tensor_parallel > 1 else "")
    workloads: dict[str, Workload] = {}
    for layer in model.layers:
        label = f"{name}-{layer.kind}" if len(model.layers) > 1 else name
        build = partial(_workload, label, layer.shard(tensor_parallel), storage)
        for point in _HOST_GRID if is_host else _DEVICE_GRID:
            if layer.decodes if point.phase in ("decode", "verify") else layer.prefills:
                workload = _largest_affordable(build, point.within(context), is_host)
                workloads.setdefault(workload.key, workload)
    return list(workloads.values())


def default_workloads(is_host: bool) -> list[Workload]:
    """The few that a search with no arguments tunes."""
    (layer,) = read_model(_DEFAULT_MODEL).layers
    return [_workload(_DEFAULT_MODEL, layer, {}, point) for point in (_HOST_DEFAULTS if is_host else _DEVICE_DEFAULTS)]


def _workload(label: str, layer: Layer, storage: dict[str, Any], point: _Point) -> Workload:
    if not layer.decodes:  # MLA's expanded keys are made for the call, and never lie in the cache
        storage = storage | {"kv_dtype": None} | ({"layout": "ragged"} if storage["layout"] == "paged" else {})
    scale = layer.scales[0]
    entry = {
        "name": f"{point.phase}/{label}/{point}",
        **{key: getattr(layer, key) for key in _LAYER_KEYS},
        "alibi_slopes": layer.alibi,
        "scale": None if scale == layer.head_dim**-0.5 else scale,
        "causal": True,
        "batch": [{"count": point.sequences, "q_len": point.q_len, "kv_len": point.kv_len}],
    }
    try:
        return Workload.from_json(entry | storage)
    except InputError as error:
        raise InputError(f"{label}: {error}") from None


def _largest_affordable(build: Callable[[_Point], Workload], point: _Point, is_host: bool) -> Workload:
    """Halves the batch, and then the lengths, until the workload is small enough to tune on."""
    most_bytes = MAX_HOST_CACHE_BYTES if is_host else MAX_CACHE_BYTES
    while True:
        workload = build(point)
        too_slow = is_host and cost_of(workload).operations > MAX_HOST_OPERATIONS
        if _cache_bytes(workload) <= most_bytes and not too_slow:
            return workload
        if point.sequences == point.kv_len == 1:
            raise InputError(f"page_size is {workload.spec.page_size}; one page must fit in {most_bytes >> 20} MiB")
        point = point.halved()


def _cache_bytes(workload: Workload) -> int:
    """Whole pages, and the keys outside a window too."""
    spec = workload.spec
    slots = int((-(-workload.kv_lens // spec.page_size)).sum()) * spec.page_size
    return slots * spec.kv_heads * (spec.head_dim + (0 if spec.v_in_k else spec.v_dim)) * item_bytes(spec.kv_dtype)
