"""Deals items to CUDA blocks as they become free, through one counter.

Each item that is run draws one ticket, so there are as many tickets as items. The block that holds the last one finds
no item for it, and puts the counter back to zero.
"""

from collections.abc import Callable
from functools import partial

from attn_tune.kernels.dialects.cuda import CudaDialect, ptx_value
from attn_tune.kernels.dialects.dialect import Place
from attn_tune.kernels.emit import Cell, Expr, all_of, cast, when
from attn_tune.kernels.pieces.access import Access


class Tickets:
    def __init__(self, access: Access, dialect: CudaDialect, place: Place, broadcast: Callable[[Expr], Expr]) -> None:
        """`broadcast` gives all threads the first one's value. Without scratch there is no counter; blocks stride."""
        self._split, self._place, self._broadcast = access.split, place, broadcast
        self._await_counter = partial(dialect.await_previous, access.beside)
        self._ticket = Cell("ticket", 0, "uint32")

    def draw(self, wanted: Expr) -> None:
        """Late in an item, so that the ticket goes to a block that is nearly free, but soon enough to hide the wait."""
        if self._split:
            with when(all_of(wanted, self._place.thread == 0)):
                self._await_counter()
                counter = self._split.counters.address(self._split.slots)
                self._ticket.value = ptx_value("atom.relaxed.gpu.global.add.u32", "uint32", counter, cast(1, "uint32"))

    def next_item(self, item: Expr, more: Expr) -> Expr:
        following = Cell("following", item)
        with when(more):
            following.value = (
                self._broadcast(cast(self._ticket.value, "int32") if self._split else item) + self._place.blocks
            )
        return following.value

    def ran_out(self, item: Expr, items: Expr) -> None:
        if self._split:
            with when(all_of(self._place.thread == 0, item - self._place.blocks == items - 1)):
                self._await_counter()
                self._split.counters.store(self._split.slots, 0)
