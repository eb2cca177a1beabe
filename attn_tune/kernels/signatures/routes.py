"""Functions that choose their own kernel, for callers that have no dispatcher.

Such a function holds a config for each of some shapes, and takes the one whose shape is nearest to the call's, by the
look-up's own measure.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import NamedTuple

from attn_tune.kernels.dialects.cpu import word_on_stack
from attn_tune.kernels.dialects.dialect import Dialect
from attn_tune.kernels.emit import (
    INFINITY,
    Cell,
    Expr,
    any_of,
    cast,
    divide,
    let,
    maximum,
    minimum,
    remainder,
    require,
    select,
    when,
)
from attn_tune.kernels.families import tiling_of
from attn_tune.kernels.family import LONG_ROWS, ROWS_WEIGHT, likely_rows, unevenness
from attn_tune.kernels.memory import Memory
from attn_tune.kernels.pieces.access import Access
from attn_tune.kernels.pieces.queries import Extent, Queries
from attn_tune.kernels.signatures.function import launches_of, reporting_faults
from attn_tune.kernels.signatures.native import split_of
from attn_tune.kernels.signatures.own_memory import own_memory
from attn_tune.kernels.signatures.unpack import Unpacked
from attn_tune.problem.spec import Spec
from attn_tune.problem.workload import Shape
from attn_tune.space.config import RUN_TIME_KNOBS, Config


class Route(NamedTuple):
    decode: bool  # it takes the calls with one query a sequence, and no others
    shape: Shape
    config: Config

    def spec(self, general: Spec) -> Spec:
        return general.with_one_query_each() if self.decode else general


@dataclass(frozen=True, kw_only=True)
class PlacedQueries(Queries):
    """Queries that need not be their sequence's last keys."""

    place: Callable[[Expr, Expr], Expr]  # the first one's position, given the numbers of queries and of keys

    def first_position(self, queries: Extent, keys: Extent) -> Expr:
        return self.place(queries.length, keys.length)


def emit_routes(
    routes: Sequence[Route],
    dialect: Dialect,
    given: Unpacked,
    access: Access,
    keys_each: Expr,
    turns: Sequence[int] = (),
) -> None:
    """`access` lacks the scratch and the table of its rotation, which is `turns`. `keys_each` is as in a Shape."""
    queries = access.queries
    rows = (cast(queries.tokens, "int64") + queries.batch) * access.spec.q_heads
    require(rows < 2**30, "a call may have at most 2^30 queries times heads")
    tilings = [tiling_of(route.spec(access.spec), dialect.device, route.config) for route in routes]
    sizes = [t.scratch_size(r.config.knobs["partitions"], 0, False) for t, r in zip(tilings, routes, strict=True)]
    floats, words = map(max, zip(*sizes, strict=True))
    with when(queries.tokens > 0), reporting_faults(dialect, word_on_stack()) as fault:
        with own_memory(dialect, given.device_id, turns, floats, words) as own:
            chosen = _nearest(routes, access, keys_each)
            given.scalars["units"] = access.units
            given.scalars |= {
                name: _of_route(chosen, [x.config.knobs[name] for x in routes]) for name in RUN_TIME_KNOBS
            }
            given.memories |= {"partials": own.partials, "counters": own.counters}
            given.sizes |= {"partial_floats": floats, "counter_words": words}
            access = _with_turns(replace(access, fault=fault), own.table)
            for tiling in dict.fromkeys(tilings):
                with when(any_of(*(chosen == number for number, other in enumerate(tilings) if other == tiling))):
                    lone = Queries(queries.batch, queries.batch, batch_axis=queries.batch_axis)
                    own_queries = lone if tiling.spec.decode else queries
                    split = split_of(tiling, given, own_queries)
                    ready = replace(access, spec=tiling.spec, queries=own_queries, split=split)
                    dialect.launch(launches_of(tiling, ready, dialect))


def _with_turns(access: Access, turns: Memory) -> Access:
    return replace(access, rotation=replace(access.rotation, turns=turns)) if access.rotation else access


def _of_route(chosen: Expr, values: list[int]) -> Expr:
    return let("knob", reduce(lambda rest, item: select(chosen == item[0], item[1], rest), enumerate(values), 0))


def _nearest(routes: Sequence[Route], access: Access, keys_each: Expr) -> Expr:
    """Doublings add up as ratios multiply. Queries that the batch does not divide may be a prefill among decodes."""
    queries, spec, batch = access.queries, access.spec, maximum(access.queries.batch, 1)
    each = select(remainder(queries.tokens, batch) == 0, divide(queries.tokens, batch), queries.tokens - batch + 1)

    def position(rows: Expr, *others: Expr) -> list[Expr]:
        return [let("size", maximum(cast(x, "float32"), 1.0)) for x in (minimum(rows, LONG_ROWS), *others)]

    mean = maximum(cast(queries.tokens, "float32") / cast(batch, "float32"), 1.0)
    here = position(each * spec.group, queries.tokens, keys_each, cast(each, "float32") / mean)
    chosen, least = Cell("chosen", 0), Cell("least", INFINITY)
    both_kinds = len({route.decode for route in routes}) > 1
    for number, (decode, shape, _) in enumerate(routes):
        there = position(likely_rows(spec, shape), shape.queries, shape.kv_capacity, unevenness(spec, shape))
        rows, *others = (let("ratio", maximum(x / y, y / x)) for x, y in zip(here, there, strict=True))
        distance = let("distance", math.prod([rows] * ROWS_WEIGHT + others))
        with when(not both_kinds or (queries.each == 1 if decode else queries.each != 1)):
            with when(distance < least.value):
                chosen.value, least.value = number, distance
    return let("chosen", chosen.value)
