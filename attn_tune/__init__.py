"""attn-tune finds the fastest attention kernel for a device and a workload, remembers it, and serves it.

Names are resolved on first use, so that importing the package costs nothing and serving never imports the tuner.
"""

import importlib
from typing import TYPE_CHECKING, Any

from attn_tune.errors import AttnTuneError, CompileError, InputError, TargetUnavailableError, WrongResultError

if TYPE_CHECKING:
    from attn_tune.problem.rope import Rope
    from attn_tune.problem.workload import Workload
    from attn_tune.runtime.dispatcher import Dispatcher, load
    from attn_tune.tuner.search import search

    _default: Dispatcher = Dispatcher()
    attention = _default.attention
    varlen_attention = _default.varlen_attention
    paged_attention = _default.paged_attention
    merge_states = _default.merge_states
    append_kv = _default.append_kv
    split_qkv = _default.split_qkv
    lookup = _default.lookup
    warmup = _default.warmup

__all__ = [
    "AttnTuneError",
    "CompileError",
    "Dispatcher",
    "InputError",
    "Rope",
    "TargetUnavailableError",
    "Workload",
    "WrongResultError",
    "append_kv",
    "attention",
    "load",
    "lookup",
    "merge_states",
    "paged_attention",
    "search",
    "split_qkv",
    "varlen_attention",
    "warmup",
]
_MODULES = {
    "Rope": "problem.rope",
    "Workload": "problem.workload",
    "Dispatcher": "runtime.dispatcher",
    "load": "runtime.dispatcher",
    "search": "tuner.search",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = importlib.import_module(f"{__name__}.{_MODULES.get(name, 'runtime.dispatcher')}")
    globals()[name] = getattr(module if name in _MODULES else module.default_dispatcher(), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
