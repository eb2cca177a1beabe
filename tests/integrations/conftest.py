import pytest

from attn_tune.kernels.cpu.rules import CpuTiling
from attn_tune.problem.workload import Shape


@pytest.fixture
def one_cpu_kernel_for_each_spec(monkeypatch):
    """For tests that go through the public calls, and so cannot pass a source such as `OneBuild`."""
    preferred = CpuTiling.preferred
    monkeypatch.setattr(CpuTiling, "preferred", lambda spec, _, device: preferred(spec, Shape(1, 1, 128, 1), device))
