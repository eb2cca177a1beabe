"""A build for browsers, whose GPUs are not this machine's: limits come from TVM's target, winners from the database."""

from functools import cached_property

from tvm.target import Target

from attn_tune.errors import InputError
from attn_tune.kernels.simt.rules import MAX_PORTABLE_THREADS
from attn_tune.problem.spec import Spec
from attn_tune.runtime.sources import Tuned
from attn_tune.runtime.table import Table
from attn_tune.space.device import Device
from attn_tune.targets.webgpu import LEAST_SHARED_BYTES, TVM_WEB, arch_of

LEAST_UNITS = 16  # as for an integrated GPU
LEAST_LIMITS = {"max_num_threads": MAX_PORTABLE_THREADS, "max_shared_memory_per_block": LEAST_SHARED_BYTES}


class TunedElsewhere(Tuned):
    """The winners of the WebGPU adapter that was tuned last, where they are legal."""

    @cached_property
    def _adapter(self) -> Device | None:
        devices = (winner.device for winner in self._read(lambda database: database.winners()))
        return next((device for device in devices if device.target == "webgpu"), None)

    def table(self, device: Device, like: Spec | None = None) -> Table:
        known = super().table(self._adapter or device, like)
        return Table(device, known.results, known.fingerprint, known.times_beside)

    def device_of(self, target: Target) -> Device:
        host = "none" if target.host is None else str(target.host.attrs.get("mtriple", target.host.kind.name))
        if not host.startswith("wasm32"):
            raise InputError(f"TVM runs WebGPU only from a wasm32 host, but the target's host is {host}")
        for name, least in LEAST_LIMITS.items():
            if (given := target.attrs[name]) < least:
                raise InputError(f"the target's {name} is {given}; the kernels need WebGPU's default, {least}")
        lanes, shared_bytes = (int(target.attrs[name]) for name in ("thread_warp_size", "max_shared_memory_per_block"))
        units = max(self._adapter.units if self._adapter else 0, LEAST_UNITS)
        return Device("webgpu", "TVM's web runtime", arch_of(lanes) + TVM_WEB, units, lanes, shared_bytes)
