"""What goes into a bundle, so that it serves every length and batch size of its specs."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from attn_tune.kernels.programs import Attention, MergeStates, Pages, Program, Scatter
from attn_tune.problem.spec import Spec
from attn_tune.problem.workload import Shape
from attn_tune.runtime.parts import LONG_SHAPE, SHORT_SHAPE
from attn_tune.runtime.table import Table, default_choice
from attn_tune.store.results import Result

# Shapes that stand for all: tiles depend on the queries of a sequence, and on little else.
QUERIES_EACH, KV_CAPACITY, TOKENS = (1, 2, 4, 8, 16, 32, 64, 256, 1024), 4096, 16


def bundle_table(specs: Iterable[Spec], known: Table, version: str, aligned_only: bool) -> list[Result]:
    """Each spec's own winners, and what a dispatcher would choose where none of them is near."""
    results = []
    for spec in dict.fromkeys(variant for given in specs for variant in _variants(given, aligned_only)):
        own = list({result.shape: result for result in reversed(known.results) if result.spec == spec}.values())
        own = [result for result in own if known.is_usable(result)]
        for shape in _standard_shapes(spec):
            if not Table(known.device, [result for result in own if result.time_us], version).choose(spec, shape):
                choice = (not spec.batch_invariant and known.choose(spec, shape)) or default_choice(
                    spec, shape, known.device
                )
                own.append(
                    Result(f"{shape.max_q_len} queries each", spec, shape, choice.config, None, version, "the bundle")
                )
        results += own
    return results


def _variants(spec: Spec, aligned_only: bool) -> Iterator[Spec]:
    """Calls with one query a sequence have a kernel of their own, and so do unaligned views."""
    shared = spec.prefix_part == "shared"
    for variant in (spec,) if shared else (replace(spec, decode=False), spec.with_one_query_each()):
        yield variant
        if not aligned_only:
            yield replace(variant, aligned=False)


def _standard_shapes(spec: Spec) -> list[Shape]:
    if spec.batch_invariant:
        return [SHORT_SHAPE, LONG_SHAPE]
    counts = QUERIES_EACH if spec.aligned and not spec.decode else QUERIES_EACH[:1]
    return [Shape(max(TOKENS // each, 1), max(TOKENS, each), KV_CAPACITY, each) for each in counts]


def bundle_programs(results: Sequence[Result]) -> list[Program]:
    """The attention kernels, and for their specs merge_states (two parts, or stacked) and append_kv."""
    programs: list[Program] = [Attention(result.spec, result.config) for result in results]
    for spec in (result.spec for result in results):
        programs += [MergeStates(spec.dtype, spec.v_dim, 3 if spec.layout == "dense" else 2, parts) for parts in (0, 2)]
        if spec.paged:
            pages = Pages(spec.kv_dtype, spec.kv_layout, spec.page_size)
            programs.append(Scatter(spec.dtype, spec.kv_heads, spec.head_dim, spec.v_dim, pages))
    return list({program.key: program for program in programs}.values())
