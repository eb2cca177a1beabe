"""How a call's work is divided. It is decided on the device, by total keys, with no planning step.

Every warp surveys all the lengths and so reaches the same decision, of three:

- even: all tiles get the same number of partitions, if possible as many as fill the device once; or, where a family
  asks for it, only those of the last wave get any;
- striped: sequences with equally many tiles, as in decode, and enough keys, are laid end to end and cut equally;
- uneven: each sequence gets partitions by its keys, many small ones, so that the last to finish costs little.
"""

from dataclasses import dataclass

from attn_tune.kernels.dialects.dialect import Dialect
from attn_tune.kernels.emit import (
    Cell,
    Expr,
    all_of,
    any_of,
    as_expr,
    cast,
    clamp,
    divide,
    divide_up,
    is_constant,
    let,
    maximum,
    minimum,
    negate,
    select,
    stride_loop,
    when,
)
from attn_tune.kernels.family import LEAST_KEYS_PER_QUERY, MAX_PARTITIONS_OF_TILE, Tiling
from attn_tune.kernels.pieces.access import Access, Split
from attn_tune.kernels.pieces.queries import Extent
from attn_tune.kernels.pieces.tile import WHOLE
from attn_tune.problem.spec import Spec

# Of the blocks aimed for, enough to call the device filled. A second wave costs a GPU more than it costs a CPU.
FULL_GPU, FULL_CPU = 0.66, 0.85
DEALT_WAVES = 2  # from so many waves of equal tiles, tickets do better than stripes
LEAST_LAST_KEYS = 2400  # of the last wave's tiles. With fewer, the merge costs more than the cut saves
MERGED_ALONE = 0.8  # starts of an item, that each part costs the one block that merges parts from several waves
MOST_LAST_WAVES = 3  # that the parts of the last wave's tiles may take
STRIPED_FULL = 0.8  # of the blocks, that must be in a crew
LEAST_STRIPED_KEYS = 768  # for each multiprocessor
MOST_STRIPED_KEYS = 2**29
STRIPE_END_KEYS = 256  # take as long as the merge that waits for the stripe whose last item starts late
EVEN = 1.125  # the longest sequence over the mean, up to which all are treated alike
MANY_WAVES = 0.25  # then a partition's start-up is not hidden by idle units, so it must be this much less frequent
CROWDED = 0.6  # of the blocks. A mixed batch with more tiles is cut for several waves
MERGED_KEYS_PER_ROW = 4  # that a part of such a batch must hold, to repay its merge
MOST_EVEN_ITEMS = 2**20  # below it `quotient` is exact
READS_AT_ONCE = 4
LOW_BITS = 24


def _real(value: Expr) -> Expr:
    return cast(value, "float32")


def quotient(value: Expr, by: Expr) -> Expr:
    """value // by through a reciprocal, in a fifth of the instructions."""
    return let("quotient", divide(value, by) if is_constant(by) else cast((_real(value) + 0.5) / _real(by), "int32"))


@dataclass(frozen=True)
class Sequence:
    queries: Extent
    keys: Extent
    tiles: Expr  # under each KV head
    tile_keys: Expr  # a bound on the keys that one of them sees

    @classmethod
    def read(cls, access: Access, tile_rows: int, index: Expr) -> "Sequence":
        queries, keys = access.queries.extent(index), access.keys.extent(index)
        tile_keys = keys.length if keys.first is None else keys.length - keys.first
        if access.window is not None:
            reach = minimum(access.window, keys.length >> (0 if access.spec.causal else 1))
            sinks = 0 if access.sink_tokens is None else minimum(access.sink_tokens, keys.length - reach)
            tile_keys = minimum(keys.length, (reach if access.spec.causal else 2 * reach) + sinks)
        tiles = divide_up(queries.length * access.spec.group, tile_rows)
        if served := access.served_q_lens:
            tiles = select(all_of(queries.length >= served[0], queries.length <= served[1]), tiles, 0)
        return cls(queries, keys, let("tiles", tiles), let("tile_keys", tile_keys))


@dataclass(frozen=True)
class Survey:
    work: Expr  # keys times tiles over the whole call, as a float
    longest: Expr  # of the tiles' keys
    most_tiles: Expr  # of a sequence under one KV head
    tiles: Expr  # in the whole call
    alike: Expr  # all sequences have the same number of tiles
    broken: Expr  # q_indptr is out of order, so no row has an owner

    @classmethod
    def take(cls, access: Access, dialect: Dialect, tile_rows: int, lane: Expr) -> "Survey":
        queries, lanes, heads = access.queries, dialect.lanes, access.dealt_heads
        work, broken = Cell("work", 0, "int64"), Cell("broken", False)
        longest, most_tiles, tiles = Cell("longest", 0), Cell("most_tiles", 0), Cell("tiles", 0)

        def add(*indices: Expr) -> None:
            sequences = [Sequence.read(access, tile_rows, let("index", minimum(i, queries.batch - 1))) for i in indices]
            for index, sequence in zip(indices, sequences, strict=True):
                own = let("own_tiles", select(index < queries.batch, sequence.tiles, 0))
                work.value += cast(own, "int64") * cast(sequence.tile_keys, "int64")
                longest.value = maximum(longest.value, select(own > 0, sequence.tile_keys, 0))
                most_tiles.value, tiles.value = maximum(most_tiles.value, own), tiles.value + own
                broken.value = any_of(broken.value, sequence.queries.bad)

        with when(not queries.listed or queries.batch > 0):
            add(lane)
        with stride_loop("first", lanes, queries.batch, READS_AT_ONCE * lanes) as first:
            add(*(first + lane + i * lanes for i in range(READS_AT_ONCE)))
        low, high = (dialect.lane_sum(cast(x, "int32")) for x in (work.value & 2**LOW_BITS - 1, work.value >> LOW_BITS))
        total = let("work", maximum(_real(high) * 2.0**LOW_BITS + _real(low), 1.0) * _real(heads))
        most_keys = dialect.lane_max(longest.value)
        if not queries.listed and access.served_q_lens is None:
            each = let("tiles_each", divide_up(queries.each * access.spec.group, tile_rows))
            return cls(total, most_keys, each, let("tiles", queries.batch * each * heads), True, False)
        each, every = dialect.lane_max(most_tiles.value), dialect.lane_sum(tiles.value)
        alike = cast(each, "int64") * cast(queries.batch, "int64") == cast(every, "int64")
        return cls(total, most_keys, each, let("tiles", every * heads), alike, dialect.lane_any(broken.value))

    def stagger(self, spec: Spec, tile_rows: int) -> Expr:
        """By how many keys a sequence's tiles may differ."""
        return _real(self.most_tiles) * (tile_rows / spec.group) if spec.causal and not spec.decode else 0.0

    def has_level_tiles(self, spec: Spec, tile_rows: int) -> Expr:
        """Whether they see about as many keys as each other."""
        stagger = self.stagger(spec, tile_rows)
        return is_constant(stagger) or LEAST_KEYS_PER_QUERY * stagger * _real(self.tiles) <= self.work


class Found:
    """Where an item lies, once that is known."""

    def __init__(self) -> None:
        self.exists = Cell("exists", False)
        self.sequence, self.number = Cell("sequence", 0), Cell("number", 0)  # its tile's, among the sequence's
        self.partition, self.partitions, self.first_slot = Cell("partition", 0), Cell("partitions", 1), Cell("slot", 0)
        self.start, self.stop = Cell("start", 0), Cell("stop", 0)
        self.items = Cell("items", 0)  # in the call, if the item does not exist

    def divide(self, partition: Expr, partitions: Expr, first_slot: Expr) -> None:
        self.partition.value, self.partitions.value, self.first_slot.value = partition, partitions, first_slot

    def cut(self, start: Expr, stop: Expr, whole: Expr) -> None:
        """In integers, so that neighbours agree on their edge however the compiler rounds."""
        unit = let("unit", cast(WHOLE * 0.99999 / _real(maximum(whole, 1)), "int32"))
        self.start.value = start * unit
        self.stop.value = select(self.partition.value == self.partitions.value - 1, WHOLE, stop * unit)

    def cut_equally(self) -> None:
        self.cut(self.partition.value, self.partition.value + 1, self.partitions.value)


@dataclass(frozen=True)
class Budget:
    """What follows from the number of tiles alone."""

    even_partitions: Expr  # for each tile, if all are equally long and long enough
    even_per_key: Expr  # and the most for each of its keys
    fills: Expr  # those are one wave
    slots: Expr  # to share out by keys, if the tiles are not equally long
    most_per_key: Expr

    @classmethod
    def of(cls, access: Access, blocks: Expr, tiles: Expr, on_cpu: bool = False) -> "Budget | None":
        if not (split := access.split) or access.spec.batch_invariant:
            return None
        wave, full = let("wave", minimum(blocks, split.slots)), FULL_CPU if on_cpu else FULL_GPU
        aim, one_wave = let("aim", minimum(access.units * split.blocks, wave)), let("one_wave", tiles <= wave)
        aimed, filling, many = (quotient(x, maximum(tiles, 1)) for x in (aim, wave, split.slots))
        single = let("single", select(_real(aimed * tiles) >= full * _real(aim), aimed, filling))
        fills = let("fills", _real(single * tiles) >= full * _real(minimum(wave, access.units)))
        # Short sequences stay whole and take places in the wave too. The quarter lets an exact share round down to
        # itself, and is too little to add a partition overall.
        slots = _real(select(one_wave, wave - (tiles >> 1), split.slots)) + 0.25
        per_key = [select(x, 1.0001, MANY_WAVES * 1.0001) / _real(split.least_keys) for x in (fills, one_wave)]
        return cls(
            let("wanted", minimum(select(fills, single, many), MAX_PARTITIONS_OF_TILE)),
            let("even_per_key", per_key[0]),
            let("filling", cast(fills, "int32")) != 0,  # a kernel takes no boolean from the host
            let("shared_slots", slots),
            let("most_per_key", per_key[1]),
        )

    @classmethod
    def on_host(cls, access: Access, tiling: Tiling, blocks: Expr) -> "Budget | None":
        """Where the host knows the number of tiles, the device is spared the arithmetic."""
        if access.queries.listed:
            return None
        each = divide_up(access.queries.each * access.spec.group, tiling.item_rows)
        return cls.of(access, blocks, let("tiles", access.queries.batch * each * access.spec.kv_heads))


class StripePlan:
    def __init__(self, split: Split) -> None:
        self.gap = split.least_keys  # keys that stand for the cost of starting an item, before each sequence
        self.crew, self.crews = Cell("crew", 1), Cell("crews", 0)  # a crew is so many blocks
        self.length = Cell("stripe_length", 1)  # gaps included
        self._slots = split.slots

    def make(self, spec: Spec, survey: Survey, blocks: Expr, tile_rows: int) -> Expr:
        """Returns whether the call can be striped."""
        crew = self.crew.value = let("crew", maximum(survey.most_tiles, 1) * spec.kv_heads)
        crews = self.crews.value = quotient(minimum(blocks, self._slots >> 1), crew)
        total = let("total", (survey.work + _real(survey.tiles) * _real(self.gap)) / _real(crew))
        least = maximum((_real(survey.longest) + _real(self.gap)) / (MAX_PARTITIONS_OF_TILE - 1), _real(self.gap))
        length = maximum(total / _real(maximum(crews, 1)), least) * 1.0001
        self.length.value = cast(minimum(length, MOST_STRIPED_KEYS), "int32") + 1
        return all_of(
            any_of(survey.most_tiles == 1, all_of(survey.alike, survey.has_level_tiles(spec, tile_rows))),
            _real(crews * crew) >= STRIPED_FULL * _real(blocks),
            total < MOST_STRIPED_KEYS,
            negate(survey.broken),
        )


class Division:
    """If the call is `even`, a block finds its item by arithmetic alone.

    Every tile then has `even_partitions`, but for the first `whole_tiles`.
    """

    def __init__(
        self, access: Access, survey: Survey, budget: Budget | None, blocks: Expr, tiling: Tiling, may_stripe: bool
    ) -> None:
        self._access, split, tiles, tile_rows = access, access.split, survey.tiles, tiling.item_rows
        self.whole_tiles: Expr = None
        self.even_partitions: Expr = 1
        self.striped: Expr = False
        self.overflows: Expr = False  # its partitions, if not its tiles, may be more than the blocks
        self.stripes = StripePlan(split) if split and budget and may_stripe else None
        balanced = Cell("balanced", True)
        if budget:
            longest, affordable = _real(survey.longest), cast(_real(survey.longest) * budget.even_per_key, "int32")
            self.even_partitions = let("even_partitions", maximum(minimum(budget.even_partitions, affordable), 1))
            self._per_key, striped = Cell("per_key", 0.0), Cell("striped", False)
            equal = let("equal", longest * _real(tiles) <= EVEN * survey.work)
            with when(negate(all_of(survey.alike, equal, budget.fills))):  # else every instruction delays the keys
                self._per_key.value = minimum(budget.slots / survey.work, budget.most_per_key)
                balanced.value = any_of(equal, longest * self._per_key.value < _real(self.even_partitions + 1))
                if plan := self.stripes:
                    possible = plan.make(access.spec, survey, blocks, tile_rows)
                    stripe = _real(plan.length.value + plan.gap + STRIPE_END_KEYS)  # it usually starts a second item
                    short = longest <= _real(self.even_partitions) * stripe
                    at_once = let("at_once", all_of(survey.alike, budget.fills, short))
                    dealt = all_of(equal, tiles >= DEALT_WAVES * plan.crews.value * plan.crew.value)
                    # A stripe's second item starts late, which costs a short call more than unequal partitions do.
                    brief = all_of(tiles <= blocks, survey.work <= _real(access.units * LEAST_STRIPED_KEYS))
                    striped.value = all_of(possible, negate(any_of(at_once, dealt, brief)))
                    balanced.value, self.striped = any_of(balanced.value, at_once), striped.value
            if split and tiling.splits_finely:
                self._split_mixed(survey, split, blocks, tile_rows)
                self._split_last_wave(survey, split, blocks, tile_rows, equal)
        few = tiles < MOST_EVEN_ITEMS - (split.slots if split else 0)
        usual = all_of(not access.spec.batch_invariant, negate(any_of(self.striped, survey.broken)))
        self.even = let("even", all_of(usual, survey.alike, balanced.value, few))

    def _split_mixed(self, survey: Survey, split: Split, blocks: Expr, tile_rows: int) -> None:
        """A crowded wave has too few blocks to share out: one part could be several times as long as the mean."""
        if survey.alike is True:
            return
        overflows = Cell("overflows", False)
        with when(all_of(negate(survey.alike), _real(survey.tiles) > CROWDED * _real(blocks))):
            slots = select(survey.tiles <= blocks, minimum(2 * blocks, split.slots), split.slots)
            least = maximum(2 * split.least_keys, MERGED_KEYS_PER_ROW * tile_rows)
            finer = minimum(_real(slots) / survey.work, 1.0 / _real(least))
            self._per_key.value = maximum(self._per_key.value, finer)
            overflows.value = _real(survey.longest) * finer >= 2.0
        self.overflows = overflows.value

    def _split_last_wave(self, survey: Survey, split: Split, blocks: Expr, tile_rows: int, equal: Expr) -> None:
        """Equal tiles that leave a wave partly empty are cut, so that their parts about fill one wave or a few."""
        whole, partitions = Cell("whole_tiles", 0), Cell("last_partitions", self.even_partitions)
        spec, many = self._access.spec, all_of(2 * survey.tiles > blocks, survey.tiles < MOST_EVEN_ITEMS)
        with when(all_of(survey.longest >= LEAST_LAST_KEYS, many, equal, survey.has_level_tiles(spec, tile_rows))):
            whole.value, partitions.value = quotient(survey.tiles, blocks) * blocks, 1
            rest = let("rest", maximum(survey.tiles - whole.value, 1))
            keys, start = _real(survey.longest), _real(split.least_keys)  # starting an item costs as much as those
            # A part must outlast the wait for the slowest whole tile, or its merge is left to one block.
            least = start + select(whole.value > 0, as_expr(survey.stagger(spec, tile_rows)), 0.0)
            most = let("most", clamp(cast(keys / least, "int32"), 1, MAX_PARTITIONS_OF_TILE))
            least_cost = Cell("least_cost", keys)
            for waves in range(1, MOST_LAST_WAVES + 1):
                count = let("count", clamp(quotient(minimum(waves * blocks, split.slots), rest), 1, most))
                delay = start if waves == 1 else start * MERGED_ALONE * _real(count)
                with when((cost := let("cost", waves * (keys / _real(count) + delay))) < least_cost.value):
                    least_cost.value, partitions.value = cost, count
        self.whole_tiles, self.even_partitions = whole.value, partitions.value

    def partitions(self, sequence: Sequence) -> Expr:
        """In an uneven call."""
        spec, split = self._access.spec, self._access.split
        if split is None:
            return 1
        if spec.batch_invariant:
            room = divide(split.slots_each, maximum(sequence.tiles, 1) * spec.kv_heads)
            # Short partitions are dear in a large batch, so a sequence has only as many as it needs when it is alone.
            most = let("most", divide(sequence.tile_keys, split.least_keys))
            wanted = minimum(room, maximum(most >> 1, minimum(most, maximum(room >> 2, 3))))
        else:
            wanted = cast(_real(sequence.tile_keys) * self._per_key.value, "int32")
        return let("partitions", clamp(wanted, 1, MAX_PARTITIONS_OF_TILE))
