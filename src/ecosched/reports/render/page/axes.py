"""Charts as plain data for charts.js: times as the report's clock shows them, and few digits."""

from collections.abc import Sequence
from datetime import datetime
from itertools import pairwise
from typing import Any, TypeVar

from ecosched.data.series import Series
from ecosched.formats.times import local_zone

Chart = dict[str, Any]
Point = list[float]
_Item = TypeVar("_Item")
MOST_POINTS = 1000


def short(value: float) -> float:
    return float(f"{value:.5g}")


def evenly(items: Sequence[_Item], most: int = MOST_POINTS) -> list[_Item]:
    """With the first and the last."""
    if len(items) <= most:
        return list(items)
    return [items[round(n * (len(items) - 1) / (most - 1))] for n in range(most)]


class Clock:
    """One offset for a whole chart, so that it reads the same in any reader's time zone."""

    def __init__(self, moment: float) -> None:
        local = datetime.fromtimestamp(moment, local_zone())
        self.zone = local.strftime("%Z")
        self._offset_s = offset.total_seconds() if (offset := local.utcoffset()) else 0.0

    def __call__(self, moment: float) -> int:
        return round((moment + self._offset_s) * 1e3)

    def steps(
        self, series: Series, start: float, end: float, most: int = MOST_POINTS
    ) -> list[Point]:
        """Each value holds until the next point. Too many slots become the means of longer ones."""
        edges = [start, *(edge for edge in series.edges if start < edge < end), end]
        edges = evenly(edges, max(most, 2))
        values = [short(series.mean(a, b)) for a, b in pairwise(edges)]
        return [[self(at), value] for at, value in zip(edges, [*values, values[-1]], strict=True)]
