"""A column of times, in one of the spellings that exports and spreadsheets use."""

import re
from collections.abc import Sequence
from datetime import UTC, date, datetime, time, timedelta, timezone, tzinfo
from functools import lru_cache
from itertools import pairwise

from dateutil import parser

from ecosched.errors import InputError

_UNIX = re.compile(r"(\d{9,10}|\d{12,13})([.,]\d+)?")
_ISO = re.compile(r"\d{4}-\d\d-\d\d|\d{8}T")
_DATE_AND_CLOCK = re.compile(r"(.*?)(?:(?:[\s,T_]+|\s+at\s+)(\d{1,2}(?::\d\d|\s*[ap]m).*))?", re.I)
_YEAR_FIRST = re.compile(r"(\d{4})([./-])(\d{1,2})\2(\d{1,2})")
_YEAR_LAST = re.compile(r"(\d{1,2})([./-])(\d{1,2})\2(\d{4}|\d{2})(?!\d)")
_CLOCK = re.compile(r"(\d{1,2})(?::(\d\d))?(?::(\d\d)([.,]\d+)?)?\s*(?:([ap])\.?m\.?)?\s*(.*)")
_OFFSET = re.compile(r"(?:utc|gmt)?\s*([+-])(\d{1,2}):?(\d\d)?(?:\s+utc)?")
_MONTH_NAME = re.compile("jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec", re.I)
_ISO_REMEDY = "Write times as ISO 8601, such as 2030-01-31T09:00:00Z."


def fixed_offset(text: str) -> tzinfo | None:
    """`Z`, `UTC`, `+01:00` or `UTC+1`. Not `CET` or `IST`: such names mean several things."""
    if text.lower().strip("()") in ("z", "utc", "gmt"):
        return UTC
    if not (match := _OFFSET.fullmatch(text.lower())) or int(match[2]) > 14:
        return None
    offset = timedelta(hours=int(match[2]), minutes=int(match[3] or 0))
    return timezone(-offset if match[1] == "-" else offset)


# A column repeats its dates and its clock times, so each is parsed once.
@lru_cache(maxsize=4096)
def _date(text: str, day_first: bool) -> date | None:
    if match := _YEAR_FIRST.fullmatch(text):
        return date(int(match[1]), int(match[3]), int(match[4]))
    if match := _YEAR_LAST.fullmatch(text):
        day, month = (match[1], match[3]) if day_first else (match[3], match[1])
        return date(int(match[4]) + 2000 * (len(match[4]) == 2), int(month), int(day))
    if len(text) > 40 or not _MONTH_NAME.search(text):
        return None
    # Whatever the text leaves out would come from the default, so two must agree.
    defaults = (datetime(2000, 1, 1, tzinfo=UTC), datetime(2001, 3, 3, tzinfo=UTC))
    one, other = (parser.parse(text, default=default, ignoretz=True) for default in defaults)
    return one.date() if one == other and one.time() == time() else None


@lru_cache(maxsize=4096)
def _clock(text: str, zone_known: bool) -> tuple[timedelta, tzinfo | None] | None:
    if not (match := _CLOCK.fullmatch(text.lower())):
        return None
    hour, minute, second = (int(part or 0) for part in match.groups()[:3])
    zone = fixed_offset(match[6])
    if match[6] and not zone and not (zone_known and match[6].isalpha()):
        return None
    if max(minute, second) > 59 or hour > (12 if match[5] else 23 if minute or second else 24):
        return None
    if match[5]:
        hour = hour % 12 + 12 * (match[5] == "p")
    fraction = float((match[4] or "0").replace(",", "."))
    return timedelta(hours=hour, minutes=minute, seconds=second + fraction), zone


def _parse(text: str, day_first: bool, zone_known: bool = False) -> datetime | None:
    try:
        if _ISO.match(text):
            try:
                return datetime.fromisoformat(text)
            except ValueError:
                pass
        if unix := _UNIX.fullmatch(text):
            per_second = 1000 if len(unix[1]) > 10 else 1
            return datetime.fromtimestamp(float(text.replace(",", ".")) / per_second, UTC)
        if len(text) > 80 or not (parts := _DATE_AND_CLOCK.fullmatch(text)):
            return None
        day, clock = _date(parts[1], day_first), _clock(parts[2] or "0", zone_known)
        return datetime.combine(day, time(), clock[1]) + clock[0] if day and clock else None
    except (ValueError, OverflowError):
        return None


def is_time(text: str) -> bool:
    return bool(_parse(text, True, True) or _parse(text, False, True))


def names_zone(text: str) -> bool:
    stamp = _parse(text, True) or _parse(text, False)
    return bool(stamp and stamp.tzinfo)


def _moments(stamps: Sequence[datetime], zone: tzinfo) -> list[float]:
    """When clocks go back an hour comes twice, and the order of the rows tells which is which."""
    moments: list[float] = []
    twice: dict[float, list[int]] = {}
    for stamp in stamps:
        moment = (stamp if stamp.tzinfo else stamp.replace(tzinfo=zone)).timestamp()
        repeats = zone is not UTC and not stamp.tzinfo
        if repeats and stamp.replace(tzinfo=zone, fold=1).timestamp() > moment:
            twice.setdefault(moment, []).append(len(moments))
        moments.append(moment)
    newest_first = bool(moments) and moments[0] > moments[-1]
    for rows in twice.values():
        half = len(rows) // 2
        for row in rows[:half] if newest_first else rows[len(rows) - half :]:
            moments[row] = stamps[row].replace(tzinfo=zone, fold=1).timestamp()
    return moments


def _is_even(moments: list[float]) -> bool:
    return len({later - earlier for earlier, later in pairwise(sorted(set(moments)))}) == 1


def _read_all(
    cells: Sequence[tuple[int, str]], day_first: bool, zone_known: bool
) -> list[datetime]:
    """Up to the first that is not a time."""
    stamps = []
    for _, text in cells:
        stamp = _parse(text, day_first, zone_known)
        if stamp is None or not 1970 <= stamp.year < 3000:
            break
        stamps.append(stamp)
    return stamps


def parse_times(
    cells: Sequence[tuple[int, str]],
    where: str,
    zone: tzinfo | None = None,
    dates: str | None = None,
    options: str | None = None,
) -> tuple[list[float], list[str]]:
    """Unix seconds for each (line, text), and notes on what had to be assumed.

    `zone` is for times that name none, and `dates` is day-first or month-first. `options` is how
    the options that set them begin, such as `--intensity`.
    """
    separators = {match[2] for _, text in cells if (match := _YEAR_LAST.match(text))}
    two_orders = bool(separators)
    orders = [dates.partition("-")[0]] if dates else ["day", "month"][: 1 + two_orders]
    attempts = {order: _read_all(cells, order == "day", zone is not None) for order in orders}
    readings = {order: stamps for order, stamps in attempts.items() if len(stamps) == len(cells)}
    if not readings:
        line, text = cells[max(map(len, attempts.values()))]
        remedy = _ISO_REMEDY
        if options and is_time(text) and text[-1].isalpha():
            remedy = f"Name its time zone, as in {options}-timezone Europe/Berlin."
        raise InputError(f"{where}, line {line}: {text!r} is not a time.", remedy)
    if len(readings) == 2 and readings["day"] != readings["month"]:
        differing = zip(cells, readings["day"], readings["month"], strict=True)
        line, text = next(cell for cell, one, other in differing if one != other)
        even = {o: s for o, s in readings.items() if _is_even(_moments(s, zone or UTC))}
        if len(even) == 1:
            readings = even
        elif separators != {"."}:  # those who write dots put the day first
            raise InputError(
                f"{where}, line {line}: {text!r} could have the day or the month first.",
                f"Give {options}-dates day-first or month-first." if options else _ISO_REMEDY,
            )
    order, chosen = next(iter(readings.items()))
    notes = [f"Dates in {where} were read with the {order} first."] if two_orders else []
    if any(stamp.tzinfo is None for stamp in chosen):
        assumed = "name no zone and " if zone is None else ""
        notes.append(f"Times in {where} {assumed}were read as {zone or 'UTC'}.")
    return _moments(chosen, zone or UTC), notes
