"""What shared pieces may ask of a target. The defaults describe a thread that works alone."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from attn_tune.kernels.emit import Expr, cast, let, reinterpret, stride_loop
from attn_tune.kernels.memory import Memory, Table, pointer_type
from attn_tune.space.device import Device

Floats = list[Expr]  # consecutive float32 values, as scalars or as vectors laid end to end


@dataclass(frozen=True)
class Place:
    """Where a thread is in its launch."""

    block: Expr
    blocks: Expr
    thread: Expr
    threads: int


@dataclass(frozen=True)
class Launch:
    """A kernel is a list of these, run in order. On a CPU a block is one thread of the pool."""

    blocks: Expr
    threads: int
    body: Callable[[Place], None]
    prefetch: Sequence[Table] = ()
    resident: int = 1  # blocks that must fit one unit together
    overlaps: bool = True  # may start while the previous kernel ends, where the device can
    beside: Expr = False  # needs nothing that the previous kernel writes, until the body says so
    cluster: int = 1  # consecutive blocks that run together, and reach each other's shared memory


class Dialect(ABC):
    lanes = 1  # threads that run in step and can exchange values
    runs_in_step = True  # `elementwise` gives each run of `lanes` indices to such threads
    columns: int  # of a row that one thread finishes at a time; divides 8
    dlpack_device: int
    is_host: bool  # runs in the caller's thread: needs no alignment, and can fail the call over a bad index

    def __init__(self, device: Device) -> None:
        self.device = device
        self.attributes: dict[str, object] = {}  # of the function that is being generated

    def select_device(self, device_id: Expr) -> None:  # noqa: B027
        """In host code, before anything that needs the device's context."""

    def address_of(self, data: Expr, offset: Expr) -> Expr:
        """In host code: where a DLTensor with these fields starts. Tensors overlap only if their addresses do."""
        return data + offset

    def pointer_to(self, name: str, dtype: str, data: Expr, offset: Expr, size: Expr) -> Expr:
        """In host code: what a kernel gets for that tensor, which spans `size` bytes."""
        return let(name, reinterpret(pointer_type(dtype), data + offset))

    @abstractmethod
    def launch(self, launches: Sequence[Launch]) -> None:
        """Emits the launches into host code."""

    @abstractmethod
    def elementwise(self, count: Expr, units: Expr, body: Callable[[Expr], None]) -> Launch:
        """Runs `body` for each index below `count`, in any order."""

    @abstractmethod
    def load_floats(self, memory: Memory, offset: Expr, count: int, aligned: bool = False) -> Floats:
        """`aligned` promises that the first element's address is a multiple of the size of them all, up to 16."""

    @abstractmethod
    def store_floats(self, memory: Memory, offset: Expr, values: Floats, aligned: bool = False) -> None:
        """Rounds to nearest. FP8 saturates."""

    @abstractmethod
    def zeros(self) -> Floats:
        """`columns` of them."""

    @abstractmethod
    def unzip(self, values: Floats) -> tuple[Floats, Floats]:
        """The even and the odd columns."""

    @abstractmethod
    def zip(self, even: Floats, odd: Floats) -> Floats: ...

    @abstractmethod
    def exp2(self, value: Expr) -> Expr: ...

    @abstractmethod
    def cos_sin(self, turns: Memory, pair: Expr, count: int, position: Expr) -> tuple[Floats, Floats]:
        """Of the angles of `count` consecutive RoPE pairs."""

    def lane_sum(self, value: Expr) -> Expr:
        """Of int32, like all that follow."""
        return value

    def lane_max(self, value: Expr) -> Expr:
        return value

    def lane_any(self, condition: Expr) -> Expr:
        return condition

    def lane_prefix(self, value: Expr, lane: Expr) -> Expr:
        """The sum over this lane and those before it."""
        return value

    def first_lane(self, condition: Expr) -> Expr:
        """The first lane in which the condition holds. There must be one."""
        return 0

    def from_lane(self, value: Expr, lane: Expr) -> Expr:
        return value


class ScalarDialect(Dialect):
    """A GPU's: each thread works on scalars."""

    columns = 4

    @abstractmethod
    def elementwise_blocks(self, count: Expr, units: Expr) -> tuple[Expr, int]:
        """Blocks, and the threads of each."""

    def elementwise(self, count: Expr, units: Expr, body: Callable[[Expr], None]) -> Launch:
        def walk(place: Place) -> None:
            first = place.block * place.threads + place.thread
            with stride_loop("index", first, count, place.blocks * place.threads) as index:
                body(index)

        return Launch(*self.elementwise_blocks(count, units), walk)

    def zeros(self) -> Floats:
        return [0.0] * self.columns

    def unzip(self, values: Floats) -> tuple[Floats, Floats]:
        return values[::2], values[1::2]

    def zip(self, even: Floats, odd: Floats) -> Floats:
        return [value for pair in zip(even, odd, strict=True) for value in pair]


def turn_fraction(low: Expr, high: Expr, position: Expr) -> Expr:
    """position x frequency modulo one turn, from -0.5 to 0.5.

    Integer arithmetic wraps exactly, so the angle is as accurate at position 10^6 as at 1; in float32 it would not be.
    """
    carried = cast(cast(cast(low, "uint32"), "int64") * cast(position, "int64") >> 32, "uint32")
    wrapped = cast(high, "uint32") * cast(position, "uint32") + carried
    return let("turns", cast(cast(wrapped, "int32"), "float32") * 2.0**-32)
