"""Titles and numbers, as different people and countries write them."""

import math
import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache

from ecosched.errors import InputError
from ecosched.formats.options import Parser
from ecosched.formats.tables.zones import ABBREVIATIONS

MISSING = {"", "-", "--", "na", "n/a", "#n/a", "nan", "null", "none", "nd", "n/e"}
NUMBER = re.compile(r"[-+]?(?:\d[\d.,'\u2019 \u00a0\u202f]{0,30}|[.,]\d+)(?:e[-+]?\d+)?", re.I)
_DIGITS = re.compile(r"[-+]?([\d.,]{0,40}\d)")
EITHER_MARK = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")
UNIT = r"ms|s|secs?|seconds|mins?|minutes|h|hrs?|hours|d|days|[km]?(?:wh?|j|g)|watts|lbs?"
_SUFFIX = re.compile(rf" (?:in )?({UNIT}|utc|gmt|local|{ABBREVIATIONS})$", re.I)
_BRACKETED = re.compile(r"[(\[](?:in )?([^()\[\]]*)[)\]]")
_SPACED_THOUSANDS = re.compile(r"(?<=\d)['\u2019 \u00a0\u202f](?=\d{3}(?!\d))")


def words_of(title: str) -> str:
    spaced = re.sub(r"(?<=[a-z]{2})(?=[A-Z])", " ", _BRACKETED.sub(" ", title[:200]))
    return " ".join(re.findall(r"[^\W_]+", spaced))


@lru_cache(maxsize=1024)
def spellings(title: str) -> set[str]:
    """In lower case, without punctuation; with and without its unit or zone."""
    words = words_of(title)
    forms = title, words, _SUFFIX.sub("", words)
    return {re.sub(r"[\W_]", "", form).lower() for form in forms}


def units_in(title: str) -> list[str]:
    suffix = _SUFFIX.findall(words_of(title))
    return [text for text in _BRACKETED.findall(title)[::-1] + suffix if text.strip("- ")]


def digits_of(text: str) -> str:
    return match[1] if (match := _DIGITS.match(text)) else ""


def marks_shown(texts: Iterable[str]) -> set[str]:
    return set(filter(None, map(_mark_shown, filter(_DIGITS.fullmatch, texts))))


def _mark_shown(digits: str) -> str | None:
    """The decimal mark, if this number leaves no doubt."""
    marks = re.findall("[.,]", digits)
    if not marks or EITHER_MARK.fullmatch(digits):
        return None
    return marks[-1] if marks.count(marks[-1]) == 1 else ".,".replace(marks[-1], "")


def _plain(text: str, mark: str | None) -> str:
    """With a decimal point, and nothing between thousands."""
    text = _SPACED_THOUSANDS.sub("", unicodedata.normalize("NFKC", text))
    if not (digits := _DIGITS.match(text)):
        return text
    thousands = "." if (mark or _mark_shown(digits[1])) == "," else ","
    joined = re.sub(rf"(?<=\d)[{thousands}](?=\d{{3}}(?!\d))", "", digits[0])
    return "" if thousands in joined else joined.replace(",", ".") + text[digits.end() :]


@dataclass(frozen=True)
class Quantity:
    what: str = "a number"
    remedy: str = "Fix the cell."
    parse: Parser | None = None  # of a number with its unit: the one that options use
    low: float = -1e300
    high: float = 1e300
    rare_below: float = 0  # under this, 1.234 may well mean 1234

    def value(self, text: str, mark: str | None = None, unit: float = 1) -> float:
        """NaN if the text is no such quantity. A bare number is worth `unit`."""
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
