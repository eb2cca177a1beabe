"""One WebGPU adapter, held to what a browser would allow."""

import os
import struct
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import groupby
from typing import Any

import numpy as np

from attn_tune.errors import CompileError, TargetUnavailableError
from attn_tune.space.device import Device
from attn_tune.targets.binary import cpu_threads
from attn_tune.targets.buffers import Buffer, BufferTarget, Command, Copy, Dispatch
from attn_tune.targets.device_code import BUFFER, WRITTEN_BUFFER, DeviceCode, Kernel
from attn_tune.targets.target import Target
from attn_tune.targets.webgpu import arch_of

try:
    import wgpu
    from wgpu.backends.wgpu_native.extras import set_instance_extras
except ImportError:
    raise TargetUnavailableError(
        'the webgpu target needs wgpu; install the webgpu extra: pip install ".[webgpu]" in a checkout of attn-tune'
    ) from None

# From the fastest kind of adapter. WebGPU does not tell a GPU's multiprocessors; the knob `partitions` makes up for it.
UNITS = {"DiscreteGPU": 64, "IntegratedGPU": 16, "Unknown": 16, "CPU": cpu_threads()}
# By PCI vendor: NVIDIA, AMD, Apple and Intel. wgpu does not pass the adapter's own word on; 4 is the standard's least.
LEAST_LANES = {0x10DE: 32, 0x1002: 32, 0x106B: 32, 0x8086: 8}
SHARED_BYTES, BINDING_BYTES = 2**15, 2**31 - 16  # the most that browsers offer widely, and that 32-bit offsets reach
BINDING_TYPES = {BUFFER: "read-only-storage", WRITTEN_BUFFER: "storage"}


def adapters() -> list[Any]:
    if "XDG_RUNTIME_DIR" not in os.environ:  # then Mesa, to order the devices, would complain that there is no display
        os.environ.setdefault("NODEVICE_SELECT", "1")
    # Mesa's OpenGL makes its LLVM's symbols global, after which importing Triton, as PyTorch does, ends the process.
    with suppress(RuntimeError):  # wgpu has started already
        set_instance_extras(backends=["Primary"])
    found = [x for x in wgpu.gpu.enumerate_adapters_sync() if not x.info["backend_type"].startswith("OpenGL")]
    return sorted(found, key=lambda adapter: list(UNITS).index(adapter.info["adapter_type"]))


def open_device(index: int) -> Target:
    if index >= len(found := adapters()):
        raise TargetUnavailableError(
            f"the webgpu target found no adapter number {index}; it needs a driver for Vulkan, Metal or Direct3D 12"
        )
    return WebGpuTarget(found[index], index)


class WebGpuTarget(BufferTarget):
    def __init__(self, adapter: Any, index: int, subgroups: bool = True) -> None:
        info, offered = adapter.info, adapter.limits
        features = adapter.features & ({"timestamp-query", "shader-f16"} | ({"subgroup"} if subgroups else set()))
        most_bytes = min(offered["max-storage-buffer-binding-size"], offered["max-buffer-size"], BINDING_BYTES)
        shared_bytes = min(offered["max-compute-workgroup-storage-size"], SHARED_BYTES)
        self.gpu = adapter.request_device_sync(required_features=sorted(features))
        lanes = LEAST_LANES.get(info["vendor_id"], 4) if "subgroup" in features else 1
        name, self.is_host = f"{info['device']} through {info['backend_type']}", info["adapter_type"] == "CPU"
        super().__init__(
            Device("webgpu", name, arch_of(lanes), UNITS[info["adapter_type"]], lanes, shared_bytes), index, most_bytes
        )

    def allocate(self, size: int) -> Buffer:
        return self.gpu.create_buffer(size=size, usage="STORAGE|COPY_SRC|COPY_DST")

    def write(self, buffer: Buffer, offset: int, data: np.ndarray) -> None:
        self.gpu.queue.write_buffer(buffer, offset, data)
        self.gpu.queue.submit([])  # which frees the staged copy

    def read(self, buffer: Buffer, offset: int, size: int) -> memoryview:
        return self.gpu.queue.read_buffer(buffer, offset, size)

    def synchronize(self) -> None:
        self.read(self.spare("fence"), 0, 4)

    def prepare(self, code: DeviceCode) -> list[Any]:
        return list(map(self._pipeline, code.kernels))

    def _pipeline(self, kernel: Kernel) -> tuple[Any, Any, struct.Struct]:
        kinds = [*(BINDING_TYPES[x] for x in kernel.parameters if x in BINDING_TYPES), "uniform"]
        numbers = "".join("f" if x == "float32" else "I" for x in kernel.parameters if x not in BINDING_TYPES)
        layout = self.gpu.create_bind_group_layout(
            entries=[{"binding": i, "visibility": "COMPUTE", "buffer": {"type": x}} for i, x in enumerate(kinds)]
        )
        try:
            pipeline = self.gpu.create_compute_pipeline(
                layout=self.gpu.create_pipeline_layout(bind_group_layouts=[layout]),
                compute={"module": self.gpu.create_shader_module(code=kernel.source), "entry_point": kernel.name},
            )
        except wgpu.GPUError as error:
            raise CompileError(f"{self.device.name} rejected a kernel: {str(error).strip()[:2000]}") from None
        return pipeline, layout, struct.Struct(f"<{numbers}I")

    def _bound(self, dispatch: Dispatch) -> Callable[[Any], None]:
        """A function that adds the dispatch to a compute pass. TVM's kernels also take the number of the last block."""
        pipeline, layout, form = dispatch.kernel
        words = [x % 2**32 if isinstance(x, int) else x for x in (*dispatch.numbers, dispatch.blocks - 1)]
        buffers = [*dispatch.buffers, self.gpu.create_buffer_with_data(data=form.pack(*words), usage="UNIFORM")]
        entries = [{"binding": i, "resource": {"buffer": buffer}} for i, buffer in enumerate(buffers)]
        group = self.gpu.create_bind_group(layout=layout, entries=entries)

        def add(compute: Any) -> None:
            compute.set_pipeline(pipeline)
            compute.set_bind_group(0, group)
            compute.dispatch_workgroups(dispatch.blocks)

        return add

    def _encoder(self, commands: Sequence[Command], clock: Any = None) -> Callable[[], Any]:
        """A function that encodes the commands anew. `clock` times from the first dispatch to the last."""
        runs: list[tuple[bool, list[Any]]] = [
            (copies, [x if isinstance(x, Copy) else self._bound(x) for x in run])
            for copies, run in groupby(commands, lambda command: isinstance(command, Copy))
        ]
        passes = [number for number, (copies, _) in enumerate(runs) if not copies]

        def encode() -> Any:
            encoder = self.gpu.create_command_encoder()
            for number, (copies, run) in enumerate(runs):
                if copies:
                    for (source, size), destination, offset in run:
                        encoder.copy_buffer_to_buffer(source, 0, destination, offset, size)
                    continue
                edges = {"beginning_of_pass_write_index": 0} if number == passes[0] else {}
                edges |= {"end_of_pass_write_index": 1} if number == passes[-1] else {}
                writes = {"query_set": clock, **edges} if clock and edges else None
                compute = encoder.begin_compute_pass(timestamp_writes=writes)
                for add in run:
                    add(compute)
                compute.end()
            return encoder

        return encode

    def submit(self, command: Command) -> None:
        """Each on its own: a driver's watchdog times a whole submission."""
        self.gpu.queue.submit([self._encoder([command])().finish()])

    def timer(self, commands: Sequence[Command]) -> Callable[[], float]:
        from wgpu.backends.wgpu_native._ffi import lib

        if "timestamp-query" not in self.gpu.features:
            return super().timer(commands)
        clock = self.gpu.create_query_set(type="timestamp", count=2)
        ticks = self.gpu.create_buffer(size=16, usage="QUERY_RESOLVE|COPY_SRC")
        encode = self._encoder(commands, clock)
        tick_ns = lib.wgpuQueueGetTimestampPeriod(self.gpu.queue._internal)  # wgpu has no public way to it

        def once() -> float:
            encoder = encode()
            encoder.resolve_query_set(clock, 0, 2, ticks, 0)
            self.gpu.queue.submit([encoder.finish()])
            start, end = struct.unpack("<2Q", self.read(ticks, 0, 16))
            return (end - start) * tick_ns / 1e3

        return once
