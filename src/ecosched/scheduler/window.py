"""The search for the cleanest window."""

from collections.abc import Sequence

from ecosched.data.series import Series

Span = tuple[float, float]
_ROUNDING = 1e-9


def cleanest_start(
    series: Series, duration_s: float, allowed: Sequence[Span], tolerance: float = 0.0
) -> float:
    """The start, within the allowed spans of starts, with the lowest mean intensity.

    Between the points where either end of the window meets a slot's edge the mean is linear
    in the start, so those points and the spans' ends are the only candidates. The earliest
    one within `tolerance` (a share of the lowest mean) wins.
    """
    corners = {*series.edges, *(edge - duration_s for edge in series.edges)}
    inside = (c for c in corners if any(first < c < last for first, last in allowed))
    starts = sorted({*inside, *(end for span in allowed for end in span)})
    means = [series.mean(start, start + duration_s) for start in starts]
    good_enough = min(means) * (1 + tolerance + _ROUNDING) + _ROUNDING
    return next(start for start, mean in zip(starts, means, strict=True) if mean <= good_enough)
