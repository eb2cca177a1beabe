import hashlib
import json
import shlex
import shutil

import numpy as np
import pytest
from runtime.examples import (
    CPU,
    DECODE,
    DENSE,
    cli,
    default,
    inputs,
    plant,
    python,
    run,
    shrink_grid,
    workload,
    workload_file,
)

import attn_tune as at
from attn_tune.problem.checker import Checker
from attn_tune.store.results import parse_results
from attn_tune.targets.llvm.device import CpuTarget


def edit_manifest(bundle, change):
    manifest = json.loads((bundle / "manifest.json").read_text())
    change(manifest)
    (bundle / "manifest.json").write_text(json.dumps(manifest))


def library_of(bundle):
    (library,) = bundle.glob("*.so")
    return library


@pytest.mark.parametrize("how", ["load", "variable"])
def test_another_process_serves_every_length_with_no_database_and_no_compiler(bundle, tmp_path, how):
    code = """
        sys.modules["sqlite3"] = None
        import attn_tune as at
        from attn_tune.problem.checker import Checker
        from attn_tune.problem.inputs import make_inputs
        from attn_tune.problem.workload import Workload
        calls = at.load(sys.argv[1]) if sys.argv[1:] else at
        for count, q_len, kv_len in (1, 1, 1), (1, 1, 9000), (70, 1, 20), (3, 2, 50), (1, 13, 13), (1, 300, 700):
            batch = [{"count": count, "q_len": q_len, "kv_len": kv_len}]
            case = Workload.from_json(dict(q_heads=4, kv_heads=2, head_dim=64, causal=True, batch=batch))
            call = make_inputs(case)
            given = map(call.arrays.get, ["q", "k", "v", "page_table", "kv_lens", "q_indptr"])
            Checker(call).check(calls.paged_attention(*given, causal=True))
        print("tvm" in sys.modules)
    """
    empty = {"PATH": "", "ATTN_TUNE_CACHE": tmp_path / "cache", "ATTN_TUNE_DB": library_of(bundle)}
    printed = python(code, bundle, **empty) if how == "load" else python(code, ATTN_TUNE_BUNDLE=bundle, **empty)
    assert printed.strip() == "False" and not (tmp_path / "cache").exists()


def test_it_chooses_the_winners(bundle):
    calls = at.load(bundle)
    exact, nearest = (calls.lookup(case, "cpu") for case in (DECODE, workload((60, 900), causal=True)))
    assert (exact.kind, exact.knobs["partition_keys"], exact.time_us) == ("exact", 11, 10.0)
    assert (nearest.kind, nearest.knobs["partition_keys"]) == ("nearest", 22) and "of prefill" in nearest.reason


def test_it_appends_and_merges(bundle):
    calls, new, pages = at.load(bundle), inputs(DENSE).arrays["k"][0, :1], np.zeros((2, 1, 16, 2, 64), np.float16)
    calls.append_kv(new, new, *pages, np.array([5]))
    assert np.array_equal(pages[:, 0, 5], [new[0], new[0]])
    out, lse = run(calls, inputs(DECODE), return_lse=True)
    merged, doubled = calls.merge_states([out, out], [lse, lse])
    Checker(inputs(DECODE)).check(merged, doubled - np.log(2))


@pytest.mark.skipif(not shutil.which("cc"), reason="linking needs a C compiler")
def test_it_holds_every_launch_of_a_call(tmp_path, monkeypatch):
    shrink_grid(monkeypatch)
    shared = workload((1, 300), (1, 41), name="shared", shared_prefix=32)
    invariant = workload((1, 300), (40, 60), name="invariant", causal=True, batch_invariant=True)
    cli("export", "--target", "cpu", "--workloads", workload_file(tmp_path, shared, invariant), "-o", tmp_path)
    for case in shared, invariant:
        Checker(inputs(case)).check(run(at.load(tmp_path), inputs(case)))


def test_a_spec_that_it_lacks_is_named_with_those_that_it_has(bundle):
    with pytest.raises(at.InputError, match=r"(?s)no kernel for .*layout=dense.*It has:.*layout=paged"):
        run(at.load(bundle), inputs(DENSE))


QKV, BIAS = (np.random.default_rng(0).standard_normal(shape).astype(np.float16) for shape in ((3, 512), 512))


def split(calls, qkv, appends, **options):
    pages = np.zeros((2, 1, 16, 2, 64), np.float16)
    cache = {"k_pages": pages[0], "v_pages": pages[1], "slots": np.array([5, -1, 2])} if appends else {}
    return [*calls.split_qkv(qkv, 4, 2, **cache, **options), pages]


@pytest.mark.parametrize("appends", [False, True])
@pytest.mark.parametrize("options", [{}, {"rope": at.Rope(500.0)}, {"rope": at.Rope(), "bias": BIAS}])
def test_it_splits(bundle, appends, options):
    np.testing.assert_equal(*(split(calls, QKV, appends, **options) for calls in (at.load(bundle), at.Dispatcher())))


def test_a_split_that_it_lacks_names_the_flag_that_adds_it(bundle, exported):
    rope = at.Rope(rotary_dim=32, interleaved=True).sections([8, 8])
    options = {"qkv": QKV.reshape(3, 8, 64), "appends": True, "rope": rope, "logn_length": 2}
    options["positions"] = np.arange(6).reshape(2, 3)
    with pytest.raises(at.InputError, match="no kernel") as caught:
        split(at.load(bundle), **options)
    flag = shlex.split(str(caught.value).partition(" add ")[2])
    cli("export", "--db", exported.parent / "results.db", "-o", bundle, *flag)
    np.testing.assert_equal(split(at.load(bundle), **options), split(at.Dispatcher(), **options))


@pytest.mark.parametrize(
    ("form", "cause"),
    [
        ("{", "--split-qkv"),
        ("[]", "must be an object"),
        ('{"rotary": 8}', "did you mean 'rotary_dim'"),
        ('{"rotary_dim": 7}', "even"),
        ('{"rotary_dim": 8, "same_axis": 3}', "divide"),
        ('{"bias": "yes"}', "true or false"),
    ],
)
def test_a_bad_form_of_split_is_named(tmp_path, form, cause):
    plant(DECODE, default(DECODE))
    assert cause in cli("export", "-o", tmp_path, "--split-qkv", form, status=2).stderr


def test_the_manifest_gives_each_rows_kernel(bundle):
    manifest = json.loads((bundle / "manifest.json").read_text())
    assert manifest["table"]
    for row in manifest["table"]:
        program = manifest["kernels"][row["kernel"]]["program"]
        assert program["spec"] == row["spec"] and program["knobs"].items() <= row["knobs"].items()


def not_a_library(bundle):
    library_of(bundle).write_bytes(b"junk")
    edit_manifest(bundle, lambda manifest: manifest["library"].update(sha256=hashlib.sha256(b"junk").hexdigest()))


@pytest.mark.skipif(CPU.arch not in ("x86-64-v3", "x86-64-v4"), reason="needs a processor with AVX2")
def test_a_processor_that_lacks_the_instructions_refuses_the_bundle(exported, monkeypatch):
    monkeypatch.setattr("attn_tune.targets.llvm.device.__cpu_features__", {"SSE2": True})
    monkeypatch.setattr("attn_tune.runtime.bundle.open_target", lambda name: CpuTarget())
    with pytest.raises(at.AttnTuneError, match=rf"\({CPU.arch}\), and does not run on .*\(x86-64\)"):
        at.load(exported)


def other_arguments(manifest):
    for kernel in manifest["kernels"].values():
        kernel["arguments"].pop()


DAMAGE = {
    "cannot read": lambda bundle: (bundle / "manifest.json").unlink(),
    "manifest.json: ": lambda bundle: (bundle / "manifest.json").write_text('{"format": 1, "dev'),
    "malformed": lambda bundle: (bundle / "manifest.json").write_text("[]"),
    "lacks 'kernels'": lambda bundle: edit_manifest(bundle, lambda manifest: manifest.pop("kernels")),
    "newer": lambda bundle: edit_manifest(bundle, lambda manifest: manifest.update(format=9)),
    "does not run on": lambda bundle: edit_manifest(bundle, lambda manifest: manifest["device"].update(arch="z16")),
    "unknown target": lambda bundle: edit_manifest(bundle, lambda manifest: manifest["device"].update(target="tpu")),
    "export it again": lambda bundle: edit_manifest(bundle, other_arguments),
    "missing": lambda bundle: library_of(bundle).unlink(),
    "damaged": lambda bundle: library_of(bundle).write_bytes(library_of(bundle).read_bytes()[:-1]),
    "does not load": not_a_library,
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_damaged_bundle_is_refused(bundle, cause):
    DAMAGE[cause](bundle)
    with pytest.raises(at.InputError) as caught:
        run(at.load(bundle), inputs(DECODE))
    assert cause in str(caught.value).replace(str(bundle), "")


def test_a_new_export_replaces_the_library_and_nothing_else(bundle, exported):
    library_of(bundle).rename(bundle / "kernels-old.so")
    edit_manifest(bundle, lambda manifest: manifest["library"].update(file="kernels-old.so"))
    (bundle / "notes.txt").touch()
    result = cli("export", "--db", exported.parent / "results.db", "-o", bundle, "--json")
    assert {*json.loads(result.stdout)["files"], str(bundle / "notes.txt")} == set(map(str, bundle.iterdir()))
    Checker(inputs(DECODE)).check(run(at.load(bundle), inputs(DECODE)))


def test_another_programs_manifest_is_not_overwritten(exported, tmp_path):
    (tmp_path / "manifest.json").write_text('{"name": "a web app"}')
    result = cli("export", "--db", exported.parent / "results.db", "-o", tmp_path, status=2)
    assert "not a bundle's manifest" in result.stderr and "web app" in (tmp_path / "manifest.json").read_text()


@pytest.mark.parametrize("variables", [{"PATH": "", "CC": ""}, {"CC": "absent-cc -O2"}])
def test_a_missing_c_compiler_is_named(tmp_path, monkeypatch, variables):
    plant(DECODE, default(DECODE))
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    message = cli("export", "-o", tmp_path / "out", status=2).stderr
    assert "C compiler" in message and (variables["CC"] or "gcc") in message and not (tmp_path / "out").exists()


def test_a_failing_linker_is_a_failed_job(exported, tmp_path, monkeypatch):
    monkeypatch.setenv("CC", "false")
    assert "could not link" in cli("export", "--db", exported.parent / "results.db", "-o", tmp_path, status=1).stderr


def test_json_is_the_table_alone_and_needs_no_tools_or_winners(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    file, folder = workload_file(tmp_path, DENSE), tmp_path / "out"
    cli("export", "--target", "cpu", "--workloads", file, "--format", "json", "-o", folder)
    assert [path.name for path in folder.iterdir()] == ["table.json"]
    _, results = parse_results(json.loads((folder / "table.json").read_text()), "a test")
    assert DENSE.spec in {result.spec for result in results} and all(result.time_us is None for result in results)


def test_source_is_a_file_for_each_kernel(exported, tmp_path):
    cli("export", "--db", exported.parent / "results.db", "--format", "source", "-o", tmp_path)
    symbols = json.loads((tmp_path / "table.json").read_text())["kernels"]
    assert {path.stem for path in tmp_path.glob("*.ll")} == set(symbols) != set()
    assert all(f"@__tvm_ffi_{symbol}" in (tmp_path / f"{symbol}.ll").read_text() for symbol in symbols)
