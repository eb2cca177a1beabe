import numpy as np
import pytest

from attn_tune.errors import InputError
from attn_tune.problem.reference import rotate
from attn_tune.problem.rope import Rope

BASE = Rope(base=50_000.0, rotary_dim=64)
FACTORS = np.linspace(1, 40, 32).tolist()
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 32, "long_factor": FACTORS}
YARN = {"rope_type": "yarn", "factor": 32.0}
SCALINGS = {
    "linear": (BASE.linear(8), {"rope_type": "linear", "factor": 8.0}),
    "llama3": (
        BASE.llama3(8, 4096),
        {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
    ),
    "llama4": (
        BASE.llama3(16, 4096, 1, 1),
        {"rope_type": "llama3", "factor": 16.0, "low_freq_factor": 1.0, "high_freq_factor": 1.0},
    ),
    "yarn": (BASE.yarn(32, 4096), YARN),
    "yarn-untruncated": (BASE.yarn(32, 4096, truncate=False), YARN | {"truncate": False}),
    "yarn-tuned": (
        BASE.yarn(32, 4096, 16, 2, 1.5),
        YARN | {"beta_fast": 16.0, "beta_slow": 2.0, "attention_factor": 1.5},
    ),
    "longrope": (BASE.longrope(FACTORS, 4096, 131072), LONGROPE),
    "longrope-tuned": (BASE.longrope(FACTORS, 4096, 131072, 1.1), LONGROPE | {"attention_factor": 1.1}),
}


@pytest.mark.parametrize("name", SCALINGS)
def test_scaling_matches_transformers(name):
    transformers = pytest.importorskip("transformers")
    rope_utils = pytest.importorskip("transformers.modeling_rope_utils")
    pytest.importorskip("torch")
    rope, parameters = SCALINGS[name]
    original = {} if name == "linear" else {"original_max_position_embeddings": 4096}
    config = transformers.LlamaConfig(
        head_dim=64, max_position_embeddings=131072, rope_parameters={"rope_theta": 50_000.0} | original | parameters
    )
    table, factor = rope_utils.ROPE_INIT_FUNCTIONS[parameters["rope_type"]](config, seq_len=8192)
    np.testing.assert_allclose(rope.table(), table.numpy(), rtol=1e-5)
    assert rope.factor == pytest.approx(factor)


@pytest.mark.parametrize(("interleaved", "expected"), [(False, [-6, -4, 2, -8, 5, 6]), (True, [-4, 2, -6, -8, 5, 6])])
def test_rotation_turns_and_scales_pairs_and_leaves_the_rest(interleaved, expected):
    rope = Rope(frequencies=[np.pi / 6, np.pi / 3], factor=2, interleaved=interleaved)
    np.testing.assert_allclose(rotate(np.arange(1, 7), np.array(3), rope), expected, atol=1e-12)


def test_table_spans_the_rotary_width():
    np.testing.assert_allclose(Rope(base=100).table(4), [1, 0.1])
    np.testing.assert_allclose(Rope(base=100, rotary_dim=4).table(64), [1, 0.1])


def test_sections_assign_pairs_to_axes():
    assert Rope().sections([4, 2, 1]).axes == (0, 0, 0, 0, 1, 1, 2)
    assert Rope().sections([4, 2, 2], alternating=True).axes == (0, 1, 2, 0, 1, 2, 0, 0)


def test_table_from_an_array_is_hashable_and_equal_to_one_from_a_list():
    assert {Rope(frequencies=np.array([1.0, 0.5]))} == {Rope(frequencies=[1, 0.5])}


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Rope(base=0), "rope base is 0"),
        (lambda: Rope(frequencies=[]), "0 frequencies"),
        (lambda: Rope(frequencies=[1.0, float("inf")]), "a frequency is inf"),
        (lambda: Rope(frequencies=[1.0], rotary_dim=4), "1 frequencies"),
        (lambda: Rope().linear(2), "no rotary_dim"),
        (lambda: BASE.linear(0), "scale is 0"),
        (lambda: BASE.longrope([1.0], 4096, 8192), "1 factors.*32"),
        (lambda: BASE.sections([8, 8]), "16 axes"),
    ],
)
def test_bad_parameter_is_named(make, message):
    with pytest.raises(InputError, match=message):
        make()
