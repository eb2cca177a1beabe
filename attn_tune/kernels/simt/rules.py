"""Which configs of the simt family are legal, and which is good without tuning."""

from collections.abc import Mapping
from dataclasses import dataclass

from attn_tune.kernels.family import ceil_to, mean_rows, most_rows, power_of_two
from attn_tune.kernels.gpu_rules import UNIT_REGISTERS, GpuTiling
from attn_tune.problem.dtypes import item_bytes
from attn_tune.problem.spec import ALIGNMENT_BYTES, Spec
from attn_tune.problem.workload import Shape
from attn_tune.space.config import Config
from attn_tune.space.device import Device

MAX_THREADS, MAX_VALUE_REGISTERS, OTHER_REGISTERS = 1024, 208, 56
PORTABLE_TARGETS = ("webgpu", "opencl", "rocm", "metal")
MAX_PORTABLE_THREADS = 256  # WebGPU's limit, and that of TVM's code for ROCm
PORTABLE_RESIDENT = 4  # such a device does not tell. It deals out the blocks itself, so this only bounds `blocks`
QUAD = 4  # float32 values in one access to shared memory


@dataclass(frozen=True)
class SimtTiling(GpuTiling):
    """A group is the threads_per_row threads that share dot products; a team is row_groups groups."""

    threads: int
    threads_per_row: int
    vector: int
    rows: int
    row_groups: int
    keys: int

    family = "simt"
    targets = ("cuda", *PORTABLE_TARGETS)
    generator = "attn_tune.kernels.simt.generate"

    @classmethod
    def preferred(cls, spec: Spec, shape: Shape, device: Device) -> Mapping[str, int]:
        if device.target in PORTABLE_TARGETS:
            wanted = Config.of(cls.family, _portable_preferred(spec, shape))
            steps = (wanted.build_knobs | {"keys": wanted.knobs["keys"] >> halvings} for halvings in range(3))
            # Where shared memory is short, a smaller step costs less than fewer rows do.
            return wanted.knobs | next((x for x in steps if x["keys"] and cls(spec, device, **x).fits), {})
        width = max(spec.head_dim, spec.v_dim)
        vector = min(ALIGNMENT_BYTES // item_bytes(spec.kv_dtype), 8) if spec.aligned else 1
        threads_per_row = min(max(power_of_two(width / 8), 2), device.lanes)
        wanted_rows = power_of_two(mean_rows(spec, shape))
        rows = min(wanted_rows, 4 if width <= 256 else 2)
        return {
            "threads": 128,
            "threads_per_row": threads_per_row,
            "vector": vector,
            "rows": rows,
            "row_groups": min(wanted_rows // rows, 128 // threads_per_row, 16),
            "keys": 4 if width <= 256 and spec.aligned and not spec.rotary_dim else 2,
            "blocks": 3,
            "partitions": 8,
            "partition_keys": 64,
        }

    @property
    def tile_rows(self) -> int:
        return self.rows * self.row_groups

    @property
    def teams(self) -> int:
        return self.threads // (self.threads_per_row * self.row_groups)

    @property
    def block_threads(self) -> int:
        return self.threads

    @property
    def portable(self) -> bool:
        return self.device.target in PORTABLE_TARGETS

    @property
    def shuffles(self) -> bool:
        """Whether a group's threads can exchange values without shared memory."""
        return self.device.lanes > 1 and self.device.lanes % self.threads_per_row == 0

    @property
    def step_keys(self) -> int:
        return self.teams * self.keys

    @property
    def staged_widths(self) -> tuple[int, ...]:
        """On a portable target: of the keys and the values, if groups share them through shared memory."""
        spec = self.spec
        if not self.portable or self.row_groups == 1:
            return ()
        return (spec.head_dim,) if spec.v_in_k and not spec.rotary_dim else (spec.head_dim, spec.v_dim)

    def held_vectors(self, width: int) -> int:
        """Of a step's staged rows, those that one thread fetches."""
        return -(-self.step_keys * width // (self.vector * self.threads))

    @property
    def shared_quads(self) -> int:
        """On a portable target: one step's staged rows, and afterwards a row of sums for each group."""
        return max(self.step_keys * sum(self.staged_widths), self.teams * self.row_groups * self.spec.v_dim) // QUAD

    @property
    def shared_floats(self) -> int:
        """On a portable target: the parts of one step's scores, and afterwards a top and a total for each group."""
        parts = 0 if self.shuffles else self.rows * self.keys * (self.threads_per_row + 1)
        return ceil_to(self.teams * self.row_groups * max(parts, 2), QUAD)

    @property
    def shared_bytes(self) -> int:
        return 4 * (QUAD * self.shared_quads + self.shared_floats) if self.portable else super().shared_bytes

    @property
    def resident(self) -> int:
        return PORTABLE_RESIDENT if self.portable else super().resident

    def scratch_size(self, partitions: int, batch: int, one_query_each: bool) -> tuple[int, int]:
        """With no partitions, a portable target still needs a slot a unit, to pass sums from launch to launch."""
        if self.portable and not partitions:
            partitions = batch = 1
        return super().scratch_size(partitions, batch, one_query_each)

    def vectors(self, width: int) -> int:
        """How many vectors of a row one thread holds."""
        return -(-width // (self.threads_per_row * self.vector))

    @property
    def value_registers(self) -> int:
        """Of one thread: its part of the queries, the sums, one step's keys and values, and the scores."""
        columns = (self.vectors(self.spec.head_dim) + self.vectors(self.spec.v_dim)) * self.vector
        if self.staged_widths:
            held = sum(map(self.held_vectors, self.staged_widths)) + self.vectors(self.spec.v_dim)
            return self.rows * (columns + self.keys) + held * self.vector
        if self.portable:  # values are loaded once the keys have been used
            return self.rows * (columns + self.keys) + self.keys * self.vectors(self.spec.v_dim) * self.vector
        loaded = columns * max(item_bytes(self.spec.kv_dtype) / 4, 1 / self.vector) * (2 if self.spec.rotary_dim else 1)
        return int(self.rows * (columns + self.keys) + self.keys * loaded)

    @property
    def registers(self) -> int:
        return self.value_registers + OTHER_REGISTERS

    @property
    def fits(self) -> bool:
        return (
            self.threads % self.device.lanes == 0
            and self.threads % (self.threads_per_row * self.row_groups) == 0
            and self._fits_dialect
            and self.value_registers <= min(MAX_VALUE_REGISTERS, UNIT_REGISTERS // self.threads - 32)
            and self.shared_bytes <= self.device.shared_bytes
        )

    @property
    def _fits_dialect(self) -> bool:
        vector_bytes = self.vector * item_bytes(self.spec.kv_dtype)
        if self.portable:
            return (
                self.threads <= MAX_PORTABLE_THREADS
                and all(size.bit_count() == 1 for size in (self.threads_per_row, self.rows, self.keys))
                and self.vector in (QUAD, 2 * QUAD)
                and vector_bytes <= ALIGNMENT_BYTES
            )
        return (
            self.threads <= MAX_THREADS
            and self.shuffles
            and 8 % self.vector == 0
            and (self.vector == 1 or (self.spec.aligned and 4 <= vector_bytes <= ALIGNMENT_BYTES))
        )

    def suits(self, shape: Shape) -> bool:
        return (
            min(mean_rows(self.spec, shape) / 4, 16) <= self.tile_rows <= power_of_two(most_rows(self.spec, shape))
            and self.threads_per_row * self.vector <= power_of_two(self.spec.head_dim)
            and (self.vector >= 4 or not self.spec.aligned)
        )


def _portable_preferred(spec: Spec, shape: Shape) -> Mapping[str, int]:
    """With many rows a thread takes 16 columns, so that exchanging a score costs little beside computing it."""
    width, wanted_rows = max(spec.head_dim, spec.v_dim), power_of_two(mean_rows(spec, shape))
    rows, many_rows = min(wanted_rows, 4), wanted_rows > 16
    threads_per_row = min(max(power_of_two(width / (16 if many_rows else 8)), 2), 32 if width <= 512 else 64)
    row_groups = min(wanted_rows // rows, MAX_PORTABLE_THREADS // threads_per_row, 16)
    team_threads = threads_per_row * row_groups
    return {
        "threads": team_threads if team_threads >= 64 else 128,
        "threads_per_row": threads_per_row,
        "vector": min(ALIGNMENT_BYTES // item_bytes(spec.kv_dtype), 8),
        "rows": rows,
        "row_groups": row_groups,
        "keys": 8 if many_rows and width <= 128 else 4 if many_rows or rows * width <= 32 * threads_per_row else 2,
        "blocks": 1,
        "partitions": 8,
        "partition_keys": 128,
    }
