"""Masses and energies as users type them."""

import math
import re

from ecosched.errors import InputError
from ecosched.formats.units import JOULES_PER_KWH

_QUANTITY = re.compile(
    r"((?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?)\s*([a-z]+?)\s*(?:co[2₂](?:eq?)?)?", re.I
)
_GRAMS = {"mg": 1e-3, "g": 1.0, "kg": 1e3, "t": 1e6}
_KWH = {"wh": 1e-3, "kwh": 1.0, "j": 1 / JOULES_PER_KWH, "kj": 1e3 / JOULES_PER_KWH}
# These differ a billionfold by the case of one letter.
_EXACT_KWH = {"mWh": 1e-6, "MWh": 1e3, "MJ": 1e6 / JOULES_PER_KWH}


def _parse(text: str, option: str, scales: dict[str, float], examples: str) -> float:
    match = _QUANTITY.fullmatch(text.strip())
    scale = match and (scales.get(match[2]) or scales.get(match[2].lower()))
    value = float(match[1]) * scale if match and scale else math.nan
    if not 0 < value < math.inf:
        raise InputError(
            f"{option}: {text!r} cannot be used.",
            f"Give a number above 0 with a unit, such as {examples}.",
        )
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
        raise InputError(f"{name}: {text!r} cannot be used.", f"Give a number {wanted}.")
    return value


ROUNDING = 1e-9


HIGHEST_G_PER_KWH = 5000
