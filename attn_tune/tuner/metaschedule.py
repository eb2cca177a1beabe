"""TVM MetaSchedule as the search's driver: its evolutionary search, XGBoost cost model and task scheduler.

Its schedule rules cannot produce flash attention, so it is given a stub whose one decision is the number of a legal
config. Building and running that stub means handing the config to the lab. Nothing else knows of MetaSchedule.
"""

import logging
import random
from collections.abc import Sequence
from typing import Any

import numpy as np
import tvm
from tvm.ir.utils import derived_object
from tvm.s_tir import Schedule
from tvm.s_tir import meta_schedule as ms
from tvm.script import tirx as T

from attn_tune.space.config import Config
from attn_tune.store.records import Trial
from attn_tune.tuner.features import features
from attn_tune.tuner.lab import Lab, Pending
from attn_tune.tuner.task import Task

POPULATION, GENERATIONS, EXPLORATION = 96, 3, 0.125
WARM_UP_SAMPLES = 12
UNLIMITED = 2**30  # the budgets are the tasks' own
TARGET = tvm.target.Target("llvm")  # of the stub, which is never compiled
_sample = tvm.get_global_func("s_tir.schedule.ScheduleSampleCategorical")  # the method converts its lists on each call


def _stub(number: int) -> tvm.IRModule:
    @T.prim_func(s_tir=True)
    def stub():  # type: ignore[no-untyped-def]  # noqa: ANN202
        T.func_attr({"task": number})
        with T.sblock("root"):
            T.evaluate(0)

    return tvm.IRModule({"main": stub})


class _Space:
    """A task's configs by number. Those measured before come first, so that they can be a search's parents."""

    def __init__(self, number: int, task: Task, candidates: list[Config]) -> None:
        self.task, self.stub = task, _stub(number)
        racing = {config.family for config in candidates}
        known = [config for config in task.trials if config.family in racing]
        self.known, self.configs = len(known), list(dict.fromkeys([*known, *candidates]))
        self._choices = tvm.runtime.convert(list(range(len(self.configs))))
        self._weights = tvm.runtime.convert([1 / len(self.configs)] * len(self.configs))
        self._features: dict[int, tvm.runtime.Tensor] = {}
        self._numbers = {config: index for index, config in enumerate(self.configs)}

    def _line(self, config: Config, knob: str) -> list[int]:
        """The configs that differ from this one in that knob at most."""
        values = dict.fromkeys([config.knobs[knob], *self.task.spaces[config.family].knobs[knob]])
        line = (Config.of(config.family, config.knobs | {knob: value}) for value in values)
        return [self._numbers[other] for other in line if other in self._numbers]

    def neighbour(self, index: int, rng: random.Random) -> int:
        """Changes one knob, and at times more: knobs that multiply to a limit can only move together."""
        while True:
            config = self.configs[index]
            index = rng.choice(self._line(config, rng.choice(list(config.knobs))))
            if rng.random() < 0.5:
                return index

    def decide(self, schedule: Schedule, index: int | None = None) -> None:
        choice = _sample(schedule, self._choices, self._weights, index)
        schedule.annotate(schedule.get_sblock("root"), "config", choice)

    def candidate(self, index: int) -> ms.MeasureCandidate:
        self.decide(schedule := Schedule(self.stub), index)
        return ms.MeasureCandidate(schedule, [])

    def features(self, index: int) -> tvm.runtime.Tensor:
        if index not in self._features:
            self._features[index] = tvm.runtime.tensor(
                features(self.task.workload, self.task.device, self.configs[index])[None]
            )
        return self._features[index]


def _index(module: tvm.IRModule) -> int:
    return int(module["main"].body.block.annotations["config"])


@derived_object
class _Mutator(ms.mutator.PyMutator):
    def __init__(self, space: _Space, rng: random.Random) -> None:
        self._space, self._rng = space, rng

    def _initialize_with_tune_context(self, context: Any) -> None:
        pass

    def apply(self, trace: Any, _: Any) -> Any:
        sample = trace.insts[0]
        return trace.with_decision(sample, self._space.neighbour(int(trace.get_decision(sample)), self._rng), True)


@derived_object
class _Features(ms.feature_extractor.PyFeatureExtractor):
    def __init__(self, spaces: Sequence[_Space]) -> None:
        self._spaces = spaces

    def extract_from(self, context: Any, candidates: Any) -> list[tvm.runtime.Tensor]:
        space = self._spaces[int(context.task_name)]
        return [space.features(_index(candidate.sch.mod)) for candidate in candidates]


@derived_object
class _Strategy(ms.search_strategy.PySearchStrategy):
    """Replays what is known, for the database and the cost model, then evolves while trials and time are left."""

    def __init__(self, space: _Space, lab: Lab) -> None:
        self._space, self._lab, self._replayed = space, lab, not space.known
        self._evolution = ms.search_strategy.EvolutionarySearch(
            population_size=POPULATION, init_min_unmeasured=1, genetic_num_iters=GENERATIONS, eps_greedy=EXPLORATION
        )

    def _initialize_with_tune_context(self, context: Any) -> None:
        self._evolution._initialize_with_tune_context(context)

    def pre_tuning(self, *arguments: Any) -> None:
        self._evolution.pre_tuning(*arguments)

    def post_tuning(self) -> None:
        self._evolution.post_tuning()

    def generate_measure_candidates(self) -> list[ms.MeasureCandidate] | None:
        space, task = self._space, self._space.task
        if not self._replayed:
            self._replayed = True
            return [space.candidate(index) for index in range(space.known)]
        if (
            self._lab.out_of_time
            or not task.trials_left
            or (batch := self._evolution.generate_measure_candidates()) is None
        ):
            return None
        return [new for new in batch if space.configs[_index(new.sch.mod)] not in task.trials][: task.trials_left]

    def notify_runner_results(self, candidates: Any, results: Any) -> None:
        self._evolution.notify_runner_results(candidates, results)


@derived_object
class _Builder(ms.builder.PyBuilder):
    """Only names each candidate. The lab builds it, while MetaSchedule goes on to the next task."""

    def build(self, inputs: Any) -> list[ms.builder.BuilderResult]:
        return [ms.builder.BuilderResult(f"{int(x.mod['main'].attrs['task'])} {_index(x.mod)}", None) for x in inputs]


@derived_object
class _Runner(ms.runner.PyRunner):
    def __init__(self, spaces: Sequence[_Space], lab: Lab, faults: list[BaseException]) -> None:
        self._spaces, self._lab, self._faults = spaces, lab, faults

    def run(self, inputs: Any) -> list[ms.runner.RunnerFuture]:
        named = [[int(number) for number in x.artifact_path.split()] for x in inputs]
        jobs = [(self._spaces[task].task, self._spaces[task].configs[index]) for task, index in named]
        return [_future(pending, self._faults) for pending in self._lab.measure(jobs)]


def _future(pending: Pending, faults: list[BaseException]) -> ms.runner.RunnerFuture:
    def result() -> ms.runner.RunnerResult:
        faults.extend(filter(None, [pending.exception()]))
        trial: Trial | None = pending.result()
        if trial is None or trial.time_us is None:
            return ms.runner.RunnerResult(None, trial.status if trial else "out of time")
        return ms.runner.RunnerResult([trial.time_us / 1e6], None)

    return ms.runner.RunnerFuture(pending.done, result)


def evolve(tasks: Sequence[tuple[Task, list[Config]]], lab: Lab, batch: int, seed: int) -> None:
    """Spends each task's trials on its candidates, `batch` at a time. One cost model learns from all the tasks."""
    spaces, rng = [_Space(number, *task) for number, task in enumerate(tasks)], random.Random(seed)
    logger = logging.getLogger(f"{__name__}.tasks")
    logger.disabled = True
    # The Python class takes 20 s to import its rules.
    construct = tvm.get_global_func("s_tir.meta_schedule.TuneContext")

    def context(number: int, space: _Space) -> Any:
        design = ms.space_generator.ScheduleFn(space.decide, [], [], {_Mutator(space, rng): 1.0})
        own_seed, log = 1 + rng.randrange(2**30), ms.logging.get_logging_func(logger)
        return construct(space.stub, TARGET, design, _Strategy(space, lab), str(number), 1, own_seed, log)

    cost_model = ms.cost_model.XGBModel(
        extractor=_Features(spaces),
        config=ms.cost_model.xgb_model.XGBConfig(max_depth=6, nthread=1, seed=seed),
        num_warmup_samples=WARM_UP_SAMPLES,
        early_stopping_rounds=8,
    )
    faults: list[BaseException] = []  # the lab's, such as a full disk; TVM would pass on only their text
    callers_state = np.random.get_state()
    np.random.seed(seed)  # the cost model draws its first scores from NumPy's global generator
    try:
        ms.task_scheduler.RoundRobin().tune(
            tasks=[context(*numbered) for numbered in enumerate(spaces)],
            task_weights=[1.0] * len(spaces),
            max_trials_global=UNLIMITED,
            max_trials_per_task=UNLIMITED,
            num_trials_per_iter=batch,
            builder=_Builder(),
            runner=_Runner(spaces, lab, faults),
            measure_callbacks=[ms.measure_callback.AddToDatabase(), ms.measure_callback.UpdateCostModel()],
            database=ms.database.MemoryDatabase(),
            cost_model=cost_model,
        )
    except RuntimeError:
        if faults:
            raise faults[0] from None
        raise
    finally:
        np.random.set_state(callers_state)
