"""The contract of a kernel family: rules that need no TVM, and the name of a generator that does."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, ClassVar, NamedTuple

from attn_tune.errors import AttnTuneError, InputError
from attn_tune.problem.spec import Spec
from attn_tune.problem.workload import Shape
from attn_tune.space.config import MAY_BE_ZERO, RUN_TIME_KNOBS, Config
from attn_tune.space.device import Device
from attn_tune.space.search_space import MAX_KNOB_VALUE, SearchSpace, shipped_space

MAX_PARTITIONS, MAX_PARTITIONS_OF_TILE = 32, 128
MAX_SCRATCH_PER_UNIT, MAX_SCRATCH_FLOATS = 2**19, 2**29
LONG_ROWS = 1024  # sequences with more rows than this want the same tiles
LEAST_KEYS_PER_QUERY = 4  # with fewer, a sequence's causal tiles are too unequal to be treated alike
ROWS_WEIGHT = 4  # in the distance between shapes: a sequence's rows decide the tile, other sizes only the partitions


def ceil_to(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def power_of_two(value: float) -> int:
    """The least power of two that is at least `value`."""
    return 1 << max(int(-(-value // 1)) - 1, 0).bit_length()


def slot_floats(rows: Any, v_dim: int) -> Any:
    """The scratch of one partition: its sums, and a largest score and a total weight for every four of them."""
    return rows * (v_dim * 3 // 2)


def mean_rows(spec: Spec, shape: Shape) -> float:
    """A sequence has a row for each of its queries and each query head of one KV head."""
    return spec.group * max(shape.queries / max(shape.batch, 1), 1)


def most_rows(spec: Spec, shape: Shape) -> int:
    ragged_bound = shape.queries // max(shape.batch, 1) if spec.layout == "dense" else shape.queries - shape.batch + 1
    return spec.group * max(shape.max_q_len or ragged_bound, 1)


def likely_rows(spec: Spec, shape: Shape) -> float:
    """Of the sequences that matter. Queries that the batch does not divide evenly may be a prefill among decodes."""
    return mean_rows(spec, shape) if shape.queries % max(shape.batch, 1) == 0 else most_rows(spec, shape)


def crowded_batch(spec: Spec, units: int) -> int:
    """The least that has more tiles than the device has units, however large they are."""
    return units // spec.kv_heads + 1


def unevenness(spec: Spec, shape: Shape) -> float:
    """How many times longer than the mean the sequences that matter are. It is 1 if all seem alike."""
    return max(likely_rows(spec, shape) / mean_rows(spec, shape), 1)


@dataclass(frozen=True)
class Tiling(ABC):
    """A family's compile-time knobs for a spec and a device, as further fields, and the sizes that follow."""

    spec: Spec
    device: Device

    family: ClassVar[str]
    targets: ClassVar[tuple[str, ...]]
    generator: ClassVar[str]  # a module with generate(access, tiling, dialect) -> list[Launch]
    specialist: ClassVar[bool] = False  # that it cannot serve a call is no news, and no fallback
    splits_finely: ClassVar[bool] = False  # with few blocks, it also cuts a last wave and mixed batches to fill them

    @classmethod
    def space(cls) -> SearchSpace:
        return shipped_space(cls.family)

    @classmethod
    def refusal(cls, spec: Spec, device: Device) -> str | None:
        """Why the family cannot serve this spec here, if it cannot."""
        obstacle = next((reason for reason, holds in cls.obstacles(spec, device).items() if holds), None)
        return obstacle or (None if cls._has_a_build(spec, device) else "none of its configs fits the device")

    @classmethod
    @cache
    def _has_a_build(cls, spec: Spec, device: Device) -> bool:
        return any(cls.builds(spec, device, cls.space()))

    @classmethod
    def obstacles(cls, spec: Spec, device: Device) -> Mapping[str, object]:
        """Each reason that it could have, and whether that holds."""
        return {}

    @classmethod
    def wants(cls, spec: Spec, shape: Shape, device: Device) -> bool:
        """Whether, without measurements, it should take this call from the families after it."""
        return True

    @classmethod
    @abstractmethod
    def preferred(cls, spec: Spec, shape: Shape, device: Device) -> Mapping[str, int]:
        """Knobs that are good without tuning. They need not be legal: the default is the nearest config that is."""

    @property
    @abstractmethod
    def tile_rows(self) -> int:
        """Rows that one block or thread takes at a time."""

    @property
    @abstractmethod
    def fits(self) -> bool:
        """Whether the generator can build these knobs within the device's limits."""

    @abstractmethod
    def suits(self, shape: Shape) -> bool:
        """Whether these knobs are worth measuring on this shape."""

    @property
    def most_rows(self) -> int:
        """Of a tile. In decode fewer may be real than a block could take."""
        return self.slot_rows(self.spec.decode)

    def slot_rows(self, one_query_each: bool) -> int:
        return min(self.tile_rows, self.spec.group) if one_query_each else self.tile_rows

    @property
    def item_rows(self) -> int:
        """Of the tiles that are dealt. Several blocks may share one."""
        return self.tile_rows

    @property
    def resident(self) -> int:
        """Blocks that one unit runs at a time."""
        return 1

    @property
    def cached_bytes(self) -> int:
        """Of keys and values, that stay in the device's cache while tiles take turns on them."""
        return 24 * 2**20

    @property
    def partial_floats(self) -> int:
        return slot_floats(self.most_rows, self.spec.v_dim)

    def scratch_size(self, partitions: int, batch: int, one_query_each: bool) -> tuple[int, int]:
        """The float32 partials and the int32 counters of a call. Its sizes matter only if it is batch-invariant."""
        slots = self.device.units * partitions
        if not self.spec.batch_invariant:
            return slots * self.partial_floats, slots + 1
        each = slots * slot_floats(self.slot_rows(one_query_each), self.spec.v_dim)
        if batch * each > MAX_SCRATCH_FLOATS:
            raise InputError(
                f"the batch has {batch} sequences; with batch_invariant the limit is {MAX_SCRATCH_FLOATS // each}"
            )
        return batch * each, batch * slots + 1

    def allows(self, partitions: int) -> bool:
        return 0 <= partitions <= MAX_PARTITIONS and 4 * partitions * self.partial_floats <= MAX_SCRATCH_PER_UNIT

    @classmethod
    def is_legal(cls, spec: Spec, device: Device, config: Config) -> bool:
        """Also for a config from a file, which may hold anything."""
        if config.knobs.keys() != cls.space().knobs.keys() or cls.refusal(spec, device):
            return False
        if not all(type(x) is int and (name not in MAY_BE_ZERO) <= x <= MAX_KNOB_VALUE for name, x in config.values):
            return False
        tiling = cls(spec, device, **config.build_knobs)
        return tiling.fits and tiling.allows(config.knobs["partitions"])

    @classmethod
    def builds(
        cls, spec: Spec, device: Device, space: SearchSpace, near: Mapping[str, int] | None = None
    ) -> Iterator["Build"]:
        """The legal ones of a space; given `near`, the nearest to those knobs first."""
        settings = list(space.points(RUN_TIME_KNOBS, near))
        for point in space.points([name for name in space.knobs if name not in RUN_TIME_KNOBS], near):
            if (tiling := cls(spec, device, **point)).fits:
                allowed = set(filter(tiling.allows, space.knobs["partitions"]))
                if own := [setting for setting in settings if setting["partitions"] in allowed]:
                    yield Build(Config.of(cls.family, point), tiling, own)

    @classmethod
    def default(cls, spec: Spec, shape: Shape, device: Device) -> Config:
        return cls.nearest_legal(spec, device, Config.of(cls.family, cls.preferred(spec, shape, device)))

    @classmethod
    @cache
    def nearest_legal(cls, spec: Spec, device: Device, wanted: Config) -> Config:
        if cls.is_legal(spec, device, wanted):
            return wanted
        for build in cls.builds(spec, device, cls.space(), wanted.knobs):
            return Config.of(cls.family, build.config.knobs | build.settings[0])
        raise AttnTuneError(f"no {cls.family} config fits {spec} on {device.name}")


class Build(NamedTuple):
    config: Config  # without the run-time knobs
    tiling: Tiling
    settings: list[dict[str, int]]  # the values of those that it allows
