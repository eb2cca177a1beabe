"""The progress display, on standard error."""

from collections.abc import Sequence

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TextColumn, TimeElapsedColumn

from attn_tune.store.records import OK
from attn_tune.tuner.task import Task


class Display(Progress):
    """A bar for each workload on a terminal; elsewhere, a line for each stage."""

    def __init__(self, shown: bool) -> None:
        name, best = (TextColumn(text, markup=False) for text in ("{task.description}", "{task.fields[best]}"))
        columns = name, BarColumn(20), MofNCompleteColumn(), TimeElapsedColumn(), best
        console = Console(stderr=True, quiet=not shown, markup=False, highlight=False, emoji=False)
        super().__init__(
            *columns,
            console=console,
            transient=True,
            refresh_per_second=2,
            disable=not console.is_terminal or not shown,
        )
        self._bars: dict[Task, TaskID] = {}

    def say(self, text: str) -> None:
        self.console.print(text, soft_wrap=True)

    def follow(self, tasks: Sequence[Task]) -> None:
        for bar in self._bars.values():
            self.remove_task(bar)
        self._bars = {task: self.add_task(task.workload.name, total=task.budget, best="") for task in tasks}
        for task in tasks:
            self.refresh_task(task)

    def refresh_task(self, task: Task) -> None:
        best = "".join(f"{trial.time_us:,.1f} µs  {trial.config.family}" for trial in task.ranking[:1])
        failed = sum(trial.status != OK for trial in task.trials.values())
        self.update(self._bars[task], completed=len(task.trials), best=f"{best}  {failed} failed" if failed else best)
