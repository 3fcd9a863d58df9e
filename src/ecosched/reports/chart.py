"""The grid's coming hours as a bar chart in text."""

from collections.abc import Sequence

from ecosched import units
from ecosched.data.series import Series
from ecosched.reports import layout

_COLUMNS, _ROWS, _TICK_EVERY = 60, 6, 12
_MARGIN = 8
_BLOCKS, _ASCII = " ▁▂▃▄▅▆▇█", " ...::::#"


def chart(
    series: Series,
    start: float,
    end: float,
    window: tuple[float, float] | None = None,
    rests: Sequence[tuple[float, float]] = (),
) -> str:
    """Bars stand on zero, so that a small difference looks small."""
    step_s = (end - start) / _COLUMNS
    lefts = [start + column * step_s for column in range(_COLUMNS)]
    values = [series.mean(left, left + step_s) for left in lefts]
    top = max(values) or 1.0
    shades = _BLOCKS if layout.can_draw_blocks() else _ASCII
    lines = []
    for row in reversed(range(_ROWS)):
        eighths = (min(max(round((value / top * _ROWS - row) * 8), 0), 8) for value in values)
        label = {_ROWS - 1: f"{top:.0f}", _ROWS - 2: "g/kWh", 0: "0"}.get(row, "")
        lines.append(f"{label:>{_MARGIN - 1}} " + "".join(shades[n] for n in eighths))
    if window:
        first, last = (min(max(int((t - start) / step_s), 0), _COLUMNS - 1) for t in window)
        marks = (
            "." if any(a <= left and left + step_s <= b for a, b in rests) else "^"
            for left in lefts[first : last + 1]
        )
        lines.append(" " * (_MARGIN + first) + "".join(marks) + " window")
    if end - start > 6 * units.DAY_S:
        pattern = "%d %b"
    else:
        pattern = "%a %H:%M" if end - start > units.HOUR_S else "%H:%M:%S"
    ticks = (f"|{layout.clock(left, pattern)}".ljust(_TICK_EVERY) for left in lefts[::_TICK_EVERY])
    lines.append(" " * _MARGIN + "".join(ticks))
    return "\n".join(line.rstrip() for line in lines)
