import importlib.util
import sys
from unittest.mock import Mock

import pytest

from attn_tune.bench.compare import Comparison
from attn_tune.bench.peers import installed_peers
from attn_tune.problem.workload import Workload
from attn_tune.runtime.dispatcher import Dispatcher
from attn_tune.targets import open_target

torch = pytest.importorskip("torch")

MLA = {"q_heads": 16, "kv_heads": 1, "head_dim": 576, "v_dim": 512, "v_in_k": True, "page_size": 64}
FP8 = {"kv_dtype": "float8_e4m3fn"}
USUAL = {"fa2", "fa3", "cuda-core", "persistent"}
SERVED = {
    "plain": ({}, USUAL),
    "batch-invariant": ({"batch_invariant": True}, USUAL),
    "softcap": ({"softcap": 2.0}, USUAL),
    "fp8": (FP8, USUAL - {"fa3"}),
    "rope": ({"rope": {"base": 500000.0}}, {"fa2", "cuda-core"}),
    "mla": (MLA, {"mla-fa2", "mla-fa3"}),
    "prefix": ({"shared_prefix": 64}, USUAL | {"cascade"}),
    "prefix-fp8": ({"shared_prefix": 64} | FP8, USUAL - {"fa3"}),
    "prefix-window": ({"shared_prefix": 64, "window": 70}, USUAL - {"persistent"}),
}
REFUSED = {
    "interleaved": {"rope": {"interleaved": True}},
    "partial-rope": {"rope": {"rotary_dim": 64}},
    "scaled-rope": {"rope": {"factor": 1.1}},
    "rope-table": {"rope": {"frequencies": [0.5] * 64}},
    "sinks": {"sinks": True},
    "mla-softcap": MLA | {"softcap": 2.0},
    "mla-window": MLA | {"window": 9},
    "other-view-of-k": {"v_dim": 64, "v_in_k": True},
}


def decode(options):
    base = {"q_heads": 8, "kv_heads": 2, "head_dim": 128, "batch": [{"count": 3, "q_len": 1, "kv_len": 100}]}
    return Workload.from_json(base | options)


@pytest.fixture
def offered(monkeypatch):
    """The names of the back ends on Hopper. Choosing them needs neither FlashInfer nor a GPU."""
    monkeypatch.setitem(sys.modules, "flashinfer", Mock())
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (9, 0))
    found = importlib.util.find_spec("attn_tune.bench.peers.flashinfer")
    adapter = importlib.util.module_from_spec(found)
    found.loader.exec_module(adapter)
    adapter.use_stream = lambda stream: True
    return lambda options: {name.removeprefix("flashinfer-") for name in adapter.backends(decode(options), "cuda", 0)}


@pytest.mark.parametrize("name", SERVED)
def test_a_feature_goes_to_the_back_ends_that_have_it(offered, name):
    options, expected = SERVED[name]
    assert offered(options) == expected


@pytest.mark.parametrize("name", REFUSED)
def test_what_it_would_misread_is_refused(offered, name):
    assert not offered(REFUSED[name])


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["plain", "softcap", "fp8", "rope", "mla", "prefix"])
def test_it_matches_the_reference(name):
    pytest.importorskip("flashinfer")
    comparison = Comparison(Dispatcher(), open_target("cuda"), installed_peers(["flashinfer"]).values())
    row = comparison.row(decode(SERVED[name][0]))
    assert row.peers
    assert not [cause for cause in row.skipped.values() if cause.startswith("WrongResultError")]
