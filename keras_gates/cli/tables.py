"""A comparison as a table."""

import collections
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from keras_gates.cli import terminal
from keras_gates.study.results import Result, by_model, median_and_range

if TYPE_CHECKING:
    from keras_gates.tasks.task import Task


def score(metric: str, value: float) -> str:
    if metric in ("accuracy", "f1", "error_rate"):
        return f"{value:.1%}"
    return f"{value:,.0f}" if value >= 1000 else f"{value:#.3g}".rstrip(".")


def _spread(values: Iterable[float | None], show: Callable[[float], str]) -> str:
    if (found := median_and_range(values)) is None:
        return "–"
    median, low, high = map(show, found)
    return median if low == high else f"{median} ({low} to {high})"


def _row(name: str, results: list[Result], metric: str) -> list[str]:
    reaches = [result.reach for result in results if result.reach]
    steps = _spread((reach.steps for reach in reaches), "{:,.0f}".format)
    is_bound = 2 * sum(reach.censored for reach in reaches) > len(reaches)
    regimes = collections.Counter(r.reach.regime if r.reach else r.status for r in results)
    return [
        name,
        _spread((result.metrics[metric] for result in results), lambda value: score(metric, value)),
        "≥ " * is_bound + steps,
        ", ".join(
            f"{kind} ×{n}" if len(regimes) > 1 else kind for kind, n in regimes.most_common()
        ),
        f"{results[0].parameters:,}",
        terminal.duration(sum(result.seconds for result in results) / len(results)),
    ]


def print_comparison(task: "Task", results: list[Result]) -> None:
    metric, groups = task.codec.metric, by_model(results)
    rows = [_row(name, group, metric) for name, group in groups.items()]
    rows.append(
        [f"({task.codec.baseline_name})", score(metric, task.baseline[metric]), "", "", "", ""]
    )
    columns = ["model", f"test {metric.replace('_', ' ')}", "reach", "regime", "parameters", "time"]
    print()
    terminal.print_table(columns, rows, right={1, 2, 4, 5})
    print("\nReach: the steps back that hold 99% of the last output's gradient.", end="")
    print(" Median and range over seeds." if len(results) > len(groups) else "")
