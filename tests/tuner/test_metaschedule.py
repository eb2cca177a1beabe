"""MetaSchedule on a made-up landscape, where it shows whether the cost model steers."""

from concurrent.futures import Future
from statistics import median

import numpy as np
import pytest
import xgboost
from runtime.examples import GPU, workload

from attn_tune.errors import InputError
from attn_tune.kernels.families import FAMILIES
from attn_tune.store.database import Subject
from attn_tune.store.records import OK, Trial
from attn_tune.tuner.task import Task

TRIALS, BATCH = 64, 8
CASE = workload(*[(16, 4096)] * 4, q_heads=32, kv_heads=8, head_dim=128)


class Landscape:
    """A lab in which a config's time grows with its distance from one of them."""

    out_of_time = False

    def __init__(self, best):
        self.best, self.measured = best, []

    def time_us(self, config):
        return 10 * 1.5 ** config.distance(self.best)

    def measure(self, jobs):
        pending = []
        for task, config in jobs:
            if config not in task.trials:
                self.measured.append(config)
                task.trials[config] = Trial(config, OK, self.time_us(config))
            pending.append(Future())
            pending[-1].set_result(task.trials[config])
        return pending


def new_task(budget=TRIALS):
    return Task(CASE, GPU, Subject(1, 1, ""), {"mma": FAMILIES["mma"].space()}, budget)


def evolved(task, seed=0):
    from attn_tune.tuner.metaschedule import evolve

    candidates = task.candidates()
    lab = Landscape(candidates[len(candidates) // 3])
    evolve([(task, candidates)], lab, BATCH, seed)
    return lab


def test_the_cost_model_steers_towards_the_fastest(monkeypatch):
    task, trained, train = new_task(), [], xgboost.train
    monkeypatch.setattr(xgboost, "train", lambda *given, **named: trained.append(1) or train(*given, **named))
    lab = evolved(task)
    assert trained and len(set(lab.measured)) == len(lab.measured) == TRIALS
    everywhere = sorted(map(lab.time_us, task.candidates()))
    assert len(everywhere) > 20 * TRIALS
    # By chance one trial in five would be this fast.
    assert median(map(lab.time_us, lab.measured[TRIALS // 2 :])) <= everywhere[len(everywhere) // 5]


def test_a_seed_repeats_a_search_and_leaves_the_callers_generator_alone():
    state = np.random.get_state()[1].copy()
    first, again, other = (evolved(new_task(3 * BATCH), seed).measured for seed in (1, 1, 2))
    assert first == again != other
    assert np.array_equal(np.random.get_state()[1], state)


def test_failed_trials_do_not_stop_it():
    task = new_task(3 * BATCH)
    task.trials.update((config, Trial(config, "crash")) for config in task.candidates()[:BATCH])
    assert len(evolved(task).measured) == 2 * BATCH


def test_a_fault_of_the_lab_keeps_its_kind(monkeypatch):
    (failed := Future()).set_exception(InputError("the disk is full"))
    monkeypatch.setattr(Landscape, "measure", lambda _, jobs: [failed for _ in jobs])
    with pytest.raises(InputError, match="the disk is full"):
        evolved(new_task())


@pytest.mark.parametrize(("simt_us", "families"), [(20.0, {"mma", "simt"}), (30.0, {"mma"})])
def test_a_family_races_until_it_is_hopeless(simt_us, families):
    task = Task(CASE, GPU, Subject(1, 1, ""), {name: FAMILIES[name].space() for name in ("mma", "simt")}, TRIALS)
    for name, time_us in (("mma", 10.0), ("simt", simt_us)):
        config = FAMILIES[name].default(CASE.spec, CASE.shape, GPU)
        task.trials[config] = Trial(config, OK, time_us)
    assert {config.family for config in task.candidates()} == families
