"""A workload: a spec with the lengths and option values of one call. Also its form in a JSON file."""

import json
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from attn_tune.errors import InputError
from attn_tune.problem.fields import finite, flag, one_of, record, whole
from attn_tune.problem.files import parse_json, read_document
from attn_tune.problem.rope import Rope
from attn_tune.problem.spec import Spec
from attn_tune.text import printable

MAX_BATCH, MAX_LENGTH, MAX_WORKLOADS = 2**20, 2**26, 10_000
MASK_KINDS = ("boolean", "additive", "tree")
REQUIRED_KEYS = ("q_heads", "kv_heads", "head_dim", "batch")
DEFAULTS: dict[str, Any] = {
    "name": None,
    "v_dim": None,
    "dtype": "float16",
    "kv_dtype": None,
    "layout": "paged",
    "kv_layout": "NHD",
    "page_size": 16,
    "page_list": "table",
    "v_in_k": False,
    "causal": False,
    "scale": None,
    "window": None,
    "sink_tokens": 0,
    "sinks": False,
    "softcap": None,
    "alibi_slopes": False,
    "mask": None,
    "rope": None,
    "batch_invariant": False,
    "shared_prefix": 0,
    "weight": None,
}


class Group(NamedTuple):
    """`count` sequences of equal lengths."""

    count: int  # type: ignore[assignment]
    q_len: int
    kv_len: int


class Shape(NamedTuple):
    """What the host can see of a call's lengths, and so all that a look-up can depend on."""

    batch: int
    queries: int  # in the whole batch
    kv_capacity: int  # room for keys per sequence, or the window if that is less
    max_q_len: int | None = None  # when known


@dataclass(frozen=True)
class Workload:
    name: str
    spec: Spec
    batch: tuple[Group, ...]
    scale: float | None = None
    window: int | None = None
    sink_tokens: int = 0
    softcap: float | None = None
    mask: str | None = None  # one of MASK_KINDS
    rope: Rope | None = None
    shared_prefix: int = 0  # the first keys of every sequence, which lie in the same pages
    weight: float | None = None  # how often it is called

    @cached_property
    def q_lens(self) -> np.ndarray:
        return np.repeat([group.q_len for group in self.batch], [group.count for group in self.batch])

    @cached_property
    def kv_lens(self) -> np.ndarray:
        return np.repeat([group.kv_len for group in self.batch], [group.count for group in self.batch])

    @property
    def score_scale(self) -> float:
        return self.spec.head_dim**-0.5 if self.scale is None else self.scale

    @cached_property
    def shape(self) -> Shape:
        """As a call sees it, with arrays sized to fit."""
        spec, batch, longest = self.spec, sum(x.count for x in self.batch), max(x.q_len for x in self.batch)
        pages = [(count, -(-kv_len // spec.page_size)) for count, _, kv_len in self.batch]
        if spec.layout == "ragged" or spec.page_list == "csr":
            capacity = sum(count * each for count, each in pages) // batch * spec.page_size
        else:
            capacity = max(each for _, each in pages) * spec.page_size
        queries = sum(count * q_len for count, q_len, _ in self.batch)
        return Shape(batch, queries, min(capacity, self.window or capacity), longest if self.has_same_q_lens else None)

    @property
    def has_same_q_lens(self) -> bool:
        """In a way that its call shows: with no q_indptr."""
        return self.spec.layout == "dense" or (self.spec.paged and all(group.q_len == 1 for group in self.batch))

    def without_sharing(self) -> list["Workload"]:
        """Plain workloads that stand for the launches of this one: all queries on the prefix, then the own keys."""
        if not self.shared_prefix:
            return [self]
        plain, groups = self.to_json() | {"shared_prefix": 0}, [group._asdict() for group in self.batch]
        shared = {
            "name": f"{self.name}/shared",
            "causal": False,
            "batch": [{"q_len": self.shape.queries, "kv_len": self.shared_prefix}],
        }
        own = {"name": f"{self.name}/own", "batch": [x | {"kv_len": x["kv_len"] - self.shared_prefix} for x in groups]}
        return [Workload.from_json(plain | part) for part in (shared, own)]

    def options(self) -> dict[str, Any]:
        """The keyword arguments of its call that are not tensors."""
        names = ("scale", "window", "sink_tokens", "softcap", "rope", "shared_prefix")
        options = {name: getattr(self, name) for name in names if getattr(self, name) != DEFAULTS[name]}
        options |= {"batch_invariant": True} if self.spec.batch_invariant else {}
        return {
            "causal": self.spec.causal,
            **options,
            **({"kv_layout": self.spec.kv_layout} if self.spec.paged else {}),
        }

    def to_json(self) -> dict[str, Any]:
        spec = self.spec
        entry: dict[str, Any] = {
            key: getattr(spec, key) for key in ("q_heads", "kv_heads", "head_dim", "dtype", "layout")
        }
        optional = self.options() | {
            "v_dim": None if spec.v_dim == spec.head_dim else spec.v_dim,
            "kv_dtype": spec.kv_dtype if spec.fp8 else None,
            "page_list": spec.page_list,
            "v_in_k": spec.v_in_k,
            "sinks": spec.sinks,
            "alibi_slopes": spec.alibi,
            "mask": self.mask,
            "rope": self.rope and self.rope.to_json(),
            "weight": self.weight,
        }
        entry |= {"page_size": spec.page_size} if spec.paged else {}
        entry |= {key: value for key, value in optional.items() if value != DEFAULTS[key]}
        return {"name": self.name, **entry, "batch": [group._asdict() for group in self.batch]}

    @cached_property
    def key(self) -> str:
        """Equal for workloads that differ only in name and weight."""
        entry = {key: value for key, value in self.to_json().items() if key not in ("name", "weight")}
        return json.dumps(entry, sort_keys=True)

    @classmethod
    def from_json(cls, entry: Any) -> "Workload":
        given = dict(record("a workload", entry, REQUIRED_KEYS, DEFAULTS))
        given |= {key: default for key, default in DEFAULTS.items() if given.get(key) is None}
        window = None if given["window"] is None else whole("window", given["window"], 1)
        sink_tokens = whole("sink_tokens", given["sink_tokens"], 0) if window else 0
        softcap = None if given["softcap"] is None else finite("softcap", given["softcap"], positive=True)
        scale = None if given["scale"] is None else finite("scale", given["scale"])
        weight = None if given["weight"] is None else finite("weight", given["weight"], positive=True)
        mask = None if given["mask"] is None else one_of("mask", given["mask"], MASK_KINDS)
        rope = None if given["rope"] is None else Rope.from_json(given["rope"])
        paging = {key: given[key] for key in ("kv_layout", "page_size", "page_list") if given["layout"] == "paged"}
        batch = _read_batch(given["batch"], given["layout"])
        spec = Spec(
            q_heads=given["q_heads"],
            kv_heads=given["kv_heads"],
            head_dim=given["head_dim"],
            v_dim=given["head_dim"] if given["v_dim"] is None else given["v_dim"],
            dtype=given["dtype"],
            kv_dtype=given["dtype"] if given["kv_dtype"] is None else given["kv_dtype"],
            layout=given["layout"],
            causal=flag("causal", given["causal"]),
            window=window is not None,
            sink_tokens=sink_tokens > 0,
            sinks=flag("sinks", given["sinks"]),
            softcap=softcap is not None,
            alibi=flag("alibi_slopes", given["alibi_slopes"]),
            mask=mask and (given["dtype"] if mask == "additive" else "bool"),
            rotary_dim=rope.width(given["head_dim"]) if rope else 0,
            rope_interleaved=bool(rope and rope.interleaved),
            v_in_k=flag("v_in_k", given["v_in_k"]),
            batch_invariant=flag("batch_invariant", given["batch_invariant"]),
            **paging,
        )
        spec = spec.with_one_query_each() if all(group.q_len == 1 for group in batch) else spec
        room = (
            min(kv_len - (q_len - 1 if spec.causal and q_len else 0) for _, q_len, kv_len in batch) if spec.paged else 0
        )
        shared_prefix = whole("shared_prefix", given["shared_prefix"], 0, max(room, 0))
        if shared_prefix % spec.page_size:
            raise InputError(f"shared_prefix is {shared_prefix}; it must be a multiple of page_size, {spec.page_size}")
        name = _read_name(given["name"], batch)
        return cls(name, spec, batch, scale, window, sink_tokens, softcap, mask, rope, shared_prefix, weight)


def _read_name(name: Any, batch: tuple[Group, ...]) -> str:
    """Control characters and lone surrogates are spelt out, so that a name is safe in a terminal and a database."""
    if not isinstance(name, str | None):
        raise InputError(f"name is {name!r:.60}; it must be text")
    return printable(name or "+".join(f"{count}x{q_len}on{kv_len}" for count, q_len, kv_len in batch[:3]))


def _read_batch(entries: Any, layout: str) -> tuple[Group, ...]:
    if not isinstance(entries, list | tuple) or not entries:
        raise InputError(f"batch is {entries!r:.60}; it must be a list of objects with count, q_len and kv_len")
    groups = [record("a batch entry", entry, ("q_len", "kv_len"), ("count",)) for entry in entries]
    batch = tuple(
        Group(
            whole("count", group.get("count", 1), 1, MAX_BATCH),
            whole("q_len", group["q_len"], 0, MAX_LENGTH),
            whole("kv_len", group["kv_len"], 0, MAX_LENGTH),
        )
        for group in groups
    )
    whole("the number of sequences", sum(group.count for group in batch), 1, MAX_BATCH)
    if layout == "dense" and len({group.q_len for group in batch}) > 1:
        raise InputError("the sequences of a dense batch must have one q_len; use the layout 'ragged'")
    return batch


def as_workload(value: Workload | Mapping[str, Any]) -> Workload:
    return value if isinstance(value, Workload) else Workload.from_json(value)


def as_workloads(values: Iterable[Workload | Mapping[str, Any]] | str | Path) -> list[Workload]:
    """From workloads, their JSON form, or the path of a file of them."""
    if isinstance(values, str | Path):
        return read_workloads(values)
    if not isinstance(values, Workload | Iterable):
        raise InputError(f"workloads is {values!r:.60}; it must be a list of workloads, or the path of a file of them")
    entries: Iterable[Any] = [values] if isinstance(values, Workload | Mapping) else values
    return list(map(as_workload, entries))


def read_workloads(path: str | Path) -> list[Workload]:
    return read_document(Path(path), lambda data: _parse_list(parse_json(data)))


def _parse_list(entries: Any) -> list[Workload]:
    if not isinstance(entries, list) or not 0 < len(entries) <= MAX_WORKLOADS:
        raise InputError(f"it must hold a list, in square brackets, of 1 to {MAX_WORKLOADS:,} workloads")
    workloads = []
    for number, entry in enumerate(entries, 1):
        try:
            workloads.append(Workload.from_json(entry))
        except InputError as error:
            raise InputError(f"workload {number}: {error}") from None
    name, uses = Counter(entry.get("name") or number for number, entry in enumerate(entries)).most_common(1)[0]
    if uses > 1:
        raise InputError(f"{uses} workloads are named {name!r}; names must differ")
    return workloads
