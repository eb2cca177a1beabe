import importlib
import inspect

import pytest

import attn_tune as at

pytestmark = pytest.mark.usefixtures("one_cpu_kernel_for_each_spec")
torch = pytest.importorskip("torch")
ours = importlib.import_module("attn_tune.integrations.torch")
theirs = torch.nn.functional.scaled_dot_product_attention
on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
ROPE = at.Rope(rotary_dim=16).linear(2.0)


@pytest.fixture(autouse=True)
def fresh():
    torch.manual_seed(0)
    torch.compiler.reset()


def normal(*shapes, device="cpu"):
    return [torch.randn(shape, device=device) for shape in shapes]


def assert_like_pytorch(q, k, v, mask=None, function=ours.scaled_dot_product_attention, **options):
    found = function(q, k, v, mask, **options)
    if mask is not None and options.pop("is_causal", False):  # PyTorch takes only one of the two
        mask = mask & torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool, device=q.device).tril()
    wide = mask.double() if mask is not None and mask.is_floating_point() else mask
    expected = theirs(q.double(), k.double(), v.double(), wide, **options)
    torch.testing.assert_close(found, expected.to(q.dtype), atol=3e-5, rtol=1e-5)
    return found


@on_each_device
@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize(("q_len", "kv_len"), [(9, 9), (5, 40), (40, 5), (1, 7), (7, 1), (0, 4)])
def test_the_causal_rule_starts_at_the_top_left(device, q_len, kv_len, is_causal):
    tensors = normal((2, 4, q_len, 16), (2, 2, kv_len, 16), (2, 2, kv_len, 16), device=device)
    assert assert_like_pytorch(*tensors, is_causal=is_causal, enable_gqa=True, scale=0.4).is_contiguous()


SHAPES = {
    "no heads": ((5, 16), (9, 16), (9, 16)),
    "no batch": ((4, 5, 16), (4, 9, 16), (4, 9, 16)),
    "two batch axes": ((3, 2, 4, 5, 16), (3, 1, 4, 9, 16), (2, 4, 9, 16)),
    "one query for all": ((1, 1, 5, 16), (2, 4, 9, 16), (2, 4, 9, 16)),
    "one key head": ((2, 4, 5, 16), (2, 1, 9, 16), (2, 4, 9, 16)),
    "odd widths": ((2, 4, 5, 11), (2, 4, 9, 11), (2, 4, 9, 13)),
}


@pytest.mark.parametrize("shapes", SHAPES.values(), ids=SHAPES)
def test_shapes_broadcast(shapes):
    assert_like_pytorch(*normal(*shapes))


def test_keys_and_values_may_be_grouped_differently():
    assert_like_pytorch(*normal((2, 4, 5, 16), (2, 2, 9, 16), (2, 1, 9, 16)), enable_gqa=True)


@pytest.mark.parametrize("shape", [(5, 9), (2, 1, 1, 9), (4, 5, 9), (2, 4, 5, 1), (3, 1, 1, 5, 9)], ids=str)
def test_masks(shape):
    batch = (3, 2) if len(shape) == 5 else (2,)
    tensors = normal((*batch, 4, 5, 16), (*batch, 4, 9, 16), (*batch, 4, 9, 16))
    assert_like_pytorch(*tensors, torch.rand(shape) < 0.5)
    assert_like_pytorch(*tensors, torch.randn(shape))


@pytest.mark.parametrize(("q_len", "kv_len"), [(5, 9), (9, 5)])
def test_a_mask_adds_to_the_causal_rule(q_len, kv_len):
    tensors = normal((2, 4, q_len, 16), (2, 4, kv_len, 16), (2, 4, kv_len, 16))
    for rows in 1, q_len:
        assert_like_pytorch(*tensors, torch.rand(rows, kv_len) < 0.7, is_causal=True)


def test_the_result_is_laid_out_as_the_query_is():
    (x,) = normal((2, 5, 4, 16))
    assert assert_like_pytorch(*[x.transpose(1, 2)] * 3).transpose(1, 2).is_contiguous()


def test_it_has_pytorchs_signature():
    schema = torch.ops.aten.scaled_dot_product_attention.default._schema
    found = inspect.signature(ours.scaled_dot_product_attention).parameters.values()
    assert [(x.name, None if x.default is x.empty else x.default, x.kind is x.KEYWORD_ONLY) for x in found] == [
        (x.name, x.default_value, x.kwarg_only) for x in schema.arguments
    ]


def test_autocast_chooses_the_type():
    q, k, v = normal(*[(2, 4, 5, 16)] * 3)
    with torch.autocast("cpu", torch.bfloat16):
        found, expected = (function(q, k, v.bfloat16()) for function in (ours.scaled_dot_product_attention, theirs))
    torch.testing.assert_close(found, expected, atol=2e-2, rtol=2e-2)


BAD = {
    "dropout_p is 0.1": lambda x: ours.scaled_dot_product_attention(x, x, x, dropout_p=0.1),
    "enable_gqa=True": lambda x: ours.scaled_dot_product_attention(x, x[:, :2], x[:, :2]),
    "must divide": lambda x: ours.scaled_dot_product_attention(x, x[:, :3], x[:, :3], enable_gqa=True),
    "do not broadcast": lambda x: ours.scaled_dot_product_attention(x, x[:2], x[:2]),
    "at least": lambda x: ours.scaled_dot_product_attention(x[0, 0, 0], x, x),
    "float64": lambda x: ours.scaled_dot_product_attention(*[x.double()] * 3),
}


@pytest.mark.parametrize("cause", BAD)
def test_bad_arguments_are_named(cause):
    with pytest.raises(at.InputError, match=cause):
        BAD[cause](torch.randn(3, 4, 5, 16))


NEEDING_GRADIENTS = {
    "value": lambda x, learned: ours.scaled_dot_product_attention(x, x, learned),
    "option": lambda x, learned: ours.attention(x, x, x, sinks=learned[0, 0, :, 0]),
    "operator": lambda x, learned: torch.ops.attn_tune.attention(x, learned, x),
    "merge": lambda x, learned: ours.merge_states([x, learned], [x[..., 0]] * 2),
    "split": lambda x, learned: ours.split_qkv(learned[0], 2, 1),
    "compiled": lambda x, learned: torch.compile(ours.attention, backend="eager")(learned, x, x),
}


@pytest.mark.parametrize("call", NEEDING_GRADIENTS.values(), ids=NEEDING_GRADIENTS)
def test_a_gradient_is_never_lost_silently(call):
    x = torch.randn(2, 4, 4, 16)
    learned = torch.nn.Parameter(x.clone())
    with pytest.raises((at.InputError, torch._dynamo.exc.TorchRuntimeError), match="requires a gradient"):
        call(x, learned)
    with torch.no_grad():
        call(x, learned)


def layer(calls, qkv, cache, table, lens, slots, sinks):
    """Uses every call. `cache` is one tensor, as in vLLM, so both of its views are written in place."""
    k_pages, v_pages = cache.unbind(0)
    written = {"k_pages": k_pages, "v_pages": v_pages, "slots": slots}
    q, k, v = calls.split_qkv(qkv, 4, 2, rope=ROPE, positions=lens - 1, **written)
    calls.append_kv(v, k, k_pages, v_pages, slots - 1)
    paged = calls.paged_attention(q, k_pages, v_pages, table, lens, window=20, sinks=sinks, return_lse=True)
    offsets = torch.arange(q.shape[0] + 1, device=q.device)
    ragged = calls.varlen_attention(q, k, v, offsets, offsets, scale=0.3, return_lse=True)
    outs, lses = zip(paged, ragged, strict=True)
    merged, _ = calls.merge_states(list(outs), list(lses))
    _, lse = calls.merge_states(torch.stack(outs), torch.stack(lses))
    calls.attention(merged[None], k[None], v[None], causal=True, out=(out := torch.empty_like(q))[None])
    return out, lse


def layer_inputs(batch, device):
    qkv, cache, sinks = normal((batch, 8 * 16), (2, 11, 16, 2, 16), (4,), device=device)
    table, lens = (
        torch.randperm(11, device=device)[: 2 * batch].view(batch, 2),
        torch.randint(18, 33, (batch,), device=device),
    )
    return qkv, cache, table, lens, table[:, 1] * 16 + lens - 17, sinks


def assert_same_as_direct(function, inputs):
    twins = [x.clone() for x in inputs]
    torch.testing.assert_close((function(*inputs), inputs), (layer(at, *twins), twins), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("device", "how"),
    [("cpu", {"backend": "aot_eager"}), pytest.param("cuda", {"mode": "reduce-overhead"}, marks=pytest.mark.gpu)],
)
def test_a_compiled_graph_serves_every_batch_size(device, how):
    compiled = torch.compile(lambda *x: layer(ours, *x), fullgraph=True, dynamic=True, **how)
    assert_same_as_direct(compiled, layer_inputs(3, device))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same_as_direct(compiled, layer_inputs(5, device))


def test_the_plain_calls_run_between_graphs_or_name_those_that_stay_inside():
    assert_same_as_direct(torch.compile(lambda *x: layer(at, *x), backend="eager"), layer_inputs(3, "cpu"))
    torch.compiler.reset()
    with pytest.raises(torch._dynamo.exc.Unsupported, match=r"attn_tune\.integrations\.torch"):
        torch.compile(lambda *x: layer(at, *x), backend="eager", fullgraph=True)(*layer_inputs(3, "cpu"))


def test_inductor_writes_views_of_a_cache_in_the_right_place():
    def append(k, v, cache, slots):
        ours.append_kv(k, v, cache[0], cache[1], slots)

    compiled = torch.compile(append, fullgraph=True, dynamic=True)
    found, expected = (torch.zeros(2, 2, 5, 16, 2, 16) for _ in range(2))
    new, slots = normal((3, 2, 16), (3, 2, 16)), torch.tensor([1, 20, 40])
    whole = found[0].clone()
    compiled(*new, whole, slots)
    append(*new, expected[1], slots)
    assert whole.equal(expected[1])
    torch.compiler.reset()
    if torch.__version__ < ours.operators.HEEDS_OFFSETS_OF_INPUTS:
        with pytest.raises(torch._dynamo.exc.TorchRuntimeError, match="pass the whole tensor"):
            compiled(*new, found[1], slots)
    else:
        compiled(*new, found[1], slots)
        assert found.equal(expected)


def test_tracers_record_the_operators():
    from torch.fx.experimental.proxy_tensor import make_fx

    class Layer(torch.nn.Module):
        def forward(self, *inputs):
            return layer(ours, *inputs)

    example = layer_inputs(3, "cpu")
    for function in Layer(), make_fx(Layer())(*example), torch.export.export(Layer(), example).module():
        assert_same_as_direct(function, layer_inputs(3, "cpu"))
    assert layer(ours, *(x.to("meta") for x in example))[0].shape == (3, 4, 16)


@pytest.mark.parametrize(
    ("device", "how"),
    [("cpu", {}), pytest.param("cuda", {"mode": "reduce-overhead"}, marks=pytest.mark.gpu)],
)
def test_inductor_compiles_the_drop_in(device, how):
    compiled = torch.compile(ours.scaled_dot_product_attention, fullgraph=True, **how)
    for _ in range(3):  # on a GPU: a warm-up, the capture, and a replay
        tensors = [x.transpose(1, 2) for x in normal((2, 5, 4, 16), (2, 40, 2, 16), (2, 40, 2, 16), device=device)]
        assert_like_pytorch(*tensors, function=compiled, is_causal=True, enable_gqa=True)


@pytest.mark.gpu
def test_a_captured_layer_follows_its_inputs():
    inputs, graph = layer_inputs(3, "cuda"), torch.cuda.CUDAGraph()
    layer(ours, *inputs)
    with torch.cuda.graph(graph):
        results = layer(ours, *inputs)
    for tensor, new in zip(inputs, layer_inputs(3, "cuda"), strict=True):
        tensor.copy_(new)
    assert_same_as_direct(lambda *_: graph.replay() or results, inputs)


def test_the_schemas_and_fakes_are_true():
    qkv, cache, table, lens, slots, sinks = layer_inputs(3, "cpu")
    (q, k, v), pages, operators = at.split_qkv(qkv, 4, 2), [x.clone() for x in cache], torch.ops.attn_tune
    fp8 = [x.to(torch.float8_e4m3fn) for x in pages]
    for operator, arguments, keywords in (
        (operators.paged_attention, (q, *pages, table, lens), {"window": 20, "sinks": sinks, "return_lse": True}),
        (operators.append_kv, (k, v, *pages, slots), {}),
        (operators.split_qkv, (qkv, 4, 2, None, None), {}),
        (operators.merge_states.stacked, (torch.stack([q, q]), torch.randn(2, 3, 4)), {}),
    ):
        torch.library.opcheck(operator, arguments, keywords, test_utils=("test_schema", "test_faketensor"))
    scales = {"k_scale": torch.rand(3, 2), "v_scale": 0.5}
    compiled = torch.compile(ours.paged_attention, fullgraph=True, backend="eager")
    assert compiled(q, *fp8, table, lens, **scales).equal(at.paged_attention(q, *fp8, table, lens, **scales))
