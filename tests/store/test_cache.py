import pytest
from runtime.examples import CPU, DECODE, default

from attn_tune.kernels.programs import Attention
from attn_tune.runtime import sources
from attn_tune.store.cache import KernelCache
from attn_tune.targets.binary import Binary
from attn_tune.targets.compiling import symbol_of

PROGRAM = Attention(DECODE.spec, default(DECODE))


@pytest.fixture
def binary(monkeypatch, tmp_path):
    monkeypatch.setenv("ATTN_TUNE_CACHE", str(tmp_path / "cache"))
    return Binary(symbol_of(PROGRAM, CPU), bytes(range(256)), b"device", "söurce")


def test_an_entry_comes_back(binary):
    assert KernelCache().get(binary.symbol) is None
    KernelCache().put(binary)
    assert KernelCache().get(binary.symbol) == binary


def test_no_damage_gives_other_code(binary, tmp_path):
    KernelCache().put(binary)
    (entry,) = (tmp_path / "cache" / "kernels").iterdir()
    whole = entry.read_bytes()
    for at in range(len(whole)):
        for damaged in (whole[:at], whole[:at] + bytes([whole[at] ^ 0x8C]) + whole[at + 1 :]):
            entry.write_bytes(damaged)
            assert KernelCache().get(binary.symbol) in (None, binary)


def test_a_damaged_entry_is_compiled_again_once(binary, tmp_path, monkeypatch):
    compiled = []
    monkeypatch.setattr(sources, "compile_program", lambda *_: compiled.append(1) or binary)
    sources.binary_of(PROGRAM, CPU)
    (entry,) = (tmp_path / "cache" / "kernels").iterdir()
    entry.write_bytes(b"junk")
    assert sources.binary_of(PROGRAM, CPU) == sources.binary_of(PROGRAM, CPU) == binary
    assert len(compiled) == 2


def test_a_cache_that_cannot_be_written_warns_once(binary, tmp_path, caplog):
    (tmp_path / "cache").write_text("a file where the folder should be")
    for _ in range(2):
        KernelCache().put(binary)
    assert KernelCache().get(binary.symbol) is None
    assert len(caplog.messages) == 1 and "cannot keep kernels" in caplog.text
