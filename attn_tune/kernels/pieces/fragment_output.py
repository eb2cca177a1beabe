"""Stores rows straight from tensor-core accumulators, in which four lanes hold each row."""

from dataclasses import replace

from attn_tune.kernels.dialects.cuda import CudaDialect, poke, ptx, shared_address, shuffle_xor, sync_warp
from attn_tune.kernels.dialects.dialect import Floats
from attn_tune.kernels.emit import Expr, Local, all_of, cast, let, minimum, reinterpret, select, when
from attn_tune.kernels.memory import Memory, pointer_type
from attn_tune.kernels.pieces.fragments import ROW_LANES
from attn_tune.kernels.pieces.output import RowEnd
from attn_tune.kernels.pieces.parcels import Parcels
from attn_tune.kernels.pieces.tile import Tile
from attn_tune.problem.dtypes import item_bytes

STORE_WORDS = 4


def store_fragment_row(
    tile: Tile,
    dialect: CudaDialect,
    lane: Expr,
    row: Expr,
    weights: tuple[Expr, Expr],
    columns: tuple[Expr, int],
    runs: list[Floats],
    tray: Memory | None = None,
) -> None:
    """To the output, or if the tile is split, to the scratch: both take the same words, so one code serves.

    `weights` are the row's top and total. `runs` are this lane's sums; those of a row's lanes take turns from the
    first of `columns` on. Only the second so many columns are sure to exist. With a `tray` of shared memory of
    its own, a warp on sm_90 lines up 16-bit words in an eighth of the instructions.
    """
    spec, real, quarter = tile.access.spec, row < tile.rows, lane & ROW_LANES - 1
    (first, sure), length, per_word = columns, len(runs[0]), 4 // item_bytes(spec.dtype)
    end, whole = RowEnd.of(tile, dialect, row, *weights), tile.partition.count == 1
    end.store_lse(all_of(real, whole, quarter == 0, first == 0))
    start = reinterpret("uint64", tile.access.out.address(end.start))

    def exists(column: Expr, reach: int) -> Expr:
        return all_of(real, reach <= sure or first + column < spec.v_dim)

    if tile.access.split:
        parcels = Parcels(tile, dialect)
        end.leave_open(whole, weights[1])
        start = select(whole, start, reinterpret("uint64", parcels.scratch.address(parcels.own_row(row))))
        step = ROW_LANES * parcels.run_columns
        with when(tile.partition.count > 1):
            for done in range(0, ROW_LANES * length * len(runs), step):
                column = done + quarter * parcels.run_columns
                with when(all_of(exists(column, done + step), column < ROW_LANES * length * len(runs))):
                    parcels.send_weights(row, first + column >> parcels.run_columns.bit_length() - 1, *weights)
    target = Memory(reinterpret(pointer_type("uint32"), let("row_start", start)), "uint32")
    target = replace(target, base=cast(first >> per_word - 1, "int32"))

    def words_of(number: int) -> list[Expr]:
        column = minimum(first + (ROW_LANES * number + quarter) * length, spec.v_dim - length)
        return dialect.pack_words(end.values(column, runs[number]), spec.dtype)

    together = max(STORE_WORDS * per_word // length, 1)
    number = 0
    while number < len(runs):
        while number + together > len(runs):
            together //= 2
        own = [words_of(number + i) for i in range(together)]
        words = _through(tray, own, lane) if tray and together == ROW_LANES else _gathered(own, lane)
        place = (quarter & together - 1) * ROW_LANES + (quarter & -together)  # in runs
        for word in range(0, len(words), STORE_WORDS):
            column = (ROW_LANES * number + place) * length + word * per_word
            with when(exists(column, ROW_LANES * (number + together) * length)):
                poke(target, target.base + (column >> per_word - 1), words[word:][:STORE_WORDS])
        number += together


def _gathered(runs: list[list[Expr]], lane: Expr) -> list[Expr]:
    """Transposes among as many lanes as there are runs: lane i gets the i-th run of each, which lie end to end."""
    for bit in (1 << level for level in range(len(runs).bit_length() - 1)):
        upper = let("upper", (lane & bit) != 0)
        for low in (i for i in range(len(runs)) if not i & bit):
            pairs = list(zip(runs[low], runs[low | bit], strict=True))
            others = [shuffle_xor(select(upper, *pair), bit) for pair in pairs]
            kept = [(select(upper, z, x), select(upper, y, z)) for z, (x, y) in zip(others, pairs, strict=True)]
            runs[low], runs[low | bit] = ([let("word", pair[side]) for pair in kept] for side in (0, 1))
    return [word for run in runs for word in run]


def _through(tray: Memory, runs: list[list[Expr]], lane: Expr) -> list[Expr]:
    """The same for four runs of one word, which are four 8 x 8 matrices."""

    def offset(row: Expr, run: Expr) -> Expr:
        return tray.base + (row * ROW_LANES + (run ^ row >> 1)) * STORE_WORDS

    address = cast(shared_address(tray) + 4 * offset(lane & 7, lane >> 3), "uint32")
    ptx("stmatrix.sync.aligned.m8n8.x4.shared.b16", address, *(word for (word,) in runs))
    sync_warp()
    words = Local("words", STORE_WORDS, "uint32")
    words[0] = tray.load(offset(lane >> 2, lane & 3), STORE_WORDS, aligned=True)
    sync_warp()
    return words.row()
