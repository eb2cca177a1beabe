"""A spec's winners become at most eight kernels, and one table."""

from dataclasses import replace
from itertools import product

import pytest
from runtime.examples import CPU, DECODE, GPU, PEAKS, default, plant, workload

import attn_tune as at
from attn_tune.kernels.families import FAMILIES, tiling_of
from attn_tune.problem.workload import Shape
from attn_tune.runtime.portfolio import MOST_KERNELS
from attn_tune.runtime.sources import Tuned
from attn_tune.runtime.table import MOST_ALIKE, Table
from attn_tune.store.database import Database
from attn_tune.store.places import database_path
from attn_tune.store.records import OK, Trial
from attn_tune.targets.compiling import fingerprint
from attn_tune.tuner.candidates import Candidates

HOPPER = replace(GPU, arch="sm_90a", shared_bytes=227 * 1024)
H100 = replace(HOPPER, units=132)
CASES = [workload((1, 16 << doublings), name=f"case {doublings}") for doublings in range(12)]
SHAPES = [
    Shape(batch, batch * each + extra, keys)
    for batch, each, extra, keys in product((1, 5, 300), (1, 3, 12, 50, 700), (0, 511), (100, 3000, 10**5))
]


def configs_for(case):
    """Each of another build."""
    candidates = Candidates(case, GPU, {"mma": FAMILIES["mma"].space()})
    return [next(candidates.variants(build)) for build in candidates.settings]


def chosen(of):
    return Tuned(None).choose(of.spec, of.shape, GPU)


def plant_searches(times_on):
    """Gives each case a winner of its own. `times_on(number)` has a case's trials, by the numbers of the winners."""
    winners = configs_for(CASES[0])[: len(CASES)]
    with Database.writing(database_path()) as database:
        for number, case in enumerate(CASES):
            subject = database.subject(GPU, PEAKS, case, fingerprint("cuda"))
            for other, time_us in times_on(number).items():
                database.add_trial(subject, Trial(winners[other], OK, time_us))
    for case, winner in zip(CASES, winners, strict=True):
        plant(case, winner, GPU)
    return winners


def test_the_kernels_that_are_missed_least_give_way_to_the_best_of_the_others():
    slow, replaceable = dict.fromkeys(range(len(CASES)), 15.0), (1, 2, 7, 11)
    winners = plant_searches(lambda number: slow | {5: 10.1 if number in replaceable else 15.0, number: 10.0})
    choices = list(map(chosen, CASES))
    assert [x.config for x in choices] == [winners[5 if n in replaceable else n] for n in range(len(CASES))]
    assert (choices[1].time_us, choices[0].time_us) == (10.1, 10.0) and "portfolio" in choices[1].reason


def test_a_final_outranks_the_trials_before_it():
    """The first case's winner had a slow trial, and then a clear lead in its final."""
    winners = plant_searches(lambda number: {1: 10.1, number: 10.0} if number else {1: 15.0, 0: 16.0})
    assert chosen(CASES[0]).config == winners[0]


@pytest.fixture
def crowded():
    """Winners with no trials beside them, of the spec and of one like it, and more than a portfolio holds."""
    cases = [workload((4 << n % 3 * 4, 2048 << n), softcap=30.0 if n % 4 else None) for n in range(12)]
    for number, case in enumerate(cases):
        plant(case, configs_for(case)[number], GPU)
    return cases[0].spec


def test_all_shapes_together_run_at_most_eight_kernels(crowded):
    source = Tuned(None)
    used = {source.choose(crowded, shape, GPU).config.build for shape in SHAPES}
    assert 1 < len(used) <= MOST_KERNELS == len(source.portfolio(crowded, GPU).configs)


def test_its_rows_alone_give_the_same_choices(crowded):
    source = Tuned(None)
    rows = Table(GPU, source.portfolio(crowded, GPU).results, "")
    for shape in SHAPES:
        found, expected = rows.choose(crowded, shape, compiled_only=True), source.choose(crowded, shape, GPU)
        assert (found.config, found.kind) == (expected.config, expected.kind)


def test_a_prefill_among_decodes_does_not_get_the_winner_of_short_queries():
    heads = {"q_heads": 32, "kv_heads": 8, "head_dim": 128}
    verify, mixed = workload(*[(4, 4096)] * 8, **heads), workload((256, 4096), *[(1, 4096)] * 63, **heads)
    plant(verify, default(verify, GPU), GPU)
    assert chosen(verify).kind == "exact" and chosen(mixed).kind == "default"
    assert tiling_of(mixed.spec, GPU, chosen(mixed).config).tile_rows >= 64


def test_the_winner_of_a_tiny_prefill_does_not_reach_work_that_wants_another_family():
    heads = {"q_heads": 32, "kv_heads": 8, "head_dim": 128}
    tiny, large = workload((32, 32), **heads), workload(*[(64, 4096)] * 16, **heads)
    assert default(tiny, HOPPER).family != default(large, HOPPER).family
    plant(tiny, default(tiny, HOPPER), HOPPER)
    assert Tuned(None).choose(large.spec, large.shape, HOPPER).config == default(large, HOPPER)


def test_a_default_that_won_leaves_nearby_shapes_to_their_own_default():
    heads = {"q_heads": 32, "kv_heads": 8, "head_dim": 128}
    tuned, near = workload(*[(1, 512)] * 256, **heads), workload(*[(1, 256)] * 256, **heads)
    assert default(tuned, GPU).build != default(near, GPU).build
    plant(tuned, default(tuned, GPU), GPU)
    assert (chosen(tuned).kind, chosen(near).config) == ("exact", default(near, GPU))


@pytest.mark.parametrize(("default_us", "carries"), [(10.1, False), (11.0, True)])
def test_only_a_clear_winner_speaks_for_other_shapes(default_us, carries):
    tuned, far = workload(*[(1, 4096)] * 2), workload(*[(1, 4096)] * 16)
    plant(tuned, winner := default(tuned, GPU, stages=2), GPU, default_us=default_us)
    assert chosen(tuned).config == winner
    assert chosen(far).config == (winner if carries else default(far, GPU))


def test_a_prompt_among_decodes_is_told_from_a_prompt_alone():
    heads = {"q_heads": 32, "kv_heads": 8, "head_dim": 128}
    alone, mixed = workload((363, 1100), **heads), workload((251, 1100), *[(1, 1100)] * 112, **heads)
    plant(alone, default(alone, H100), H100)
    assert default(alone, H100).build != default(mixed, H100).build
    assert Tuned(None).choose(mixed.spec, mixed.shape, H100).config == default(mixed, H100)


def test_a_small_decode_of_many_heads_is_not_taken_for_a_short_prefill():
    decode, chunk = (workload((queries, 1024), q_heads=71, kv_heads=1) for queries in (1, 2))
    assert [default(x, H100).family for x in (decode, chunk)] == ["mma", "wgmma"]


def test_small_tiles_that_beat_another_family_serve_only_smaller_batches():
    fewer, tuned, more = (workload(*[(1, 2048)] * count, q_heads=71, kv_heads=1) for count in (4, 8, 16))
    plant(tuned, FAMILIES["mma"].default(tuned.spec, tuned.shape, H100), H100)
    assert [Tuned(None).choose(x.spec, x.shape, H100).family for x in (fewer, more)] == ["mma", "wgmma"]


def test_only_the_specs_most_like_a_call_are_read_and_an_export_agrees():
    plain, far = workload((4, 64)), workload((4, 9000), softcap=30.0, window=5000)
    plant(far, default(far, GPU, partitions=6), GPU)
    for page_size in range(1, MOST_ALIKE + 1):
        plant(near := workload((4, 64), page_size=page_size), default(near, GPU), GPU)
    for table in (Tuned(None).table(GPU, plain.spec), Tuned(None).table(GPU)):
        assert {result.spec.page_size for result, *_ in table.usable(plain.spec)} == set(range(1, MOST_ALIKE + 1))
    assert len(Tuned(None).table(GPU, plain.spec).results) == MOST_ALIKE


def test_a_winner_does_not_reach_an_option_that_has_another_default():
    heads = {"q_heads": 32, "kv_heads": 8, "head_dim": 128}
    plain, capped = (workload((8192, 8192), softcap=softcap, **heads) for softcap in (None, 30.0))
    plant(plain, default(plain, HOPPER, partition_keys=99), HOPPER)
    assert Tuned(None).choose(capped.spec, capped.shape, HOPPER).config == default(capped, HOPPER)


def test_warmup_loads_the_kernels_of_other_lengths_too(monkeypatch):
    loaded, long = [], workload((1, 10**5))
    plant(DECODE, default(DECODE))
    plant(long, other := default(long, CPU, keys=128))
    monkeypatch.setattr(Tuned, "function", lambda _, program, target: loaded.append(program.config))
    at.Dispatcher().warmup([DECODE], "cpu")
    assert set(loaded) == {default(DECODE), other}


@pytest.mark.parametrize("knobs", [{}, {"stages": 2}], ids=["the default won", "another won"])
def test_one_query_more_than_a_winners_tile_holds_gets_a_larger_tile(knobs):
    full, over = (workload(*[(q_len, 4096)] * 8, q_heads=32, kv_heads=8, head_dim=128) for q_len in (4, 5))
    plant(full, default(full, GPU, **knobs), GPU)
    assert [tiling_of(x.spec, GPU, chosen(x).config).tile_rows for x in (full, over)] == [16, 32]
