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


def _at_least(censored: list[bool]) -> str:
    return "≥ " if 2 * sum(censored) > len(censored) else ""


def why_no_context(results: list[Result]) -> str:
    """Of one model's seeds, where none has a context."""
    if all(result.status == "diverged" for result in results):
        return "diverged"
    if not any(result.learned for result in results):
        return "not learned"
    return "none" if any(result.context_curve for result in results) else "not measured"


def _context(results: list[Result]) -> str:
    used = [result for result in results if result.context]
    steps = _spread((result.context for result in used), "{:,.0f}".format)
    found = (
        _at_least([r.context_censored for r in used]) + steps if used else why_no_context(results)
    )
    failed = sum(not result.learned for result in results)
    return f"{found}, {failed} not learned" if 0 < failed < len(results) else found


def _row(name: str, results: list[Result], metric: str) -> list[str]:
    reaches = [result.reach for result in results if result.reach]
    steps = _spread((reach.steps for reach in reaches), "{:,.0f}".format)
    regimes = collections.Counter(r.reach.regime if r.reach else r.status for r in results)
    return [
        name,
        _spread((result.metrics[metric] for result in results), lambda value: score(metric, value)),
        _context(results),
        _at_least([reach.censored for reach in reaches]) + steps,
        ", ".join(
            f"{kind} ×{n}" if len(regimes) > 1 else kind for kind, n in regimes.most_common()
        ),
        f"{results[0].parameters:,}",
        terminal.duration(sum(result.seconds for result in results) / len(results)),
    ]


def _window(results: list[Result], metric: str) -> str:
    """What the best run that has learned needs."""
    from keras_gates.reach.context_curve import describe_window
    from keras_gates.reach.wording import count
    from keras_gates.tasks.scores import HIGHER_IS_BETTER

    choose = max if metric in HIGHER_IS_BETTER else min
    best = choose((r for r in results if r.learned), key=lambda r: r.metrics[metric], default=None)
    if best is None or best.context_curve is None:
        return ""
    name = f"{best.model} seed {best.seed}" if any(r.seed for r in results) else best.model
    subject = f"The best model, {name}," if len(results) > 1 else "The model"
    if best.context is None:
        return f"{subject} gains nothing from history beyond noise."
    used = "at least " * best.context_censored + f"its last {count(best.context)}"
    return f"{subject} uses {used}.\n{describe_window(best.context_curve)}"


def print_comparison(task: "Task", results: list[Result]) -> None:
    metric, groups = task.codec.metric, by_model(results)
    rows = [_row(name, group, metric) for name, group in groups.items()]
    rows.append([f"({task.codec.baseline_name})", score(metric, task.baseline[metric]), *[""] * 5])
    tested = f"test {metric.replace('_', ' ')}"
    print()
    terminal.print_table(
        ["model", tested, "context", "reach", "regime", "parameters", "time"], rows, {1, 2, 3, 5, 6}
    )
    print("\nContext: the last steps that hold 90% of history's effect on the output.")
    print("Reach: the steps back that hold 99% of the last output's gradient.")
    if any(result.status == "finished" and not result.learned for result in results):
        print("Not learned: it doesn't beat the baseline beyond noise.")
    if len(results) > len(groups):
        print("Median and range over seeds.")
    if window := _window(results, metric):
        print(f"\n{window}")
