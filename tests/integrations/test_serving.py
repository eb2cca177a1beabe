"""The functions of docs/serving.md, against what FlashAttention and FlashInfer document, and the examples."""

import json
import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from runtime.examples import cli, shrink_grid, workload, workload_file

import attn_tune as at

pytestmark = pytest.mark.usefixtures("one_cpu_kernel_for_each_spec")
torch = pytest.importorskip("torch")
ROOT = Path(__file__).parents[2]
Q_LENS, KV_LENS, PAGE_SIZE = (3, 1, 7), (40, 16, 7), 16
FLASH_OPTIONS = [
    {"causal": True},
    {"window_size": (5, 0), "softcap": 2.0, "softmax_scale": 0.3},
    {"window_size": (4, 4)},
]


@pytest.fixture(scope="module")
def page():
    names = {}
    for code in re.findall(r"^```python\n(.*?)^```", (ROOT / "docs/serving.md").read_text(), re.DOTALL | re.MULTILINE):
        exec(code, names)
    return SimpleNamespace(**names)


def offsets(lengths):
    return torch.tensor([0, *lengths]).cumsum(0).int()


def sequences(q_lens, kv_lens=KV_LENS, kv_heads=2, dim=16):
    torch.manual_seed(0)
    sizes = (q_lens, 4), (kv_lens, kv_heads), (kv_lens, kv_heads)
    return [[torch.randn(length, heads, dim) for length in lengths] for lengths, heads in sizes]


def expected(qs, ks, vs, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0):
    """Query i sees the keys from i + kv_len - q_len - left to i + kv_len - q_len + right, both included."""
    left, right = window_size[0], 0 if causal else window_size[1]
    outs = []
    for q, k, v in zip(qs, ks, vs, strict=True):
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        scores = torch.einsum("ihd,jhd->hij", q, k) * (softmax_scale or q.shape[-1] ** -0.5)
        scores = softcap * torch.tanh(scores / softcap) if softcap else scores
        ahead = torch.arange(len(k)) - torch.arange(len(q))[:, None] - (len(k) - len(q))
        hidden = ((ahead < -left) & (left >= 0)) | ((ahead > right) & (right >= 0))
        outs.append(torch.einsum("hij,jhd->ihd", scores.masked_fill(hidden, -torch.inf).softmax(-1), v))
    return torch.cat(outs)


def paged(ks, vs, page_size=PAGE_SIZE):
    """Shuffled pages, [2, pages, page_size, kv_heads, dim], with NaN in all unused rows, and their table."""
    table = torch.randperm(len(ks) * 48 // page_size).view(len(ks), -1).int()
    cache = torch.full((2, table.numel(), page_size, *ks[0].shape[1:]), torch.nan)
    for pages, k, v in zip(table, ks, vs, strict=True):
        positions = torch.arange(len(k))
        cache[:, pages[positions // page_size], positions % page_size] = torch.stack([k, v])
    return cache, table


@pytest.mark.parametrize("options", FLASH_OPTIONS, ids=str)
def test_flash_attn_varlen_func(page, options):
    qs, ks, vs = sequences(Q_LENS)
    (cache, table), lengths = paged(ks, vs), (offsets(Q_LENS), offsets(KV_LENS), max(Q_LENS), max(KV_LENS))
    for k, v, paging in (torch.cat(ks), torch.cat(vs), {}), (*cache, {"block_table": table}):
        found = page.flash_attn_varlen_func(torch.cat(qs), k, v, *lengths, **paging, **options)
        torch.testing.assert_close(found, expected(qs, ks, vs, **options))


@pytest.mark.parametrize("new", [1, 3])
@pytest.mark.parametrize("paging", ["block_table", "cache_batch_idx"])
def test_flash_attn_with_kvcache(page, paging, new):
    qs, ks, vs = sequences([new] * 3, (40, 17, 3))
    cache, table = paged(*([x[:-new] for x in xs] for xs in (ks, vs)), PAGE_SIZE if paging == "block_table" else 48)
    k, v = (torch.stack([x[-new:] for x in xs]) for xs in (ks, vs))
    options = {"cache_seqlens": torch.tensor([40, 17, 3]).int() - new, paging: table.squeeze(1), "causal": True}
    found = page.flash_attn_with_kvcache(torch.stack(qs), *cache, k, v, **options)
    torch.testing.assert_close(found.flatten(0, 1), expected(qs, ks, vs, causal=True))


def test_a_lopsided_window_is_refused(page):
    with pytest.raises(ValueError, match="equally far"):
        page.flash_options(window_size=(5, 2))


def page_lists(table):
    counts = [-(-length // PAGE_SIZE) for length in KV_LENS]
    indices = torch.cat([row[:count] for row, count in zip(table, counts, strict=True)])
    return offsets(counts), indices, (torch.tensor(KV_LENS).int() - 1) % PAGE_SIZE + 1


@pytest.mark.parametrize(("q_lens", "kv_layout"), [((1, 1, 1), "NHD"), (Q_LENS, "HND")])
def test_flashinfer(page, q_lens, kv_layout):
    qs, ks, vs = sequences(q_lens)
    cache, table = paged(ks, vs)
    cache = cache.transpose(0, 1) if kv_layout == "NHD" else cache.permute(1, 0, 3, 2, 4)
    prefill = {"qo_indptr": offsets(q_lens), "causal": True} if max(q_lens) > 1 else {}
    options = {"kv_layout": kv_layout, "window_left": 5, "logits_soft_cap": 2.0, "sm_scale": 0.3}
    found = page.flashinfer_paged(torch.cat(qs), cache.contiguous(), *page_lists(table), **prefill, **options)
    torch.testing.assert_close(found, expected(qs, ks, vs, **FLASH_OPTIONS[1]))


@pytest.mark.gpu
def test_flashinfer_itself(page):
    flashinfer = pytest.importorskip("flashinfer")
    qs, ks, vs = sequences(Q_LENS, dim=128)
    cache, table = paged(ks, vs)
    q, cache = torch.cat(qs).half().cuda(), cache.transpose(0, 1).contiguous().nan_to_num().half().cuda()
    qo_indptr, *lists = (x.cuda() for x in (offsets(Q_LENS), *page_lists(table)))
    workspace = torch.zeros(2**27, dtype=torch.uint8, device="cuda")
    wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace, "NHD", backend="fa2")
    wrapper.plan(qo_indptr, *lists, 4, 2, 128, PAGE_SIZE, causal=True, window_left=5)
    found = page.flashinfer_paged(q, cache, *lists, qo_indptr, causal=True, window_left=5)
    torch.testing.assert_close(found, wrapper.run(q, cache), atol=3e-3, rtol=3e-3)


STORED = {
    "vLLM": ("[2, blocks, block_size, kv_heads, dim]", lambda: [torch.zeros(2, 9, 16, 2, 16)]),
    "vLLM, HND": ("[2, blocks, block_size, kv_heads, dim]", lambda: [torch.zeros(2, 9, 2, 16, 16).transpose(2, 3)]),
    "vLLM, by block": ("[blocks, 2, block_size, kv_heads, dim]", lambda: [torch.zeros(9, 2, 16, 2, 16)]),
    "SGLang": ("[slots, kv_heads, dim], twice", lambda: [*torch.zeros(2, 144, 2, 16), 16]),
    "SGLang, by token": ("[slots, kv_heads, dim], twice", lambda: [*torch.zeros(2, 144, 2, 16), 1]),
    "MLA": ("[blocks, block_size, 576]", lambda: [torch.zeros(9, 16, 576)]),
}


@pytest.mark.parametrize(("form", "allocate"), STORED.values(), ids=STORED)
def test_caches_are_used_in_place(page, form, allocate, monkeypatch):
    monkeypatch.setattr("attn_tune.runtime.libraries.PyTorch.contiguous", lambda *_: pytest.fail("it was copied"))
    k_pages, v_pages = page.CACHES[form](*(stored := allocate()))
    _, page_size, kv_heads, dim = k_pages.shape
    qs, ks, vs = sequences((1, 1, 1), kv_heads=kv_heads, dim=dim)
    vs = [k[..., :512] for k in ks] if dim == 576 else vs
    req_to_token = (torch.randperm(144 // page_size)[:, None] * page_size + torch.arange(page_size)).view(3, 48)
    slots = torch.cat([row[:length] for row, length in zip(req_to_token, KV_LENS, strict=True)])
    at.append_kv(torch.cat(ks), torch.cat(vs), k_pages, v_pages, slots)
    table = req_to_token[:, ::page_size] // page_size
    found = at.paged_attention(torch.cat(qs), k_pages, v_pages, table, torch.tensor(KV_LENS))
    torch.testing.assert_close(found, expected(qs, ks, vs))
    assert stored[0].count_nonzero() >= torch.cat(ks).numel()


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["continuous_batching", "pytorch_compile"])
def test_examples_with_cuda_graphs(name, capsys):
    runpy.run_path(str(ROOT / f"examples/{name}.py"), run_name="__main__")
    assert "on cuda" in capsys.readouterr().out


# Runs the engine and a model of transformers, and fails if anything is written, started or compiled on the way.
SEALED = """
import os, runpy, sys, torch, transformers
example, folder = sys.argv[1:]
config = transformers.AutoConfig.from_pretrained(folder)
transformers.AutoModelForCausalLM.from_config(config)  # its imports try out the folders for temporary files
sys.modules["sqlite3"] = sys.modules["tvm_ffi_orcjit"] = None
attempts = []

def watch(event, arguments):
    writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
    if writes or event in ("os.mkdir", "os.rename", "subprocess.Popen", "os.fork"):
        attempts.append((event, arguments))

sys.addaudithook(watch)
runpy.run_path(example, run_name="__main__")
import attn_tune.integrations.transformers
model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="attn_tune").eval()
tokens = torch.tensor([[0, 0, 5, 6, 7, 8], [3, 4, 5, 6, 7, 8]])
model.generate(tokens, attention_mask=tokens > 0, max_new_tokens=3, min_new_tokens=3)
assert not attempts and "tvm" not in sys.modules, attempts
"""


@pytest.mark.skipif(not shutil.which("cc"), reason="linking needs a C compiler")
def test_the_engine_and_transformers_run_from_a_bundle_and_write_nothing(tmp_path, monkeypatch):
    pytest.importorskip("transformers")
    shrink_grid(monkeypatch, (8,))
    config = {"model_type": "mistral", "vocab_size": 99, "hidden_size": 256, "intermediate_size": 8, "dtype": "float32"}
    config |= {"num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 2, "sliding_window": 4}
    (tmp_path / "config.json").write_text(json.dumps(config))
    engine = workload_file(tmp_path, workload((8, 128), causal=True, dtype="float32"))
    cli("export", "--target", "cpu", "--workloads", engine, "--model", tmp_path, "--layout", "dense", "-o", tmp_path)
    absent = {name: str(tmp_path / "absent") for name in ("ATTN_TUNE_DB", "ATTN_TUNE_CACHE", "PATH")}
    done = subprocess.run(
        [sys.executable, "-B", "-c", SEALED, ROOT / "examples/continuous_batching.py", tmp_path],
        env=os.environ | absent | {"ATTN_TUNE_BUNDLE": str(tmp_path), "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0 and "each got the tokens" in done.stdout, done.stderr
