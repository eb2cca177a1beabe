"""The calls that are compiled into a library, against the Python calls."""

import importlib
import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from export.c_calls import CLibrary, fields_of
from runtime.examples import CPU, DECODE, cli, default, inputs, plant, shrink_grid, workload

import attn_tune as at
from attn_tune.export.compiled_table import FLOATS, TENSORS
from attn_tune.measure.cases import edge_cases
from attn_tune.problem.checker import Checker
from attn_tune.problem.inputs import make_inputs
from attn_tune.runtime.options import ARRAY_NAMES, rope_constants
from attn_tune.targets import open_target

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="linking needs a C compiler")
ROOT = Path(__file__).parents[2]
FULL = {"causal": True, "window": 20, "sink_tokens": 2, "sinks": True, "softcap": 3.0, "alibi_slopes": True}
FULL |= {"mask": "tree", "rope": {"factor": 1.1}, "kv_dtype": "float8_e4m3fn", "kv_layout": "HND", "page_list": "csr"}
LAYOUTS = {"paged": {}, "csr": FULL, "ragged": {"layout": "ragged"}, "dense": {"layout": "dense"}}


def c_arguments(call):
    """And `out` and `lse`, full of NaN."""
    given = {ARRAY_NAMES.get(name, name): np.copy(array) for name, array in call.arrays.items()} | call.options
    q, given["heads_first"] = given["q"], given.pop("kv_layout", None) == "HND"
    if np.shares_memory(call.arrays["k"], call.arrays["v"]):
        given["v"] = given["k"][..., : given["v"].shape[-1]]
    if rope := given.pop("rope", None):
        turns = rope_constants(rope, q.shape[-1], cpu := open_target("cpu"))["rope_turns"]
        given |= {"rope_turns": cpu.download(turns), "rope_factor": rope.factor, "rope_interleaved": rope.interleaved}
    out = np.full((*q.shape[:-1], given["v"].shape[-1]), np.nan, q.dtype)
    return given | {"out": out, "lse": np.full(q.shape[:-1], np.nan, np.float32)}


def random_workload(rng, fields):
    batch, longest = int(2 ** rng.uniform(0, 4)), 2 ** rng.uniform(0, 7)
    q_lens = rng.integers(1, longest + 1, 1 if fields.get("layout") == "dense" or rng.random() < 0.5 else batch)
    lengths = zip(np.resize(q_lens, batch).tolist(), (2 ** rng.uniform(0, 8, batch)).astype(int).tolist(), strict=True)
    return workload(*((q_len, q_len + more) for q_len, more in lengths), **fields)


@pytest.fixture(scope="module")
def tuned(session_folders, tmp_path_factory):
    """A bundle and its database, in which winners of all layouts and many shapes each have a mark of their own."""
    folder, rng = tmp_path_factory.mktemp("tuned"), np.random.default_rng(0)
    for mark, fields in enumerate([*LAYOUTS.values()] * 6, 1):
        case = random_workload(rng, fields)
        plant(case, default(DECODE, partition_keys=mark), db=folder / "results.db")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("attn_tune.export.contents._splits", lambda *_: [])
        shrink_grid(patch)
        cli("export", "--db", folder / "results.db", "-o", folder)
    return folder


@pytest.mark.parametrize("fields", LAYOUTS.values(), ids=LAYOUTS)
def test_it_chooses_as_python_does_and_is_right(tuned, fields, monkeypatch):
    library, python, rng, chosen = CLibrary(tuned), at.load(tuned), np.random.default_rng(1), []
    serve = python._source.serve
    monkeypatch.setattr(python._source, "serve", lambda *problem: chosen.append(serve(*problem)) or chosen[-1])
    for turn in range(25):
        call = make_inputs(random_workload(rng, fields))
        hints = {name: int(rng.integers(1, 99)) for name in ("max_q_len", "max_kv_len") if rng.random() < 0.3}
        python.reload()
        expected = python.attend(call.layout, call.arrays, call.options | hints)
        library.attention(**(given := c_arguments(call) | hints))
        assert library.lookup(**given) == str(chosen[-1])
        assert np.array_equal(given["out"], expected)
        if turn < 2:
            Checker(call).check(given["out"], given["lse"])
    assert len(set(chosen)) > 3


def test_a_spec_that_it_lacks_is_named_as_python_names_it(exported):
    library = CLibrary(exported)
    cases = [x for x in edge_cases() if not (x.shared_prefix or x.spec.batch_invariant) and x.kv_lens.sum() < 5000]
    cases = [x for x in cases if replace(x.spec, decode=False) != replace(DECODE.spec, decode=False)]
    assert len(cases) > 20
    for case in cases:
        with pytest.raises(ValueError, match="It has:") as caught:
            library.attention(**c_arguments(make_inputs(case)))
        assert f"no kernel of attention for {case.spec};" in str(caught.value) and str(DECODE.spec) in str(caught.value)


BAD = {
    "q is missing": {"q": None},
    "k has 2 axes": {"k": np.zeros((3, 64), np.float16)},
    "kv_lens is missing": {"kv_lens": None},
    "dtype=unknown": {"q": np.zeros((2, 4, 64))},
    "out must be float16 of shape": {"out": np.zeros((2, 4, 32), np.float16)},
    "kv_starts was given": {"kv_starts": np.zeros(2, np.int32)},
    "k_scale was given": {"k_scale": 2.0},
    "scale is nan": {"scale": np.nan},
    "outside its array": {"kv_lens": np.array([10**6, 1])},
    "scratch is missing": {"scratch": None},
    "scratch must start": {"scratch": 4},
}


@pytest.mark.parametrize("cause", BAD)
def test_a_bad_call_is_named_and_the_next_one_is_right(exported, cause):
    library, given = CLibrary(exported), c_arguments(inputs(DECODE))
    with pytest.raises(ValueError, match=cause):
        library.attention(**given | BAD[cause])
    library.attention(**given)
    Checker(inputs(DECODE)).check(given["out"], given["lse"])


def test_it_appends(tuned):
    new, slots = np.random.default_rng(0).standard_normal((2, 3, 2, 64)).astype(np.float16), np.array([17, -1, 3])
    found, expected = np.zeros((2, 2, 2, 2, 16, 64), "float8_e4m3fn")
    given = {"k": new[0], "v": new[1], "k_pages": found[0], "v_pages": found[1], "slots": slots, "k_scale": 0.5}
    CLibrary(tuned).append_kv(**given, heads_first=True)
    at.load(tuned).append_kv(*new, *expected, slots, "HND", k_scale=0.5)
    assert expected.any() and np.array_equal(found, expected)
    with pytest.raises(ValueError, match="no kernel of append_kv for kv_heads=16"):
        CLibrary(tuned).append_kv(**given)


def test_every_tensor_and_float_of_the_header_is_checked(exported):
    fields = fields_of((exported / "attn_tune.h").read_text())
    for kind, names in ("DLTensor", TENSORS), ("float", FLOATS):
        assert [name for name in fields if fields[name] == kind] == names.split()


def test_another_device_is_refused(exported, tmp_path, monkeypatch):
    with pytest.raises(ValueError, match=r"built for .*, and does not run on a device of DLPack type 2"):
        CLibrary(exported, gpu=0)
    if CPU.arch.startswith("x86-64"):  # no processor has both
        monkeypatch.setattr("attn_tune.export.linking.X86_LEVELS", {CPU.arch: (("XOP", "AVX512F"), CPU.lanes)})
        cli("export", "--db", exported.parent / "results.db", "-o", tmp_path)
        with pytest.raises(ValueError, match="lacks instructions"):
            CLibrary(tmp_path)


@pytest.mark.skipif(not shutil.which("cmake"), reason="the example is built with CMake")
@pytest.mark.parametrize("target", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_cpp_example_builds_and_checks_its_own_result(target, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    monkeypatch.setattr("attn_tune.export.contents._splits", lambda *_: [])
    shrink_grid(monkeypatch, (1,) if target == "cpu" else (1, 1024))
    cases = ["--case=3x1on100", "--case=2x5on33", *["--case=1x2048on2048"] * (target == "cuda")]
    main = importlib.import_module("without_python").main
    result = CliRunner().invoke(main, ["--target", target, "--json", "--turns=1", *cases], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    assert all(row["cpp_us"] > 0 and row["python_us"] > 0 for row in json.loads(result.stdout)["rows"])
