"""Quantities as people read them."""

import math

JOULES_PER_KWH = 3.6e6
MINUTE_S = 60
HOUR_S = 3600
DAY_S = 86400


def number(value: float) -> str:
    """Three significant digits, never in exponent form."""
    if value == 0:
        return "0"
    value = float(f"{value:.3g}")
    decimals = max(0, 2 - math.floor(math.log10(abs(value))))
    return f"{value:,.{decimals}f}"


def duration(seconds: float) -> str:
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


def energy(kwh: float) -> str:
    return f"{number(kwh)} kWh"


def mass(grams: float) -> str:
    for unit_g, unit in ((1e6, "t"), (1e3, "kg"), (1, "g")):
        if abs(grams) >= unit_g:
            return f"{number(grams / unit_g)} {unit}"
    return f"{number(grams * 1e3)} mg" if grams else "0 g"


def size(size_bytes: float) -> str:
    return f"{size_bytes / 1e9:.3g} GB" if size_bytes >= 1e9 else f"{size_bytes / 1e6:.3g} MB"
