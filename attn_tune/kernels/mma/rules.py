"""Which configs of the mma family are legal, and which is good without tuning."""

from collections.abc import Mapping
from dataclasses import dataclass

from attn_tune.kernels.family import ceil_to, crowded_batch, likely_rows, mean_rows, most_rows, power_of_two
from attn_tune.kernels.gpu_rules import FEW_KEYS, LINE_BYTES, GpuTiling
from attn_tune.problem.dtypes import item_bytes
from attn_tune.problem.spec import ALIGNMENT_BYTES, Spec
from attn_tune.problem.workload import Shape
from attn_tune.space.device import Device

MAX_WARPS, MAX_FRAGMENT_REGISTERS, REGISTERS_WITH_Q, OTHER_REGISTERS = 8, 200, 168, 64


def operand_dtype(spec: Spec) -> str:
    """Of keys and values as the products read them. FP8 that is rotated, or meets float32, is widened before."""
    return spec.dtype if spec.rotary_dim or spec.dtype == "float32" else spec.kv_dtype


@dataclass(frozen=True)
class MmaTiling(GpuTiling):
    """A team is the row_warps x dim_warps warps that share a pipeline of keys; a block has key_warps teams."""

    warp_rows: int
    row_warps: int
    key_warps: int
    dim_warps: int
    keys: int
    stages: int

    family = "mma"
    targets = ("cuda",)
    generator = "attn_tune.kernels.mma.generate"

    @classmethod
    def obstacles(cls, spec: Spec, device: Device) -> Mapping[str, object]:
        return {
            "it needs sm_80 or later": device.capability < 80,
            f"it needs rows that start at multiples of {ALIGNMENT_BYTES} bytes": not spec.aligned,
            "it reads FP8 on sm_89 or later": spec.fp8 and device.capability < 89,
            "it needs rotary_dim to be a multiple of 16": spec.rotary_dim % 16 > 0,
            "it does not rotate keys that are also the values": spec.rotary_dim and spec.v_in_k,
        }

    @classmethod
    def wants(cls, spec: Spec, shape: Shape, device: Device) -> bool:
        """With so few rows, FP8 that is widened to float32 in shared memory is slower than on CUDA cores."""
        return not (spec.fp8 and spec.dtype == "float32" and mean_rows(spec, shape) <= 2)

    @classmethod
    def preferred(cls, spec: Spec, shape: Shape, device: Device) -> Mapping[str, int]:
        """In decode a warp's step is 8 KiB, and a multiprocessor has about 64 KiB on its way."""
        rows, size = mean_rows(spec, shape), item_bytes(operand_dtype(spec))
        if shape.queries >= 3 * shape.batch:  # a prompt among decodes then has most of the rows
            rows = max(rows, min(likely_rows(spec, shape), 128))
        few, wide = rows <= 32 or spec.decode, max(spec.head_dim, spec.v_dim) > 128
        streams = few and rows * spec.v_dim <= 8192  # teams read keys of their own, as fast as they come
        dim_warps = min(power_of_two(spec.v_dim / (128 if few or size == 4 else 256)), 4)
        # With too few keys to split, only smaller tiles fill the device.
        unsplit, blocks = (4 * FEW_KEYS, device.units) if size == 4 else (FEW_KEYS, 3 * device.units)
        share = shape.queries * spec.q_heads / blocks if not few and shape.kv_capacity <= unsplit else rows
        warp_rows = 32 if rows > 512 and share > 64 and not wide and size < 4 else 16
        row_warps = min(power_of_two(min(rows, share) / warp_rows), 4, MAX_WARPS // dim_warps)
        row_warps = 1 if streams and rows > 32 else row_warps
        warps = cls._streaming_warps(spec, shape, device) if streams and size == 2 and not spec.v_in_k else 4
        warps = MAX_WARPS if size == 4 and not streams else warps
        key_warps = max(warps // (dim_warps * (1 if streams else row_warps)), 1)
        brief = not streams and key_warps > 2  # teams with few keys each
        narrow_pairs = streams and size == 2 and row_warps == 2 and spec.v_dim <= 64
        warp_key_bytes = (spec.head_dim + (0 if spec.v_in_k else spec.v_dim)) * size / dim_warps
        if streams:
            keys = min(max(power_of_two((3072 if size == dim_warps == 1 else 6144) / warp_key_bytes), 16), 64)
        else:
            keys = (
                16
                if brief or (wide and size == 4)
                else 32
                if wide or size == 4 or warp_rows * spec.v_dim > 2048
                else 64
            )
        shallow = not streams and (brief or size == 4 or (wide and row_warps > 1))
        # A shorter pipeline lets a third block share a multiprocessor, which spares a short decode a wave.
        crowded = spec.decode and streams and size == 2 and key_warps == 4 and row_warps == dim_warps == 1
        crowded = crowded and shape.batch >= crowded_batch(spec, device.units) and shape.kv_capacity <= 4 * FEW_KEYS
        return {
            "warp_rows": warp_rows,
            "row_warps": row_warps,
            "key_warps": key_warps,
            "dim_warps": dim_warps,
            "keys": keys,
            "stages": 2 if warps == 2 or shallow or crowded else 4 if narrow_pairs else 3,
            "blocks": 1 if rows <= 32 and size > 1 and not spec.rotary_dim else 3,
            "partitions": 8 if few or (size == 4 and not wide) else 3,
            "partition_keys": 64 if rows <= 8 and shape.kv_capacity > 128 else 128 if rows <= 32 or size == 4 else 256,
        }

    @staticmethod
    def _streaming_warps(spec: Spec, shape: Shape, device: Device) -> int:
        """Of a block, for each 16 rows. Short steps need more warps to keep up, and many tiles need smaller blocks."""
        tiles, narrow = shape.batch * spec.kv_heads, spec.head_dim <= 64 and mean_rows(spec, shape) <= 16
        wide = spec.v_dim > (256 if spec.decode or mean_rows(spec, shape) > 16 else 128)
        if shape.batch * shape.kv_capacity >= 2**15 and (wide or (narrow and tiles <= device.units)):
            return 8
        return 2 if tiles > 3 * device.units and shape.kv_capacity <= 256 else 4

    @property
    def tile_rows(self) -> int:
        return self.warp_rows * self.row_warps

    @property
    def teams(self) -> int:
        return self.key_warps

    @property
    def team_warps(self) -> int:
        return self.row_warps * self.dim_warps

    @property
    def block_threads(self) -> int:
        return 32 * self.team_warps * self.teams

    @property
    def operand_bytes(self) -> int:
        return item_bytes(operand_dtype(self.spec))

    @property
    def widens(self) -> bool:
        """Whether each step goes from its stage to a tile of a wider type, of which a team has one."""
        return operand_dtype(self.spec) != self.spec.kv_dtype

    @property
    def fragment_dims(self) -> int:
        """Columns of K or V that one ldmatrix covers."""
        return 32 // self.operand_bytes

    @property
    def score_dims(self) -> int:
        """The head, padded with zeros to whole fragments for each warp that divides it."""
        return ceil_to(self.spec.head_dim, self.fragment_dims * self.dim_warps)

    @property
    def warp_score_dims(self) -> int:
        return self.score_dims // self.dim_warps

    @property
    def warp_dims(self) -> int:
        """Output columns of one warp. Warps divide a head at line boundaries, where the swizzle repeats."""
        line_dims = LINE_BYTES // self.operand_bytes
        by_lines = self.dim_warps > 1 or self.spec.dtype == "float32"
        return ceil_to(-(-self.spec.v_dim // self.dim_warps), line_dims if by_lines else self.fragment_dims)

    @property
    def q_row_bytes(self) -> int:
        return ceil_to(item_bytes(self.spec.dtype) * self.score_dims, LINE_BYTES)

    @property
    def k_row_bytes(self) -> int:
        read_as_v = self.warp_dims * self.dim_warps if self.spec.v_in_k else 0
        return ceil_to(max(self.score_dims, read_as_v) * self.operand_bytes, LINE_BYTES)

    @property
    def v_row_bytes(self) -> int:
        own = ceil_to(self.warp_dims * self.dim_warps * self.operand_bytes, LINE_BYTES)
        return self.k_row_bytes if self.spec.v_in_k else own

    @property
    def stage_row_bytes(self) -> tuple[int, int]:
        """Of keys and of values, as they arrive."""
        if self.widens:
            return ceil_to(self.score_dims, LINE_BYTES), ceil_to(self.spec.v_dim, LINE_BYTES)
        return self.k_row_bytes, self.v_row_bytes

    def _step_bytes(self, k_row_bytes: int, v_row_bytes: int) -> int:
        return self.keys * (k_row_bytes + (0 if self.spec.v_in_k else v_row_bytes))

    @property
    def stage_bytes(self) -> int:
        return self._step_bytes(*self.stage_row_bytes)

    @property
    def team_bytes(self) -> int:
        widened = self._step_bytes(self.k_row_bytes, self.v_row_bytes) if self.widens else 0
        return self.stages * self.stage_bytes + widened

    @property
    def q_bytes(self) -> int:
        return self.tile_rows * self.q_row_bytes

    @property
    def pipeline_bytes(self) -> int:
        return self.q_bytes + self.teams * self.team_bytes

    @property
    def loop_bytes(self) -> int:
        """Warps that divide a head also pass each other their parts of the scores."""
        exchange = 4 * self.warp_rows * self.keys * self.team_warps * self.teams if self.dim_warps > 1 else 0
        return self.pipeline_bytes + exchange

    @property
    def query_registers(self) -> int:
        return self.warp_rows * self.warp_score_dims * item_bytes(self.spec.dtype) // 128

    @property
    def fragment_registers(self) -> int:
        """Of one thread, for its output sums and its scores."""
        return self.warp_rows * (self.warp_dims + self.keys) // 32

    @property
    def q_in_registers(self) -> bool:
        split = 2 if self.spec.dtype == "float32" else 1  # the compiler would keep both parts
        return self.fragment_registers + split * self.query_registers <= REGISTERS_WITH_Q

    @property
    def registers(self) -> int:
        others = OTHER_REGISTERS * (2 if self.spec.dtype == "float32" else 1)
        return self.fragment_registers + self.query_registers * self.q_in_registers + others

    @property
    def fits(self) -> bool:
        return (
            self.warp_rows % 16 == 0
            and self.keys % 16 == 0
            and (
                self.keys % (4 * self.team_warps) == 0 or self.keys < 4 * self.team_warps
            )  # it copies four rows at a time
            and self.dim_warps in (1, 2, 4)
            and self.stages >= 2
            and self.team_warps * self.teams <= MAX_WARPS
            and self.warp_dims * (self.dim_warps - 1) < self.spec.v_dim
            and self.fragment_registers <= MAX_FRAGMENT_REGISTERS
            and self.shared_bytes <= self.device.shared_bytes
        )

    def suits(self, shape: Shape) -> bool:
        fewest_rows = min(mean_rows(self.spec, shape) / 8, 32)
        return (
            fewest_rows <= self.tile_rows <= max(16, power_of_two(most_rows(self.spec, shape)))
            and (self.dim_warps == 1 or self.warp_dims * item_bytes(self.spec.dtype) >= 256)
            and self.block_threads >= 64
        )
