"""A flat or time-of-day electricity price: `0.30`, or `0.30; 0.12 at 23:00-07:00`."""

import re
from dataclasses import dataclass
from datetime import UTC, tzinfo

from ecosched.errors import InputError
from ecosched.formats import hours

_PART = re.compile(r"(-?(?:\d{1,9}\.?\d*|\.\d+)(?:e-\d+)?)(?:\s+(?:at|on)\s+(.+))?", re.I)


@dataclass(frozen=True)
class Tariff:
    usual_per_kwh: float
    exceptions: tuple[tuple[float, hours.Hours], ...] = ()  # a later one beats an earlier one

    def steps(self, start: float, end: float) -> tuple[list[float], list[float]]:
        """The moments at which the price may change, and the prices between them."""
        end = max(end, start + 1)
        spans = [(a, b, p) for p, when in self.exceptions for a, b in when.open_spans(start, end)]
        edges = sorted({start, end, *(edge for a, b, _ in spans for edge in (a, b))})
        prices = [
            next((p for a, b, p in reversed(spans) if a <= edge < b), self.usual_per_kwh)
            for edge in edges[:-1]
        ]
        return edges, prices


def parse(text: str, name: str, zone: tzinfo) -> Tariff:
    texts = text.strip("; ").split(";")
    parts = [part for each in texts if (part := _PART.fullmatch(each.strip()))]
    if len(parts) < len(texts) or parts[0][2] or not all(part[2] for part in parts[1:]):
        raise InputError(
            f"{name}: {text!r} cannot be used.",
            "Give a price per kWh such as 0.30, or the usual price and then the others with their "
            "hours: '0.30; 0.12 at 23:00-07:00; 0.20 on Sat-Sun'.",
        )
    usual, exceptions = float(parts[0][1]), []
    for part in parts[1:]:
        if when := hours.parse(part[2], name, zone):
            exceptions.append((float(part[1]), when))
        else:  # at all hours
            usual, exceptions = float(part[1]), []
    return Tariff(usual, tuple(exceptions))


def check(text: str, name: str) -> str:
    parse(text, name, UTC)
    return text
