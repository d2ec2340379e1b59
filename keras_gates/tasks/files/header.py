"""Where a table's data starts, and which row above it names the columns."""

import re
from collections import Counter
from itertools import takewhile

from keras_gates.tasks.files.cells import USUAL_NAMES, is_gap, is_value, share
from keras_gates.tasks.files.rows import Row

_MAX_TITLE_ROWS = 50
_SENTENCE = re.compile(r"(?:\S+\s+){3,}\S+[.!?]|(?:\S+\s+){12,}\S+")
_NAME = re.compile(r"[\w.-]*\w(?: \w+)?")


def is_caption(row: Row, width: int) -> bool:
    """A title, comment or footnote: words that don't fill the table's columns."""
    first = row.cells[0]
    if "\n" in first:
        return False
    if first.lower().startswith("sep=") or (first.startswith("#") and len(row.cells) != width):
        return True
    return width > 1 and len(row.filled) == 1 and bool(first) and not is_value(first)


def find_header(rows: list[Row], width: int, wanted: str | None) -> tuple[Row | None, int]:
    """The header if there is one, and the index of the first row of data."""
    start = len(list(takewhile(lambda row: is_caption(row, width), rows[:_MAX_TITLE_ROWS])))
    if wanted == "no" or start == len(rows):
        return None, start % len(rows)
    below = [row.cells for row in rows[start + 1 :] if len(row.cells) == width]
    sample = list(zip(*below[:500], strict=True))
    typed = [index for index, cells in enumerate(sample) if share(is_value, cells) > 0.5]
    found = _above_values(rows, start, typed) if typed else _above_words(rows, start, below)
    if found is None and wanted == "yes":
        found = start
    return (None, start) if found is None else (rows[found], found + 1)


def _usual_names(row: Row) -> int:
    return sum(cell.lower() in USUAL_NAMES for cell in row.cells)


def _above_values(rows: list[Row], start: int, typed: list[int]) -> int | None:
    """Of the rows above the first numbers or dates, the one that names the most columns."""
    numbered = [str(number) for number in range(len(rows[start].filled))]
    if len(numbered) > 2 and rows[start].filled == numbered:
        return start  # as pandas writes unnamed columns

    def is_data(row: Row) -> bool:
        cells = [row.cells[index] for index in typed if index < len(row.cells)]
        return len(cells) == len(typed) and all(is_value(cell) or is_gap(cell) for cell in cells)

    def merit(index: int) -> tuple[int, int, int]:
        names = {cell for cell in rows[index].filled if cell[0].isalnum()}
        return len(names), _usual_names(rows[index]), index

    def could_name(row: Row) -> bool:
        if _usual_names(row):
            return not is_value(row.cells[0])
        return not any(is_value(cell) or _SENTENCE.fullmatch(cell) for cell in row.cells)

    above = takewhile(lambda row: not is_data(row), rows[start : start + _MAX_TITLE_ROWS])
    candidates = [index for index, row in enumerate(above, start) if could_name(row)]
    return max(candidates, key=merit, default=None)


def _above_words(rows: list[Row], start: int, below: list[tuple[str, ...]]) -> int | None:
    """Among words a header shows by its usual names, or by being unlike all that follows."""
    counts = [Counter(cells) for cells in zip(*below, strict=True)]

    def recurs(row: Row, times: int) -> bool:
        return any(cell and n[cell] > times for cell, n in zip(row.cells, counts, strict=False))

    first = rows[start]
    short = all(len(cell.split()) <= 3 for cell in first.cells)
    if short and _usual_names(first) and not recurs(first, 1):
        return start
    if start + 1 < len(rows) and _usual_names(rows[start + 1]) > 1:
        return start + 1  # under a row of group names
    if len(below) < 4 or recurs(first, 0) or not all(map(_NAME.fullmatch, first.filled)):
        return None
    has_classes = any(min(column.values()) > 1 for column in counts)
    all_longer = all(share(lambda cell: " " in cell, column) > 0.9 for column in counts)
    one_word_each = not any(" " in cell for cell in first.cells)
    return start if has_classes or (all_longer and one_word_each) else None
