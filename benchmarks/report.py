"""Markdown tables, printed row by row as they are measured."""

import statistics
from collections.abc import Iterable


def heading(title: str, columns: Iterable[str]) -> None:
    columns = list(columns)
    print(f"\n### {title}\n")
    row(*columns)
    print("|---|" + "--:|" * (len(columns) - 1))


def row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def milliseconds(seconds: float) -> str:
    value = seconds * 1000
    return f"{value:.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"


def times(ratio: float) -> str:
    return f"{ratio:.2f}×" if ratio < 10 else f"{ratio:.0f}×"


def mean_ratio(ratios: Iterable[float]) -> str:
    return f"**{times(statistics.geometric_mean(ratios))}**"
