"""Numbers and quantities as users type them, in options and settings alike."""

import math
import re
from contextlib import suppress

from ecosched.formats.options import Parser, refuse
from ecosched.formats.units import JOULES_PER_KWH

HIGHEST_G_PER_KWH = 5000
ROUNDING = 1e-9
_QUANTITY = re.compile(
    r"((?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?)\s*([a-z]+?)\s*(?:co[2₂](?:eq?)?)?", re.I
)
_SIZE = re.compile(r"(\d+\.?\d*|\.\d+) ?([kmgt])(i?)b?")
_GRAMS = {"mg": 1e-3, "g": 1.0, "kg": 1e3, "t": 1e6}
_KWH = {"wh": 1e-3, "kwh": 1.0, "j": 1 / JOULES_PER_KWH, "kj": 1e3 / JOULES_PER_KWH}
# These differ a billionfold by the case of one letter.
_EXACT_KWH = {"mWh": 1e-6, "MWh": 1e3, "MJ": 1e6 / JOULES_PER_KWH}


def _parse(text: str, option: str, scales: dict[str, float], examples: str) -> float:
    match = _QUANTITY.fullmatch(text.strip())
    scale = match and (scales.get(match[2]) or scales.get(match[2].lower()))
    value = float(match[1]) * scale if match and scale else math.nan
    if not 0 < value < math.inf:
        raise refuse(text, option, f"Give a number above 0 with a unit, such as {examples}.")
    return value


def parse_grams(text: str, option: str) -> float:
    return _parse(text, option, _GRAMS, "500g, 2.5kg or 1t")


def parse_kwh(text: str, option: str) -> float:
    return _parse(text, option, _KWH | _EXACT_KWH, "300Wh, 2kWh or 1.5MWh")


def parse_number(text: str, name: str, low: float, high: float = math.inf) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not (math.isfinite(value) and low <= value <= high):
        wanted = f"of {low:g} or more" if high == math.inf else f"from {low:g} to {high:g}"
        raise refuse(text, name, f"Give a number {wanted}.")
    return value


def between(low: float, high: float = math.inf, unit: str = "") -> Parser:
    """Any of the characters in `unit` may follow the number."""
    return lambda text, name: parse_number(text.rstrip(unit), name, low, high)


def whole(low: int, high: int = 10**12) -> Parser:
    def parse(text: str, name: str) -> int:
        with suppress(ValueError):
            if low <= int(text) <= high:
                return int(text)
        raise refuse(text, name, f"Give a whole number from {low} to {high:,}.")

    return parse


def parse_gigabytes(text: str, option: str) -> float:
    size = _SIZE.fullmatch(text.strip().lower())
    if not size or not float(size[1]):
        raise refuse(
            text, option, "Give a number above 0 with a unit, such as 512MB, 16GB or 16GiB."
        )
    unit_bytes: int = (1024 if size[3] else 1000) ** ("kmgt".index(size[2]) + 1)
    return float(size[1]) * unit_bytes / 1e9


parse_pue = between(1, 10)
parse_percent = between(0, 100, "%")
