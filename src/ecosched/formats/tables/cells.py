"""A column of intensities: its unit, and numbers as different countries write them."""

import re
from collections.abc import Sequence

from ecosched.errors import InputError
from ecosched.formats.numbers import HIGHEST_G_PER_KWH

NUMBER = re.compile(
    r"([-+]?(?:\d[\d.,'\u2019 \u00a0\u202f]{0,30}?|[.,]\d+)(?:e[-+]?\d+)?)\s*(?:g(?:co2\w*)?/kwh)?",
    re.I,
)
MISSING = {"", "-", "--", "na", "n/a", "#n/a", "nan", "null", "none"}

_UNIT = re.compile(
    r"(?<![a-z])(kg|kilogram|g|gram|lb|pound|t|tonne)s?(?:[ _.-]*(?:of )?(?:co|eq)[^/()]{0,12}?)?"
    r"[ _]*(?:/|per|_| )[ _]*([kmg]?)wh"
)
_OTHER_UNIT = re.compile(r"(?:/|per[ _]) ?(?:[mg]j|mmbtu)|(?:mg|tons?|[km]t)\b[^/]{0,8}/ ?[kmg]wh")
_GRAMS = {"g": 1.0, "gram": 1.0, "kg": 1e3, "kilogram": 1e3, "t": 1e6, "tonne": 1e6}
_GRAMS |= {"lb": 453.59237, "pound": 453.59237}
_KWH = {"": 1e-3, "k": 1.0, "m": 1e3, "g": 1e6}
_UNITS = "g/kWh, kg/MWh, lb/MWh, kg/kWh or t/MWh"
_MAYBE_THOUSANDS = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")
_SPACED_THOUSANDS = re.compile(r"(?<=\d)['\u2019 \u00a0\u202f](?=\d{3}(?!\d))")
_MARKS = {"point": ".", "comma": ","}


def unit_in(texts: Sequence[str], hint: str | None, where: str) -> float:
    """The g/kWh in one of the column's units, from the first text that names one."""
    for text in [hint] if hint else texts:
        if unit := _UNIT.search(text.lower()):
            return _GRAMS[unit[1]] / _KWH[unit[2]]
        if hint:
            raise InputError(f"--intensity-unit: {hint!r} cannot be used.", f"Give {_UNITS}.")
        if _OTHER_UNIT.search(text.lower()):
            raise InputError(
                f"The unit in {text!r} of {where} is not one that can be converted.",
                f"If the figures are in {_UNITS}, say which with --intensity-unit.",
            )
    return 1.0


def _decimal_mark(cells: Sequence[tuple[int, str]], g_per_unit: float, where: str) -> str | None:
    """What the column's other numbers show, for those like 1,234 that could be either."""
    marks, doubtful, has_whole_hundreds = set(), None, False
    for line, text in cells:
        if not _MAYBE_THOUSANDS.fullmatch(text):
            if (last := max(text.rfind("."), text.rfind(","))) >= 0:
                marks.add(text[last])
            has_whole_hundreds |= len(text) >= 3 and text.isdecimal()
        elif int(text[:-4] + text[-3:]) * g_per_unit > HIGHEST_G_PER_KWH:
            marks.add(text[-4])
        elif not doubtful or "," in text:
            doubtful = line, text
    if not doubtful:
        return None
    if len(marks) == 1:
        return marks.pop()
    if "." in doubtful[1] and not (has_whole_hundreds or marks):
        return "."
    raise InputError(
        f"{where}, line {doubtful[0]}: the mark in {doubtful[1]!r} could be for thousands or "
        "decimals.",
        "Say which marks decimals: --intensity-decimal point or comma.",
    )


def number_in(text: str, mark: str | None) -> float | None:
    if not (match := NUMBER.fullmatch(text)):
        return None
    digits = _SPACED_THOUSANDS.sub("", match[1])
    mark = mark or ("," if digits.rfind(",") > digits.rfind(".") else ".")
    thousands = "." if mark == "," else ","
    digits = re.sub(rf"(?<=\d)[{thousands}](?=\d{{3}}(?!\d))", "", digits)
    try:
        return None if thousands in digits else float(digits.replace(",", "."))
    except ValueError:
        return None


def intensities(
    cells: Sequence[tuple[int, str]], g_per_unit: float, decimal: str | None, where: str
) -> list[float | None]:
    """In g/kWh for each (line, text); None where the cell is empty."""
    mark = _MARKS[decimal] if decimal else _decimal_mark(cells, g_per_unit, where)
    values: list[float | None] = []
    for line, text in cells:
        if text.lower() in MISSING:
            values.append(None)
            continue
        number = number_in(text, mark)
        if number is None or not 0 <= number * g_per_unit <= HIGHEST_G_PER_KWH:
            raise InputError(
                f"{where}, line {line}: {text!r} is not an intensity.",
                f"Give g/kWh from 0 to {HIGHEST_G_PER_KWH}, or leave the cell empty. If the column "
                "or its unit is the wrong one, use --intensity-column or --intensity-unit.",
            )
        values.append(number * g_per_unit)
    return values
