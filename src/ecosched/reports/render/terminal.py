"""Plain text for an 80-column terminal, in which users' text stays text."""

import locale
import os
import re
import sys
import textwrap
from collections.abc import Sequence

from ecosched.data.series import Series
from ecosched.formats import units
from ecosched.formats.times import clock
from ecosched.reports.sections.wording import Section

WIDTH = 80
_LABEL_WIDTH = 12
_GAP = "  "
_NARROWEST = 8
_BEFORE_A_UNIT = re.compile(r"(?<=\d) (?=(?:[mk]?g|t|[mkMG]?Wh|k?W|m?s|min|[hd]|[km]?m|[MGT]B)\b)")


def cell_len(text: str) -> int:
    """The columns that it takes up."""
    if text.isascii():
        return len(text)
    import rich.cells

    return rich.cells.cell_len(text)


def _chopped(text: str, width: int) -> list[str]:
    if cell_len(text) <= width:
        return [text]
    import rich.cells

    return rich.cells.chop_cells(text, width)


def _encoding() -> str:
    """What the terminal can show. In the C locale Python writes UTF-8 regardless."""
    coerced = os.environ.get("LANG") in ("C", "POSIX") and sys.flags.utf8_mode
    if coerced or locale.getencoding().lower() in ("ansi_x3.4-1968", "us-ascii"):
        return "ascii"
    return (getattr(sys.stdout, "encoding", None) or "ascii").lower()


def harmless(text: str) -> str:
    """Spell out what would steer the terminal, and what it cannot show."""
    text = units.spelled_out(text)
    if text.isascii():
        return text
    return text.encode(_encoding(), "backslashreplace").decode(_encoding())


def can_draw_blocks() -> bool:
    return "utf" in _encoding()


def _wrapped(text: str, width: int) -> list[str]:
    """A number keeps its unit. A path is left whole, so that it can be copied."""
    glued = _BEFORE_A_UNIT.sub("\0", text)
    lines = textwrap.wrap(glued, width, break_long_words=False, break_on_hyphens=False) or [""]
    lines = [line.replace("\0", " ") for line in lines]
    return [part for line in lines for part in ([line] if "/" in line else _chopped(line, width))]


def paragraph(text: str, first: str = "", indent: int = 0) -> str:
    width = WIDTH - max(len(first), indent)
    lines = [piece for line in text.split("\n") for piece in _wrapped(harmless(line), width)]
    return f"\n{' ' * indent}".join([first + lines[0], *lines[1:]])


def field(label: str, text: str) -> str:
    return paragraph(text, f"  {label}".ljust(_LABEL_WIDTH), _LABEL_WIDTH)


def _fitted(cell: str, width: int, one_line: bool) -> list[str]:
    if cell_len(cell) <= width:
        return [cell]
    if one_line:
        return [_chopped(cell, width - 3)[0] + "..."]
    return [piece for line in _wrapped(cell, width) for piece in _chopped(line, width)]


def table(
    header: Sequence[str],
    rows: Sequence[Sequence[str]],
    may_wrap: int = 0,
    indent: int = 0,
    one_line: bool = False,
) -> str:
    """Column `may_wrap` gives way first, and is cut short instead with `one_line`.

    Rich's tables take seconds for a few thousand rows, and do not spell out before they measure.
    """
    cells = [[harmless(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    room = WIDTH - indent - len(_GAP) * (len(widths) - 1)
    spare = room - sum(widths) + widths[may_wrap]
    widths[may_wrap] = min(widths[may_wrap], max(spare, _NARROWEST))
    while sum(widths) > room:
        widths[widths.index(max(widths))] -= 1
    lines = []
    for row in cells:
        line = _GAP.join(map(str.ljust, row, widths))
        if line.isascii() and len(line) == sum(widths) + len(_GAP) * (len(widths) - 1):
            lines.append((" " * indent + line).rstrip())  # as most rows are, and far quicker
            continue
        stacks = [_fitted(cell, width, one_line) for cell, width in zip(row, widths, strict=True)]
        for depth in range(max(map(len, stacks))):
            pieces = ("".join(stack[depth : depth + 1]) for stack in stacks)
            padded = (p + " " * (w - cell_len(p)) for p, w in zip(pieces, widths, strict=True))
            lines.append((" " * indent + _GAP.join(padded)).rstrip())
    return "\n".join(lines)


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
    shades = _BLOCKS if can_draw_blocks() else _ASCII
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
    ticks = (f"|{clock(left, pattern)}".ljust(_TICK_EVERY) for left in lefts[::_TICK_EVERY])
    lines.append(" " * _MARGIN + "".join(ticks))
    return "\n".join(line.rstrip() for line in lines)


def as_text(title: str, sections: Sequence[Section]) -> str:
    lines = [paragraph(title)]
    for section in filter(None, sections):
        lines += ["", section.title] if section.title else []
        if rows := section.table:
            lines.append(table(rows.header, rows.rows, rows.may_wrap, indent=2))
        lines += [field(label, harmless(text)) for label, text in section.facts]
        lines += [paragraph(harmless(text), "  ", 2) for text in section.remarks]
    return "\n".join(lines)


def remarks(warnings: Sequence[str], notes: Sequence[str]) -> list[str]:
    lines = [paragraph(warning, "Warning: ", 2) for warning in warnings]
    return lines + [paragraph(note, "Note: ", 2) for note in notes]
