"""Horizon: the longest lag at which an architecture learns a synthetic task."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from keras_gates.models.names import parse
from keras_gates.study.fitting import Fitting, Progress
from keras_gates.study.settings import Settings
from keras_gates.tasks.kinds.synthetic import SYNTHETIC, Synthetic
from keras_gates.tasks.scores import HIGHER_IS_BETTER, Scores
from keras_gates.tasks.task import Task, load_task
from keras_gates.tracking.run_log import RunLog
from keras_gates.tracking.store import Store
from keras_gates.tracking.versions import versions

SHORTEST, LONGEST = 10, 640
_SEEDS = 3


@dataclasses.dataclass(frozen=True)
class Horizon:
    """A bracket: learned at length `solved` and not at `failed`. None where the grid has no such.

    Attributes:
        scores: by length, the best validation score of each seed that was tried.
    """

    solved: int | None
    failed: int | None
    scores: dict[int, list[float]]
    run_id: str


def horizon(
    task: str,
    model: str,
    *,
    max_length: int = LONGEST,
    experiment: str | None = None,
    progress: Callable[[int, int, int, int, float], None] | None = None,
    **settings: Any,
) -> Horizon:
    """Double the length from 10 until most of three seeds fail to learn the task in the budget.

    Args:
        task: "adding", "copy" or "temporal-order".
        max_length: the last length to try.
        progress: called with the length, the seed, steps done, steps in all and the recent loss.
        **settings: as for `compare`; `steps` is the budget.
    """
    checked, model = Settings(**settings), parse(model).name
    if task not in SYNTHETIC:
        raise ValueError(
            f"A horizon needs a task of any length: {', '.join(SYNTHETIC)}. Got {task!r}."
        )
    if max_length < SYNTHETIC[task].shortest:
        raise ValueError(f"The task {task} needs a length of at least {SYNTHETIC[task].shortest}.")
    solved = failed = None
    scores: dict[int, list[float]] = {}
    for length in _grid(max_length):
        loaded, found = load_task(task, length=length), scores.setdefault(length, [])
        wins = 0
        while max(wins, len(found) - wins) <= _SEEDS // 2:
            report = functools.partial(progress, length, len(found)) if progress else None
            score, is_solved = _attempt(loaded, model, checked, len(found), report)
            found.append(score)
            wins += is_solved
        if wins <= _SEEDS // 2:
            failed = length
            break
        solved = length

    log = RunLog.new(Store(experiment or f"{task} horizon"), model)
    used = checked.completed(loaded.codec.defaults(loaded.examples["train"]))
    log.params({"task": task, "model": model, "max_length": max_length, **used, **versions()})
    log.metrics({"horizon/solved": solved, "horizon/failed": failed})
    for length, found in scores.items():
        log.metrics(
            {f"horizon/seed_{n}/{loaded.codec.metric}": s for n, s in enumerate(found)}, length
        )
    log.close("FINISHED")
    return Horizon(solved, failed, scores, log.run_id)


def _grid(max_length: int) -> list[int]:
    doublings = range((max_length // SHORTEST).bit_length())
    return sorted({*(SHORTEST << n for n in doublings), max_length})


def _attempt(
    task: Task, model: str, settings: Settings, seed: int, report: Progress | None
) -> tuple[float, bool]:
    """Train until the task is solved or the budget is spent."""
    codec, fitting = task.codec, Fitting(task, model, settings, seed)
    assert isinstance(codec, Synthetic)
    sign = -1 if codec.metric in HIGHER_IS_BETTER else 1

    def is_solved(_: Scores | None = None) -> bool:
        return fitting.best_rank <= sign * codec.solved

    fitting.run(progress=report, on_validation=is_solved)
    return sign * fitting.best_rank, is_solved()
