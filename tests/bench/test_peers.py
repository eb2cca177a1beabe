import numpy as np
import pytest
import tvm_ffi
from tvm.target import Target

from attn_tune.bench.peers import installed_peers, tvm_stock
from attn_tune.bench.peers.contract import page_lists
from attn_tune.problem.checker import Checker
from attn_tune.problem.inputs import make_inputs, with_needles
from attn_tune.problem.workload import Workload


def workload(*batch, **options):
    """`batch` holds (count, q_len, kv_len)."""
    groups = [dict(zip(("count", "q_len", "kv_len"), group, strict=True)) for group in batch]
    base = {"q_heads": 6, "kv_heads": 2, "head_dim": 32, "dtype": "float32", "causal": True}
    return Workload.from_json(base | options | {"batch": groups})


UNWINDOWED = {
    "decode": workload((2, 1, 40), (1, 1, 16), (1, 1, 40), kv_layout="HND"),
    "decode-half": workload((2, 1, 21), dtype="float16", page_size=4, scale=0.3),
    "mixed": workload((1, 20, 50), (2, 4, 33), (1, 1, 7), (1, 5, 5), kv_layout="HND"),
    "ragged": workload((2, 19, 19), (1, 3, 30), layout="ragged"),
    "dense": workload((2, 5, 9), layout="dense", causal=False, kv_heads=6),
}
WINDOWED = {
    "decode-window": workload((2, 1, 40), (1, 1, 5), window=9),
    "prefill-window": workload((1, 30, 30), (2, 4, 33), layout="ragged", window=9),
    "two-sided-window": workload((2, 20, 40), layout="dense", causal=False, window=6),
}
WORKLOADS = UNWINDOWED | WINDOWED


def check_backends(peer, problem):
    """Every back end must be right on each of two copies that differ in their queries, and when run again."""
    backends = installed_peers()[peer].backends(problem, "llvm", 0)
    assert backends
    random = make_inputs(problem, poison=False)
    copies = [random, with_needles(random)]
    for backend in backends.values():
        calls = [backend({name: tvm_ffi.from_dlpack(array) for name, array in copy.arrays.items()}) for copy in copies]
        for call in calls * 2:
            call.run()
        for copy, call in zip(copies, calls, strict=True):
            out = np.from_dlpack(call.result())
            assert out.shape == (problem.q_lens.sum(), problem.spec.q_heads, problem.spec.v_dim)
            assert out.dtype == problem.spec.dtype and out.flags.c_contiguous
            Checker(copy).check(out)


@pytest.mark.parametrize("name", WORKLOADS)
def test_pytorch_matches_the_reference(name):
    pytest.importorskip("torch")
    check_backends("torch", WORKLOADS[name])


@pytest.mark.parametrize("name", UNWINDOWED)
def test_stock_tvm_matches_the_reference(name):
    check_backends("tvm", UNWINDOWED[name])


def test_pytorch_folds_only_short_grouped_queries_and_drops_math_on_large_calls():
    pytest.importorskip("torch")
    backends = installed_peers()["torch"].backends
    assert set(backends(workload((64, 1, 32768)), "llvm", 0)) == {"torch-flash", "torch-flash-folded"}
    assert set(backends(workload((1, 64, 64)), "llvm", 0)) == {"torch-flash", "torch-math"}
    assert set(backends(workload((1, 1, 64), kv_heads=6), "llvm", 0)) == {"torch-flash", "torch-math"}


@pytest.mark.parametrize(
    "problem",
    [
        workload((1, 1, 8), softcap=30),
        workload((1, 1, 8), page_list="csr"),
        workload((1, 1, 8), (1, 1, 0)),
        workload((1, 9, 8)),
        workload((1, 1, 8), (1, 1, 9), layout="dense"),
    ],
)
def test_no_peer_is_offered_a_workload_that_its_adapter_would_misread(problem):
    for peer in installed_peers().values():
        assert peer.backends(problem, "llvm", 0) == {}


def test_stock_tvm_is_left_out_where_it_is_wrong():
    assert tvm_stock.backends(WINDOWED["decode-window"], "llvm", 0) == {}
    assert tvm_stock.backends(workload((1, 1, 8), q_heads=71, kv_heads=1, head_dim=64), "cuda", 0) == {}
    assert tvm_stock.backends(workload((1, 1, 8), q_heads=8, kv_heads=1, head_dim=512), "cuda", 0)


@pytest.mark.parametrize("kind", ["decode", "prefill", "ragged", "interleave"])
def test_stock_tvm_builds_for_hopper(kind):
    spec = workload((1, 1, 8), q_heads=8, head_dim=128, dtype="float16").spec
    module = tvm_stock.build(spec, kind, Target({"kind": "cuda", "arch": "sm_90"}))
    assert "__global__" in module.imports[0].inspect_source()


def test_page_lists_drop_unused_entries():
    lists = page_lists(np.array([[5, 2, 9], [7, 0, 0]]), np.array([33, 16]), 16)
    assert [array.tolist() for array in lists] == [[0, 3, 4], [5, 2, 9, 7], [1, 16]]


def test_pytorch_gathers_each_copy_once_for_all_its_back_ends():
    pytest.importorskip("torch")
    from attn_tune.bench.peers.gathering import Gatherer

    problem = WINDOWED["decode-window"]
    gatherer, arrays = Gatherer(problem), make_inputs(problem, poison=False).arrays
    first, second = ({name: tvm_ffi.from_dlpack(array) for name, array in arrays.items()} for _ in range(2))
    assert gatherer.by_shape(first) is gatherer.by_shape(first)
    assert gatherer.by_shape(first) is not gatherer.by_shape(second)
    assert [k.shape for _, k, _ in gatherer.by_shape(first)] == [(2, 2, 9, 32), (1, 2, 5, 32)]
    assert [len(tensor) for tensor in gatherer.packed(first)] == [3, 23, 23]


def test_stock_tvm_compiles_once_for_specs_that_share_a_kernel():
    ragged, dense = (workload((1, 5, 9), layout=x, causal=x == "ragged").spec for x in ("ragged", "dense"))
    assert tvm_stock._kernel(ragged, "ragged", "llvm") is tvm_stock._kernel(dense, "ragged", "llvm")
