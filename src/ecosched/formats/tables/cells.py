"""Titles and numbers, as different people and countries write them."""

import math
import re
import unicodedata
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import TypeVar

from ecosched.errors import InputError
from ecosched.formats.options import Parser
from ecosched.formats.tables.zones import ABBREVIATIONS

MOST_COLUMNS = 500  # that are searched for a title or a time
MISSING = {"", "-", "--", "na", "n/a", "#n/a", "nan", "null", "none", "nd", "n/e"}
NUMBER = re.compile(r"[-+]?(?:\d[\d.,'\u2019 \u00a0\u202f]{0,30}|[.,]\d+)(?:e[-+]?\d+)?", re.I)
EITHER_MARK = re.compile(r"[-+]?[1-9]\d{0,2}([.,])\d{3}(?![\d.,])")
_FIGURE = r"([-+]?+(?>[1-9]\d?\d?([%s'\u2019 ])\d{3}(?:\2\d{3})*|\d*))(%s\d*)?(?![\d.,])(.*)"
_FIGURE_WITH = {".": re.compile(_FIGURE % (",", r"\.")), ",": re.compile(_FIGURE % (".", ","))}
UNIT = r"ms|s|secs?|seconds|mins?|minutes|h|hrs?|hours|d|days|[km]?(?:wh?|j|g)|watts|lbs?"
_SUFFIX = re.compile(rf" (?:in )?({UNIT}|utc|gmt|local|{ABBREVIATIONS})$", re.I)
_BRACKETED = re.compile(r"[(\[](?:in )?([^()\[\]]*)[)\]]")
_T = TypeVar("_T")


def narrowed(choices: list[_T], *tests: Callable[[_T], object]) -> list[_T]:
    """Each test in turn keeps the choices that pass it, unless none does."""
    for test in tests:
        if len(choices) > 1:
            choices = list(filter(test, choices)) or choices
    return choices


def words_of(title: str) -> str:
    spaced = re.sub(r"(?<=[a-z]{2})(?=[A-Z])", " ", _BRACKETED.sub(" ", title[:200]))
    return " ".join(re.findall(r"[^\W_]+", spaced))


@lru_cache(maxsize=1024)
def spellings(title: str) -> set[str]:
    """In lower case, without punctuation; with and without its unit or zone."""
    words = words_of(title)
    forms = title, words, _SUFFIX.sub("", words)
    return {re.sub(r"[\W_]", "", form).lower() for form in forms}


def titled(titles: list[str], pattern: str) -> list[int]:
    fits = re.compile(pattern).fullmatch
    return [at for at, each in enumerate(titles[:MOST_COLUMNS]) if any(map(fits, spellings(each)))]


def units_in(title: str) -> list[str]:
    suffix = _SUFFIX.findall(words_of(title))
    return [text for text in _BRACKETED.findall(title)[::-1] + suffix if text.strip("- ")]


def _plain(text: str, mark: str) -> str:
    """With a decimal point, and nothing between thousands. Empty if `mark` cannot be its mark."""
    if not (match := _FIGURE_WITH[mark].fullmatch(unicodedata.normalize("NFKC", text))):
        return ""
    whole, thousands, decimals, rest = match.groups("")
    return whole.replace(thousands, "") + decimals.replace(",", ".") + rest


@dataclass(frozen=True)
class Quantity:
    what: str = "a number"
    remedy: str = "Fix the cell."
    parse: Parser | None = None  # of a number with its unit: the one that options use
    low: float = -1e300
    high: float = 1e300
    rare_below: float = 0  # under this, 1.234 may well mean 1234

    def marks_shown(self, texts: Iterable[str], unit: float = 1) -> set[str]:
        """The decimal marks of those texts that can be read with only one of the two."""
        possible = ([m for m in ".," if not math.isnan(self.value(t, m, unit))] for t in texts)
        return {marks[0] for marks in possible if len(marks) == 1}

    def value(self, text: str, mark: str | None = None, unit: float = 1) -> float:
        """NaN if the text is no such quantity. A bare number is worth `unit`."""
        if mark is None:
            value = self.value(text, ".", unit)
            return self.value(text, ",", unit) if math.isnan(value) else value
        if mark == "," or not text.replace(".", "", 1).isdecimal():
            text = _plain(text, mark)
        try:
            value = float(text) * unit
        except ValueError:
            try:
                value = self.parse(text, "") if self.parse else math.nan
            except InputError:  # no option takes 00:00:00 or 0 kWh
                value = 0.0 if re.fullmatch(r"0[0:.]* ?[A-Za-z]*", text) else math.nan
        return value if self.low <= value <= self.high else math.nan


ANY_NUMBER = Quantity()
