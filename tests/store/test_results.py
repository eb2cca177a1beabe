import json
from dataclasses import replace
from importlib import resources

import pytest
from runtime.examples import DECODE, GPU, default

from attn_tune.errors import InputError
from attn_tune.kernels.families import is_legal
from attn_tune.store import results
from attn_tune.store.results import Result, parse_results, results_document

RESULT = Result(
    "decode", DECODE.spec, DECODE.shape, default(DECODE, GPU), 2.5, "abc", "the shipped results", default_us=3.0
)
DOCUMENT = json.loads(json.dumps(results_document(GPU, [RESULT])))


def test_results_survive_json():
    assert parse_results(DOCUMENT, RESULT.origin) == (GPU, [RESULT])


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"format": 2}, "newer"),
        ({"table": [{}]}, "lacks"),
        ({"table": 3}, "malformed"),
        ({"device": DOCUMENT["device"] | {"arch": "sm_80 --pre-include=x"}}, "not a device"),
        ({"device": DOCUMENT["device"] | {"units": "many"}}, "units"),
        ({"table": [DOCUMENT["table"][0] | {"knobs": {"keys": "16"}}]}, "keys"),
    ],
)
def test_a_malformed_document_is_refused(changes, cause):
    with pytest.raises(InputError, match=cause):
        parse_results(DOCUMENT | changes, "a test")


def test_shipped_results_are_of_one_device_only(tmp_path, monkeypatch):
    (tmp_path / "gpu.json").write_text(json.dumps(DOCUMENT))
    monkeypatch.setattr(resources, "files", lambda _: tmp_path)
    assert results.shipped_results.__wrapped__(GPU) == [RESULT]
    assert results.shipped_results.__wrapped__(replace(GPU, units=14)) == []


def test_all_that_is_shipped_is_still_legal():
    for file in resources.files("attn_tune.db").iterdir():
        if file.name.endswith(".json"):
            device, table = parse_results(json.loads(file.read_bytes()), file.name)
            assert [result.name for result in table if not is_legal(result.spec, device, result.config)] == []
