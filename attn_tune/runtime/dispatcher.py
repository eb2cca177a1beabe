"""The public calls. A repeated call is one look-up in a bounded dictionary and one FFI call."""

import os
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import cache, partial
from numbers import Number
from operator import attrgetter
from pathlib import Path
from sys import modules
from typing import Any, Self, Unpack
from weakref import WeakSet

import numpy as np

from attn_tune.kernels.programs import Attention
from attn_tune.problem.files import as_path
from attn_tune.problem.rope import Rope
from attn_tune.problem.spec import LAYOUTS
from attn_tune.problem.workload import Workload, as_workload, as_workloads
from attn_tune.runtime.attention import POSITIONAL, plan_attention
from attn_tune.runtime.bundle import Bundle
from attn_tune.runtime.checks import Tensors
from attn_tune.runtime.libraries import Tensor, library_of
from attn_tune.runtime.merge import named_parts, plan_merge
from attn_tune.runtime.options import ARRAY_NAMES, Options
from attn_tune.runtime.parts import workload_parts
from attn_tune.runtime.plan import Plan
from attn_tune.runtime.scatter import plan_append, plan_split
from attn_tune.runtime.sources import Source, Tuned
from attn_tune.runtime.staging import Planner, plan_on_target
from attn_tune.runtime.table import Choice
from attn_tune.space.device import Device
from attn_tune.targets import open_target

BUNDLE_VARIABLE = "ATTN_TUNE_BUNDLE"
MAX_PLANS = 4096
_ATTENTION: dict[str, Planner] = {layout: partial(plan_attention, layout) for layout in LAYOUTS}
GIVEN = {layout: (*names, *["q_indptr"] * (layout == "paged"), "out") for layout, names in POSITIONAL.items()}
# The options that are always tensors. A shortcut takes them by position.
_ARRAYS = frozenset(
    ("kv_starts", "kv_ends", "sinks", "alibi_slopes", "mask", "mask_lens", "q_positions", "kv_offsets", "page_indptr")
)
_PLAIN = (bool, int, float, str, Rope, np.generic, Number)
_is_plain: Callable[[type], bool] = cache(lambda kind: issubclass(kind, _PLAIN))
_form_of = attrgetter("__class__", "dtype", "shape")
_live: "WeakSet[Dispatcher]" = WeakSet()


class Dispatcher:
    """Serves calls with the winners in the database `db`, by default the user's. All methods are thread-safe."""

    def __init__(self, db: str | os.PathLike[str] | None = None) -> None:
        self._use(Tuned(None if db is None else as_path("db", db)))

    @classmethod
    def over(cls, source: Source) -> Self:
        dispatcher = cls.__new__(cls)
        dispatcher._use(source)
        return dispatcher

    def _use(self, source: Source) -> None:
        self._source = source
        self._plans: dict[Hashable, Callable[..., Any]] = {}
        self._shortcuts: dict[Hashable, Callable[..., Any] | None] = {}
        _live.add(self)

    def reload(self) -> None:
        """Reads the winners again, for use after another process has searched."""
        self._source.forget_choices()
        self._plans.clear()
        self._shortcuts.clear()

    def attention(
        self, q: Tensor, k: Tensor, v: Tensor, *, out: Tensor | None = None, **options: Unpack[Options]
    ) -> Any:
        """Attention over q, k and v of shape [batch, tokens, heads, dim]."""
        return self._attend("dense", (q, k, v, out), v, options)

    def varlen_attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        q_indptr: Tensor,
        kv_indptr: Tensor,
        *,
        out: Tensor | None = None,
        **options: Unpack[Options],
    ) -> Any:
        """Attention over sequences laid end to end in [all tokens, heads, dim], with offsets [batch + 1]."""
        return self._attend("ragged", (q, k, v, q_indptr, kv_indptr, out), q_indptr, options)

    def paged_attention(
        self,
        q: Tensor,
        k_pages: Tensor,
        v_pages: Tensor,
        page_table: Tensor,
        kv_lens: Tensor,
        q_indptr: Tensor | None = None,
        kv_layout: str = "NHD",
        *,
        out: Tensor | None = None,
        **options: Unpack[Options],
    ) -> Any:
        """Attention of q, [all tokens, heads, dim], over a paged cache. Without q_indptr a sequence has one query."""
        options["kv_layout"] = kv_layout  # type: ignore[typeddict-unknown-key]
        return self._attend("paged", (q, k_pages, v_pages, page_table, kv_lens, q_indptr, out), page_table, options)

    def _attend(self, layout: str, given: tuple[Tensor, ...], sizing: Tensor, options: Any) -> Any:
        """Tries a shortcut. Its key holds only what chooses a kernel, since that kernel checks the rest."""
        if (torch := modules.get("torch")) and torch.compiler.is_dynamo_compiling():
            return _untraced(torch, self._attend, layout, given, sizing, options)
        q, k, names = given[0], given[1], GIVEN[layout]
        if not _ARRAYS.isdisjoint(options):
            arrays = (*filter(_ARRAYS.__contains__, options),)
            names, given = names + arrays, (*given, *map(options.pop, arrays))
        try:
            sizes = k.shape, sizing.shape
            if layout == "dense" and (hint := options.get("max_kv_len")):  # a cache may grow past it with no new plan
                _, kv_len, kv_heads, head_dim = k.shape
                sizes = min(kv_len, hint), (kv_heads, head_dim, sizing.shape[-1])
            mask = "mask" in names and getattr(given[names.index("mask")], "dtype", None)
            key = names, q.shape, q.dtype, q.device, k.dtype, sizes, mask, *map(type, given), *options.items()
            if shortcut := self._shortcuts.get(key):
                return shortcut(given)
        except (AttributeError, TypeError, ValueError, RuntimeError, BufferError):  # the long way says what is wrong
            key = None
        required = len(POSITIONAL[layout])
        tensors = dict(zip(names[:required], given, strict=False))
        plan, stream = self._plan(
            _ATTENTION[layout], tensors, dict(zip(names[required:], given[required:], strict=True), **options)
        )
        result = plan(tensors, stream)
        plain = stream is None and all(x is None or _is_plain(type(x)) for x in options.values())
        if plain and key and key not in self._shortcuts and isinstance(plan, Plan):
            _remember(self._shortcuts, key, plan.shortcut(names))
        return result

    def attend(self, layout: str, tensors: Mapping[str, Tensor], options: Mapping[str, Any]) -> Any:
        """Any of the three calls, from the form in which `problem.call.Call` holds its arguments."""
        return self._call(
            _ATTENTION[layout], {name: tensors[name] for name in "qkv"}, {**_beyond_qkv(tensors), **options}
        )

    def merge_states(
        self,
        outs: Sequence[Tensor] | Tensor,
        lses: Sequence[Tensor] | Tensor,
        out: Tensor | None = None,
        *,
        stream: Any = None,
        target: str | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Joins the results over different keys into the result over them all. Returns (out, lse)."""
        return self._call(plan_merge, named_parts(outs, lses), {"out": out, "stream": stream, "target": target})

    def append_kv(
        self,
        k: Tensor,
        v: Tensor,
        k_pages: Tensor,
        v_pages: Tensor,
        slots: Tensor,
        kv_layout: str = "NHD",
        *,
        k_scale: float | Tensor | None = None,
        v_scale: float | Tensor | None = None,
        stream: Any = None,
        target: str | None = None,
    ) -> None:
        """Writes k and v, [tokens, kv_heads, dim], to slot = page * page_size + row. A negative slot is skipped."""
        tensors = {"k": k, "v": v, "k_pages": k_pages, "v_pages": v_pages, "slots": slots}
        options = {"kv_layout": kv_layout, "k_scale": k_scale, "v_scale": v_scale, "stream": stream, "target": target}
        self._call(plan_append, tensors, options)

    def split_qkv(
        self,
        qkv: Tensor,
        q_heads: int,
        kv_heads: int,
        bias: Tensor | None = None,
        rope: Rope | None = None,
        positions: Tensor | None = None,
        logn_length: int | None = None,
        *,
        k_pages: Tensor | None = None,
        v_pages: Tensor | None = None,
        slots: Tensor | None = None,
        kv_layout: str = "NHD",
        k_scale: float | Tensor | None = None,
        v_scale: float | Tensor | None = None,
        stream: Any = None,
        target: str | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Splits a fused projection into (q, k, v) with bias, RoPE and log-n scaling. Given a cache, also appends."""
        options = {"q_heads": q_heads, "kv_heads": kv_heads, "bias": bias, "rope": rope, "positions": positions}
        options |= {"logn_length": logn_length, "k_pages": k_pages, "v_pages": v_pages, "slots": slots}
        options |= {"kv_layout": kv_layout, "k_scale": k_scale, "v_scale": v_scale, "stream": stream, "target": target}
        return self._call(plan_split, {"qkv": qkv}, options)

    def lookup(self, workload: Workload | Mapping[str, Any], target: str | None = None) -> Choice:
        """The family and config that a call of this workload runs, and why."""
        *_, part = workload_parts(as_workload(workload))
        return self._source.choose(part.spec, part.shape, open_target(target).device)

    def programs(self, workloads: Iterable[Workload], device: Device) -> list[Attention]:
        """The kernels that calls of these workloads run."""
        parts = (part for workload in workloads for part in workload_parts(workload))
        return [Attention(part.spec, self._source.choose(part.spec, part.shape, device).config) for part in parts]

    def warmup(self, workloads: Iterable[Workload | Mapping[str, Any]] | str | Path, target: str | None = None) -> None:
        """Compiles and loads the kernels of these workloads, so that no later call of them has to.

        Where a spec is tuned that is its whole portfolio, which serves every length and batch size.
        """
        place = open_target(target)
        for program in self.programs(as_workloads(workloads), place.device):
            portfolio = self._source.portfolio(program.spec, place.device)
            for config in portfolio.configs if portfolio else [program.config]:
                self._source.function(Attention(program.spec, config), place)

    def _call(self, planner: Planner, tensors: Tensors, options: Mapping[str, Any]) -> Any:
        if (torch := modules.get("torch")) and torch.compiler.is_dynamo_compiling():
            return _untraced(torch, self._call, planner, tensors, options)
        plan, stream = self._plan(planner, tensors, options)
        return plan(tensors, stream)

    def _plan(self, planner: Planner, tensors: Tensors, options: Mapping[str, Any]) -> tuple[Callable[..., Any], Any]:
        """Also the stream. Adds the options that are tensors to `tensors`."""
        settings, stream = {}, None
        for name, value in options.items():
            if value is None:
                continue
            if name == "stream":
                stream = value
            elif _is_plain(type(value)):
                settings[name] = value
            else:
                tensors[ARRAY_NAMES.get(name, name)] = value
        make = partial(plan_on_target, planner) if "target" in settings else planner
        try:
            lead, *_ = given = tensors.values()
            key = (planner, library_of(type(lead)).place(lead), *settings.items(), *tensors, *map(_form_of, given))
        except (AttributeError, BufferError):  # not a tensor: the planner says which
            return make(self._source, tensors, settings), stream
        if (plan := self._plans.get(key)) is None:
            _remember(self._plans, key, plan := make(self._source, tensors, settings))
        return plan, stream


def _untraced(torch: Any, function: Callable[..., Any], *arguments: Any) -> Any:
    """torch.compile would else trace all of the dispatcher, and the compiler too."""
    torch._dynamo.graph_break(msg="to keep attn-tune's calls in the graph, use those of attn_tune.integrations.torch")
    return torch.compiler.disable(function)(*arguments)


def _remember(known: dict[Hashable, Any], key: Hashable, value: Any) -> None:
    if len(known) >= MAX_PLANS:
        known.clear()
    known[key] = value


def _beyond_qkv(tensors: Mapping[str, Tensor]) -> Tensors:
    return {name: tensor for name, tensor in tensors.items() if name not in ("q", "k", "v")}


def load(bundle_dir: str | os.PathLike[str]) -> Dispatcher:
    """The same calls over an exported bundle. They need no database and never compile."""
    return Dispatcher.over(Bundle(as_path("bundle_dir", bundle_dir)))


@cache
def default_dispatcher() -> Dispatcher:
    """The one behind the package's own functions."""
    return load(bundle) if (bundle := os.environ.get(BUNDLE_VARIABLE)) else Dispatcher()


def reload_all() -> None:
    for dispatcher in list(_live):
        dispatcher.reload()
