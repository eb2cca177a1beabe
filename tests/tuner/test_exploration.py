"""The search on made-up landscapes, where it shows what steers it."""

import math
import threading
from collections import Counter
from concurrent.futures import Future
from dataclasses import replace
from statistics import median

import numpy as np
import pytest
import xgboost
from runtime.examples import GPU, PEAKS, workload

from attn_tune.errors import InputError
from attn_tune.kernels.families import FAMILIES, is_legal, tiling_of
from attn_tune.runtime.table import Table
from attn_tune.space.config import Config
from attn_tune.store.database import Subject
from attn_tune.store.records import OK, History, Trial
from attn_tune.tuner.candidates import Candidates
from attn_tune.tuner.exploration import explore
from attn_tune.tuner.task import Task, stakes_of

TRIALS = 64


def case(kv_len=4096, **fields):
    return workload(*[(16, kv_len)] * 4, q_heads=32, kv_heads=8, head_dim=128, **fields)


def new_task(budget=TRIALS, of=None, families=("mma",), stake=1.0):
    spaces = {name: FAMILIES[name].space() for name in families}
    return Task(of or case(), GPU, Subject(1, 1, ""), spaces, budget, floor_us=5.0, stake=stake)


EVERYWHERE = list(new_task().candidates)
BEST = max(EVERYWHERE, key=new_task().default.distance)


def bowl(config):
    return 10 * 1.05 ** config.distance(BEST)


class Landscape:
    capacity = 1

    def __init__(self, time_us=bowl, most=math.inf):
        self.time_us, self.most, self.jobs = time_us, most, []

    @property
    def out_of_time(self):
        return len(self.jobs) >= self.most

    def measure(self, jobs):
        return [self.begin(*job) for job in jobs]

    def begin(self, task, config):
        self.jobs.append((task, config))
        self.end(task, config, outcome := Future())
        return outcome

    def end(self, task, config, outcome):
        time_us = self.time_us(config)
        task.trials[config] = Trial(config, OK if time_us else "crash", time_us)
        outcome.set_result(task.trials[config])


def explored(*tasks, lab=None, seed=0, histories=()):
    explore(tasks, lab := lab or Landscape(), Table(GPU, [], ""), histories, seed)
    assert len(set(lab.jobs)) == len(lab.jobs)
    return [config for _, config in lab.jobs]


@pytest.mark.parametrize("family", ["mma", "simt"])
def test_the_candidates_are_the_legal_configs_that_suit(family):
    of, rules = workload((1, 512), head_dim=256), FAMILIES[family]
    candidates = Candidates(of, GPU, {family: rules.space()})
    every = (Config.of(family, point) for point in rules.space().points(list(rules.space().knobs)))
    listed = [x for x in every if is_legal(of.spec, GPU, x) and tiling_of(of.spec, GPU, x).suits(of.shape)]
    assert list(candidates) == listed and len(candidates) == len(listed) and listed[-1] in candidates


def test_the_cost_model_steers_towards_the_fastest(monkeypatch):
    trained, train = [], xgboost.train
    monkeypatch.setattr(xgboost, "train", lambda *given, **named: trained.append(1) or train(*given, **named))
    measured = explored(new_task())
    assert trained and len(measured) == TRIALS and len(EVERYWHERE) > 20 * TRIALS
    # By chance one trial in ten would be this fast.
    assert median(map(bowl, measured[TRIALS // 2 :])) <= sorted(map(bowl, EVERYWHERE))[len(EVERYWHERE) // 10]


def test_the_cost_model_learns_from_other_workloads_in_the_database():
    history = History(GPU, case(5000), "old", [Trial(x, OK, bowl(x)) for x in EVERYWHERE[::7]])
    taught, untaught = (min(map(bowl, explored(new_task(5), histories=x))) for x in ([history], []))
    assert taught < untaught and taught <= sorted(map(bowl, EVERYWHERE))[len(EVERYWHERE) // 20]


def test_a_seed_repeats_a_search_and_leaves_the_callers_generator_alone():
    state = np.random.get_state()[1].copy()
    first, again, other = (explored(new_task(12), seed=seed) for seed in (1, 1, 2))
    assert first == again != other
    assert np.array_equal(np.random.get_state()[1], state)


def test_it_ends_when_it_stops_gaining_and_a_repeat_measures_nothing():
    task = new_task()
    assert 24 < len(explored(task, lab=Landscape(lambda _: 10.0))) < 48
    assert explored(task, seed=1) == []


def test_failed_trials_do_not_stop_it():
    assert len(explored(new_task(16), lab=Landscape(lambda _: None))) == 16


def test_the_budget_goes_where_the_time_is():
    cases = [case(weight=weight, softcap=softcap) for weight, softcap in ((1, None), (6, 30.0))]
    cases[1] = replace(cases[1], name="often")
    stakes = stakes_of(cases, PEAKS)
    seldom, often = (new_task(of=x, stake=stakes[x.key]) for x in cases)
    explored(seldom, often, lab=Landscape(most=40))
    assert len(often.trials) > 3 * len(seldom.trials) > 3


def test_a_stake_is_calls_times_time_and_without_a_weight_the_mean():
    short, long, plain = case(1024, weight=8), case(2**17, weight=1), case(64)
    stakes = stakes_of([short, long, plain], PEAKS)
    assert stakes[long.key] / stakes[short.key] == pytest.approx(PEAKS.floor_us(long) / PEAKS.floor_us(short) / 8)
    assert stakes[plain.key] == pytest.approx((stakes[short.key] + stakes[long.key]) / 2)


def test_each_best_build_is_measured_on_the_other_workloads_of_its_spec():
    lucky, other, stranger = new_task(1), new_task(8, case(999)), new_task(8, case(softcap=30.0))
    lucky.trials |= {lucky.default: Trial(lucky.default, OK, 20.0), BEST: Trial(BEST, OK, 10.0)}
    explored(lucky, other, stranger, lab=Landscape(lambda _: 10.0))
    assert BEST in other.trials and BEST not in stranger.trials


def test_batches_of_several_tasks_are_under_way_at_once():
    class Slow(Landscape):
        """Ends no trial until it has many, or has waited long."""

        capacity = 8

        def begin(self, task, config):
            if config == task.default:
                return super().begin(task, config)
            self.jobs.append((task, config))
            threading.Thread(target=self.later, args=(task, config, outcome := Future())).start()
            if len(Counter(task for task, x in self.jobs if x not in task.trials)) > 1:
                together.set()
            return outcome

        def later(self, *job):
            overlapped.append(together.wait(60))
            self.end(*job)

    together, overlapped = threading.Event(), []
    explored(new_task(5, stake=100), new_task(5, case(999)), lab=Slow())
    assert overlapped == [True] * 8


def test_a_fault_of_the_lab_keeps_its_kind(monkeypatch):
    task = new_task()
    task.trials[task.default] = Trial(task.default, OK, 10.0)
    (failed := Future()).set_exception(InputError("the disk is full"))
    monkeypatch.setattr(Landscape, "begin", lambda *_: failed)
    with pytest.raises(InputError, match="the disk is full"):
        explored(task)


@pytest.mark.parametrize(("simt_us", "families"), [(20.0, {"mma", "simt"}), (30.0, {"mma"})])
def test_a_family_races_until_it_is_hopeless(simt_us, families):
    task = new_task(families=("mma", "simt"))
    for name, time_us in (("mma", 10.0), ("simt", simt_us)):
        config = FAMILIES[name].default(task.workload.spec, task.workload.shape, GPU)
        task.trials[config] = Trial(config, OK, time_us)
    assert task.racing().keys() == families
