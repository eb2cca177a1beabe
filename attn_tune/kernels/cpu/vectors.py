"""Shuffles and products on a thread's float32 vectors."""

from collections.abc import Callable, Iterator, Sequence

from attn_tune.kernels.dialects.dialect import Floats
from attn_tune.kernels.emit import Expr, Local, lanes_of, let, loop, pick, spread, widened

SEGMENT = 4  # lanes, within which x86 shuffles are cheapest


def across_lanes(combine: Callable[[Expr, Expr], Expr], vector: Expr) -> Expr:
    while (lanes := lanes_of(vector)) > 1:
        vector = let("lanes", vector)
        vector = combine(pick([vector], range(lanes // 2)), pick([vector], range(lanes // 2, lanes)))
    return let("reduced", vector)


def as_vector(values: Floats, lanes: int) -> Expr:
    """Laid end to end, with zeros after them."""
    missing = lanes - sum(map(lanes_of, values))
    parts = [*values, *([spread(0.0, missing)] if missing else [])]
    return parts[0] if len(parts) == 1 else let("joined", pick(parts, range(lanes)))


def vectors_of(width: int, lanes: int) -> Iterator[tuple[Expr, int]]:
    """For a Python `for`: the first column and the length of each vector of a row. Only the last may be short."""
    if width >= lanes:
        with loop("part", width // lanes) as part:
            yield part * lanes, lanes
    if rest := width % lanes:
        yield width - rest, rest


def _exchanged(first: Expr, second: Expr, run: int) -> tuple[Expr, Expr]:
    """One stage of a transposition: runs of lanes, taken from the two in turn."""
    lanes = lanes_of(first)
    span = max(SEGMENT, 2 * run)
    starts = [segment + i for segment in range(0, lanes, span) for i in range(0, span // 2, run)]
    order = [start + side + lane for start in starts for side in (0, lanes) for lane in range(run)]
    low, high = (let("mixed", pick([first, second], [lane + half for lane in order])) for half in (0, span // 2))
    return low, high


def transposed(rows: Sequence[Expr]) -> list[Expr]:
    """Of a square block."""
    groups, run = [[row] for row in rows], 1
    while len(groups) > 1:
        pairs = [
            [_exchanged(x, y, run) for x, y in zip(first, second, strict=True)]
            for first, second in zip(groups[::2], groups[1::2], strict=True)
        ]
        sides = [[side for pair in group for side in pair] for group in pairs]
        groups, run = sides if run < SEGMENT else [x[::2] + x[1::2] for x in sides], 2 * run
    return groups[0]


def folded(vectors: Sequence[Expr], run: int = 1) -> Expr:
    """Adds lanes of several vectors into one. Each holds the partial sums of `run` totals, in turn along its lanes."""
    while len(vectors) > 1:
        halves = [_exchanged(x, y, run) for x, y in zip(vectors[::2], vectors[1::2], strict=True)]
        vectors, run = [let("folded", low + high) for low, high in halves], 2 * run
    return vectors[0]


class Accumulators:
    """A block of sums that stays in registers."""

    def __init__(self, rows: int, columns: int, lanes: int) -> None:
        self._rows, self._columns = range(rows), range(columns)
        self._sums = Local("register", (rows, columns), widened("float32", lanes), 0.0)

    def add_products(self, left: Callable[[int], Expr], right: Callable[[int], Expr]) -> None:
        """Of each row's factor with each column's. The fewer wait in registers while the others pass through one."""
        sums, by_row = self._sums, len(self._columns) <= len(self._rows)
        (waiting, held), (passing, read) = ((self._columns, right), (self._rows, left))[:: 1 if by_row else -1]
        factors = [let("held", held(i)) for i in waiting]
        for i in passing:
            factor = let("factor", read(i))
            for j, other in enumerate(factors):
                place = (i, j) if by_row else (j, i)
                sums[place] = factor * other + sums[place]

    def row(self, row: int) -> list[Expr]:
        return self._sums.row(row)
