from dataclasses import fields, replace

import pytest

from attn_tune.errors import InputError
from attn_tune.problem.spec import Spec

PLAIN = Spec(q_heads=32, kv_heads=8, head_dim=128, v_dim=128, dtype="float16", kv_dtype="float16", layout="paged")


def test_key_holds_only_what_differs_from_the_defaults():
    assert PLAIN.key == (
        '{"dtype": "float16", "head_dim": 128, "kv_dtype": "float16", "kv_heads": 8, '
        '"layout": "paged", "q_heads": 32, "v_dim": 128}'
    )


def test_every_field_reaches_the_key_and_comes_back():
    changes = {field.name: not field.default for field in fields(Spec) if field.type is bool} | {
        "q_heads": 16,
        "kv_heads": 4,
        "head_dim": 64,
        "v_dim": 64,
        "kv_dtype": "float8_e4m3fn",
        "layout": "dense",
        "kv_layout": "HND",
        "page_size": 16,
        "page_list": "csr",
        "mask": "bool",
        "rotary_dim": 64,
        "prefix_part": "own",
    }
    specs = [PLAIN, replace(PLAIN, dtype="float32", kv_dtype="float32")]
    specs += [replace(PLAIN, **{name: value}) for name, value in changes.items()]
    assert len({spec.key for spec in specs}) == len(fields(Spec)) + 1
    assert [Spec(**spec.to_json()) for spec in specs] == specs


def test_any_number_of_heads_may_share_one():
    assert replace(PLAIN, q_heads=71, kv_heads=1).group == 71


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q_heads": 0}, "q_heads is 0"),
        ({"q_heads": True}, "q_heads is True"),
        ({"q_heads": 32.0}, "q_heads is 32.0"),
        ({"q_heads": 30}, "multiple of kv_heads, 8"),
        ({"head_dim": 100}, "head_dim is 100.*multiple of 8"),
        ({"v_dim": 584}, "v_dim is 584.*to 576"),
        ({"dtype": "flaot16"}, "did you mean 'float16'"),
        ({"kv_dtype": "float32"}, "kv_dtype 'float32'.*float16, float8_e4m3fn"),
        ({"layout": "pages"}, "did you mean 'paged'"),
        ({"kv_layout": "HDN"}, "kv_layout 'HDN'"),
        ({"page_size": 0}, "page_size is 0"),
        ({"mask": "int8"}, "mask dtype 'int8'"),
        ({"rotary_dim": 130}, "rotary_dim is 130"),
        ({"rotary_dim": 63}, "must be even"),
        ({"v_in_k": True, "v_dim": 256}, "at most head_dim, 128"),
    ],
)
def test_bad_field_is_named(change, message):
    with pytest.raises(InputError, match=message):
        replace(PLAIN, **change)
