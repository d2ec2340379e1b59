"""What a file holds, from its suffix and its first lines."""

import re
from statistics import fmean

from keras_gates.tasks.files import cells
from keras_gates.tasks.files.labelled import find_text, label_candidates
from keras_gates.tasks.files.rows import find_separator, split_head, usual_width
from keras_gates.tasks.files.source import Source
from keras_gates.tasks.files.table import Column, Table

TABLE_SUFFIXES = (".csv", ".tsv", ".tab")
_MAX_CLASSES = 2000


def is_table(source: Source) -> bool:
    if source.suffix in TABLE_SUFFIXES or source.options.separator:
        return True
    separator = find_separator(source)
    rows = [[cell.strip() for cell in row] for row in split_head(source, separator)]
    width = usual_width(rows)
    even = [row for row in rows if len(row) == width]
    if len(even) < 0.75 * len(rows) or not even:
        return False
    if fmean(all(cells.is_value(c) or cells.is_gap(c) for c in row) for row in even) >= 0.7:
        return True
    if fmean(sum(map(bool, row)) > 1 for row in even) < 0.75:
        return False  # indented lines, or lines that end in a comma
    if separator in "\t|":
        return True
    # Prose puts a space after its commas. A table may too, but then it has a header or values.
    tight = re.compile(f"{separator}(?!\\d{{3}}\\b)[^\\s]")
    lines = [line for line in source.head if line.strip()]
    named = sum(cell.lower() in cells.USUAL_NAMES for cell in even[0]) > 1
    valued = any(cells.share(cells.is_value, column) > 0.8 for column in zip(*even, strict=True))
    return named or (
        len(even) > 1 and (valued or fmean(bool(tight.search(x)) for x in lines) > 0.9)
    )


def table_kind(table: Table) -> str:
    """Texts with repeating answers are classification, with varied ones pairs; the rest series."""
    keys = {column.key for column in table.columns}
    text = find_text(table)
    if keys & {"source", "src"} and keys & cells.TARGET_NAMES and not keys & cells.TEXT_NAMES:
        return "pairs"
    if text is None:
        return "series"
    labels = label_candidates(table, text)
    if _is_series(table, text, labels):
        return "series"
    if len(labels) != 1 or labels[0].key in cells.LABEL_NAMES or _holds_classes(labels[0]):
        return "classification"
    # Too few rows for labels to repeat: single words that answer sentences are still labels.
    is_short = (
        len(table.lines) < 200 and text.is_prose and not any(" " in c for c in labels[0].sample)
    )
    return "classification" if is_short and not keys & cells.SOURCE_NAMES else "pairs"


def _holds_classes(column: Column) -> bool:
    whole = not column.is_numeric or len(column.distinct) <= 20 or column.mostly(str.isdecimal)
    return column.repeats and len(column.distinct) <= _MAX_CLASSES and whole


def _is_series(table: Table, text: Column, labels: list[Column]) -> bool:
    """Whether the words in a table are an aside to its numbers."""
    numeric = [c for c in table.columns if c.is_numeric and c.key not in cells.COUNTER_NAMES]
    target = table.find(table.source.options.target)
    if not numeric or table.source.options.text_column or (target and target not in numeric):
        return False
    if table.source.options.time_column:
        return True
    has_classes = any(c.key in cells.LABEL_NAMES or _holds_classes(c) for c in labels)
    dated = any(c.is_dates or c.key in cells.TIME_NAMES | {"year"} for c in table.columns)
    if text.key in cells.TEXT_NAMES or (text.is_prose and len(text.distinct) > 1):
        return (dated and (text.repeats or not has_classes)) or (text.repeats and len(numeric) > 1)
    if any(column.key in cells.LABEL_NAMES for column in labels) and not text.repeats:
        return False
    return dated or text.repeats or not has_classes
