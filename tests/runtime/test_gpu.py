"""Streams, graphs and tensor libraries on a real GPU."""

import gc
import logging
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from runtime.examples import DECODE, arguments, inputs, run, workload

import attn_tune as at
from attn_tune.problem.checker import Checker
from attn_tune.problem.inputs import make_inputs

pytestmark = pytest.mark.gpu

LONG = workload((1, 20_000), (1, 300))  # is split, and so uses scratch
DELAY_CYCLES = 10**8


@pytest.fixture
def torch():
    module = pytest.importorskip("torch")
    if not module.cuda.is_available():
        pytest.skip("PyTorch was built without CUDA")
    return module


@pytest.fixture
def upload(torch):
    def on_gpu(call):
        given = arguments(call, lambda array: torch.from_numpy(array).cuda())
        torch.cuda.synchronize()
        return given

    return on_gpu


def check(call, *results):
    Checker(call).check(*(result.cpu().numpy() for result in results))


def test_results_are_torch_tensors_on_the_gpu(torch, upload):
    out, lse = at.paged_attention(**upload(inputs(LONG)), return_lse=True)
    assert out.is_cuda and lse.is_cuda and (out.dtype, lse.dtype) == (torch.float16, torch.float32)
    check(inputs(LONG), out, lse)


@pytest.mark.parametrize("how", ["current", "object", "handle"])
def test_work_goes_on_the_callers_stream(torch, upload, how):
    given, stream = upload(inputs(LONG)), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        at.paged_attention(**given)
        q, given["q"] = given["q"], torch.zeros_like(given["q"])
        torch.cuda.synchronize()
        torch.cuda._sleep(DELAY_CYCLES)  # on any other stream the kernel would read the zeros
        given["q"].copy_(q)
        if how == "current":
            out = at.paged_attention(**given)
    if how != "current":
        out = at.paged_attention(**given, stream=stream if how == "object" else stream.cuda_stream)
    torch.cuda.synchronize()
    check(inputs(LONG), out)


def test_threads_with_a_stream_each(torch, upload):
    calls = [make_inputs(LONG, seed) for seed in range(3)]

    def work(given):
        with torch.cuda.stream(torch.cuda.Stream()):
            outs = [at.paged_attention(**given) for _ in range(50)]
            torch.cuda.synchronize()
            return outs

    with ThreadPoolExecutor(3) as threads:
        results = list(threads.map(work, [upload(call) for call in calls]))
    for call, outs in zip(calls, results, strict=True):
        checker = Checker(call)
        for out in outs:
            checker.check(out.cpu().numpy())


@pytest.mark.parametrize("captured", [False, True], ids=["streams", "graphs"])
def test_two_at_once(torch, upload, captured):
    calls = [make_inputs(LONG, seed) for seed in range(2)]
    given, streams = [upload(call) for call in calls], [torch.cuda.Stream() for _ in calls]
    at.paged_attention(**given[0])
    torch.cuda.synchronize()
    outs, graphs = [], [torch.cuda.CUDAGraph() for _ in calls]
    for own, graph in zip(given, graphs, strict=True) if captured else ():
        with torch.cuda.graph(graph):  # both on one capturing stream
            outs.append([at.paged_attention(**own) for _ in range(20)])
    for own, graph, stream in zip(given, graphs, streams, strict=True):
        with torch.cuda.stream(stream):
            torch.cuda._sleep(DELAY_CYCLES)  # so that both queues fill, and then run side by side
            if captured:
                graph.replay()
            else:
                outs.append([at.paged_attention(**own) for _ in range(20)])
    torch.cuda.synchronize()
    for call, own in zip(calls, outs, strict=True):
        checker = Checker(call)
        for out in own:
            checker.check(out.cpu().numpy())


@pytest.mark.parametrize("prompt", [17, 6000], ids=["ends-first", "has-more-tiles-than-blocks"])
def test_the_two_launches_of_a_batch_invariant_call_both_end_before_the_next_call(torch, upload, prompt):
    given = upload(inputs(workload((1, 60_000), (prompt, prompt), batch_invariant=True)))

    def chain(between):
        outs = [given["q"]]
        for _ in range(4):
            outs.append(at.paged_attention(**given | {"q": outs[-1]}))
            between()
        return outs[1:]

    expected, graph = chain(torch.cuda.synchronize), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outs = chain(lambda: None)
    for _ in range(10):
        for out in outs:
            out.fill_(float("nan"))
        graph.replay()
        assert all(map(torch.equal, outs, expected))


def test_a_graph_follows_changed_lengths(torch, upload):
    call, graph = inputs(LONG), torch.cuda.CUDAGraph()
    given = upload(call)
    at.paged_attention(**given)
    with torch.cuda.graph(graph):
        out = at.paged_attention(**given)
    for lengths in np.array([[20_000, 300], [1, 0], [777, 299]], np.int32):
        given["kv_lens"].copy_(torch.from_numpy(lengths))
        graph.replay()
        check(call.with_arrays(kv_lens=lengths), out)


def test_the_first_call_may_be_inside_a_capture(torch, upload):
    call, graph = make_inputs(workload((1, 5000), q_heads=6, rope={"base": 777.0})), torch.cuda.CUDAGraph()
    given = upload(call)
    gc.collect()  # compiling sets off the collector, and freeing earlier tests' TVM tensors would break the capture
    with torch.cuda.graph(graph):
        out = at.Dispatcher().paged_attention(**given)
    for _ in range(2):
        out.fill_(float("nan"))
        graph.replay()
        check(call, out)


def test_cupy():
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.Stream(non_blocking=True) as stream:
        out = run(at, inputs(LONG), cupy.asarray)
        stream.synchronize()
    assert isinstance(out, cupy.ndarray)
    Checker(inputs(LONG)).check(out.get())


def test_jax(monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")
    if jax.default_backend() != "gpu":
        pytest.skip("JAX has no GPU")
    out = run(at, inputs(LONG), jax.numpy.asarray)
    assert isinstance(out, jax.Array) and out.device.platform == "gpu"
    Checker(inputs(LONG)).check(np.asarray(out))


@pytest.mark.parametrize("name", ["q", "k_pages", "kv_lens"])
def test_a_tensor_left_on_the_cpu_is_named(upload, name):
    given = upload(inputs(DECODE))
    at.paged_attention(**given)
    with pytest.raises(at.InputError, match="must be with q") as caught:
        at.paged_attention(**given | {name: given[name].cpu()})
    assert all(word in str(caught.value) for word in (name, "cpu", "cuda"))


def test_an_unaligned_view_falls_back_with_one_warning(torch, upload, caplog):
    call = make_inputs(workload((1, 300), q_heads=10))
    given = upload(call)
    given["q"] = torch.nn.functional.pad(given["q"], (1, 0))[..., 1:]
    with caplog.at_level(logging.WARNING, "attn_tune"):
        for _ in range(2):
            check(call, at.Dispatcher().paged_attention(**given))
    (warning,) = caplog.messages
    assert "simt" in warning and "16 bytes" in warning


def test_a_bad_page_gives_nan_or_with_checks_its_name(upload, monkeypatch):
    given = upload(inputs(DECODE))
    given["page_table"][1, 2] = 99
    out = at.Dispatcher().paged_attention(**given)
    assert out[0].isfinite().all() and out[1].isnan().all()
    monkeypatch.setenv("ATTN_TUNE_CHECK", "1")
    with pytest.raises(at.InputError, match=r"page_table\[1, 2\] is 99"):
        at.Dispatcher().paged_attention(**given)
