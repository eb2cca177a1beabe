"""Blocks in a cluster take the parts of one tall tile, and each copies a share of its keys to them all.

That divides the traffic from L2, and the power that it costs. To the schedule a cluster is one block.
"""

from dataclasses import dataclass, replace

from attn_tune.kernels.dialects.dialect import Place
from attn_tune.kernels.emit import Cell, Expr, divide, let, maximum, remainder
from attn_tune.kernels.pieces.access import Access


def by_clusters(access: Access, size: int) -> Access:
    """What there is for each cluster, in place of each block."""
    if size == 1:
        return access
    split = access.split and replace(access.split, slots=let("cluster_slots", divide(access.split.slots, size)))
    return replace(access, units=let("cluster_units", maximum(divide(access.units, size), 1)), split=split)


@dataclass(frozen=True)
class Cluster:
    rank: Expr  # of this block
    place: Place  # among the clusters

    @classmethod
    def of(cls, place: Place, size: int) -> "Cluster":
        among = replace(place, block=divide(place.block, size), blocks=divide(place.blocks, size))
        return cls(let("rank", remainder(place.block, size)), among)


class Zigzag:
    """Deals each round of items in the opposite order to the last, so that a cluster's blocks need share no ticket."""

    def __init__(self, place: Place) -> None:
        self._blocks, self._stride = place.blocks, Cell("stride", 2 * (place.blocks - place.block) - 1)

    def draw(self, wanted: Expr) -> None:
        pass

    def next_item(self, item: Expr, more: Expr) -> Expr:
        following = let("following", item + self._stride.value)
        self._stride.value = 2 * self._blocks - self._stride.value
        return following

    def ran_out(self, item: Expr, items: Expr) -> None:
        pass
