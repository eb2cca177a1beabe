"""The accessors: all that a kernel body may know about its arguments. A signature's job is to fill them in."""

from collections.abc import Callable
from dataclasses import dataclass

from attn_tune.kernels.dialects.dialect import Dialect
from attn_tune.kernels.emit import INFINITY, Cell, Expr, divide, guarded, let, negate, when
from attn_tune.kernels.memory import Indices, Memory, Table
from attn_tune.kernels.pieces.keys import Keys
from attn_tune.kernels.pieces.queries import Queries
from attn_tune.problem.spec import Spec


@dataclass(frozen=True)
class HeadValues:
    """One number per head: float32 or the queries' type, which of the two being known only at run time."""

    memory: Memory
    is_float32: Expr

    def at(self, dialect: Dialect, head: Expr) -> Expr:
        value, offset = Cell("head_value", 0.0), self.memory.offset(head)
        with when(self.is_float32):
            value.value = self.memory.viewed_as("float32").load(offset)
        with when(negate(self.is_float32)):
            value.value = dialect.load_floats(self.memory, offset, 1)[0]
        return let("head_value", value.value)


@dataclass(frozen=True)
class CacheScale:
    """What turns a stored FP8 key or value into a real one: a number, times an array if there is one."""

    number: Expr = 1.0
    array: Memory | None = None

    def at(self, *index: Expr) -> Expr:
        if self.array is None:
            return self.number
        return self.number * guarded(self.array.present, self.array.load(self.array.offset(*index)), 1.0)


@dataclass(frozen=True)
class Rotation:
    turns: Memory
    factor: Expr
    q_positions: Indices
    kv_offsets: Indices


@dataclass(frozen=True)
class Mask:
    """Dense: [batch, head, query, key]. Otherwise [token, width], over the last `lens` keys of each sequence."""

    values: Memory
    width: Expr = None
    lens: Indices | None = None
    sees: Callable[[Expr, Expr, Expr], Expr] | None = None  # computes it from the sequence and two of those keys


@dataclass(frozen=True)
class LogSumExp:
    memory: Memory
    unit: float  # what one binary digit is worth in the logarithm's base
    empty: float = -INFINITY  # for a row that sees no key


@dataclass(frozen=True)
class Split:
    """Leave to divide sequences into partitions, and the scratch that their sums pass through."""

    slots: Expr  # the most partitions in a call. Each has a counter, and one more deals the items
    slots_each: Expr  # for each sequence, in a batch-invariant call
    slot_rows: Expr
    blocks: Expr  # on each unit, to aim for when the call fits the device at once
    least_keys: Expr
    partials: Memory
    counters: Memory  # zero between calls


@dataclass(frozen=True)
class Access:
    spec: Spec
    queries: Queries
    keys: Keys
    q: Memory  # indexed by Queries.index, then the head; so are out and lse
    k: Memory  # indexed by Keys.locate, then the head; so is v
    v: Memory
    out: Memory
    lse: LogSumExp
    scale: Expr
    units: Expr
    split: Split | None = None
    fault: Memory | None = None  # where a CPU kernel notes an index outside its array
    tables: tuple[Table, ...] = ()  # the index arrays, which every block waits for
    served_q_lens: tuple[Expr, Expr] | None = None  # the least and the most; other sequences are another launch's
    beside: Expr = False  # that launch may still run, and has the scratch until it ends
    prefix_lse: Memory | None = None  # with it, `out` already holds the result over other keys
    window: Expr = None
    sink_tokens: Expr = None
    softcap: Expr = None
    sinks: HeadValues | None = None
    alibi_slopes: HeadValues | None = None
    mask: Mask | None = None
    rotation: Rotation | None = None
    k_scale: CacheScale = CacheScale()
    v_scale: CacheScale = CacheScale()
    joined_heads: Expr = 1  # KV heads that a CPU's thread takes together, and that the schedule counts as one

    @property
    def dealt_heads(self) -> Expr:
        return divide(self.spec.kv_heads, self.joined_heads)
