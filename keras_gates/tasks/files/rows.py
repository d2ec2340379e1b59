"""Delimited text into rows of cells."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from keras_gates.tasks.files.cells import TEXT_NAMES, is_value
from keras_gates.tasks.files.options import SEPARATORS
from keras_gates.tasks.files.source import Source

_DECIMAL_COMMA = re.compile(r"-?\d+(,\d+)?")
_POOL_SIZE = 100_000


class Row(NamedTuple):
    line: int
    cells: tuple[str, ...]

    @property
    def filled(self) -> list[str]:
        return [cell for cell in self.cells if cell]


class _BadQuote(Exception):
    def __init__(self, line: int) -> None:
        self.line = line


def usual_width(rows: Iterable[tuple[str, ...] | list[str]]) -> int:
    counts = Counter(map(len, rows))
    return max(counts, key=lambda width: (counts[width], width > 1), default=0)


def split_head(source: Source, separator: str) -> list[list[str]]:
    """The first rows, leniently: enough to judge a separator."""
    lines = (line.strip(" ")[:1000] for line in source.head[:200] if line.strip())
    quote = None if separator == "\t" else '"'
    try:
        return list(csv.reader(lines, delimiter=separator, quotechar=quote, skipinitialspace=True))
    except csv.Error:
        return []


def find_separator(source: Source) -> str:
    """The separator that splits the most rows evenly; a tab for a single column."""
    if source.options.separator:
        return SEPARATORS[source.options.separator]
    if _is_one_column(source):
        return "\t"

    def evenness(separator: str) -> float:
        rows = split_head(source, separator)
        split = [row for row in rows if len(row) > 1]
        if separator == " ":
            split = [row for row in split if all(map(is_value, row))]
        if not split or len(split) < len(rows) / 3:
            return 0
        width = usual_width(split)
        # Spaces also part a date from its time, so they only win where nothing else splits.
        return sum(len(row) == width for row in split) / len(rows) / (10 if separator == " " else 1)

    best = max(SEPARATORS.values(), key=evenness)
    return "\t" if best == " " and ":" in source.head[-1] else best


def _is_one_column(source: Source) -> bool:
    """One name above lines whose commas are punctuation or decimal marks."""
    first, *rest = [line.strip() for line in source.head if line.strip()] or [""]
    if first.lower() in TEXT_NAMES:
        return True
    named = "," not in first or source.options.decimal == "comma"
    return named and all(_DECIMAL_COMMA.fullmatch(line) for line in rest)


def read_rows(source: Source, separator: str) -> list[Row]:
    """All rows that hold anything, their cells stripped."""
    try:
        return list(_parse(source, separator, quotes=True))
    except _BadQuote as bad:
        if separator != "\t":
            raise source.error(
                "a quoted field is not closed where it ends. "
                'Put the whole field in quotes and double those inside it: "say ""hi""".',
                bad.line,
            ) from None
    # Most TSV files are written with no quoting, so their quotes belong to the text.
    return list(_parse(source, separator, quotes=False))


def _swallows_rows(fields: list[str]) -> bool:
    """Whether two stray quotes have joined lines that are each a whole row."""
    lines = filter(str.strip, "\t".join(fields).split("\n"))
    return len(fields) > 1 and all(line.count("\t") == len(fields) - 1 for line in lines)


def _parse(source: Source, separator: str, quotes: bool) -> Iterator[Row]:
    reader = csv.reader(
        (line.replace("\N{NO-BREAK SPACE}", " ") + "\n" for line in source.lines()),
        delimiter=separator,
        quoting=csv.QUOTE_MINIMAL if quotes else csv.QUOTE_NONE,
        skipinitialspace=True,
        strict=True,
    )
    pool: dict[str, str] = {}  # equal cells share one string, which saves most of the memory
    line = 1
    try:
        for fields in reader:
            if reader.line_num > line and separator == "\t" and _swallows_rows(fields):
                raise _BadQuote(line)
            cells = list(map(str.strip, fields))
            if any(cells):
                yield Row(line, tuple(map(pool.setdefault, cells, cells)))
            if len(pool) > _POOL_SIZE:
                pool.clear()
            line = reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error) and (reader.line_num == line or not quotes):
            limit = csv.field_size_limit()
            raise source.error(f"a field is over {limit:,} characters. Cut it.", line) from error
        raise _BadQuote(line) from error
