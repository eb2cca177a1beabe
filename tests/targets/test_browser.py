"""An exported WebGPU bundle, served to Chromium and to attn_tune.load."""

import base64
import json
from pathlib import Path

import numpy as np
import pytest
from chromium import SECONDS, page
from runtime.examples import cli, run, shrink_grid, workload, workload_file

import attn_tune as at
from attn_tune.export.contents import bundle_programs
from attn_tune.problem.checker import Checker
from attn_tune.problem.inputs import make_inputs
from attn_tune.targets import open_target

pytestmark = pytest.mark.needs("webgpu")
# More tensors than a browser has bindings.
OPTIONS = {
    "causal": True,
    "head_dim": 16,
    "window": 200,
    "sink_tokens": 3,
    "alibi_slopes": True,
    "rope": {"base": 500.0},
}
PREFILL, DECODE = workload((9, 40), (3, 500), name="prefill", **OPTIONS), workload((1, 700), (1, 0), **OPTIONS)
CALLS = {"prefill": make_inputs(PREFILL), "decode": make_inputs(DECODE)}
NEW = np.random.default_rng(0).standard_normal((2, 2, 2, 16)).astype(np.float16)
LSES = np.log([1, 3], dtype=np.float32)[:, None, None].repeat(2, 1).repeat(2, 2)


def job(method, positional, results=(), **options):
    """`positional` and `options` name the arrays."""
    buffers = {}

    def described(name, value):
        if not isinstance(value, np.ndarray):
            return value
        buffers[name] = base64.b64encode(b"\xff" * 16 + value.tobytes()).decode()
        return {"buffer": name, "dtype": value.dtype.name, "shape": value.shape, "offset": 16 // value.itemsize}

    arguments = {
        "positional": [described(*item) for item in positional.items()],
        "options": {name: described(name, value) for name, value in options.items()},
    }
    return {"method": method, "buffers": buffers, "results": results} | arguments


def attention_job(call, **changes):
    values = call.arrays | call.options | {"out": np.full_like(call.q, np.nan), "rope": OPTIONS["rope"]}
    values |= {"lse": np.full(call.q.shape[:-1], np.nan, np.float32)} | changes
    positional = {name: values.pop(name) for name in ("q", "k", "v", "page_table", "kv_lens", "out")}
    return job("pagedAttention", positional, ("out", "lse"), **values)


def jobs():
    call, pages = CALLS["decode"], np.zeros((2, 16, 2, 16), np.float16)
    attention = {name: attention_job(call) for name, call in CALLS.items()}
    slots, merged = np.array([17, -1], np.int32), {"out": NEW[0] * 0, "lse": LSES[0] * 0}
    others = {
        "append": job(
            "appendKv", {"k": NEW[0], "v": NEW[1], "k_pages": pages, "v_pages": pages, "slots": slots}, ["v_pages"]
        ),
        "merge": job("mergeStates", {"outs": NEW, "lses": LSES} | merged, ["out"]),
        "other-spec": attention_job(call, softcap=5.0),
        "misspelt": attention_job(call, windw=5),
        "short-lengths": attention_job(call, kv_offsets=np.zeros(1, np.int32)),
    }
    return {"best": attention, "least": attention | others}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    with pytest.MonkeyPatch.context() as patch:
        shrink_grid(patch, (64,))
        patch.setattr("attn_tune.export.writing.bundle_programs", without_splits)
        patch.setattr("attn_tune.export.contents._variants", lambda spec, _: [spec, spec.with_one_query_each()])
        cli("export", "--target", "webgpu", "--workloads", workload_file(folder, PREFILL), "-o", folder / "bundle")
    return folder


def without_splits(results, splits):
    return [program for program in bundle_programs(results) if not getattr(program, "q_heads", 0)]


@pytest.fixture(scope="module")
def report(site):
    (site / "jobs.json").write_text(json.dumps(jobs()))
    with page(site, Path(__file__).with_name("browser.js")) as (posted, _):
        found = posted.get(timeout=SECONDS)
    assert "error" not in found, found["error"]
    return found


def array(result, name, like):
    assert "error" not in result, result["error"]
    data = base64.b64decode(result[name])
    assert data[:16] == b"\xff" * 16
    return np.frombuffer(data[16:], like.dtype).reshape(like.shape)


def test_a_bundle_in_a_browser_and_in_python(site, report):
    """One test, since each of xdist's workers would export and start a browser of its own."""
    assert not report["least"]["subgroups"]
    assert report["best"]["subgroups"] == (open_target("webgpu").device.lanes == 4)
    for results in report.values():
        for name, call in CALLS.items():
            lse = np.empty(call.q.shape[:-1], np.float32)
            Checker(call).check(array(results[name], "out", call.q), array(results[name], "lse", lse))

    results, pages = report["least"], np.zeros((2, 16, 2, 16), np.float16)
    pages[1, 1] = NEW[1, 0]
    np.testing.assert_array_equal(array(results["append"], "v_pages", pages), pages)
    np.testing.assert_allclose(array(results["merge"], "out", NEW[0]), NEW[0] / 4 + NEW[1] * 0.75, atol=2e-3)
    assert "has no kernel for" in results["other-spec"]["error"]
    assert "windw is no option" in results["misspelt"]["error"]
    assert "kv_offsets must be int32 or int64 of shape [batch]" in results["short-lengths"]["error"]

    call = CALLS["decode"]
    Checker(call).check(*run(at.load(site / "bundle"), call, target="webgpu", return_lse=True))
