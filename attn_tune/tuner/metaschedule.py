"""TVM MetaSchedule as the search's driver: its evolutionary search, XGBoost cost model and task scheduling loop.

Its schedule rules cannot produce flash attention, so it is given a stub whose two decisions are the numbers of a build
and of its run-time knobs. Building and running that stub means handing the config to the lab. Nothing else knows of
MetaSchedule.
"""

import logging
import random
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import TYPE_CHECKING, Any

import numpy as np
import tvm
import xgboost
from tvm.ir.utils import derived_object
from tvm.s_tir import Schedule
from tvm.s_tir import meta_schedule as ms
from tvm.s_tir.meta_schedule.cost_model.xgb_model import FeatureGroup, XGBConfig
from tvm.script.ir_builder import IRBuilder
from tvm.tirx.script import builder as T

from attn_tune.space.config import Config
from attn_tune.store.records import History, Trial
from attn_tune.tuner.features import Features
from attn_tune.tuner.task import FAMILY_PULL, Pending, Task

if TYPE_CHECKING:
    from attn_tune.tuner.exploration import Measurer

POPULATION, GENERATIONS = 64, 3
SCOUTED = 0.25  # of a batch. Evolution alone would keep varying the run-time knobs of one build
WARM_UP_SAMPLES = 3
# The model learns the best cost over each cost, and ignores small differences. With time to this power as the cost it
# tells the good configs apart, and spends nothing on the order of the bad ones.
SHARPNESS, FAILED_COST = 4, 1e10
DECISIONS = ("build", "setting")
UNLIMITED = 2**30  # the budgets are the tasks' own
TARGET = tvm.target.Target("llvm")  # of the stub, which is never compiled
_sample = tvm.get_global_func("s_tir.schedule.ScheduleSampleCategorical")  # the method converts its lists on each call

Numbers = tuple[int, int]


def _stub(number: int) -> tvm.IRModule:
    """Built, since parsing one inspects the whole call stack."""
    with IRBuilder() as builder, T.prim_func(s_tir=True):
        T.func_attr({"task": number})
        with T.sblock("root"):
            T.evaluate(0)
    return tvm.IRModule({"main": builder.get()})


def _cost(trial: Trial, unit_us: float) -> float:
    return min((trial.time_us / unit_us) ** SHARPNESS, FAILED_COST) if trial.time_us else FAILED_COST


class _Space:
    """A task's configs by number, with those that were measured outside its candidates, which may be parents."""

    def __init__(self, number: int, task: Task) -> None:
        self.task, self.stub, self.known = task, _stub(number), list(task.trials)
        self.unit_us = task.best_us if task.ranking else task.floor_us
        self.pending: list[Pending] | None = None  # the batch that is under way
        self.has_ended = False
        self._settings = dict(task.candidates.settings)
        for config in self.known:
            if config not in task.candidates:
                self._settings[config.build] = [*self._settings.get(config.build, ()), config.run_time_knobs]
        self._builds = list(self._settings)
        self._numbers = {build: number for number, build in enumerate(self._builds)}
        racing, sizes = task.racing(), Counter(build.family for build in task.candidates.settings)
        self.racing = racing.keys()
        pulls = [
            racing.get(build.family, 0) ** FAMILY_PULL / sizes[build.family] if build in task.candidates.settings else 0
            for build in self._builds
        ]
        self._odds = [self._categories(pulls), self._categories([1] * max(map(len, self._settings.values())))]
        self._describe = Features(task.workload, task.device)
        self._features: dict[Numbers, tvm.runtime.Tensor] = {}

    @staticmethod
    def _categories(weights: Sequence[float]) -> tuple[Any, Any]:
        total = sum(weights)
        return tvm.runtime.convert(list(range(len(weights)))), tvm.runtime.convert([x / total for x in weights])

    def config(self, numbers: Numbers) -> Config:
        build = self._builds[numbers[0]]
        return Config.of(build.family, build.knobs | self._settings[build][numbers[1] % len(self._settings[build])])

    def numbers(self, config: Config) -> Numbers:
        return self._numbers[config.build], self._settings[config.build].index(config.run_time_knobs)

    def neighbour(self, numbers: Numbers, rng: random.Random) -> Numbers:
        """Changes one knob, and at times more: knobs that multiply to a limit can only move together."""
        config = self.config(numbers)
        if config.family not in self.racing:
            return numbers
        knobs = self.task.spaces[config.family].knobs
        for _ in range(8 * len(knobs)):
            changes = rng.sample(list(knobs), min(rng.choice((1, 1, 2, 3)), len(knobs)))
            other = Config.of(config.family, config.knobs | {name: rng.choice(knobs[name]) for name in changes})
            if other != config and other in self.task.candidates:
                return self.numbers(other)
        return self.numbers(self.task.candidates.nearest(config))

    def decide(self, schedule: Schedule, numbers: Sequence[int | None] = (None, None)) -> None:
        choices = [_sample(schedule, *odds, number) for odds, number in zip(self._odds, numbers, strict=True)]
        root = schedule.get_sblock("root")
        for name, choice in zip(DECISIONS, choices, strict=True):
            schedule.annotate(root, name, choice)

    def candidate(self, config: Config) -> ms.MeasureCandidate:
        self.decide(schedule := Schedule(self.stub), self.numbers(config))
        return ms.MeasureCandidate(schedule, [])

    def features(self, numbers: Numbers) -> tvm.runtime.Tensor:
        if numbers not in self._features:
            self._features[numbers] = tvm.runtime.tensor(self._describe(self.config(numbers))[None])
        return self._features[numbers]


def _numbers(module: tvm.IRModule) -> Numbers:
    annotations = module["main"].body.block.annotations
    return int(annotations[DECISIONS[0]]), int(annotations[DECISIONS[1]])


@derived_object
class _Mutator(ms.mutator.PyMutator):
    def __init__(self, space: _Space, rng: random.Random) -> None:
        self._space, self._rng = space, rng

    def _initialize_with_tune_context(self, context: Any) -> None:
        pass

    def apply(self, trace: Any, _: Any) -> Any:
        first, second = trace.insts[0], trace.insts[1]
        build, setting = self._space.neighbour(
            (int(trace.get_decision(first)), int(trace.get_decision(second))), self._rng
        )
        return trace.with_decision(first, build, True).with_decision(second, setting, True)


@derived_object
class _Features(ms.feature_extractor.PyFeatureExtractor):
    def __init__(self, spaces: Sequence[_Space]) -> None:
        self._spaces = spaces

    def extract_from(self, context: Any, candidates: Any) -> list[tvm.runtime.Tensor]:
        space = self._spaces[int(context.task_name)]
        return [space.features(_numbers(candidate.sch.mod)) for candidate in candidates]


@derived_object
class _Strategy(ms.search_strategy.PySearchStrategy):
    """Replays what is known. Then it takes turns: builds that lead on the spec's other workloads, and evolution."""

    def __init__(self, space: _Space, tasks: Sequence[Task], lab: "Measurer", batch: int, rng: random.Random) -> None:
        self._space, self._tasks, self._lab, self._batch, self._rng = space, tasks, lab, batch, rng
        self._may_borrow = True
        self._evolution = ms.search_strategy.EvolutionarySearch(
            population_size=POPULATION, init_min_unmeasured=1, genetic_num_iters=GENERATIONS, eps_greedy=0
        )

    def _initialize_with_tune_context(self, context: Any) -> None:
        self._evolution._initialize_with_tune_context(context)

    def pre_tuning(self, *arguments: Any) -> None:
        self._evolution.pre_tuning(*arguments)

    def post_tuning(self) -> None:
        self._evolution.post_tuning()

    def generate_measure_candidates(self) -> list[ms.MeasureCandidate] | None:
        space = self._space
        configs, space.known = space.known or self._proposals(), []
        space.has_ended = not configs
        return list(map(space.candidate, configs)) or None

    def _proposals(self) -> list[Config]:
        space, task = self._space, self._space.task
        if self._lab.out_of_time or not task.trials_left or task.has_stalled:
            return []
        borrowed = task.borrowed(self._tasks)[: self._batch] if self._may_borrow else []
        self._may_borrow = not borrowed
        if borrowed:
            return borrowed
        while batch := self._evolution.generate_measure_candidates():
            configs = (space.config(_numbers(candidate.sch.mod)) for candidate in batch)
            if new := task.untried([x for x in configs if x in task.candidates and x.family in space.racing]):
                return task.untried([*new, *task.scouts(int(SCOUTED * self._batch), self._rng)])
        return []

    def notify_runner_results(self, candidates: Any, results: Any) -> None:
        self._evolution.notify_runner_results(candidates, results)


@derived_object
class _Scheduler(ms.task_scheduler.PyTaskScheduler):
    """Picks the most urgent task that has no batch under way, whenever the lab has room.

    The stock gradient scheduler waits for its favourite task's batch, and so leaves builders and devices idle.
    """

    def __init__(self, spaces: Sequence[_Space], lab: "Measurer") -> None:
        self._spaces, self._lab = spaces, lab

    def next_task_id(self) -> int:
        while True:
            for number, space in enumerate(self._spaces):
                if space.pending is not None and all(outcome.done() for outcome in space.pending):
                    space.pending = None
                    self.join_running_task(number)
            busy = [outcome for space in self._spaces for outcome in space.pending or () if not outcome.done()]
            idle = [n for n, space in enumerate(self._spaces) if space.pending is None and not space.has_ended]
            if idle and len(busy) < self._lab.capacity:
                return max(idle, key=lambda n: (bool(self._spaces[n].known), self._spaces[n].task.urgency))
            if all(space.has_ended for space in self._spaces):
                return -1
            wait(busy, return_when=FIRST_COMPLETED)


@derived_object
class _Builder(ms.builder.PyBuilder):
    """Only names each candidate. The lab builds it, while MetaSchedule goes on to the next task."""

    def build(self, inputs: Any) -> list[ms.builder.BuilderResult]:
        names = ((int(x.mod["main"].attrs["task"]), *_numbers(x.mod)) for x in inputs)
        return [ms.builder.BuilderResult(" ".join(map(str, name)), None) for name in names]


@derived_object
class _Runner(ms.runner.PyRunner):
    def __init__(self, spaces: Sequence[_Space], lab: "Measurer", faults: list[BaseException]) -> None:
        self._spaces, self._lab, self._faults = spaces, lab, faults

    def run(self, inputs: Any) -> list[ms.runner.RunnerFuture]:
        names = [[int(number) for number in x.artifact_path.split()] for x in inputs]
        space = self._spaces[names[0][0]]
        task, configs = space.task, [space.config((build, setting)) for _, build, setting in names]
        new = [config for config in configs if config not in task.trials]
        outcomes = dict(zip(new, self._lab.measure([(task, config) for config in new]), strict=True))
        space.pending = [outcomes.get(config) or _finished(task.trials[config]) for config in configs]
        return [_future(pending, space.unit_us, self._faults) for pending in space.pending]


def _finished(trial: Trial) -> Pending:
    outcome: Pending = Future()
    outcome.set_result(trial)
    return outcome


def _future(pending: Pending, unit_us: float, faults: list[BaseException]) -> ms.runner.RunnerFuture:
    def result() -> ms.runner.RunnerResult:
        faults.extend(filter(None, [pending.exception()]))
        trial = pending.result()
        return ms.runner.RunnerResult([_cost(trial, unit_us) if trial else FAILED_COST], None)

    return ms.runner.RunnerFuture(pending.done, result)


def _cost_model(spaces: Sequence[_Space], teachers: Sequence[History], seed: int) -> ms.cost_model.XGBModel:
    model = ms.cost_model.XGBModel(
        extractor=_Features(spaces),
        config=XGBConfig(max_depth=6, eta=0.3, nthread=1, seed=seed),
        num_warmup_samples=WARM_UP_SAMPLES,
        early_stopping_rounds=3,
    )
    for number, history in enumerate(teachers):
        describe = Features(history.workload, history.device)
        unit_us = min(trial.time_us or FAILED_COST for trial in history.trials)
        costs = np.array([_cost(trial, unit_us) for trial in history.trials], np.float32)
        model.data[str(number)] = FeatureGroup(str(number), [describe(x.config)[None] for x in history.trials], costs)
        model.data_size += len(costs)
    return model


def evolve(
    tasks: Sequence[Task], everyone: Sequence[Task], teachers: Sequence[History], lab: "Measurer", batch: int, seed: int
) -> None:
    """Spends the tasks' trials, `batch` at a time. One cost model learns from them all, and from the teachers."""
    spaces, rng = [_Space(number, task) for number, task in enumerate(tasks)], random.Random(seed)
    logger = logging.getLogger(f"{__name__}.tasks")
    logger.disabled = True
    # The Python class takes 20 s to import its rules.
    construct = tvm.get_global_func("s_tir.meta_schedule.TuneContext")

    def context(number: int, space: _Space) -> Any:
        design = ms.space_generator.ScheduleFn(space.decide, [], [], {_Mutator(space, rng): 1.0})
        own_seed, log = 1 + rng.randrange(2**30), ms.logging.get_logging_func(logger)
        strategy = _Strategy(space, everyone, lab, batch, rng)
        return construct(space.stub, TARGET, design, strategy, str(number), 1, own_seed, log)

    faults: list[BaseException] = []  # the lab's, such as a full disk; TVM would pass on only their text
    callers_state = np.random.get_state()
    np.random.seed(seed)  # the cost model draws its first scores from NumPy's global generator
    try:
        with xgboost.config_context(nthread=1):  # its threads would wait for cores that the builders hold
            _Scheduler(spaces, lab).tune(
                tasks=[context(*numbered) for numbered in enumerate(spaces)],
                task_weights=[task.stake for task in tasks],
                max_trials_global=UNLIMITED,
                max_trials_per_task=UNLIMITED,
                num_trials_per_iter=batch - int(SCOUTED * batch),
                builder=_Builder(),
                runner=_Runner(spaces, lab, faults),
                measure_callbacks=[ms.measure_callback.AddToDatabase(), ms.measure_callback.UpdateCostModel()],
                database=ms.database.MemoryDatabase(),
                cost_model=_cost_model(spaces, teachers, seed),
            )
    except RuntimeError:
        if faults:
            raise faults[0] from None
        raise
    finally:
        np.random.set_state(callers_state)
