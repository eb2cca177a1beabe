"""Attention on a CPU.

Threads draw tiles as they become free. If any tile was split, a second pass over the threads merges its partitions.
"""

from dataclasses import replace

from attn_tune.kernels.cpu.rules import CpuTiling
from attn_tune.kernels.cpu.worker import Worker, heads_of
from attn_tune.kernels.dialects.cpu import CpuDialect, draw_ticket, thread_count, word_on_stack
from attn_tune.kernels.dialects.dialect import Launch, Place
from attn_tune.kernels.emit import Expr, absolute, all_of, cast, divide, let, select, stride_loop, when
from attn_tune.kernels.memory import Memory
from attn_tune.kernels.pieces.access import Access
from attn_tune.kernels.pieces.output import fill_padding, store_row
from attn_tune.kernels.pieces.partials import Partials
from attn_tune.kernels.pieces.schedule import Schedule, Strides, block_count
from attn_tune.kernels.pieces.softmax import combine_in_loop
from attn_tune.kernels.pieces.tile import Tile

LEAST_SHARED_WORK = 2.0**17  # multiplications. One thread ends fewer before it could have heard from another
JOINED_KEYS = 256.0  # for each thread. Joining heads leaves fewer tiles, so they must be long enough to split


class Tickets(Strides):
    def __init__(self, place: Place, counter: Memory) -> None:
        super().__init__(place)
        self._counter = counter

    def next_item(self, item: Expr, more: Expr) -> Expr:
        return super().next_item(draw_ticket(self._counter), more)


def generate(access: Access, tiling: CpuTiling, dialect: CpuDialect) -> list[Launch]:
    threads = _threads(access)
    access = replace(access, units=threads, joined_heads=_joined_heads(access, tiling, threads))
    if split := access.split:  # each head of a tile has a part of its slots
        access = replace(access, split=replace(split, slot_rows=divide(split.slot_rows, tiling.tile_heads)))
    blocks, tickets, any_split = block_count(access, tiling), word_on_stack(), word_on_stack()

    def attend(place: Place) -> None:
        schedule = Schedule(access, tiling, dialect, place)
        with schedule.tiles(Tickets(place, tickets)) as tile:
            worker = Worker(tiling, dialect, tile)
            worker.add_keys()
            worker.store()
            with when(tile.partition.number == 1):
                any_split.store(0, 1)
        fill_padding(access, dialect, place, schedule.broken)

    def merge(place: Place) -> None:
        with Schedule(access, tiling, dialect, place).tiles(Strides(place)) as tile, when(tile.partition.count > 1):
            for _, own in heads_of(tile):
                _merge(own, Partials(own, dialect), dialect)

    return [Launch(blocks, 1, attend), *([Launch(blocks * any_split.load(0), 1, merge)] if split else [])]


def _pairs(access: Access) -> Expr:
    """Of a query and a key: a bound."""
    return cast(access.queries.tokens, "float32") * cast(access.keys.capacity, "float32")


def _threads(access: Access) -> Expr:
    small = _pairs(access) < LEAST_SHARED_WORK / (access.spec.q_heads * (access.spec.head_dim + access.spec.v_dim))
    return let("threads", select(small, 1, thread_count(access.units)))


def _joined_heads(access: Access, tiling: CpuTiling, threads: Expr) -> Expr:
    """If a key's heads lie together in memory, a thread that takes one of them reads at half the speed."""
    if tiling.tile_heads == 1:
        return 1
    token_stride, head_stride = (absolute(cast(x, "int64")) for x in access.k.strides[-2:])
    enough = _pairs(access) >= cast(threads, "float32") * JOINED_KEYS
    return let("joined_heads", select(all_of(head_stride < token_stride, enough), tiling.tile_heads, 1))


def _merge(tile: Tile, partials: Partials, dialect: CpuDialect) -> None:
    with stride_loop("row", tile.partition.number, tile.rows, tile.partition.count) as row:
        with stride_loop("column", 0, tile.access.spec.v_dim, dialect.columns) as column:
            state = combine_in_loop(dialect, tile.partition.count, lambda part: partials.load(part, row, column))
            store_row(tile, dialect, row, column, state)
