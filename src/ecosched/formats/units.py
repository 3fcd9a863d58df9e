"""Quantities as people read them."""

import math
import re

JOULES_PER_KWH = 3.6e6
MINUTE_S = 60
HOUR_S = 3600
DAY_S = 86400
YEAR_S = 365 * DAY_S
_CONTROLS = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def spelled_out(text: str) -> str:
    """Users' text without the characters that would break a line or steer a terminal."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)


def number(value: float) -> str:
    """Three significant digits, never in exponent form."""
    if value == 0:
        return "0"
    value = float(f"{value:.3g}")
    decimals = max(0, 2 - math.floor(math.log10(abs(value))))
    return f"{value:,.{decimals}f}"


def counted(count: float, noun: str) -> str:
    return f"{count:,.10g} {noun}{'' if count == 1 else 's'}"


def duration(seconds: float) -> str:
    if 0 < seconds < 0.1:
        return f"{number(seconds * 1e3)} ms"
    if seconds < 1:
        return f"{seconds:.2g} s"
    if seconds < 59.95:
        return f"{seconds:.1f} s"
    whole_s, minutes = round(seconds), round(seconds / MINUTE_S)
    if whole_s < HOUR_S:
        parts = [(whole_s // 60, "min"), (whole_s % 60, "s")]
    elif minutes < 48 * 60:
        parts = [(minutes // 60, "h"), (minutes % 60, "min")]
    else:
        hours = round(seconds / HOUR_S)
        parts = [(hours // 24, "d"), (hours % 24, "h")]
    return " ".join(f"{amount} {unit}" for amount, unit in parts if amount)


ENERGY_UNITS = ((1e6, "GWh"), (1e3, "MWh"), (1.0, "kWh"), (1e-3, "Wh"), (1e-6, "mWh"))
MASS_UNITS = ((1e6, "t"), (1e3, "kg"), (1.0, "g"), (1e-3, "mg"))


def unit_for(value: float, choices: tuple[tuple[float, str], ...]) -> tuple[float, str]:
    """The largest unit of which there is at least one, after rounding."""
    rounded = abs(float(f"{value:.3g}")) or 1.0
    return next((choice for choice in choices if rounded >= choice[0]), choices[-1])


def energy(kwh: float) -> str:
    unit_kwh, unit = unit_for(kwh, ENERGY_UNITS)
    return f"{number(kwh / unit_kwh)} {unit}"


def mass(grams: float) -> str:
    unit_g, unit = unit_for(grams, MASS_UNITS)
    return f"{number(grams / unit_g)} {unit}"


def size(size_bytes: float) -> str:
    unit_bytes, unit = unit_for(
        size_bytes, ((1e12, "TB"), (1e9, "GB"), (1e6, "MB"), (1e3, "kB"), (1, "B"))
    )
    return f"{size_bytes / unit_bytes:.3g} {unit}"
