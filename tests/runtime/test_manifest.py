"""Every later version must read the manifest of format 1, which an export wrote and nobody edits."""

import json
from pathlib import Path

import pytest
from runtime.examples import DECODE

from attn_tune.kernels.programs import Attention, MergeStates, Pages, Scatter
from attn_tune.runtime.bundle import Manifest

TEXT = Path(__file__).with_name("format_1.json").read_text()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_format_1_opens_whole(encoding):
    table, kernels, library, sha256 = Manifest.parse(TEXT.replace("\n", "\r\n").encode(encoding))
    written = json.loads(TEXT)
    assert (table.device.arch, table.device.units, table.fingerprint) == ("x86-64-v3", 2, written["fingerprint"])
    assert {"file": library, "sha256": sha256} == written["library"]

    default, winner = table.results
    assert (winner.name, winner.spec, winner.shape, default.time_us) == ("decode", DECODE.spec, DECODE.shape, None)
    assert all(x.to_json().items() <= row.items() for x, row in zip(table.results, written["table"], strict=True))

    programs = [Attention(result.spec, result.config) for result in table.results]
    programs += [MergeStates("float16", 64, 2, 0), Scatter("float16", 2, 64, 64, Pages("float16", "NHD", 16))]
    assert [kernels[program.key][0] for program in programs] == list(written["kernels"])
