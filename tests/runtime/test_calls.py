"""The public calls on the CPU, with the tensors of each library."""

import threading
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
import tvm_ffi
from runtime.examples import DECODE, DENSE, RAGGED, arguments, inputs, python, run, workload

import attn_tune as at
from attn_tune.problem.checker import Checker
from attn_tune.problem.inputs import make_inputs
from attn_tune.runtime import dispatcher, sources
from attn_tune.targets import open_target

BFLOAT16 = workload((1, 300), (1, 41), dtype="bfloat16")
FP8 = workload((1, 300), (1, 41), kv_dtype="float8_e4m3fn")


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


def to_torch(array):
    torch = pytest.importorskip("torch")
    return torch.from_numpy(array.copy().view(f"i{array.itemsize}")).view(getattr(torch, array.dtype.name))


def to_numpy(tensor):
    if isinstance(tensor, np.ndarray):
        return tensor
    if "bfloat16" in str(tensor.dtype):
        return tensor.float().numpy().astype(ml_dtypes.bfloat16)
    return np.from_dlpack(tensor)


class Foreign:
    """A tensor of a library that attn-tune does not know."""

    def __init__(self, array):
        self.array, self.shape, self.dtype = array, array.shape, array.dtype
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


LIBRARIES = {"numpy": np.copy, "read-only": read_only, "torch": to_torch, "tvm": tvm_ffi.from_dlpack}


@pytest.fixture
def kernels_used(monkeypatch):
    """The keys of the programs that calls ask for."""
    keys, function = set(), sources.Source.function

    def noting(self, program, target):
        keys.add(program.key)
        return function(self, program, target)

    monkeypatch.setattr(sources.Source, "function", noting)
    return keys


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("case", [DECODE, DENSE, RAGGED], ids=lambda case: case.spec.layout)
def test_results_are_right_and_of_the_querys_library(case, library):
    call, convert = inputs(case), LIBRARIES[library]
    out, lse = run(at, call, convert, return_lse=True)
    assert isinstance(out, type(convert(call.q))) and type(lse) is type(out)
    assert (to_numpy(out).dtype, to_numpy(lse).dtype) == (np.float16, np.float32)
    assert (tuple(out.shape), tuple(lse.shape)) == (call.arrays["q"].shape, call.arrays["q"].shape[:-1])
    Checker(call).check(to_numpy(out), to_numpy(lse))
    assert np.array_equal(to_numpy(run(at, call, convert)), to_numpy(out))


@pytest.mark.parametrize("library", ["numpy", "read-only", "torch"])
@pytest.mark.parametrize("case", [BFLOAT16, FP8], ids=["bfloat16", "fp8"])
def test_types_that_numpy_lacks(case, library):
    out = to_numpy(run(at, inputs(case), LIBRARIES[library]))
    assert out.dtype.name == case.spec.dtype
    Checker(inputs(case)).check(out)


def test_another_librarys_read_only_tensors_are_read_but_not_written():
    call = inputs(DENSE)
    out = np.from_dlpack(run(at, call, lambda array: Foreign(read_only(array))))
    Checker(call).check(out)
    with pytest.raises(at.InputError, match="out is read-only"):
        run(at, call, Foreign, out=Foreign(read_only(out)))


def test_a_library_with_no_stream_waits_also_when_it_gets_no_result(monkeypatch):
    waits, out = [], Foreign(np.empty_like(inputs(DENSE).arrays["q"]))
    out.__dlpack__ = lambda stream=None: out.array.__dlpack__()  # as before DLPack 1.0
    monkeypatch.setattr(type(open_target("cpu")), "synchronize", lambda target: waits.append(target))
    assert run(at, inputs(DENSE), Foreign, out=out) is out and len(waits) == 1
    Checker(inputs(DENSE)).check(out.array)


def test_libraries_mix():
    call = inputs(DECODE)
    out = run(at, call, q=to_torch(call.q), kv_lens=tvm_ffi.from_dlpack(call.arrays["kv_lens"]))
    assert type(out).__module__ == "torch"
    Checker(call).check(to_numpy(out))


@pytest.mark.parametrize("library", ["numpy", "torch", "tvm"])
def test_out_is_written_and_returned(library):
    call = inputs(DECODE)
    given = LIBRARIES[library](np.full_like(call.q, np.nan))
    assert run(at, call, LIBRARIES[library], out=given) is given
    out, lse = run(at, call, LIBRARIES[library], out=given, return_lse=True)
    assert out is given
    Checker(call).check(to_numpy(given), to_numpy(lse))


def test_out_may_interleave_with_the_inputs():
    call = inputs(DECODE)
    both = np.concatenate([call.q, np.zeros_like(call.q)], axis=1)
    Checker(call).check(run(at, call, q=both[:, :4], out=both[:, 4:]))


def test_results_of_two_calls_are_apart():
    call = inputs(DECODE)
    first = run(at, call)
    run(at, call, q=-call.q)
    Checker(call).check(first)


@pytest.mark.parametrize("library", ["numpy", "torch"])
@pytest.mark.parametrize("name", ["q", "k", "v"])
def test_a_last_axis_with_gaps_is_copied(name, library):
    call = inputs(DENSE)
    spread = LIBRARIES[library](np.repeat(call.arrays[name], 2, axis=-1))[..., ::2]
    Checker(call).check(to_numpy(run(at, call, LIBRARIES[library], **{name: spread})))


def test_options_may_be_none_or_numpy_scalars():
    call = inputs(DENSE)
    out = run(at, call, scale=np.float32(0.25), causal=np.False_, window=None, mask=None, out=None, stream=None)
    Checker(call.with_options(scale=0.25)).check(out)


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_empty_batches(library):
    convert = LIBRARIES[library]
    q, k, v = (convert(inputs(DENSE).arrays[name]) for name in "qkv")
    assert at.attention(q[:0], k[:0], v[:0]).shape == (0, 3, 4, 64)
    out, lse = at.attention(q, k[:, :0], v[:, :0], return_lse=True)
    assert not to_numpy(out).any() and np.isneginf(to_numpy(lse)).all()
    paged = arguments(inputs(DECODE), convert)
    none = {name: paged[name][:0] for name in ("q", "page_table", "kv_lens")}
    assert at.paged_attention(**paged | none).shape == (0, 4, 64)


def test_parts_merge_into_the_whole():
    call = inputs(DENSE)
    q, k, v = (call.arrays[name] for name in "qkv")
    parts = [at.attention(q, k[:, keys], v[:, keys], return_lse=True) for keys in (slice(7), slice(7, None))]
    outs, lses = zip(*parts, strict=True)
    for merged in (at.merge_states(outs, lses), at.merge_states(np.stack(outs), np.stack(lses))):
        for got, whole in zip(merged, at.attention(q, k, v, return_lse=True), strict=True):
            np.testing.assert_allclose(got, whole, atol=2e-3)


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_append_writes_the_callers_own_pages(library):
    convert = LIBRARIES[library]
    new = inputs(DENSE).arrays["k"][0, :3]
    pages = [convert(np.zeros((2, 16, 2, 64), np.float16)) for _ in "kv"]
    assert at.append_kv(convert(new), convert(-new), *pages, convert(np.array([17, -1, 2]))) is None
    expected = np.zeros((32, 2, 64), np.float16)
    expected[[17, 2]] = new[[0, 2]]
    assert np.array_equal(np.stack(list(map(to_numpy, pages))).reshape(2, 32, 2, 64), [expected, -expected])


def test_a_scale_per_layer_and_growing_lengths_use_one_kernel(kernels_used):
    calls = at.Dispatcher()
    for layer, length in enumerate([1, 17, 300, 2000], 1):
        call = make_inputs(workload(*[(1, length)] * layer, scale=0.125 / layer))
        Checker(call).check(run(calls, call))
    assert len(kernels_used) == 1


def test_a_repeated_call_is_not_planned_again(kernels_used):
    calls = at.Dispatcher()
    run(calls, inputs(DECODE))
    kernels_used.clear()
    run(calls, inputs(DECODE))
    assert not kernels_used


def test_plans_are_bounded(monkeypatch):
    monkeypatch.setattr(dispatcher, "MAX_PLANS", 5)
    calls, (q, k, v) = at.Dispatcher(), (to_torch(inputs(DENSE).arrays[name]) for name in "qkv")
    for length in range(1, 20):
        calls.attention(q, k[:, :length], v[:, :length])
        assert 0 < len(calls._plans) <= 5 and 0 < len(calls._shortcuts) <= 5


def test_threads_share_a_dispatcher_from_its_first_call():
    calls, together = at.Dispatcher(), threading.Barrier(3)

    def work(seed):
        call = make_inputs(workload((1, 3000)), seed)  # long enough to be split, and so to use scratch
        checker, given = Checker(call), arguments(call)
        together.wait()
        for _ in range(20):
            checker.check(calls.paged_attention(**given))

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(work, range(3)))


def test_a_warmed_call_imports_no_compiler_and_no_tuner():
    at.Dispatcher().warmup([DECODE], "cpu")
    imported = python("""
        import attn_tune as at
        from attn_tune.problem.checker import Checker
        from runtime.examples import DECODE, default, inputs, plant, run
        plant(DECODE, default(DECODE, partition_keys=99))
        Checker(inputs(DECODE)).check(run(at, inputs(DECODE)))
        print(*sys.modules)
    """).split()
    assert "tvm_ffi" in imported
    assert not {"tvm", "xgboost", "attn_tune.tuner", "attn_tune.measure"} & set(imported)


def test_importing_the_package_imports_nothing_heavy():
    assert not {"numpy", "tvm_ffi"} & set(python("import attn_tune; print(*sys.modules)").split())


@pytest.mark.parametrize("threads", [2, 16])
def test_a_forked_child_can_call_and_exit_as_usual(threads):
    at.Dispatcher().warmup([DECODE], "cpu")
    code = """
        import os, signal
        import attn_tune as at
        from runtime.examples import DECODE, inputs, run
        before = run(at, inputs(DECODE))
        if (child := os.fork()) == 0:
            signal.alarm(60)
            sys.exit(int((run(at, inputs(DECODE)) != before).any()))
        print(os.waitpid(child, 0)[1], (run(at, inputs(DECODE)) == before).all())
    """
    assert python(code, TVM_NUM_THREADS=threads).split() == ["0", "True"]


@pytest.mark.parametrize("step", ["compiling", "loading"])
def test_a_child_that_is_forked_during_a_first_call_can_make_its_own(step, tmp_path):
    code = """
        import os, signal, threading
        import numpy as np
        import attn_tune as at
        from attn_tune.runtime.sources import _loading
        from attn_tune.targets.compiling import _one_at_a_time
        lock = _loading if sys.argv[1] == "loading" else _one_at_a_time
        def merge(dim):
            return at.merge_states(np.ones((2, 1, dim), np.float32), np.zeros((2, 1), np.float32))[0].mean()
        (thread := threading.Thread(target=merge, args=[8])).start()
        while thread.is_alive() and not lock.locked():
            thread.join(0.0002)
        if (child := os.fork()) == 0:
            signal.alarm(120)
            os._exit(int(merge(16) != 1))
        print(os.waitpid(child, 0)[1])
    """
    assert python(code, step, ATTN_TUNE_CACHE=tmp_path).strip() == "0"


def test_every_public_name_resolves():
    assert all(getattr(at, name) for name in dir(at))
    with pytest.raises(AttributeError, match="flash_attention"):
        at.flash_attention  # noqa: B018
