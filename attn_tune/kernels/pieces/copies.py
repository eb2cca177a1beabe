"""Asynchronous copies of rows into swizzled shared memory.

Within a 128-byte line, 16-byte chunk c of row r lies at c ^ (r % 8), so that eight rows read together fall into
different banks. Eight lanes copy one line. What is not wanted is filled with zeros and never read.
"""

from typing import NamedTuple

from attn_tune.kernels.dialects.cuda import WARP, ptx
from attn_tune.kernels.emit import Expr, all_of, cast, divide, let, select, shared_out, when
from attn_tune.kernels.gpu_rules import LINE_BYTES
from attn_tune.kernels.memory import Memory
from attn_tune.kernels.pieces.tile import Tile
from attn_tune.problem.dtypes import item_bytes

EVICT_NORMAL, EVICT_FIRST = 0x10 << 56, 0x12F << 52  # what createpolicy gives
CHUNK_BYTES = 16
LINE_CHUNKS = LINE_BYTES // CHUNK_BYTES
ROWS_AT_ONCE = WARP // LINE_CHUNKS


def swizzled(row: Expr, chunk: Expr, row_bytes: int, start: Expr = 0) -> Expr:
    """`start` is on a line. The xor comes last, so that ptxas cannot keep a uniform part of the sum in a register of
    its own: given a cache policy too, versions before 13.4 then emit an illegal cp.async."""
    return start + row * row_bytes + chunk * CHUNK_BYTES ^ (row & LINE_CHUNKS - 1) * CHUNK_BYTES


class SharedRows(NamedTuple):
    """Sizes are in bytes."""

    start: Expr  # from the start of shared memory
    row_step: int
    dtype: str
    line_step: int = LINE_BYTES

    def byte(self, row: Expr, column: Expr) -> Expr:
        within = let("within", column * item_bytes(self.dtype))
        line = self.start + divide(within, LINE_BYTES) * self.line_step + row * self.row_step
        return line + (within & LINE_BYTES - 1 ^ (row & LINE_CHUNKS - 1) * CHUNK_BYTES)

    def lane_target(self, shared_base: Expr, row: Expr, lane: Expr) -> Expr:
        """For `copy_row`."""
        return swizzled(row, lane & LINE_CHUNKS - 1, self.row_step, shared_base + self.start)


def key_policy(tile: Tile, readers: int = 1) -> Expr:
    """Keys that no other tile wants leave L2 first, so that they do not push out indices, queries, scratch and code."""
    alone = readers == 1 and tile.rows == tile.queries.length * tile.access.spec.group
    return let("policy", select(alone, cast(EVICT_FIRST, "uint64"), cast(EVICT_NORMAL, "uint64")))


def commit_copies() -> None:
    ptx("cp.async.commit_group")


def await_copies(still_pending: int) -> None:
    ptx("cp.async.wait_group", still_pending)


def copy_row(
    lane: Expr,
    source: Memory,
    offset: Expr,
    wanted: Expr,
    widths: tuple[int, int],
    target: Expr,
    line_step: int = LINE_BYTES,
    policy: Expr = None,
) -> None:
    """This lane's chunks of one row, which is padded with zeros from the first of `widths` to the second."""
    per_chunk, chunk = CHUNK_BYTES // item_bytes(source.dtype), lane & LINE_CHUNKS - 1
    chunks, padded = (width // per_chunk for width in widths)
    first, target = let("source", offset + chunk * per_chunk), let("target", target)
    for line, start in enumerate(range(0, padded, LINE_CHUNKS)):
        size = select(all_of(wanted, start + LINE_CHUNKS <= chunks or start + chunk < chunks), CHUNK_BYTES, 0)
        operands = cast(target + line * line_step, "uint32"), source.address(first + start * per_chunk)
        hint, policies = ("", ()) if policy is None else (".L2::cache_hint", (policy,))
        ptx(f"cp.async.cg.shared.global{hint}.L2::128B", *operands, CHUNK_BYTES, cast(size, "uint32"), *policies)


def copy_queries(
    tile: Tile, thread: Expr, threads: int, size: tuple[int, int], target: Expr, steps: tuple[int, int]
) -> None:
    """A tile's queries, padded with zeros to `size` (rows, columns). `steps` are the bytes between rows and lines."""
    q, spec, (rows, columns), workers = tile.access.q, tile.access.spec, size, threads // LINE_CHUNKS
    first = let("first_row", divide(thread, LINE_CHUNKS))

    def copy(row: Expr, offset: Expr) -> None:
        place = target + swizzled(row, thread & LINE_CHUNKS - 1, steps[0])
        copy_row(thread, q, offset, row < tile.rows, (spec.head_dim, columns), place, steps[1])

    if workers % spec.group or rows <= workers:
        for row in shared_out("row", first, workers, rows, rows, 4):
            copy(row, q.offset(*tile.row(row).index))
        return
    start = let("query", q.offset(*tile.row(first).index))  # a thread's rows all have one head, and are evenly spaced
    for further in range(0, rows, workers):
        with when(further + workers <= rows or first + further < rows):
            copy(first + further, start + q.strides[-3] * (further // spec.group))
