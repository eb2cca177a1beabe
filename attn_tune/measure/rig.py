"""A workload's inputs on a device, with the answers that they must give."""

import math
from collections.abc import Callable
from functools import partial
from typing import Protocol

from attn_tune.errors import InputError
from attn_tune.measure.checking import clone, run_uploaded, upload
from attn_tune.problem.call import Call
from attn_tune.problem.checker import Checker
from attn_tune.problem.dtypes import item_bytes
from attn_tune.problem.inputs import make_inputs, with_needles
from attn_tune.problem.workload import Workload
from attn_tune.runtime.dispatcher import Dispatcher
from attn_tune.space.device import Device
from attn_tune.targets.target import Target

COLD_BYTES = 300 * 10**6  # inputs that total this much are not served by a cache
MOST_COPIES = 128


def input_bytes(workload: Workload) -> int:
    spec, kv_lens = workload.spec, workload.kv_lens
    slots = (
        len(kv_lens) * kv_lens.max()
        if spec.layout == "dense"
        else (-(-kv_lens // spec.page_size)).sum() * spec.page_size
    )
    slots -= workload.shared_prefix * (len(kv_lens) - 1)
    cache = (
        int(slots) * spec.kv_heads * (spec.head_dim + (0 if spec.v_in_k else spec.v_dim)) * item_bytes(spec.kv_dtype)
    )
    queries = workload.shape.queries * spec.q_heads * (spec.head_dim + spec.v_dim) * item_bytes(spec.dtype)
    mask = workload.shape.queries * int(kv_lens.max() if spec.layout == "dense" else workload.q_lens.max())
    return cache + queries + (4 * mask if spec.mask else 0)


def copy_count(workload: Workload, fewest: int = 1) -> int:
    """A window leaves much of the inputs unread, so it takes more copies of them to overflow a cache."""
    read = input_bytes(workload) * min((workload.window or math.inf) / max(workload.kv_lens.max(), 1), 1)
    return max(min(math.ceil(COLD_BYTES / max(read, input_bytes(workload) / 8, 1)), MOST_COPIES), fewest)


def device_bytes(workload: Workload, fewest_copies: int = 1) -> int:
    return input_bytes(workload) * (copy_count(workload, fewest_copies) + 1)


class Place(Protocol):
    """A target, or what is known of one on another machine."""

    @property
    def device(self) -> Device: ...

    def memory_bytes(self) -> int: ...


def check_fits(workload: Workload, target: Place, fewest_copies: int = 1) -> None:
    if (needed := device_bytes(workload, fewest_copies)) > (free := target.memory_bytes()):
        raise InputError(
            f"measuring {workload.name} takes {needed / 1e9:,.1f} GB; "
            f"{target.device.name} has {free / 1e9:,.1f} GB free"
        )


def check_timeable(workload: Workload, target: Place, fewest_copies: int = 1) -> None:
    if not workload.shape.queries:
        raise InputError(f"{workload.name} has no queries, so there is nothing to time")
    check_fits(workload, target, fewest_copies)


Answers = tuple[Checker, Checker]  # of the random inputs, and of those with needles


def answers_of(workload: Workload) -> Answers:
    """Most of the work of making a rig, which any process can do: the inputs follow from the workload."""
    random = make_inputs(workload)
    return Checker(random), Checker(with_needles(random))


class Rig:
    def __init__(
        self, workload: Workload, target: Target, copies: int, poison: bool = True, answers: Answers | None = None
    ) -> None:
        random = make_inputs(workload, poison=poison)
        needles = with_needles(random)
        self.workload, self.target = workload, target
        self.checker, self._needle_checker = answers or (Checker(random), Checker(needles))
        self._call = Call(random.layout, {}, random.options)  # the arrays may be gigabytes
        self.copies = [upload(random, target)]
        self.copies += [clone(self.copies[0], target) for _ in range(copies - 1)]
        self._needles = self.copies[0] | {"q": target.upload(needles.arrays["q"])}

    def check(self, dispatcher: Dispatcher) -> None:
        """Raises WrongResultError."""
        self.checker.check(*run_uploaded(dispatcher, self.target, self._call, self.copies[0]))
        # What the first call left in the scratch would spoil the second.
        self._needle_checker.check(
            *run_uploaded(dispatcher, self.target, self._call, self._needles, fresh_scratch=False)
        )

    def calls(self, dispatcher: Dispatcher) -> list[Callable[[], object]]:
        """One for each copy of the inputs."""
        return [partial(dispatcher.attend, self._call.layout, tensors, self._call.options) for tensors in self.copies]
