"""Numbers and quantities as users type them, in options, settings and files alike."""

import math
import re
import unicodedata
from contextlib import suppress
from functools import lru_cache

from ecosched.formats.options import Parser, refuse
from ecosched.formats.units import JOULES_PER_KWH

HIGHEST_G_PER_KWH = 5000
MOST_W = 1e10
ROUNDING = 1e-9
_QUANTITY = re.compile(
    r"((?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?)\s*([a-z]+?)\s*(?:co[2₂](?:eq?)?)?", re.I
)
_SIZE = re.compile(r"(\d+\.?\d*|\.\d+) ?([kmgt])(i?)b?")
_POUND_G = 453.59237
_GRAMS = {"mg": 1e-3, "g": 1.0, "kg": 1e3, "t": 1e6, "lb": _POUND_G, "lbs": _POUND_G}
_KWH = {"wh": 1e-3, "kwh": 1.0, "j": 1 / JOULES_PER_KWH, "kj": 1e3 / JOULES_PER_KWH}
# These differ a billionfold by the case of one letter.
_EXACT_KWH = {"mWh": 1e-6, "MWh": 1e3, "MJ": 1e6 / JOULES_PER_KWH}
_WATTS = {"w": 1.0, "watt": 1.0, "watts": 1.0, "kw": 1e3, "kilowatts": 1e3, "mW": 1e-3, "MW": 1e6}

_RATE_GRAMS = _GRAMS | {"kt": 1e9, "shortton": 2000 * _POUND_G}
_RATE_KWH = _KWH | {"mwh": 1e3, "gwh": 1e6, "twh": 1e9}
_RATE_KWH |= {f"{prefix}j": 1e3**n / JOULES_PER_KWH for n, prefix in enumerate("mgt", 2)}
_SPELLINGS = {
    r"(?:of )?(?:co ?[2\u201a?]|carbon dioxide|ghg)\W*(?:[eäé]q(?:uiv[a-z]*)?|e(?![a-z]))?": " ",
    r"(?<=[a-z])(?:eq)?per(?= ?[kmg]wh)|(?<=g)eq": " ",
    r"kilo[ -]?": "k",
    r"mega[ -]?": "m",
    r"giga[ -]?": "g",
    r"milli(?=gram)": "m",
    r"gram(?:me?)?s?\b|(?<=\bk)gs\b|\bgr\b": "g",
    r"pounds?\b": "lb",
    r"(?:metric ton(?:ne)?|tonne)s?\b": "t",
    r"(?:short|us) tons?\b": "shortton",
    r"watt[ -]?hours?|w[ .·]h\b|whr\b": "wh",
    r"joules?": "j",
}
_RATE = re.compile(
    rf"(?<![a-z])({'|'.join(_RATE_GRAMS)})(?:\W|\b(?:eq?|per|pro|par|por|je)\b){{1,12}}"
    rf"({'|'.join(_RATE_KWH)})(?:el?)?(?![a-z])"
)
_SOME_FACTOR = re.compile(
    r"thousand|million|hundred|\b1,?000 ?[a-z]|\b10{2,} ?[kmg]?wh|10\^|\bg ?c\b"
)
_LEADING_NUMBER = re.compile(r"([-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?)\s*([a-z(\[].*|)", re.I)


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


def parse_watts(text: str, option: str) -> float:
    with suppress(ValueError):
        text = f"{float(text)}W"
    watts = _parse(text, option, _WATTS, "300W or 2kW")
    if not 1e-3 <= watts <= MOST_W:
        raise refuse(text, option, "Give a power from 1mW to 10,000MW.")
    return watts


def unit_words(text: str) -> str:
    """A title in lower case, with one spelling for each unit."""
    text = re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z])", " ", unicodedata.normalize("NFKC", text))
    text = text.lower().replace("_", " ")
    for spelling, usual in _SPELLINGS.items():
        text = re.sub(spelling, usual, text)
    return text


@lru_cache(maxsize=64)
def intensity_units(text: str) -> set[float]:
    """The g/kWh in each mass per energy that the text names."""
    words = unit_words(text)
    rates = [] if _SOME_FACTOR.search(words) else _RATE.findall(words)
    return {_RATE_GRAMS[mass] / _RATE_KWH[energy] for mass, energy in rates}


def parse_intensity(text: str, option: str) -> float:
    """In g/kWh, which a bare number is."""
    if match := _LEADING_NUMBER.fullmatch(text.strip()):
        for unit in intensity_units(match[2]) if match[2].lower() not in ("", "g") else [1.0]:
            return float(match[1]) * unit
    raise refuse(text, option, "Give a number with a unit, such as 300g/kWh or 660lb/MWh.")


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
