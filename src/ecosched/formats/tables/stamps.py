"""Times, in the spellings that exports and spreadsheets use."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta, tzinfo
from functools import lru_cache
from itertools import pairwise

from dateutil import parser

from ecosched.formats.tables.cells import narrowed

SERIAL = re.compile(r"[3-7]\d{4}(?:[.,](\d+))?")  # a spreadsheet's count of days
_DAY_ZERO = datetime.combine(date(1899, 12, 30), time())
YEAR_LAST = re.compile(r"(\d{1,2})([./-])(\d{1,2})\2(\d{4}|\d{2})(?!\d)")
_YEAR_FIRST = re.compile(r"(\d{4})([./-])(\d{1,2})\2(\d{1,2})")
_UNIX = re.compile(r"(\d{9,10}|\d{12,13})([.,]\d+)?")
_ISO = re.compile(r"\d{4}-\d\d-\d\d|\d{8}T")
_HALF_DAY = r"\s*[ap]\.?m\b\.?"
_CLOCK = rf"\d\d?(?::\d\d(?::\d\d(?:[.,]\d+)?)?(?:{_HALF_DAY})?|{_HALF_DAY})"
_PARTS = re.compile(rf"(.+?)(?:(?:[\s,T_]+|\s+at\s+)({_CLOCK})\s*([+(\[a-z].*|-\d.*)?)?", re.I)
_MONTH_NAME = re.compile("jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec", re.I)


# A column repeats its dates and its clock times, so each is parsed once.
@lru_cache(maxsize=4096)
def _date(text: str, day_first: bool) -> datetime | None:
    if match := _YEAR_FIRST.fullmatch(text):
        return _DAY_ZERO.replace(int(match[1]), int(match[3]), int(match[4]))
    if match := YEAR_LAST.fullmatch(text):
        day, month = (match[1], match[3]) if day_first else (match[3], match[1])
        return _DAY_ZERO.replace(int(match[4]) + 2000 * (len(match[4]) == 2), int(month), int(day))
    if serial := SERIAL.fullmatch(text):
        step_s = 60 if len(serial[1] or "") < 5 else 1  # as fine as its decimals allow
        steps = round(float(text.replace(",", ".")) * 86400 / step_s)
        return _DAY_ZERO + timedelta(seconds=steps * step_s)
    if len(text) > 40 or not _MONTH_NAME.search(text):
        return None
    # Whatever the text leaves out would come from the default, so two must agree.
    defaults = _DAY_ZERO, _DAY_ZERO.replace(2001, 3, 3)
    one, other = (parser.parse(text, default=default, ignoretz=True) for default in defaults)
    return one if one == other and one.time() == time() else None


@lru_cache(maxsize=4096)
def _clock(text: str) -> timedelta:
    if re.fullmatch("24:00(:00)?", text):
        return timedelta(days=1)
    return parser.parse(text.lower(), default=_DAY_ZERO) - _DAY_ZERO


def parse(text: str, day_first: bool) -> tuple[datetime, str] | None:
    """The time, and whatever follows it that may name its zone."""
    if _ISO.match(text):
        with suppress(ValueError):
            return datetime.fromisoformat(text), ""
    if unix := _UNIX.fullmatch(text):
        per_second = 1000 if len(unix[1]) > 10 else 1
        return datetime.fromtimestamp(float(text.replace(",", ".")) / per_second, UTC), ""
    if len(text) <= 80 and (parts := _PARTS.fullmatch(text)):
        with suppress(ValueError, OverflowError):
            if day := _date(parts[1], day_first):
                return day + _clock(parts[2] or "0:00"), parts[3] or ""
    return None


def is_time(text: str) -> bool:
    return not SERIAL.fullmatch(text) and bool(parse(text, True) or parse(text, False))


def has_zone(text: str) -> bool:
    found = parse(text, True) or parse(text, False)
    return bool(found and (found[0].tzinfo or found[1]))


def moments(stamps: Sequence[datetime]) -> list[float]:
    """When clocks go back an hour comes twice, and the order of the rows tells which is which."""
    found = [stamp.timestamp() for stamp in stamps]
    twice: dict[tuple[float, tzinfo | None], list[int]] = {}
    for row, stamp in enumerate(stamps):
        if stamp.tzinfo is not UTC and stamp.replace(fold=1).timestamp() > found[row]:
            twice.setdefault((found[row], stamp.tzinfo), []).append(row)
    for rows in twice.values():
        half = len(rows) // 2
        for row in rows[:half] if found[0] > found[-1] else rows[len(rows) - half :]:
            found[row] = stamps[row].replace(fold=1).timestamp()
    return found


def _is_even(texts: Iterable[str], day_first: bool) -> bool:
    """Evenly spaced, but for a change of the clocks; or a month apart."""
    listed = sorted({found[0] for text in texts if (found := parse(text, day_first))})
    steps = {later - earlier for earlier, later in pairwise(listed)}
    monthly = all(28 <= step.days <= 31 for step in steps) and all(at.day == 1 for at in listed)
    return bool(steps) and (monthly or max(steps) - min(steps) <= timedelta(hours=1))


def orders(texts: Sequence[str]) -> list[bool]:
    """Whether the day comes first in dates like 01/02/2030. Both, if that is left in doubt."""
    days = {match[0] for match in map(YEAR_LAST.match, texts) if match}
    valid = {first: sum(bool(parse(day, first)) for day in days) for first in (True, False)}
    return narrowed(
        [True, False],
        lambda first: valid[first] > valid[not first],
        lambda first: _is_even(filter(YEAR_LAST.match, texts), first),
        lambda first: first and all("." in day for day in days),  # as those who write dots do
    )
