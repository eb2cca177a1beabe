"""A tile: the unit of work that the scheduler hands to a block."""

from copy import copy
from dataclasses import dataclass, replace

from attn_tune.kernels.emit import Expr, all_of, any_of, below, cast, divide, is_constant, let, minimum, negate, select
from attn_tune.kernels.pieces.access import Access
from attn_tune.kernels.pieces.queries import Extent
from attn_tune.kernels.pieces.span import Span, Steps, span_of

WHOLE = 2**30


@dataclass(frozen=True)
class Row:
    """One query under one head."""

    token: Expr  # within its sequence
    head: Expr
    position: Expr  # among the sequence's keys
    index: tuple[Expr, ...]  # in q, out and lse, head included


@dataclass(frozen=True)
class Partition:
    """One of `count` parts of a tile's keys. The tile owns `count` scratch slots from `first_slot` on."""

    number: Expr
    count: Expr
    first_slot: Expr
    start: Expr = None  # in shares of WHOLE. Without them the parts are equal
    stop: Expr = None


class Tile:
    """Consecutive rows of one sequence and KV head, and a partition of the keys that they see.

    A KV head's query heads are packed into the rows, query by query, so that each key is read once for all of them.
    """

    def __init__(
        self,
        access: Access,
        sequence: Expr,
        extents: tuple[Extent, Extent],
        kv_head: Expr,
        first_row: Expr,
        most_rows: int,
        partition: Partition,
    ) -> None:
        self.access, self.sequence, self.kv_head, self.partition = access, sequence, kv_head, partition
        self.queries, self.keys = extents
        self.first_row, self.bad = first_row, self.keys.bad
        self.rows = let("rows", minimum(self.queries.length * access.spec.group - first_row, most_rows))
        self.span = self.seen_by_any(0, most_rows)
        if (mask := access.mask) and mask.lens:
            covered = let("covered", mask.lens.at_or(self.queries.length, sequence))
            fits = let("fits", below(covered, mask.width + 1))
            self.first_masked_key = let("first_masked_key", self.keys.length - select(fits, covered, 0))
            self.bad = any_of(self.bad, negate(fits))

    def part(self, number: Expr, count: int, most_rows: int) -> "Tile":
        """One of `count` runs of its rows, which may be empty. It has slots of its own, and all the tile's steps."""
        if count == 1:
            return self
        part, before = copy(self), let("rows_before", minimum(number * most_rows, self.rows))
        part.first_row = let("first_row", self.first_row + before)
        part.rows = let("rows", minimum(self.rows - before, most_rows))
        first_slot = let("first_slot", self.partition.first_slot * count + number * self.partition.count)
        part.partition = replace(self.partition, first_slot=first_slot)
        return part

    def row(self, row: Expr) -> Row:
        """Rows past the tile's last repeat it, so that their addresses are valid."""
        group = self.access.spec.group
        packed = let("packed", self.first_row + minimum(row, self.rows - 1))
        one_query = is_constant(self.queries.length) and self.queries.length == 1
        token = 0 if one_query else let("token", divide(packed, group))
        head = let("head", self.kv_head * group + (packed - token * group))
        position = token + self.access.queries.first_position(self.queries, self.keys)
        return Row(token, head, position, (*self.access.queries.index(self.sequence, self.queries, token), head))

    def seen_by_any(self, row: Expr, count: int) -> Span:
        return span_of(self.access, self.keys, self.row(row).position, self.row(row + count - 1).position)

    def seen_by_all(self, row: Expr, count: int) -> Span:
        return span_of(self.access, self.keys, self.row(row + count - 1).position, self.row(row).position)

    def steps(self, keys: int) -> tuple[Steps, Expr, Expr]:
        """The tile's keys in steps of `keys`, with the first step of this partition and the first of the next."""
        steps, (number, count) = Steps.over(self.span, keys), (self.partition.number, self.partition.count)
        if self.partition.start is not None:
            edges = [cast(steps.count, "int64") * cast(x, "int64") for x in (self.partition.start, self.partition.stop)]
            first, end = (let("step", cast(x + WHOLE // 2 >> WHOLE.bit_length() - 1, "int32")) for x in edges)
            return steps, first, end
        share = let("share", divide(steps.count, count))
        longer = let("longer", steps.count - share * count)
        first, end = (let("step", part * share + minimum(part, longer)) for part in (number, number + 1))
        return steps, first, end

    def look_up(self, key: Expr, wanted: Expr = True) -> list[Expr]:
        return self.access.keys.look_up(self.keys, key, wanted)

    def locate(self, key: Expr, entry: list[Expr]) -> tuple[Expr, Expr, Expr]:
        """The offsets of a key's rows in k and v, and whether its page-table entry was bad."""
        index, bad = self.access.keys.locate(self.sequence, self.keys, key, entry)
        k, v = (let("row", memory.offset(*index, self.kv_head)) for memory in (self.access.k, self.access.v))
        return k, v, bad

    def locate_run(self, first_key: Expr, count: int) -> tuple[list[tuple[Expr, Expr, Expr]], Expr]:
        """(key, offset in k, offset in v) of `count` aligned keys, and whether any entry was bad.

        A key outside the span is replaced by one inside it, so all can be loaded with no branch: what an unused slot
        holds never reaches a sum, and an unused page-table entry is never followed.
        """
        run, found, bad = self.access.keys.run_length(count), [], False
        for start in range(0, count, run):
            stand_in = let("stand_in", self.span.nearest(first_key + start))
            entry = self.look_up(stand_in)
            for key in (first_key + start + i for i in range(run)):
                key = let("key", select(all_of(run > 1, self.span.has(key)), key, stand_in))
                k, v, bad_entry = self.locate(key, entry)
                found.append((key, k, v))
            bad = any_of(bad, bad_entry)
        return found, bad
