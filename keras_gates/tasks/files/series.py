"""A table as a time series: oldest row first, one row a time step."""

import re

import numpy as np

from keras_gates.tasks.files.cells import COUNTER_NAMES, is_clock, is_gap, is_value, respellings
from keras_gates.tasks.files.errors import listed, quoted
from keras_gates.tasks.files.grid import grid_positions
from keras_gates.tasks.files.numerals import read_numbers
from keras_gates.tasks.files.records import Series
from keras_gates.tasks.files.source import Source
from keras_gates.tasks.files.table import Column, Table
from keras_gates.tasks.files.timeline import Timeline, find_timeline

_SUMMARY = re.compile(r"((grand )?totals?|sum|summe|gesamt|average|mean):?", re.I)
_ABSENT = -1


def read_series(table: Table) -> Series:
    table = _without_units_and_totals(table)
    source, target = table.source, table.target()
    if target and not target.is_numeric:
        raise source.error(
            f"column {quoted(target.name)} holds no numbers to forecast. Choose another --target, "
            "or pass --kind classification."
        )
    timeline = find_timeline(table, target)
    features = [c for c in table.columns if not timeline or c not in timeline.columns]
    numbers = {column: read_numbers(table, column) for column in features if column.is_numeric}
    if not numbers:
        raise source.error("has no column of numbers. If it is no series, pass --kind.")

    rows = _rows_in_time(table, timeline) if timeline else np.arange(len(table.lines))
    counters = [c for c in numbers if c is not target and _is_counter(c, numbers[c])]
    counters = counters[: len(numbers) - 1]
    if counters and not timeline and source.options.time_column is None:
        first = numbers[counters[0]]
        if first[0] > first[-1]:
            source.note(f"reversed the rows, since {quoted(counters[0].name)} counts down.")
            rows = rows[::-1]
    words = [column for column in features if column not in numbers]
    # Inputs and later splits keep everything: the training file has decided what is a feature.
    unused = counters + [c for c in words if not _is_category(c)] if source.decides else []
    if unused:
        names = listed(column.name for column in unused)
        source.note(f"left out of the features, since they count, name or never change: {names}.")

    return Series(
        columns={c.name: np.append(numbers[c], np.nan)[rows] for c in numbers if c not in unused},
        categories={c.name: _categories(c, rows) for c in words if c not in unused},
        target=target.name if target else None,
        inserted=int((rows == _ABSENT).sum()),
    )


def with_columns_of(model: Series, series: Series, source: Source) -> Series:
    """The series with the training split's columns, in their order and letter case."""

    def pick(wanted: dict, held: dict) -> dict:
        by_key = {name.casefold(): values for name, values in held.items()} | held
        lacking = [name for name in wanted if name.casefold() not in by_key and name not in held]
        if lacking:
            raise source.error(f"lacks values in the training file's column(s) {listed(lacking)}.")
        return {name: by_key[name if name in held else name.casefold()] for name in wanted}

    columns = pick(model.columns, series.columns)
    return Series(columns, pick(model.categories, series.categories), model.target, series.inserted)


def _without_units_and_totals(table: Table) -> Table:
    if len(table.lines) < 3:
        return table
    first = [column.cells[0] for column in table.columns]
    if len(first) > 1 and not any(map(is_value, first)) and _has_units(table):
        table.source.note(f"skipped line {table.lines[0]}, a row of units.")
        table = table[1:]
    if any(
        _SUMMARY.fullmatch(c.cells[-1]) and c.cells.count(c.cells[-1]) == 1 for c in table.columns
    ):
        table.source.note(f"skipped line {table.lines[-1]}, a row of totals.")
        table = table[:-1]
    return table


def _has_units(table: Table) -> bool:
    """A first row of mere gaps is a time step, unless the other rows have dates."""
    valued = [column for column in table.columns if not column.is_words]
    return any(c.is_dates or c.cells[0] == "-" or not is_gap(c.cells[0]) for c in valued)


def _rows_in_time(table: Table, timeline: Timeline) -> np.ndarray:
    """For each time step the index of its row, or _ABSENT."""
    source, times = table.source, timeline.times
    names = listed(column.name for column in timeline.columns)
    order = np.arange(len(times))
    if times[0] > times[-1]:
        order = order[::-1]
    order = order[np.argsort(times[order], kind="stable")]
    moved = {1: "are in order of", -1: "were reversed into order of", 0: "were sorted by"}
    steps = np.diff(order)
    source.note(f"rows {moved[int((steps == 1).all()) or -int((steps == -1).all())]} {names}.")

    repeated = [table.lines[row] for row in order[1:][times[order][1:] == times[order][:-1]]]
    if len(repeated) > max(1, len(times) / 10):
        raise source.error(
            f"repeats an earlier time in {names}, as {len(repeated):,} rows do, so the file may "
            "mix several series. Keep one, or pass --time-column with a finer column or 'none'.",
            repeated[0],
        )
    if repeated:
        source.note(f"kept the rows that repeat a time, on line(s) {listed(repeated)}.")

    positions = grid_positions(times[order])
    if positions is None:
        source.note("the times are not evenly spaced; each row counts as one step.")
        return order
    rows = np.full(positions[-1] + 1, _ABSENT)
    rows[positions] = order
    if len(rows) > len(order):
        source.note(f"inserted {len(rows) - len(order):,} row(s) of gaps for missing time steps.")
    return rows


def _is_counter(column: Column, values: np.ndarray) -> bool:
    if len(values) < 2:
        return False
    if column.key in COUNTER_NAMES - {"t", "no"} and (values % 1 == 0).all():
        return len(np.unique(values)) == len(values)
    # "T" and "NO" are also measurements, so they have to count like any other column.
    plausible = column.key in COUNTER_NAMES or column.is_unnamed or len(values) >= 20
    steps = np.diff(values)
    if plausible and column.key in COUNTER_NAMES and ((steps >= 1).all() or (steps <= -1).all()):
        return bool(np.median(np.abs(steps)) == 1)
    return plausible and bool((np.diff(np.sort(values)) == 1).all())


def _is_category(column: Column) -> bool:
    if column.is_dates or column.mostly(is_clock) or all(map(is_gap, column.distinct)):
        return False
    if len(set(column.cells)) == 1:
        return False
    return column.repeats or len(column.cells) < 20


def _categories(column: Column, rows: np.ndarray) -> list[str | None]:
    # "None" is a fair category, as of precipitation.
    gaps = {cell for cell in ["", *column.distinct] if is_gap(cell) and cell.lower() != "none"}
    usual = respellings(column.cells)
    cells = [None if cell in gaps else usual.get(cell, cell) for cell in column.cells] + [None]
    return [cells[row] for row in rows.tolist()]
