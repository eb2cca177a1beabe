"""The life of a CUDA block, around a family's loop over keys: find a tile, then join, store and merge its sums."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from attn_tune.kernels.dialects.cuda import CudaDialect, shared_memory, sync_block, sync_block_any
from attn_tune.kernels.dialects.dialect import Floats, Launch, Place
from attn_tune.kernels.emit import Expr, any_of, divide, let, remainder, shared_out, when
from attn_tune.kernels.gpu_rules import MAILBOX_BYTES, GpuTiling
from attn_tune.kernels.memory import Memory
from attn_tune.kernels.pieces.access import Access
from attn_tune.kernels.pieces.division import Budget
from attn_tune.kernels.pieces.output import fill_padding, poisoned, store_or_send
from attn_tune.kernels.pieces.parcels import Parcels
from attn_tune.kernels.pieces.rendezvous import Rendezvous, most_left_alone
from attn_tune.kernels.pieces.schedule import Schedule, block_count
from attn_tune.kernels.pieces.softmax import State, combine
from attn_tune.kernels.pieces.tickets import Tickets
from attn_tune.kernels.pieces.tile import Tile

TEAMS_AT_ONCE = 8


@dataclass(frozen=True)
class Staging:
    """Each team's state for each row, in the shared memory that the loop over keys has left."""

    memory: Memory
    tiling: GpuTiling
    dialect: CudaDialect

    def _row(self, team: Expr, row: Expr) -> Expr:
        return (team * self.tiling.most_rows + row) * self.tiling.staged_row_floats

    def store_sums(self, team: Expr, row: Expr, column: Expr, sums: Floats) -> None:
        self.dialect.store_floats(self.memory, self._row(team, row) + column, sums, aligned=True)

    def store_weights(self, team: Expr, row: Expr, top: Expr, total: Expr) -> None:
        self.store_sums(team, row, self.tiling.spec.v_dim, [top, total])

    def _load(self, team: int, row: Expr, column: Expr) -> State:
        start = self._row(team, row)
        top, total = self.dialect.load_floats(self.memory, start + self.tiling.spec.v_dim, 2, aligned=True)
        return State(
            top, total, self.dialect.load_floats(self.memory, start + column, self.dialect.columns, aligned=True)
        )

    def joined(self, row: Expr, column: Expr) -> State:
        states: list[State] = []
        for first in range(0, self.tiling.teams, TEAMS_AT_ONCE):
            teams = range(first, min(first + TEAMS_AT_ONCE, self.tiling.teams))
            states = [combine(self.dialect, states + [self._load(team, row, column) for team in teams])]
        return states[0]

    def store(self, tile: Tile, place: Place, bad: Expr) -> None:
        access, dialect, parts = tile.access, self.dialect, self.tiling.spec.v_dim // self.dialect.columns
        counts = tile.rows * parts, self.tiling.most_rows * parts
        for part in shared_out("part", place.thread, place.threads, *counts, 4 if self.tiling.teams == 1 else 2):
            row, column = let("row", divide(part, parts)), let("column", remainder(part, parts) * dialect.columns)
            state = self.joined(row, column)
            state = replace(state, total=poisoned(access, state.total, bad))
            store_or_send(tile, dialect, row, column, state, lambda *sent: Parcels(tile, dialect).send(*sent))


@dataclass(frozen=True)
class Sums:
    """What a family's loop over keys ends with."""

    bad: Expr  # whether this thread met a bad page-table entry
    stage: Callable[[Staging], None]
    store: Callable[[Expr], None] | None = None  # a lone team may store its rows itself, given whether they are bad


# A family's loop over keys. It may call the last argument, best when its first keys have arrived.
Attend = Callable[[Tile, Place, Memory, Callable[[], None]], Sums]


def block_launch(access: Access, tiling: GpuTiling, dialect: CudaDialect, attend: Attend) -> Launch:
    blocks = block_count(access, tiling)
    budget = Budget.on_host(access, tiling, blocks)

    def body(place: Place) -> None:
        shared = shared_memory(tiling.shared_bytes)
        staging = Staging(shared.viewed_as("float32"), tiling, dialect)
        mailbox = replace(shared.viewed_as("int32"), base=(tiling.shared_bytes - MAILBOX_BYTES) // 4)
        schedule = Schedule(access, tiling, dialect, place, budget)

        def broadcast(value: Expr) -> Expr:
            """Its barrier also keeps the next item from overwriting shared memory that this one still reads."""
            with when(place.thread == 0):
                mailbox.store(mailbox.base + 2, value)
            sync_block()
            return mailbox.load(mailbox.base + 2)

        tickets = Tickets(access, dialect, place, broadcast)
        with schedule.tiles(tickets) as tile:
            rendezvous = Rendezvous(tile, dialect, place.thread, place.threads, tiling.most_rows)
            rendezvous.start()
            sums = attend(tile, place, shared, rendezvous.glance)
            rendezvous.finish(most_left_alone(schedule))
            tickets.draw(schedule.more)
            bad = let("bad", any_of(sync_block_any(sums.bad), tile.bad))
            if sums.store:
                sums.store(bad)
            else:
                sums.stage(staging)
                sync_block()
                staging.store(tile, place, bad)
            rendezvous.merge(mailbox, sync_block, often_alone=schedule.striped)
            with when(schedule.in_stripe):  # as a broadcast does
                sync_block()
        fill_padding(access, dialect, place, schedule.broken)

    return Launch(blocks, tiling.block_threads, body, access.tables, tiling.resident, beside=access.beside)
