"""On a portable target: a step's keys or values in shared memory, as float32, for all the groups of a block.

So each is looked up, converted and rotated once. A thread holds its part of the next step's in registers meanwhile,
which hides the wait for them without asynchronous copies.
"""

from collections.abc import Callable, Iterator

from attn_tune.kernels.dialects.dialect import Floats
from attn_tune.kernels.dialects.portable import PortableDialect
from attn_tune.kernels.emit import Expr, Local, Shared, divide, let, minimum, pick, remainder, when
from attn_tune.kernels.simt.rules import QUAD, SimtTiling


def lanes_of_quad(quad: Expr) -> Floats:
    quad = let("quad", quad)
    return [pick([quad], [lane]) for lane in range(QUAD)]


class Stage:
    """Of rows `width` wide, from quad number `start` on. A vector's quads lie apart, so that lanes differ in bank."""

    def __init__(
        self, tiling: SimtTiling, dialect: PortableDialect, thread: Expr, quads: Shared, start: int, width: int
    ) -> None:
        self._tiling, self._dialect, self._thread, self._quads, self._start = tiling, dialect, thread, quads, start
        self._per_row = width // tiling.vector
        self._vectors = tiling.step_keys * self._per_row
        self._held = Local("held", (tiling.held_vectors(width), tiling.vector))

    def _own(self) -> Iterator[tuple[int, Expr, Expr, Expr]]:
        """This thread's turns: whether it has a vector in each, then that one's key and its place in the row."""
        for turn, first in enumerate(range(0, self._vectors, self._tiling.threads)):
            number, is_full = first + self._thread, first + self._tiling.threads <= self._vectors
            real, number = is_full or number < self._vectors, number if is_full else minimum(number, self._vectors - 1)
            yield turn, real, let("key", divide(number, self._per_row)), let("place", remainder(number, self._per_row))

    def _indices(self, key: Expr, place: Expr) -> list[Expr]:
        planes = self._tiling.vector // QUAD
        return [self._start + (key * planes + plane) * self._per_row + place for plane in range(planes)]

    def fetch(self, read: Callable[[Expr, Expr], Floats]) -> None:
        """`read` is given a key's number in the step, and a column."""
        for turn, _, key, place in self._own():
            for index, value in enumerate(read(key, place * self._tiling.vector)):
                self._held[turn, index] = value

    def publish(self) -> None:
        """Between barriers."""
        for turn, real, key, place in self._own():
            with when(real):
                for plane, index in enumerate(self._indices(key, place)):
                    self._quads[index] = self._dialect.vector(self._held.row(turn)[plane * QUAD :][:QUAD])

    def row(self, key: Expr, columns: list[Expr]) -> Floats:
        indices = (x for column in columns for x in self._indices(key, divide(column, self._tiling.vector)))
        return [value for index in indices for value in lanes_of_quad(self._quads[index])]
