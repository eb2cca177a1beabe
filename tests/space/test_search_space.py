from dataclasses import replace

import pytest
from runtime.examples import CPU, GPU

from attn_tune.errors import InputError
from attn_tune.kernels.families import FAMILIES
from attn_tune.space.config import Config
from attn_tune.space.search_space import read_spaces

SHIPPED = {name: family.space() for name, family in FAMILIES.items()}
CPU_KNOBS = 'family = "cpu"\n[knobs]\n'


def test_a_file_replaces_only_the_knobs_that_it_names(tmp_path):
    (path := tmp_path / "own.toml").write_text(CPU_KNOBS + "keys = [64, 32, 64]\nrows = 8", "utf-8-sig")
    spaces = read_spaces(path, SHIPPED)
    assert list(spaces) == ["cpu"]
    assert spaces["cpu"].knobs == {**SHIPPED["cpu"].knobs, "keys": (32, 64), "rows": (8,)}


def test_a_folder_has_one_file_for_each_family(tmp_path):
    with pytest.raises(InputError, match=r"no \.toml file"):
        read_spaces(tmp_path, SHIPPED)
    for family in ("cpu", "mma"):
        (tmp_path / f"{family}.toml").write_text(f'family = "{family}"')
    assert read_spaces(tmp_path, SHIPPED) == {name: SHIPPED[name] for name in ("cpu", "mma")}
    (tmp_path / "again.toml").write_text('family = "cpu"')
    with pytest.raises(InputError, match="two spaces"):
        read_spaces(tmp_path, SHIPPED)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        pytest.param("#" * 70_000, "larger than 65,536 bytes", id="large"),
        ("family = ", "Invalid value"),
        ("[knobs]", "lacks 'family'"),
        ('family = "mmma"', "did you mean 'mma'"),
        (CPU_KNOBS + "row = [1]", "did you mean 'rows'"),
        (CPU_KNOBS + "rows = []", "no values"),
        (CPU_KNOBS + "rows = [0]", "rows is 0"),
        (CPU_KNOBS + "rows = [1.5]", "rows is 1.5"),
        (CPU_KNOBS + f"rows = {list(range(1, 999))}\nkeys = {list(range(1, 999))}", "the limit is"),
    ],
    ids=lambda value: value[:24],
)
def test_a_bad_file_is_named_with_its_fault(tmp_path, text, cause):
    (path := tmp_path / "own.toml").write_text(text)
    with pytest.raises(InputError, match=f"own.toml: .*{cause}"):
        read_spaces(path, SHIPPED)


def test_configs_are_equal_in_any_order_and_apart_by_doublings():
    config = Config.of("cpu", {"rows": 4, "keys": 32})
    assert config == Config.of("cpu", {"keys": 32, "rows": 4})
    assert config.distance(Config.of("cpu", {"rows": 16, "keys": 16})) == 3


def test_which_devices_run_each_others_code():
    older, newer = (replace(CPU, arch=arch) for arch in ("x86-64-v3", "x86-64-v4"))
    assert newer.runs_code_of(older) and not older.runs_code_of(newer) and not GPU.runs_code_of(older)
    assert replace(GPU, name="Cut down", units=14).runs_code_of(GPU)
    assert not replace(GPU, shared_bytes=1024).runs_code_of(GPU)
    assert not replace(GPU, arch="sm_90a").runs_code_of(GPU)
