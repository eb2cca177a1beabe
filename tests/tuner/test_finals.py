import pytest

from attn_tune.space.config import Config
from attn_tune.store.records import OK, Trial
from attn_tune.tuner.finals import decide


def trial(name, time_us, noise_us=0.0):
    return Trial(Config(name, ()), OK if time_us else "crash", time_us, noise_us)


@pytest.mark.parametrize(
    ("default", "others", "winner"),
    [
        ((100, 1), {"a": (90, 1), "b": (95, 0)}, "a"),
        ((100, 1), {"a": (98, 1)}, "default"),
        ((100, 6), {"a": (90, 0)}, "default"),
        ((100, 0), {"a": (90, 6)}, "default"),
        ((100, 0), {"a": (99.9, 0)}, "default"),
        ((100, 0), {"a": (120, 0)}, "default"),
        ((100, 0), {}, "default"),
        ((100, 0), {"a": (None,)}, "default"),
        ((100, 0), {"a": (None,), "b": (50, 0)}, "b"),
        ((None,), {"a": (500, 400)}, "a"),
    ],
)
def test_a_winner_beats_the_default_by_more_than_the_noise(default, others, winner):
    assert decide(trial("default", *default), [trial(name, *x) for name, x in others.items()]).family == winner
