"""The emulator notices the mistakes that it is there to find."""

import numpy as np
import pytest
from places import needs_compiler

from emulator.build import Kernel
from emulator.target import EmulatedGpu, KernelFault

pytestmark = needs_compiler
THREADS = 64
COPY = """
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" :  : "r"(own), "l"(source), "r"(size));
    asm volatile("cp.async.commit_group;" :  : );
"""
WAIT = 'asm volatile("cp.async.wait_group 0;" :  : );\n'


def run(body, blocks=1, seed=0):
    """`data` starts as 0, 1, 2, ... and is returned."""
    kernel = Kernel(f"""
        extern "C" __global__ void example(uint* data) {{
            extern __shared__ uchar bytes[];
            uint *shared = (uint*)bytes, thread = threadIdx.x, *source = data + 4 * thread, size = 16, one = 1, seen;
            uint own = __cvta_generic_to_shared(shared + 4 * thread);
            {body}
        }}""")
    data, gpu = np.arange(4 * THREADS, dtype=np.uint32), EmulatedGpu()
    gpu.random.seed(seed)
    launch = gpu.launcher(kernel, [data.ctypes.data, data.ctypes.data + data.nbytes])
    launch(data.ctypes.data, blocks, THREADS, 16 * THREADS)
    return data


@pytest.mark.parametrize(
    ("body", "fault"),
    [
        ("data[4 * thread + 4] = 0;", "outside the arrays in block 0, thread 63"),
        ("seen = data[int(thread) - 1];", "outside the arrays in block 0, thread 0"),
        ("shared[4 * thread + 4] = 0;", "outside"),
        ("*(uint4*)shared = *(uint4*)(data + 2);", "misaligned"),
        (f"source += 1; {COPY}", "misaligned"),
        (f"own += 16; {COPY}", "outside shared memory"),
        ("seen = int(thread) * 100000000;", "overflow"),
        ("if (thread < 32) __syncthreads();", "deadlock"),
        ("if (thread % 2) __syncwarp(); else __ballot_sync(~0u, 1);", "different instructions"),
        (
            "data[0] = ~0u; uint words[2]; do peek(words, 2, data); while (words[0] == ~0u);",
            "dead",
        ),
    ],
)
def test_faults(body, fault):
    with pytest.raises(KernelFault, match=fault):
        run(body)


def test_a_copy_arrives_only_with_the_wait():
    data = run(
        f"size = 8; {COPY} source[0] = shared[4 * thread]; {WAIT} source[2] = shared[4 * thread + 1];"
        "source[3] = shared[4 * thread + 2];"
    ).reshape(-1, 4)
    assert (data[:, 0] == 0xFFFFFFFF).all() and (data[:, 2] == data[:, 1]).all() and not data[:, 3].any()


def test_a_missing_barrier_shows():
    body = "shared[thread] = thread; {} data[thread] = shared[63 - thread];"
    assert (run(body.format("__syncthreads();"))[:THREADS] == np.arange(THREADS)[::-1]).all()
    assert (run(body.format(""))[:THREADS] == 0xFFFFFFFF).any()


def test_blocks_overlap_under_some_seeds_and_not_under_others():
    add = 'asm volatile("atom.relaxed.gpu.global.add.u32 %0, [%1], %2;" : "=r"(seen) : "l"(data), "r"(one));\n'
    body = f"if (!thread) {{ {add} source[1 + blockIdx.x] = seen; one = -1; {add} }}"
    assert {bool(run(body, blocks=100, seed=seed)[1:101].any()) for seed in range(12)} == {False, True}
