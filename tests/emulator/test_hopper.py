"""The emulator notices mistakes with mbarriers, tensor copies and wgmma."""

import ctypes

import numpy as np
import pytest
from places import needs_compiler

from emulator.build import Kernel
from emulator.target import EmulatedGpu, KernelFault
from emulator.tensor_maps import SWIZZLE_128_BYTES, TensorMap, encode

pytestmark = needs_compiler
THREADS, ROWS, COLUMNS = 128, 64, 64
MATRIX = np.random.default_rng(0).integers(-4, 5, (ROWS, COLUMNS)).astype(np.float16)
STEPS = {
    "load": "if (!thread) ptx_mbarrier_arrive_expect_tx(full, 8192), "
    "tensor_copy(2, false, tile, &map, 0, first_row, full);",
    "await": "mbarrier_wait(full, 0);",
    "fence": "ptx_wgmma_fence_sync_aligned();",
    "multiply": "wgmma(0, 8, 0, d, d + 1, d + 2, d + 3, descriptor, descriptor, 0, 1, 1, 0, 0);",
    "commit": "ptx_wgmma_commit_group_sync_aligned();",
    "retire": "ptx_wgmma_wait_group_sync_aligned(0);",
    "store": "for (int i = 0; i < 4; i++) out[(thread / 32 * 16 + i / 2 * 8) * 8 + thread % 32 * 2 + i % 2] = d[i];",
    "touch": "d[0] = 1;",
    "leave": "if (thread >= 96) return;",
}
RIGHT = "load await fence multiply commit retire store"


def tensor_map(address=MATRIX.ctypes.data, rows=ROWS, stride=2 * COLUMNS, box=(COLUMNS, ROWS)):
    encoded = TensorMap()
    target, data = ctypes.c_void_p(ctypes.addressof(encoded)), ctypes.c_void_p(address)
    encode(target, "float16", 2, data, COLUMNS, rows, stride, *box, 1, 1, 0, SWIZZLE_128_BYTES, 0, 0)
    return encoded


def run(steps, first_row=0, rows=ROWS):
    """Loads a tile of MATRIX, and multiplies its first 16 columns by those of its first 8 rows."""
    kernel = Kernel(f"""
        extern "C" __global__ void example(const __grid_constant__ CUtensorMap map, float* out, int first_row) {{
            extern __shared__ uchar bytes[];
            uint thread = threadIdx.x, tile = __cvta_generic_to_shared(bytes), full = tile + 8192;
            uint64_t descriptor = 1ull << 62 | 64ull << 32 | tile >> 4;
            float d[4] = {{}};
            if (!thread) ptx_mbarrier_init(full, 1);
            __syncthreads();
            {" ".join(STEPS[step] for step in steps.split())}
        }}""")
    out, encoded = np.empty((ROWS, 8), np.float32), tensor_map(rows=rows)
    edges = [edge for x in (MATRIX, out) for edge in (x.ctypes.data, x.ctypes.data + x.nbytes)]
    launch = EmulatedGpu().launcher(kernel, edges)
    launch(ctypes.c_void_p(ctypes.addressof(encoded)), out.ctypes.data, first_row, 1, THREADS, 8200)
    return out


@pytest.mark.parametrize("first_row", [0, -3, 5])
def test_rows_outside_the_tensor_are_zero(first_row):
    tile = np.pad(MATRIX, [(8, 8), (0, 0)])[8 + first_row :][:ROWS, :16]
    np.testing.assert_array_equal(run(RIGHT, first_row), tile @ tile[:8].T)


def test_a_map_larger_than_its_array_is_a_fault():
    with pytest.raises(KernelFault, match="outside the arrays"):
        run(RIGHT, first_row=1, rows=ROWS + 1)


def test_results_arrive_only_with_the_waits():
    assert np.isnan(run("load fence multiply commit retire store await")).any()
    assert not run("load await fence multiply commit store retire").any()


@pytest.mark.parametrize(
    ("steps", "fault"),
    [
        ("await", "threads 0 to 127 at parity 0 of the mbarrier at byte 8192"),
        ("load", "copy that nobody waits for"),
        ("load load", "too many arrivals"),
        ("multiply", "no fence"),
        ("fence multiply retire", "wgmma that nobody waits for"),
        ("fence multiply commit touch retire", "registers of a running wgmma"),
        ("leave fence multiply commit retire", "part of a warpgroup"),
    ],
)
def test_faults(steps, fault):
    with pytest.raises(KernelFault, match=fault):
        run(steps)


@pytest.mark.parametrize(
    "wrong", [{"address": 8}, {"rows": 0}, {"stride": 136}, {"stride": 2**40}, {"box": (64, 257)}, {"box": (32, 8)}]
)
def test_the_limits_of_a_tensor_map(wrong):
    with pytest.raises(ValueError, match="a tensor map needs"):
        tensor_map(**wrong)
