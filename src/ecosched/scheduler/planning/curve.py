"""The intensity that one job faces, and the exact search for its cleanest unbroken window."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import accumulate
from operator import mul, sub

from ecosched.data.series import Series, Span
from ecosched.formats.numbers import ROUNDING


def latest_start(end: float, duration_s: float) -> float:
    """`end - duration_s`, but never so rounded that adding the duration passes the end."""
    start = end - duration_s
    return start if start + duration_s <= end else math.nextafter(start, -math.inf)


class Curve:
    """An area is intensity times seconds. Times watts, it is proportional to CO2."""

    def __init__(self, series: Series, start: float, end: float) -> None:
        part = series.between(start, end)
        edges, values = list(part.edges), list(part.g_per_kwh)
        if not series.covers(start, end):
            # Time that the figures do not cover is never taken to be cleaner than their mean.
            mean = series.mean(series.start, series.end)
            if start < series.start:
                edges, values = [start, *edges], [max(values[0], mean), *values]
            if end > series.end:
                edges, values = [*edges, end], [*values, max(values[-1], mean)]
        self.edges, self.values = edges, values
        self.flat = max(values) - min(values) <= ROUNDING * max(values)
        self._before = [0.0, *accumulate(map(mul, map(sub, edges[1:], edges), values))]

    def _slot(self, moment: float) -> int:
        return bisect_right(self.edges, moment, 1, len(self.values)) - 1

    def area(self, start: float, end: float) -> float:
        edges, values, count = self.edges, self.values, len(self.values)
        first = bisect_right(edges, start, 1, count) - 1
        last = bisect_right(edges, end, 1, count) - 1
        if first == last:
            return values[first] * (end - start)
        return (
            values[first] * (edges[first + 1] - start)
            + (self._before[last] - self._before[first + 1])
            + values[last] * (end - edges[last])
        )

    def mean(self, start: float, duration_s: float) -> float:
        end = start + duration_s
        return self.area(start, end) / (end - start) if end > start else self.at(start)

    def means(self, starts: Sequence[float], duration_s: float) -> list[float]:
        """For ascending starts, in one walk over the slots."""
        edges, values, before, found = self.edges, self.values, self._before, []
        first, last, final = 0, 0, len(values) - 1
        for start in starts:
            end = start + duration_s
            while first < final and edges[first + 1] <= start:
                first += 1
            while last < final and edges[last + 1] < end:
                last += 1
            if last <= first:
                found.append(values[first])
                continue
            head, tail = (
                values[first] * (edges[first + 1] - start),
                values[last] * (end - edges[last]),
            )
            found.append((head + (before[last] - before[first + 1]) + tail) / (end - start))
        return found

    def at(self, moment: float) -> float:
        return self.values[self._slot(moment)]

    def pieces(self, spans: Sequence[Span]) -> list[tuple[float, float, float]]:
        """The spans, cut at the slots' edges, each part with its intensity."""
        found: list[tuple[float, float, float]] = []
        for start, end in spans:
            first = self._slot(start)
            last = bisect_left(self.edges, end, first + 1, len(self.values))
            inner = self.edges[first + 1 : last]
            found += zip([start, *inner], [*inner, end], self.values[first:last], strict=True)
        return found


class Windows:
    """The mean intensity of a window of one length, by its start.

    That mean is linear between the corners, where either end of the window meets a slot's edge.
    So the corners and the ends of the allowed ranges are the only starts worth trying.
    """

    def __init__(self, curve: Curve, duration_s: float, first: float, last: float) -> None:
        self._curve, self._duration_s = curve, duration_s
        corners = {*curve.edges, *[edge - duration_s for edge in curve.edges]}
        self.corners = sorted([corner for corner in corners if first < corner < last])
        self._means = curve.means(self.corners, duration_s)

    def cleanest(self, ranges: Sequence[Span], tolerance: float = 0.0) -> tuple[float, float]:
        """The earliest start within `tolerance` (a share) of the lowest mean, and its mean."""
        starts: list[float] = []
        means: list[float] = []
        mean, duration_s = self._curve.mean, self._duration_s
        for first, last in ranges:
            inside = slice(bisect_right(self.corners, first), bisect_left(self.corners, last))
            starts += (first, *self.corners[inside], last)
            means += (mean(first, duration_s), *self._means[inside], mean(last, duration_s))
        good_enough = min(means) * (1 + tolerance + ROUNDING) + ROUNDING
        return next(pair for pair in zip(starts, means, strict=True) if pair[1] <= good_enough)


def cleanest_start(series: Series, duration_s: float, allowed: Sequence[Span]) -> float:
    """The earliest start with the lowest mean intensity, within the allowed ranges of starts."""
    first, last = allowed[0][0], allowed[-1][1]
    curve = Curve(series, first, last + duration_s)
    return Windows(curve, duration_s, first, last).cleanest(allowed)[0]
