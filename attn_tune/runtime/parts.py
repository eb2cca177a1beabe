"""The launches that one attention call takes: one, but for shared prefixes and batch-invariant mixed batches."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

from attn_tune.problem.dtypes import item_bytes
from attn_tune.problem.fields import INT32_MAX
from attn_tune.problem.spec import Spec
from attn_tune.problem.workload import Shape, Workload

# A batch-invariant call sorts sequences by their own number of queries. Each kind runs the default config of one
# stated shape, whatever the batch is and whatever was tuned, and only the short kind is split into partitions.
# Where a batch may hold both, the short kind's launch runs beside the other, on the multiprocessors that it leaves.
SHORT_QUERIES = 16
SHORT_SHAPE, LONG_SHAPE = Shape(16, 16, 4096, 1), Shape(1, 1024, 4096, 1024)
SHORT = {"least_q_len": 0, "most_q_len": SHORT_QUERIES, "partitions": 1}
PARTITION_BYTES, PARTITION_KEYS = 2**17, (256, 512)  # what one holds at least, within those counts of keys
LONG = {"least_q_len": SHORT_QUERIES + 1, "most_q_len": INT32_MAX, "partitions": 0, "beside": 0}


class Prefix(NamedTuple):
    groups: int
    length: int | None  # None: it is on the device


@dataclass(frozen=True)
class Part:
    spec: Spec
    shape: Shape  # by which its config is chosen
    scalars: dict[str, int] = field(default_factory=dict)  # they override the config's run-time knobs
    renamed: dict[str, str] = field(default_factory=dict)  # arguments that take another of the call's tensors


def reads_prefixes_once(spec: Spec) -> bool:
    """Not where a score depends on its query's position, or bits must not depend on the batch."""
    return spec.paged and not (spec.window or spec.alibi or spec.mask or spec.rotary_dim or spec.batch_invariant)


def parts_of(spec: Spec, shape: Shape, prefix: Prefix | None, same_q_lens: bool) -> list[Part]:
    if spec.batch_invariant:
        is_short = (shape.queries // max(shape.batch, 1) if same_q_lens else shape.queries) <= SHORT_QUERIES
        keys = PARTITION_BYTES // ((spec.head_dim + spec.v_dim) * item_bytes(spec.kv_dtype))
        scalars = {"partition_keys": sorted((keys, *PARTITION_KEYS))[1], "beside": int(not is_short)}
        short = Part(spec, SHORT_SHAPE, SHORT | scalars)
        long = Part(spec, LONG_SHAPE, LONG)
        return [short] if is_short else [long] if same_q_lens else [long, short]
    if prefix is None or not reads_prefixes_once(spec):
        return [Part(spec, shape)]
    scalars, capacity = {"prefix_len": prefix.length or 0}, shape.kv_capacity
    shared = replace(spec, decode=False, causal=False, sinks=False, prefix_part="shared")
    return [
        Part(shared, Shape(prefix.groups, shape.queries, prefix.length or capacity), scalars, {"lse": "prefix_lse"}),
        Part(replace(spec, prefix_part="own"), shape._replace(kv_capacity=capacity - (prefix.length or 0)), scalars),
    ]


def workload_parts(workload: Workload) -> list[Part]:
    spec, prefix = workload.spec, Prefix(1, workload.shared_prefix) if workload.shared_prefix else None
    return parts_of(spec, workload.shape, prefix, workload.has_same_q_lens)
