"""Rotary position embedding: its parameters, and the frequency scalings that models use."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any

import numpy as np

from attn_tune.errors import InputError
from attn_tune.problem.fields import finite, flag, record, whole


@dataclass(frozen=True)
class Rope:
    """Turns pair `i` of the first `rotary_dim` columns by `position * frequency[i]`, then scales it by `factor`.

    Frequencies are `base ** (-2 i / rotary_dim)` unless a table is given. A pair is columns `i` and
    `i + rotary_dim / 2`, or `2 i` and `2 i + 1` when `interleaved`. `rotary_dim` defaults to the whole head.
    With positions on several axes, which `split_qkv` takes, `axes` names the axis that each pair follows.
    """

    base: float = 10000.0
    frequencies: Sequence[float] | None = None
    factor: float = 1.0
    rotary_dim: int | None = None
    interleaved: bool = False
    axes: Sequence[int] | None = None

    def __post_init__(self) -> None:
        set_field = partial(object.__setattr__, self)  # so that a base of 500000 and one of 5e5 give the same key
        set_field("base", finite("rope base", self.base, positive=True))
        set_field("factor", finite("rope factor", self.factor))
        set_field("interleaved", flag("rope interleaved", self.interleaved))
        if self.rotary_dim is not None:
            set_field("rotary_dim", whole("rotary_dim", self.rotary_dim, 2))
        if self.frequencies is not None:
            self._set_per_pair("frequencies", [finite("a frequency", x) for x in _flat(self.frequencies)])
        if self.axes is not None:
            self._set_per_pair("axes", [whole("an axis", x, 0) for x in _flat(self.axes)])

    def _set_per_pair(self, name: str, values: Sequence[float]) -> None:
        if not values or self.rotary_dim not in (None, 2 * len(values)):
            raise InputError(f"rope has {len(values)} {name}; it needs one per pair of its rotary_dim columns")
        object.__setattr__(self, name, tuple(values))
        object.__setattr__(self, "rotary_dim", 2 * len(values))

    def width(self, head_dim: int) -> int:
        return self.rotary_dim or head_dim

    def table(self, head_dim: int | None = None) -> np.ndarray:
        """Radians per position of each pair, in float64."""
        if self.frequencies is not None:
            return np.array(self.frequencies)
        width = self.rotary_dim or head_dim
        if width is None:
            raise InputError("rope has no rotary_dim; a scaling needs it to list the frequencies")
        return self.base ** (-np.arange(0, width, 2) / width)

    def _slowed(self, by: float | np.ndarray, share: float | np.ndarray = 1.0, factor: float = 1.0) -> "Rope":
        """Divides `share` of each frequency by `by`."""
        table = self.table()
        return replace(self, frequencies=table * (1 - share) + table * share / by, factor=self.factor * factor)

    def linear(self, scale: float) -> "Rope":
        """Position interpolation."""
        return self._slowed(finite("scale", scale, positive=True))

    def llama3(
        self, scale: float, original_length: int, low_freq_factor: float = 1.0, high_freq_factor: float = 4.0
    ) -> "Rope":
        """Slows the pairs that turn only a few times in `original_length`. Equal factors give Llama 4's step."""
        turns = self.table() * original_length / (2 * math.pi)
        if high_freq_factor == low_freq_factor:
            return self._slowed(scale, (turns < low_freq_factor).astype(float))
        return self._slowed(scale, np.clip((high_freq_factor - turns) / (high_freq_factor - low_freq_factor), 0, 1))

    def yarn(
        self,
        scale: float,
        original_length: int,
        beta_fast: float = 32.0,
        beta_slow: float = 1.0,
        attention_factor: float | None = None,
        truncate: bool = True,
    ) -> "Rope":
        """YaRN: a ramp between the pairs that turn `beta_fast` and `beta_slow` times in `original_length`."""
        pairs = len(self.table())
        low, high = (
            pairs * math.log(original_length / (2 * math.pi * turns), self.base) for turns in (beta_fast, beta_slow)
        )
        if truncate:
            low, high = math.floor(low), math.ceil(high)
        low, high = max(low, 0), min(high, 2 * pairs - 1)
        ramp = np.clip((np.arange(pairs) - low) / max(high - low, 1e-3), 0, 1)
        if attention_factor is None:
            attention_factor = 1 + 0.1 * math.log(max(scale, 1))
        return self._slowed(scale, ramp, attention_factor)

    def longrope(
        self, factors: Sequence[float], original_length: int, max_length: int, attention_factor: float | None = None
    ) -> "Rope":
        """LongRoPE with one of the model's two lists of per-pair factors: the long one past `original_length`."""
        if len(factors) != len(self.table()):
            raise InputError(f"longrope has {len(factors)} factors; it needs one per pair, {len(self.table())}")
        if attention_factor is None:
            attention_factor = math.sqrt(1 + math.log(max(max_length / original_length, 1), original_length))
        return self._slowed(np.array(factors, float), factor=attention_factor)

    def sections(self, pairs: Sequence[int], alternating: bool = False) -> "Rope":
        """Multi-axis RoPE from the number of pairs on each axis: in runs (Qwen2-VL) or `alternating` (Qwen3-VL)."""
        axes = np.repeat(np.arange(len(pairs)), pairs)
        if alternating:
            turn, axis = np.divmod(np.arange(len(axes)), len(pairs))
            axes = np.where(turn < np.take(pairs, axis), axis, 0)
        return replace(self, axes=axes.tolist())

    def to_json(self) -> dict[str, Any]:
        return {f.name: getattr(self, f.name) for f in fields(self) if getattr(self, f.name) != f.default}

    @classmethod
    def from_json(cls, value: Any) -> "Rope":
        return cls(**record("rope", value, (), [field.name for field in fields(cls)]))


def _flat(values: Any) -> list[Any]:
    """As objects, so that uneven lists reach the check of each element."""
    return np.asarray(values, object).ravel().tolist()
