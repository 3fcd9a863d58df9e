"""What a report says, apart from how the terminal, a page or Markdown shows it."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from ecosched.reports import layout

UNKNOWN = "-"


@dataclass(frozen=True)
class Table:
    header: list[str]
    rows: list[list[str]]
    may_wrap: int = 0  # the column that gives way
    numbers_from: int = 1  # this column and those after it


@dataclass(frozen=True)
class Section:
    key: str
    title: str
    table: Table | None = None
    facts: list[tuple[str, str]] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.table or self.facts or self.remarks)


def shown(value: float | None, as_text: Callable[[float], str]) -> str:
    return UNKNOWN if value is None else as_text(value)


def signed(value: float, as_text: Callable[[float], str]) -> str:
    return f"+{as_text(value)}" if value > 0 else as_text(value)


def percent(value: float) -> str:
    if abs(value) < 0.05:
        return "0.0%"
    return f"{value:+.1f}%" if abs(value) < 1000 else f"{value:+,.0f}%"


def counted(count: float, noun: str) -> str:
    return f"{count:,.10g} {noun}{'' if count == 1 else 's'}"


def known_sum(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return sum(known) if known else None


def as_text(title: str, sections: Sequence[Section]) -> str:
    lines = [layout.paragraph(title)]
    for section in filter(None, sections):
        lines += ["", section.title] if section.title else []
        if table := section.table:
            lines.append(layout.table(table.header, table.rows, table.may_wrap, indent=2))
        lines += [layout.field(label, layout.harmless(text)) for label, text in section.facts]
        lines += [layout.paragraph(layout.harmless(text), "  ", 2) for text in section.remarks]
    return "\n".join(lines)
