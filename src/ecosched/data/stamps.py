"""A column of times, in one of the spellings that exports and spreadsheets use."""

import re
import warnings
from datetime import UTC, datetime
from itertools import pairwise

from dateutil import parser

from ecosched.errors import InputError

_UNIX = re.compile(r"(\d{9,10}|\d{12,13})([.,]\d+)?")
_YEAR_LAST = re.compile(r"(\d{1,2})([./-])(\d{1,2})\2(\d{4}|\d{2})(?!\d),?(.*)")
_FULL_DATE = re.compile(
    r"\d{4}[-/.]\d{1,2}[-/.]\d{1,2}|\d{8}T|\d\D*[a-z]{3}.*\d\d|[a-z]{3}.*\d{4}", re.I
)
_ISO_REMEDY = "Write times as ISO 8601, such as 2030-01-31T09:00:00Z."


def _parse(text: str, day_first: bool) -> datetime | None:
    try:
        if unix := _UNIX.fullmatch(text):
            per_second = 1000 if len(unix[1]) > 10 else 1
            return datetime.fromtimestamp(float(text.replace(",", ".")) / per_second, UTC)
        if date := _YEAR_LAST.fullmatch(text):
            day, month = (date[1], date[3]) if day_first or date[2] == "." else (date[3], date[1])
            text = f"{date[4]:0>4}-{month:0>2}-{day:0>2}{date[5]}"
            text = "20" + text[2:] if len(date[4]) == 2 else text
        if not _FULL_DATE.search(text):
            return None
        try:
            return datetime.fromisoformat(text)
        except ValueError:
            # An unknown abbreviation (CET) must fail; dateutil reads UTC+1 with the POSIX sign.
            with warnings.catch_warnings(action="error"):
                text = re.sub(r"(?:UTC|GMT)(?=[+-]\d)", "", text)
                return parser.parse(text, tzinfos=_only_utc)
    except (ValueError, OverflowError, Warning):
        return None


def _only_utc(name: str | None, offset_s: int | None) -> int | None:
    if name and offset_s is None:
        raise ValueError(name)
    return offset_s


def is_time(text: str) -> bool:
    return bool(_parse(text, True) or _parse(text, False))


def _moments(stamps: list[datetime]) -> list[float]:
    return [(s if s.tzinfo else s.replace(tzinfo=UTC)).timestamp() for s in stamps]


def _span_gaps(moments: list[float]) -> set[float]:
    return {later - earlier for earlier, later in pairwise(sorted(set(moments)))}


def parse_times(cells: list[tuple[int, str]], where: str) -> tuple[list[float], list[str]]:
    """Unix seconds for each (line, text), and notes on what had to be assumed."""
    two_orders = any((m := _YEAR_LAST.fullmatch(t)) and m[2] != "." for _, t in cells)
    readings: dict[str, list[datetime]] = {}
    unreadable = []
    for order in ("day", "month") if two_orders else ("day",):
        stamps = [_parse(text, order == "day") for _, text in cells]
        if None in stamps:
            unreadable.append(cells[stamps.index(None)])
        else:
            readings[order] = [stamp for stamp in stamps if stamp]
    if not readings:
        line, text = max(unreadable)
        raise InputError(f"{where}, line {line}: {text!r} is not a time.", _ISO_REMEDY)
    if len(readings) == 2 and readings["day"] != readings["month"]:
        readings = {o: s for o, s in readings.items() if len(_span_gaps(_moments(s))) == 1}
        if len(readings) != 1:
            line, text = cells[0]
            raise InputError(
                f"{where}, line {line}: {text!r} could have the day or the month first.",
                _ISO_REMEDY,
            )
    order, chosen = next(iter(readings.items()))
    notes = [f"Dates in {where} were read with the {order} first."] if two_orders else []
    if any(stamp.tzinfo is None for stamp in chosen):
        notes.append(f"Times in {where} name no zone and were read as UTC.")
    return _moments(chosen), notes
