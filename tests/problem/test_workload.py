import codecs
import json
from pathlib import Path

import numpy as np
import pytest
from problem.shorthand import entry, workload

from attn_tune.errors import InputError
from attn_tune.problem.files import MAX_FILE_BYTES
from attn_tune.problem.workload import DEFAULTS, MAX_WORKLOADS, Shape, Workload, read_workloads

BENCHMARKS = Path(__file__).parents[2] / "benchmarks" / "workloads.json"
ONE = entry((2, 1, 40), name="naïve")
OPTIONS = [
    {"v_dim": 16},
    {"v_dim": 16, "v_in_k": True},
    {"dtype": "bfloat16"},
    {"kv_dtype": "float8_e4m3fn"},
    {"layout": "ragged"},
    {"layout": "dense"},
    {"kv_layout": "HND"},
    {"page_size": 1},
    {"page_list": "csr"},
    {"causal": True},
    {"scale": 0.5},
    {"scale": 0.0},
    {"window": 8},
    {"window": 9},
    {"window": 8, "sink_tokens": 2},
    {"sinks": True},
    {"batch_invariant": True},
    {"shared_prefix": 32},
    {"softcap": 30.0},
    {"alibi_slopes": True},
    {"mask": "boolean"},
    {"mask": "tree"},
    {"mask": "additive"},
    {"rope": {}},
    {"rope": {"base": 500.0, "rotary_dim": 16, "interleaved": True}},
    {"rope": {"frequencies": [1.0, 0.1], "factor": 1.2}},
]


@pytest.fixture
def read(tmp_path):
    def write_and_read(content):
        path = tmp_path / "mine.json"
        path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
        return read_workloads(path)

    return write_and_read


def test_benchmark_rows_survive_a_round_trip(read):
    rows = read_workloads(BENCHMARKS)
    assert [row.name for row in rows] == [row["name"] for row in json.loads(BENCHMARKS.read_text())]
    assert read([row.to_json() for row in rows]) == rows


def test_every_option_survives_a_round_trip_and_changes_the_key(read):
    assert {key for options in OPTIONS for key in options} == set(DEFAULTS) - {"name", "weight"}
    rows = [workload((2, 3, 40), name=f"row{number}", **options) for number, options in enumerate([{}, *OPTIONS])]
    assert read([row.to_json() for row in rows]) == rows
    assert len({row.key for row in rows}) == len(rows)


def test_key_ignores_the_name_but_not_the_lengths():
    assert workload((1, 1, 9), name="a").key == workload((1, 1, 9), name="b").key != workload((1, 1, 10)).key


def test_values_of_options_share_a_spec():
    one = workload((1, 1, 9), scale=0.1, window=4, softcap=30)
    assert one.spec == workload((7, 1, 900), scale=0.2, window=64, softcap=50).spec != workload((1, 1, 9)).spec


def test_only_paged_decode_is_always_causal():
    assert workload((2, 1, 9)).spec.causal
    assert not workload((2, 1, 9), (1, 2, 9)).spec.causal


@pytest.mark.parametrize(
    ("options", "capacity"),
    [({}, 112), ({"page_list": "csr"}, 48), ({"layout": "ragged"}, 40), ({"window": 24}, 24)],
)
def test_shape_is_what_the_host_sees(options, capacity):
    assert workload((3, 1, 20), (1, 5, 100), **options).shape == Shape(4, 8, capacity, None)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_file_saved_on_windows(read, encoding):
    text = json.dumps([ONE], indent=2, ensure_ascii=False).replace("\n", "\r\n")
    assert read(text.encode(encoding)) == [Workload.from_json(ONE)]


def test_numbers_and_nulls_as_other_programs_write_them(read):
    clean = entry((2, 1, 100_000), rope={"base": 500000.0})
    text = json.dumps([dict.fromkeys(DEFAULTS) | clean | {"head_dim": float(clean["head_dim"])}])
    (saved,) = read(text.replace("100000", "1e5").replace("500000.0", "500000").encode())
    assert saved.key == Workload.from_json(clean).key


def test_numpy_integers_give_the_same_key():
    numbers = {key: np.int64(value) for key, value in ONE.items() if isinstance(value, int)}
    assert Workload.from_json(ONE | numbers).key == Workload.from_json(ONE).key


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "line 1"),
        (codecs.BOM_UTF8, "line 1"),
        (b'[\r\n{"q_heads": 1,}\r\n]', "line 2"),
        (b'["caf\xe9"]', "decode"),
        (b"[" * 100_000, "nested too deeply"),
        (b" " * (MAX_FILE_BYTES + 1), "larger than 16,777,216 bytes"),
        (b'[{"window": 8, "window": 9}]', "'window' is given twice, as 8 and as 9"),
        ([], "1 to 10,000 workloads"),
        (ONE, "in square brackets"),
        ([ONE] * (MAX_WORKLOADS + 1), "1 to 10,000 workloads"),
        ([ONE, 3], "workload 2: a workload must be an object"),
        ([{"q_heads": 1}], "workload 1: a workload lacks 'kv_heads'"),
        ([ONE, ONE], "2 workloads are named 'naïve'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_file_is_named(read, content, message):
    with pytest.raises(InputError, match=f"mine.json: .*{message}"):
        read(content)


def test_missing_file_and_folder(tmp_path):
    for path in (tmp_path / "absent.json", tmp_path):
        with pytest.raises(InputError, match=f"cannot read .*{path.name}"):
            read_workloads(path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"windw": 4}, "did you mean 'window'"),
        ({"mask": "trees"}, "did you mean 'tree'"),
        ({"kv_layout": "nhd"}, "did you mean 'NHD'"),
        ({"window": 1.5}, "window is 1.5"),
        ({"rope": {"bsae": 1}}, "did you mean 'base'"),
        ({"rope": {"frequencies": [[1], [2, 3]]}}, "frequenc"),
        ({"batch": [{"q_len": 1, "kvlen": 2}]}, "did you mean 'kv_len'"),
        ({"batch": []}, "batch is"),
        ({"batch": [{"q_len": 1}]}, "lacks 'kv_len'"),
        ({"batch": [{"q_len": -1, "kv_len": 2}]}, "q_len is -1"),
        ({"batch": [{"q_len": 1, "kv_len": 2**26 + 1}]}, "kv_len is 67108865"),
        ({"batch": [{"count": 0, "q_len": 1, "kv_len": 2}]}, "count is 0"),
        ({"batch": [{"count": 2**20, "q_len": 1, "kv_len": 2}] * 2}, "number of sequences is 2097152"),
        (entry((1, 1, 9), (1, 2, 9), layout="dense"), "one q_len"),
        ({"window": 0}, "window is 0"),
        ({"scale": float("nan")}, "scale is nan"),
        ({"scale": 10**400}, "scale is 1000"),
        ({"softcap": 0}, "softcap is 0"),
        ({"causal": "false"}, "causal is 'false'"),
        ({"head_dim": "128"}, "head_dim is '128'"),
        ({"name": 7}, "name is 7"),
    ],
)
def test_bad_value_is_named(change, message):
    with pytest.raises(InputError, match=message):
        Workload.from_json(ONE | change)
