"""Several architectures and seeds on one task."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from keras_gates.models.build import build_model, units_for
from keras_gates.models.names import parse
from keras_gates.plots.style import line
from keras_gates.study.interrupts import deferring_interrupts
from keras_gates.study.results import Result
from keras_gates.study.settings import Settings
from keras_gates.study.training import train_run
from keras_gates.tasks.task import Task
from keras_gates.tracking.store import Store


def checked_names(task: Task, models: Sequence[str], settings: Settings) -> list[str]:
    """The models' names, once each is known to fit the task: no mistake waits for its turn."""
    names = list(dict.fromkeys(parse(name).name for name in models))
    values = settings.completed(task.codec.defaults(task.examples["train"]))
    for name in names:
        build_model(name, task.codec.shape, units=4)
        if settings.parameters:
            units_for(settings.parameters, name, task.codec.shape, values["embedding"])
    return names


def runs(
    task: Task,
    names: Sequence[str],
    seeds: Sequence[int],
    settings: Settings,
    store: Store,
    progress: Callable[[str, int, int, int, float], None] | None = None,
) -> Iterator[Result]:
    """Train `checked_names` seed by seed, so that an interrupted comparison has every model."""
    with deferring_interrupts() as allow_interrupt:

        def report(*where: Any) -> None:
            allow_interrupt()
            if progress:
                progress(*where)

        for seed, (index, name) in itertools.product(seeds, enumerate(names)):
            allow_interrupt()
            on_step = functools.partial(report, name, seed)
            yield train_run(task, name, settings, seed, store, line(index)["color"], on_step)


def _checked_runs(
    task: Task,
    models: Sequence[str],
    seeds: Sequence[int],
    settings: Settings,
    experiment: str | None,
) -> list[Result]:
    names = checked_names(task, models, settings)
    return list(runs(task, names, seeds, settings, Store(experiment or task.name)))


def compare(
    task: Task,
    models: Sequence[str] = ("rnn", "lstm", "gru"),
    *,
    seeds: int = 1,
    experiment: str | None = None,
    **settings: Any,
) -> list[Result]:
    """Train each model with each seed, as one MLflow run each.

    Args:
        task: from `load_task`.
        models: names, as `keras-gates models` lists them.
        experiment: MLflow's. Default: the task's name.
        **settings: the command's training flags, such as `units`, `steps` or `truncate`.
    """
    return _checked_runs(task, models, range(seeds), Settings(**settings), experiment)


def train(
    task: Task,
    model: str = "lstm",
    *,
    seed: int = 0,
    experiment: str | None = None,
    **settings: Any,
) -> Result:
    """Train one model, as `compare` does."""
    (result,) = _checked_runs(task, [model], [seed], Settings(**settings), experiment)
    return result
