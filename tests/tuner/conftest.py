import pytest
from runtime.examples import PEAKS

from attn_tune.targets.llvm.device import CpuTarget


@pytest.fixture(autouse=True)
def known_peaks(monkeypatch):
    """Measuring them takes a second."""
    monkeypatch.setattr(CpuTarget, "peaks", lambda _: PEAKS)
