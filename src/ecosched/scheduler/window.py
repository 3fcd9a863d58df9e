"""The cleanest window of a series, for those who have no job to plan."""

from collections.abc import Sequence

from ecosched.data.series import Series
from ecosched.scheduler.planning import Span
from ecosched.scheduler.planning.curve import Curve, Windows


def cleanest_start(series: Series, duration_s: float, allowed: Sequence[Span]) -> float:
    """The earliest start with the lowest mean intensity, within the allowed ranges of starts."""
    first, last = allowed[0][0], allowed[-1][1]
    curve = Curve(series, first, last + duration_s)
    return Windows(curve, duration_s, first, last).cleanest(allowed)[0]
