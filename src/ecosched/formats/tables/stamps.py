"""Times, in the spellings that exports and spreadsheets use."""

import re
from collections.abc import Sequence
from datetime import UTC, date, datetime, time, timedelta, tzinfo
from functools import lru_cache
from itertools import pairwise

from dateutil import parser

SERIAL = re.compile(r"[3-7]\d{4}(?:[.,](\d+))?")  # a spreadsheet's count of days
_DAY_ZERO = date(1899, 12, 30)
YEAR_LAST = re.compile(r"(\d{1,2})([./-])(\d{1,2})\2(\d{4}|\d{2})(?!\d)")
_YEAR_FIRST = re.compile(r"(\d{4})([./-])(\d{1,2})\2(\d{1,2})")
_UNIX = re.compile(r"(\d{9,10}|\d{12,13})([.,]\d+)?")
_ISO = re.compile(r"\d{4}-\d\d-\d\d|\d{8}T")
_DATE_AND_CLOCK = re.compile(r"(.*?)(?:(?:[\s,T_]+|\s+at\s+)(\d{1,2}(?::\d\d|\s*[ap]m).*))?", re.I)
_CLOCK = re.compile(
    r"(\d{1,2})(?::(\d\d))?(?::(\d\d(?:[.,]\d+)?))?\s*(?:([ap])\.?m\b\.?)?\s*([+(\[a-z].*|-\d.*|)",
    re.I,
)
_MONTH_NAME = re.compile("jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec", re.I)


# A column repeats its dates and its clock times, so each is parsed once.
@lru_cache(maxsize=4096)
def _date(text: str, day_first: bool) -> date | None:
    if match := _YEAR_FIRST.fullmatch(text):
        return date(int(match[1]), int(match[3]), int(match[4]))
    if match := YEAR_LAST.fullmatch(text):
        day, month = (match[1], match[3]) if day_first else (match[3], match[1])
        return date(int(match[4]) + 2000 * (len(match[4]) == 2), int(month), int(day))
    if SERIAL.fullmatch(text):
        return _DAY_ZERO + timedelta(days=int(text))
    if len(text) > 40 or not _MONTH_NAME.search(text):
        return None
    # Whatever the text leaves out would come from the default, so two must agree.
    defaults = (datetime(2000, 1, 1, tzinfo=UTC), datetime(2001, 3, 3, tzinfo=UTC))
    one, other = (parser.parse(text, default=default, ignoretz=True) for default in defaults)
    return one.date() if one == other and one.time() == time() else None


@lru_cache(maxsize=4096)
def _clock(text: str) -> tuple[timedelta, str] | None:
    if not (match := _CLOCK.fullmatch(text)):
        return None
    hour, minute, second = (float((part or "0").replace(",", ".")) for part in match.groups()[:3])
    if max(minute, second) >= 60 or hour > (12 if match[4] else 23 if minute or second else 24):
        return None
    if match[4]:
        hour = hour % 12 + 12 * (match[4].lower() == "p")
    return timedelta(hours=hour, minutes=minute, seconds=second), match[5]


def parse(text: str, day_first: bool) -> tuple[datetime, str] | None:
    """The time, and whatever follows it that may name its zone."""
    try:
        if _ISO.match(text):
            try:
                return datetime.fromisoformat(text), ""
            except ValueError:
                pass
        if unix := _UNIX.fullmatch(text):
            per_second = 1000 if len(unix[1]) > 10 else 1
            return datetime.fromtimestamp(float(text.replace(",", ".")) / per_second, UTC), ""
        if serial := SERIAL.fullmatch(text):
            step_s = 60 if len(serial[1] or "") < 5 else 1  # as fine as its decimals allow
            seconds = round(float(text.replace(",", ".")) * 86400 / step_s) * step_s
            return datetime.combine(_DAY_ZERO, time()) + timedelta(seconds=seconds), ""
        if len(text) > 80 or not (parts := _DATE_AND_CLOCK.fullmatch(text)):
            return None
        day, clock = _date(parts[1], day_first), _clock(parts[2] or "0")
        return (datetime.combine(day, time()) + clock[0], clock[1]) if day and clock else None
    except (ValueError, OverflowError):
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


def is_even(stamps: Sequence[datetime]) -> bool:
    """Evenly spaced in time, or in months."""
    if all(stamp.day == 1 for stamp in stamps) and len({stamp.time() for stamp in stamps}) == 1:
        steps: list[float] = [12 * stamp.year + stamp.month for stamp in stamps]
    else:
        steps = moments(stamps)
    return len({later - earlier for earlier, later in pairwise(sorted(set(steps)))}) == 1
