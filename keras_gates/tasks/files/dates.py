"""Dates and times, as people spell them, into microseconds since 1970."""

import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta
from functools import lru_cache

from dateutil import parser

from keras_gates.tasks.files.cells import CLOCK, is_date

MICROSECOND = timedelta(microseconds=1)
_EPOCH = datetime(1970, 1, 1)
_EITHER_ORDER = re.compile(r"(?<![\d./-])(\d\d?)([-/.])(\d\d?)\2(\d{4}|\d\d)(?!\d)")
_MONTH_AND_YEAR = re.compile(r"([a-z]+)[-/ ]?(\d\d)", re.I)
_QUARTER = re.compile(r"[- ]?q([1-4])[- ]?", re.I)


def has_either_order(cells: Iterable[str]) -> str | None:
    """The first cell in which day and month could swap places, as in 01/02/2024."""
    return next(filter(_EITHER_ORDER.search, cells), None)


def parse_moment(cell: str, day_first: bool) -> int | None:
    """None for what is no date. A time with no zone is taken as UTC."""
    with suppress(ValueError):
        return _microseconds(datetime.fromisoformat(cell))
    clock = CLOCK.search(cell)
    day = _parse_day(cell[: clock.start()].rstrip("Tt, ") if clock else cell, day_first)
    offset = parse_clock(cell[clock.start() :]) if clock else 0
    return None if day is None or offset is None else day + offset


@lru_cache(maxsize=2**17)
def parse_clock(cell: str) -> int | None:
    """Microseconds since midnight."""
    if not CLOCK.fullmatch(cell):
        return None
    if cell in ("24:00", "24:00:00"):
        return timedelta(days=1) // MICROSECOND
    with suppress(ValueError):
        return _microseconds(parser.parse(cell.upper(), default=_EPOCH))
    return None


@lru_cache(maxsize=1024)
def _parse_day(cell: str, day_first: bool) -> int | None:
    if not is_date(cell):
        return None
    with suppress(ValueError, OverflowError):
        if parts := _EITHER_ORDER.search(cell):
            day, month = (parts[1], parts[3]) if day_first else (parts[3], parts[1])
            return _microseconds(datetime(_full_year(parts[4]), int(month), int(day)))
        if quarter := _QUARTER.search(cell):
            return _microseconds(datetime(int(_QUARTER.sub("", cell)), 3 * int(quarter[1]) - 2, 1))
        if parts := _MONTH_AND_YEAR.fullmatch(cell):
            cell = f"{parts[1]} {_full_year(parts[2])}"
        elif parts := re.fullmatch(r"(\d\d?\D+)(\d\d)", cell):
            cell = f"{parts[1]}{_full_year(parts[2])}"
        return _microseconds(parser.parse(cell, default=_EPOCH))
    return None


def _full_year(digits: str) -> int:
    """Records look back, so a year of two digits is at most ten years ahead."""
    if len(digits) == 4:
        return int(digits)
    latest = date.today().year + 10
    return latest - (latest - int(digits)) % 100


def _microseconds(moment: datetime) -> int:
    return (moment - (_EPOCH.replace(tzinfo=UTC) if moment.tzinfo else _EPOCH)) // MICROSECOND
