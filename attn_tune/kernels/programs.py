"""Programs: the things that can be compiled. Each names its arguments without TVM, and imports it only to generate."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from attn_tune.kernels.arguments import (
    INDEX_DTYPES,
    TOKENS,
    Arguments,
    Size,
    TensorArgument,
    attention_arguments,
    cache_scales,
    page_axes,
    rope_turns,
)
from attn_tune.kernels.families import tiling_of
from attn_tune.problem.dtypes import FP8
from attn_tune.problem.spec import Spec
from attn_tune.space.config import Config

if TYPE_CHECKING:
    from attn_tune.kernels.dialects.dialect import Dialect


@dataclass(frozen=True)
class Program(ABC):
    @property
    @abstractmethod
    def arguments(self) -> Arguments: ...

    @abstractmethod
    def emit(self, dialect: "Dialect") -> None:
        """Emits the function's parameters and body."""

    def to_json(self) -> dict[str, Any]:
        return {"program": type(self).__name__, **asdict(self)}

    @cached_property
    def key(self) -> str:
        return json.dumps(self.to_json(), sort_keys=True)


@dataclass(frozen=True)
class Attention(Program):
    spec: Spec
    config: Config  # its run-time knobs are no part of the program's key

    @property
    def arguments(self) -> Arguments:
        return attention_arguments(self.spec)

    def to_json(self) -> dict[str, Any]:
        build = {"family": self.config.family, "knobs": self.config.build_knobs}
        return {"program": type(self).__name__, "spec": self.spec.to_json(), **build}

    def emit(self, dialect: "Dialect") -> None:
        from attn_tune.kernels.signatures.native import emit_attention

        emit_attention(tiling_of(self.spec, dialect.device, self.config), dialect)


@dataclass(frozen=True)
class MergeStates(Program):
    dtype: str
    dim: int
    rank: int  # of one part's log-sum-exp
    parts: int  # 0: any number, stacked on a first axis
    aligned: bool = True

    @property
    def arguments(self) -> Arguments:
        rows = tuple(Size(name) for name in ("batch", "tokens", "heads")[-self.rank :])
        stack = () if self.parts else (Size("parts"),)
        tensors = [
            TensorArgument(f"{name}{suffix}", (dtype,), (*stack, *rows, *width), rows=bool(width))
            for suffix in self.suffixes
            for name, dtype, width in (("outs", self.dtype, (self.dim,)), ("lses", "float32", ()))
        ]
        tensors.append(TensorArgument("out", (self.dtype,), (*rows, self.dim), rows=True, written=True))
        tensors.append(TensorArgument("lse", ("float32",), rows, written=True))
        return Arguments(tuple(tensors), {"units": "int32"}, self.aligned)

    @property
    def suffixes(self) -> list[str]:
        return [f"[{part}]" for part in range(self.parts)] or [""]

    def emit(self, dialect: "Dialect") -> None:
        from attn_tune.kernels.merge_states import emit_merge_states

        emit_merge_states(self, dialect)


@dataclass(frozen=True)
class Pages:
    dtype: str
    kv_layout: str
    page_size: int


@dataclass(frozen=True)
class Scatter(Program):
    """Moves new tokens to where attention reads them: out of a fused tensor, into pages, or both."""

    dtype: str
    kv_heads: int
    head_dim: int
    v_dim: int
    pages: Pages | None
    q_heads: int = 0  # 0: the sources are k and v, rather than qkv
    flat: bool = False  # qkv is [tokens, heads x dim]
    bias: bool = False
    rotary_dim: int = 0
    rope_interleaved: bool = False
    same_axis: int = 0  # with positions on several axes: how many pairs in a row follow one
    logn: bool = False
    aligned: bool = True

    @property
    def arguments(self) -> Arguments:
        present = {"rope_factor": self.rotary_dim, "logn_length": self.logn, "k_scale": self.fp8, "v_scale": self.fp8}
        scalars = {name: "float32" for name, used in present.items() if used} | {"units": "int32"}
        return Arguments(tuple(self._tensors()), scalars, self.aligned)

    @property
    def fp8(self) -> bool:
        return self.pages is not None and self.pages.dtype == FP8

    def _tensors(self) -> Iterator[TensorArgument]:
        floats, heads, fused = (self.dtype,), self.q_heads + 2 * self.kv_heads, self.q_heads > 0
        widths = {"k": self.head_dim, "v": self.v_dim}
        if fused:
            row = (heads * self.head_dim,) if self.flat else (heads, self.head_dim)
            yield TensorArgument("qkv", floats, (TOKENS, *row), rows=True)
            yield TensorArgument("q", floats, (TOKENS, self.q_heads, self.head_dim), rows=True, written=True)
        for name, width in widths.items():
            yield TensorArgument(name, floats, (TOKENS, self.kv_heads, width), rows=True, written=fused)
        if self.bias:
            yield TensorArgument("bias", floats, (heads * self.head_dim,), rows=True)
        if self.rotary_dim:
            yield rope_turns(self.rotary_dim)
        if self.same_axis:
            yield TensorArgument("rope_axes", ("int32",), (self.rotary_dim // 2,))
            yield TensorArgument("positions", INDEX_DTYPES, (Size("axes"), TOKENS))
        elif self.rotary_dim or self.logn:
            yield TensorArgument("positions", INDEX_DTYPES, (TOKENS,), optional=True)
        if self.pages:
            axes = page_axes(self.pages.kv_layout, self.pages.page_size, self.kv_heads)
            for name, width in widths.items():
                yield TensorArgument(f"{name}_pages", (self.pages.dtype,), (*axes, width), rows=True, written=True)
            yield TensorArgument("slots", INDEX_DTYPES, (TOKENS,))
        if self.fp8:
            yield from cache_scales((TOKENS, self.kv_heads))

    def emit(self, dialect: "Dialect") -> None:
        from attn_tune.kernels.scatter import emit_scatter

        emit_scatter(self, dialect)


@dataclass(frozen=True)
class Tick(Program):
    """Adds one to a number. Between timed calls it stands for a model's other layers."""

    @property
    def arguments(self) -> Arguments:
        return Arguments((TensorArgument("count", ("int32",), (1,), written=True),), {}, aligned=False)

    def emit(self, dialect: "Dialect") -> None:
        from attn_tune.kernels.tick import emit_tick

        emit_tick(self, dialect)
