import pytest

from attn_tune.kernels.cpu.rules import CpuTiling
from attn_tune.problem.workload import Shape


@pytest.fixture(autouse=True)
def one_cpu_kernel_for_each_spec(monkeypatch):
    """These tests are about what reaches a kernel. Those in tests/kernels try each size of tile."""
    preferred = CpuTiling.preferred
    monkeypatch.setattr(CpuTiling, "preferred", lambda spec, _, device: preferred(spec, Shape(1, 1, 128, 1), device))
