"""What a report says, apart from how the terminal, a page or Markdown shows it."""

from collections.abc import Callable
from dataclasses import dataclass, field

from ecosched.formats import units
from ecosched.scheduler.jobs.records import Estimate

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


def bound(estimate: Estimate | None) -> str:
    """What to put before a figure that is only a bound."""
    if estimate and estimate.at_least:
        return "at least "
    return "at most " if estimate and estimate.at_most else ""


def roughly(
    of: Estimate | None, value: float | None, as_text: Callable[[float], str] = units.duration
) -> str:
    return UNKNOWN if value is None else (bound(of) or "~") + as_text(value)


def signed(value: float, as_text: Callable[[float], str]) -> str:
    return f"+{as_text(value)}" if value > 0 else as_text(value)


def percent(value: float) -> str:
    if abs(value) < 0.05:
        return "0.0%"
    return f"{value:+.1f}%" if abs(value) < 1000 else f"{value:+,.0f}%"
