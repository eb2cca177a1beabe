"""Matrix routines on a thread's float32 tiles."""

from collections.abc import Callable

from attn_tune.kernels.cpu.rules import CpuTiling
from attn_tune.kernels.emit import Expr, Local, lanes_of, let, loop, pick, spread, widened


def across_lanes(combine: Callable[[Expr, Expr], Expr], vector: Expr) -> Expr:
    while (lanes := lanes_of(vector)) > 1:
        vector = let("lanes", vector)
        vector = combine(pick([vector], range(lanes // 2)), pick([vector], range(lanes // 2, lanes)))
    return let("reduced", vector)


def transposed(rows: list[Expr]) -> list[Expr]:
    """Of a square block: interleaving the upper half's rows with the lower half's, log2(n) times."""
    size = len(rows)
    orders = [[start + i + side for i in range(size // 2) for side in (0, size)] for start in (0, size // 2)]
    for _ in range(size.bit_length() - 1):
        rows = [let("mixed", pick([rows[i], rows[i + size // 2]], order)) for i in range(size // 2) for order in orders]
    return rows


def multiply(tiling: CpuTiling, result: Local, left: Local, right: Local, row: Expr, accumulate: bool) -> None:
    """register_rows rows of left @ right, from `row` on, with the sums held in registers along the inner axis."""
    lanes, columns, rows = tiling.vector, right.shape[1], range(tiling.register_rows)

    def panel(first_column: Expr, vectors: int) -> None:
        sums = Local("register", (len(rows), vectors), widened("float32", lanes))
        places = [((i, j), (row + i, first_column + j * lanes)) for i in rows for j in range(vectors)]
        for register, place in places:
            sums[register] = result.vector(place, lanes) if accumulate else 0.0
        with loop("inner", right.shape[0]) as inner:
            loaded = [let("right", right.vector((inner, first_column + j * lanes), lanes)) for j in range(vectors)]
            for i in rows:
                factor = let("left", spread(left[row + i, inner], lanes))
                for j in range(vectors):
                    sums[i, j] = factor * loaded[j] + sums[i, j]
        for register, place in places:
            result[place] = sums[register]

    width = tiling.register_vectors * lanes
    if columns >= width:
        with loop("panel", columns // width) as number:
            panel(number * width, tiling.register_vectors)
    if columns % width:
        panel(columns // width * width, columns % width // lanes)
