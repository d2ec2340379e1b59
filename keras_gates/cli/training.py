"""The commands that train: `compare`, `train` and `horizon`."""

import dataclasses
import functools
import os
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from keras_gates.cli import tables, terminal
from keras_gates.cli.arguments import fields_of
from keras_gates.cli.main import INTERRUPTED
from keras_gates.study.results import Result, by_model
from keras_gates.study.settings import Settings
from keras_gates.tasks.files import ReadOptions
from keras_gates.tracking import store

if TYPE_CHECKING:
    from keras_gates.tasks.task import Task


@dataclasses.dataclass
class _Outcome:
    task: "Task"
    results: list[Result]
    interrupted: bool = False

    def to_json(self) -> dict[str, Any]:
        task, codec = self.task, self.task.codec
        described = {
            "name": task.name,
            "kind": codec.kind,
            "length": codec.length,
            "metric": codec.metric,
        }
        return {
            "task": described | {"baseline": task.baseline, "notes": task.notes},
            "runs": [result.to_json() for result in self.results],
            "interrupted": self.interrupted,
        }


def _train_all(arguments: Namespace, models: Sequence[str], seeds: Sequence[int]) -> _Outcome:
    settings = Settings(**fields_of(arguments, Settings))
    with terminal.Progress() as progress:
        progress.waiting("preparing the data")
        from keras_gates.tasks.task import load_task

        options = {
            name: getattr(arguments, name)
            for name in ("length", "input", "from_folder", "generate")
        }
        task = load_task(arguments.task, **options, **fields_of(arguments, ReadOptions))
        outcome, metric, total = _Outcome(task, []), task.codec.metric, len(models) * len(seeds)

        from keras_gates.study.comparison import checked_names, runs

        names = checked_names(task, models, settings)
        where = store.Store(arguments.experiment or task.name)
        sizes = ", ".join(f"{len(examples):,} {part}" for part, examples in task.examples.items())
        progress.say(f"{task.name}: {sizes} sequences of up to {task.codec.shape.length:,} steps")
        for line in task.notes:
            progress.say(line)

        def label(name: str, seed: int) -> str:
            return f"[{len(outcome.results) + 1}/{total}] {name}" + f" seed {seed}" * (
                len(seeds) > 1
            )

        def report(name: str, seed: int, done: int, steps: int, loss: float) -> None:
            progress.step(label(name, seed), done, steps, loss)

        progress.waiting("building the model")
        try:
            for result in runs(task, names, seeds, settings, where, report):
                found = f"{metric.replace('_', ' ')} {tables.score(metric, result.metrics[metric])}"
                if result.status == "diverged":
                    found = (
                        f"diverged at step {result.steps:,}; try a lower --learning-rate or --clip"
                    )
                progress.say(
                    f"{label(result.model, result.seed)}: {found} ({result.engine} engine)"
                )
                outcome.results.append(result)
        except KeyboardInterrupt:
            outcome.interrupted = True
            progress.say(f"Interrupted. {len(outcome.results)} finished run(s) are kept.")
    return outcome


def _draw(outcome: _Outcome) -> Path | None:
    groups = {
        n: [r.reach for r in group if r.reach] for n, group in by_model(outcome.results).items()
    }
    if not (reaches := {name: group for name, group in groups.items() if group}):
        return None
    from keras_gates.plots.figures import plot_reach

    folder = store.local_folder(store.tracking_uri())  # known to be writable by now
    path = folder / "figures" / f"reach-{outcome.results[0].run_id[:8]}.png"
    path.parent.mkdir(parents=True, exist_ok=True)
    plot_reach(reaches, title=f"{outcome.task.name}: gradient by lag, after training").savefig(path)
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path


def compare(arguments: Namespace) -> int:
    outcome = _train_all(arguments, arguments.models, range(arguments.seeds))
    figure = _draw(outcome)
    if arguments.json:
        terminal.print_json(outcome.to_json() | {"figure": figure and str(figure.resolve())})
    elif outcome.results:
        tables.print_comparison(outcome.task, outcome.results)
        print(*[f"Figure: {figure}"] * bool(figure), "Compare the runs: keras-gates ui", sep="\n")
    return INTERRUPTED * outcome.interrupted


def train(arguments: Namespace) -> int:
    output: Path = arguments.output
    if output.suffix != ".keras" or not output.parent.is_dir() or output.is_dir():
        raise ValueError(
            f"--output must be a .keras file in a folder that exists. Received {output}."
        )
    if output.exists() and not arguments.overwrite:
        raise ValueError(f"{output} exists. Name another file with --output, or pass --overwrite.")
    if not os.access(output.parent, os.W_OK):
        raise ValueError(f"{output.parent} can't be written to. Name another file with --output.")
    outcome = _train_all(arguments, [arguments.model], [arguments.seed])
    if trained := next((result.predictor for result in outcome.results), None):
        trained.save(output)
    if arguments.json:
        terminal.print_json(outcome.to_json() | {"output": trained and str(output.resolve())})
    elif trained:
        tables.print_comparison(outcome.task, outcome.results)
        print(f"Saved {output}. Use it with: keras-gates predict {output} ...")
    return INTERRUPTED if outcome.interrupted else int(trained is None)


def horizon(arguments: Namespace) -> int:
    settings, found, status = vars(Settings(**fields_of(arguments, Settings))), {}, 0
    with terminal.Progress() as progress:
        from keras_gates.study.comparison import checked_names
        from keras_gates.study.horizon import SHORTEST
        from keras_gates.study.horizon import horizon as search
        from keras_gates.tasks.task import load_task

        checked_names(
            load_task(arguments.task, length=SHORTEST), arguments.models, Settings(**settings)
        )

        def report(name: str, length: int, seed: int, done: int, steps: int, loss: float) -> None:
            progress.step(f"{name}, length {length:,}, seed {seed}", done, steps, loss)

        options = {
            "max_length": arguments.max_length,
            "experiment": arguments.experiment,
            **settings,
        }
        try:
            for name in arguments.models:
                found[name] = search(
                    arguments.task, name, progress=functools.partial(report, name), **options
                )
        except KeyboardInterrupt:
            status = INTERRUPTED
            progress.say(f"Interrupted. {len(found)} finished model(s) are kept.")
    if arguments.json:
        terminal.print_json(
            {"task": arguments.task, "models": {n: vars(h) for n, h in found.items()}}
        )
    elif found:
        rows = [[name, str(h.solved or "–"), str(h.failed or "–")] for name, h in found.items()]
        terminal.print_table(["model", "learned at length", "failed at"], rows, right={1, 2})
    return status
