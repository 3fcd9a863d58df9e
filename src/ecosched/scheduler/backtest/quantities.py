"""The durations, watts and counts of a jobs file, as different countries write them."""

import math
import re
from collections.abc import Sequence

from ecosched.errors import InputError
from ecosched.formats import times
from ecosched.formats.units import HOUR_S, MINUTE_S

Cells = Sequence[tuple[int, str]]
"""One column: each cell's line and text."""

_MARKS = {"point": ".", "comma": ","}
_OTHER_MARK = {".": ",", ",": "."}
_DIGITS = re.compile(r"[\d.,]*\d")
_DOUBTFUL = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")
_SPACED_THOUSANDS = re.compile(r"(?<=\d)['\u2019 \u00a0\u202f](?=\d{3}(?!\d))")
_STOPWATCH = re.compile(r"(\d+):([0-5]\d):([0-5]\d)")


def _digits(text: str) -> str:
    match = _DIGITS.match(_SPACED_THOUSANDS.sub("", text))
    return match[0] if match else ""


def decimal_mark(columns: Sequence[tuple[Cells, float]], hint: str | None, where: str) -> str:
    """The file's own, from numbers that leave no doubt.

    With each column comes the value below which 1.234 is more likely to mean 1234.
    """
    if hint:
        return _MARKS[hint]
    shown, doubts = set(), []
    for cells, least in columns:
        numbers = [(line, _digits(text)) for line, text in cells]
        ungrouped = any(re.match(r"\d{4}", digits) for _, digits in numbers)
        for line, digits in numbers:
            if not (marks := re.findall("[.,]", digits)):
                continue
            if marks.count(marks[-1]) > 1:
                shown.add(_OTHER_MARK[marks[-1]])
            elif ungrouped or not _DOUBTFUL.fullmatch(digits):
                shown.add(marks[-1])
            elif marks == [","] or float(digits) < least:
                doubts.append((line, digits))
    if len(shown) == 1:
        return shown.pop()
    if doubts:
        line, digits = min(doubts)
        raise InputError(
            f"{where}, line {line}: the mark in {digits!r} could be for thousands or decimals.",
            "Say which marks decimals: --jobs-decimal point or comma.",
        )
    return "."


def _plain(text: str, mark: str) -> str:
    text = re.sub(rf"(?<=\d)[{_OTHER_MARK[mark]}](?=\d{{3}}(?!\d))", "", text)
    return _SPACED_THOUSANDS.sub("", text).replace(",", ".").strip().lower()


def number(text: str, mark: str) -> float:
    """NaN, which fails every comparison, where the text is no number."""
    try:
        return float(_plain(text, mark))
    except ValueError:
        return math.nan


def watts(text: str, mark: str, unit_w: float) -> float:
    if unit := re.search(r"(k?)w(atts?)?$", text, re.I):
        text, unit_w = text[: unit.start()], 1000 if unit[1] else 1
    return number(text, mark) * unit_w


def seconds(text: str, mark: str, unit_s: float) -> float:
    """`14400` in the column's unit, or `4h` or `4:00:00` in their own."""
    if clock := _STOPWATCH.fullmatch(text):
        return int(clock[1]) * HOUR_S + int(clock[2]) * MINUTE_S + int(clock[3])
    try:
        return times.parse_duration(_plain(text, mark), "")
    except InputError:
        return number(text, mark) * unit_s
