"""Deals items to CUDA blocks as they become free, through one counter.

Each item that is run draws one ticket, so there are as many tickets as items. The block that holds the last one finds
no item for it, and puts the counter back to zero.
"""

from attn_tune.kernels.dialects.cuda import ptx_value, sync_block
from attn_tune.kernels.dialects.dialect import Place
from attn_tune.kernels.emit import Cell, Expr, all_of, cast, when
from attn_tune.kernels.memory import Memory
from attn_tune.kernels.pieces.access import Split


class Tickets:
    def __init__(self, split: Split | None, place: Place, mailbox: Memory) -> None:
        """Without scratch there is no counter, and blocks stride."""
        self._split, self._place, self._mailbox = split, place, mailbox
        self._ticket = Cell("ticket", 0, "uint32")

    def draw(self, more: Expr) -> None:
        """Late in an item, so that the ticket goes to a block that is nearly free, but soon enough to hide the wait."""
        if self._split:
            with when(all_of(more, self._place.thread == 0)):
                counter = self._split.counters.address(self._split.slots)
                self._ticket.value = ptx_value("atom.relaxed.gpu.global.add.u32", "uint32", counter, cast(1, "uint32"))

    def next_item(self, item: Expr, more: Expr) -> Expr:
        """Also keeps the next item from overwriting shared memory that this one still reads."""
        following, mailbox = Cell("following", item), self._mailbox
        with when(more):
            with when(self._place.thread == 0):
                mailbox.store(mailbox.base, cast(self._ticket.value, "int32") if self._split else item)
            sync_block()
            following.value = mailbox.load(mailbox.base) + self._place.blocks
        return following.value

    def ran_out(self, item: Expr, items: Expr) -> None:
        if self._split:
            with when(all_of(self._place.thread == 0, item - self._place.blocks == items - 1)):
                self._split.counters.store(self._split.slots, 0)
