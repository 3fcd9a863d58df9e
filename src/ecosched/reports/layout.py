"""Plain text for an 80-column terminal, in which users' text stays text."""

import io
import re
import sys
import textwrap
from collections.abc import Sequence
from datetime import datetime

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from ecosched.times import local_zone

WIDTH = 80
_LABEL_WIDTH = 12
_CONTROLS = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def harmless(text: str) -> str:
    """Spell out the characters that would move the cursor or recolour the terminal."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)


def can_draw_blocks() -> bool:
    return "utf" in (getattr(sys.stdout, "encoding", None) or "").lower()


def paragraph(text: str, first: str = "", indent: int = 0) -> str:
    lines = [
        textwrap.fill(
            harmless(line),
            WIDTH,
            initial_indent=" " * indent if number else first,
            subsequent_indent=" " * indent,
            break_long_words=False,
            break_on_hyphens=False,
        )
        for number, line in enumerate(text.split("\n"))
    ]
    return "\n".join(lines)


def field(label: str, text: str) -> str:
    return paragraph(text, f"  {label}".ljust(_LABEL_WIDTH), _LABEL_WIDTH)


def table(header: Sequence[str], rows: Sequence[Sequence[str]], may_wrap: int = 0) -> str:
    columns = [
        Column(title, overflow="fold", no_wrap=index != may_wrap)
        for index, title in enumerate(header)
    ]
    grid = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        grid.add_row(*(Text(harmless(cell)) for cell in row))
    drawn = io.StringIO()
    Console(file=drawn, width=WIDTH, color_system=None, force_terminal=False).print(grid)
    return "\n".join(line.rstrip() for line in drawn.getvalue().splitlines())


def clock(moment: float, pattern: str = "%a %d %b %H:%M:%S %Z") -> str:
    return datetime.fromtimestamp(moment, local_zone()).strftime(pattern)
