"""Which keys a query may see by position: the causal rule, the window and the sink tokens."""

from dataclasses import dataclass

from attn_tune.kernels.emit import (
    Expr,
    all_of,
    any_of,
    clamp,
    divide,
    divide_up,
    let,
    maximum,
    minimum,
    select,
)
from attn_tune.kernels.pieces.access import Access
from attn_tune.kernels.pieces.queries import Extent


@dataclass(frozen=True)
class Span:
    """The keys from `first` up to `end`, and those below `sink_end`. None stands for an option that is off."""

    first: Expr | None
    end: Expr
    sink_end: Expr | None

    def has(self, key: Expr, count: int = 1) -> Expr:
        """Whether it holds `count` keys from `key` on."""
        last = key + (count - 1)
        inside = all_of(last < self.end, self.first is None or key >= self.first)
        return any_of(inside, self.sink_end is not None and last < self.sink_end)

    def counted_from(self, key: Expr) -> "Span":
        """Keys near `key` are then tested against constants, with no addition for each."""
        first, sink_end = (None if edge is None else let("edge", edge - key) for edge in (self.first, self.sink_end))
        return Span(first, let("edge", self.end - key), sink_end)

    def meets(self, key: Expr, count: int) -> Expr:
        """Whether it holds any of them."""
        inside = all_of(key < self.end, self.first is None or key + count > self.first)
        return any_of(inside, self.sink_end is not None and key < self.sink_end)

    def nearest(self, key: Expr) -> Expr:
        """Its first key from `key` on, or else its last. It must not be empty."""
        if self.first is None:
            return minimum(key, self.end - 1)
        inside = clamp(key, self.first, self.end - 1)
        if self.sink_end is None:
            return inside
        return select(any_of(key < self.sink_end, self.end <= self.sink_end), minimum(key, self.sink_end - 1), inside)


def span_of(access: Access, keys: Extent, earliest: Expr, latest: Expr) -> Span:
    """What any of the queries at positions `earliest` to `latest` sees; with the two swapped, what all of them see."""
    kv_len = keys.length
    reach = let("reach", clamp(latest + 1, 0, kv_len)) if access.spec.causal and not access.spec.decode else kv_len
    if access.window is None:
        return Span(keys.first, reach, None)
    end = reach if access.spec.causal else let("end", clamp(latest + access.window, 0, kv_len))
    sink_end = None if access.sink_tokens is None else let("sink_end", minimum(access.sink_tokens, reach))
    return Span(let("first", clamp(earliest + 1 - access.window, 0, kv_len)), end, sink_end)


@dataclass(frozen=True)
class Steps:
    """The aligned runs of `keys` keys that meet a span, numbered without the gap between sinks and window."""

    keys: int
    count: Expr
    before_gap: Expr | None
    gap: Expr

    @classmethod
    def over(cls, span: Span, keys: int) -> "Steps":
        gap = 0 if span.first is None else divide(span.first, keys)
        if span.sink_end is None:
            return cls(keys, let("steps", divide_up(span.end, keys) - gap), None, let("gap", gap))
        before_gap = let("before_gap", minimum(divide_up(span.sink_end, keys), gap))
        gap = let("gap", gap - before_gap)
        return cls(keys, let("steps", divide_up(maximum(span.end, span.sink_end), keys) - gap), before_gap, gap)

    def first_key(self, step: Expr) -> Expr:
        skipped = self.gap if self.before_gap is None else select(step < self.before_gap, 0, self.gap)
        return let("first_key", (step + skipped) * self.keys)
