"""A user's jobs file: `submit,duration_s,deadline` rows, optionally with `watts` and `gpus`."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from ecosched.data.series import Series
from ecosched.errors import InputError
from ecosched.formats import times
from ecosched.formats.tables.cells import MISSING
from ecosched.formats.tables.columns import cell
from ecosched.formats.tables.hints import FileHints
from ecosched.formats.tables.sheets import Row, read_rows
from ecosched.formats.tables.stamps import is_time, parse_times
from ecosched.formats.units import DAY_S, HOUR_S, MINUTE_S
from ecosched.scheduler.backtest import workloads
from ecosched.scheduler.backtest.workloads import Arrival, Workload

Cells = Sequence[tuple[int, str]]
"""One column: each cell's line and text."""

_MARKS = {"point": ".", "comma": ","}
_OTHER_MARK = {".": ",", ",": "."}
_DIGITS = re.compile(r"[\d.,]*\d")
_DOUBTFUL = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")
_SPACED_THOUSANDS = re.compile(r"(?<=\d)['\u2019 \u00a0\u202f](?=\d{3}(?!\d))")
_STOPWATCH = re.compile(r"(\d+):([0-5]\d):([0-5]\d)")


def _digits(text: str) -> str:
    match = _DIGITS.match(_SPACED_THOUSANDS.sub("", text))
    return match[0] if match else ""


def decimal_mark(columns: Sequence[tuple[Cells, float]], hint: str | None, where: str) -> str:
    """The file's own, from numbers that leave no doubt.

    With each column comes the value below which 1.234 is more likely to mean 1234.
    """
    if hint:
        return _MARKS[hint]
    shown, doubts = set(), []
    for cells, least in columns:
        numbers = [(line, _digits(text)) for line, text in cells]
        ungrouped = any(re.match(r"\d{4}", digits) for _, digits in numbers)
        for line, digits in numbers:
            if not (marks := re.findall("[.,]", digits)):
                continue
            if marks.count(marks[-1]) > 1:
                shown.add(_OTHER_MARK[marks[-1]])
            elif ungrouped or not _DOUBTFUL.fullmatch(digits):
                shown.add(marks[-1])
            elif marks == [","] or float(digits) < least:
                doubts.append((line, digits))
    if len(shown) == 1:
        return shown.pop()
    if doubts:
        line, digits = min(doubts)
        raise InputError(
            f"{where}, line {line}: the mark in {digits!r} could be for thousands or decimals.",
            "Say which marks decimals: --jobs-decimal point or comma.",
        )
    return "."


def _plain(text: str, mark: str) -> str:
    text = re.sub(rf"(?<=\d)[{_OTHER_MARK[mark]}](?=\d{{3}}(?!\d))", "", text)
    return _SPACED_THOUSANDS.sub("", text).replace(",", ".").strip().lower()


def number(text: str, mark: str) -> float:
    """NaN, which fails every comparison, where the text is no number."""
    try:
        return float(_plain(text, mark))
    except ValueError:
        return math.nan


def watts(text: str, mark: str, unit_w: float) -> float:
    if unit := re.search(r"(k?)w(atts?)?$", text, re.I):
        text, unit_w = text[: unit.start()], 1000 if unit[1] else 1
    return number(text, mark) * unit_w


def seconds(text: str, mark: str, unit_s: float) -> float:
    """`14400` in the column's unit, or `4h` or `4:00:00` in their own."""
    if clock := _STOPWATCH.fullmatch(text):
        return int(clock[1]) * HOUR_S + int(clock[2]) * MINUTE_S + int(clock[3])
    try:
        return times.parse_duration(_plain(text, mark), "")
    except InputError:
        return number(text, mark) * unit_s


_LAYOUT = (
    "It needs the columns submit,duration_s,deadline, and may have watts and gpus, with rows such "
    "as 2030-01-31T09:00:00Z,14400,2030-02-01T09:00:00Z."
)
_TITLES = {
    "submit": r"(submit|submitted|submission|arrival)( ?(at|time|date))?( utc)?",
    "duration_s": r"(duration|run ?time|elapsed) ?(in )?(?P<unit>[a-z]*)",
    "deadline": r"(deadline|due)( ?(at|by|time|date))?( utc)?",
    "watts": r"(watts?|power) ?(in )?(?P<unit>w|kw|watts|)",
    "gpus": r"((n|num|number of) ?)?gpus?( count)?",
}
_REQUIRED = ("submit", "duration_s", "deadline")
_UNITS = {
    **dict.fromkeys(("", "s", "sec", "secs", "seconds", "w", "watts"), 1),
    **dict.fromkeys(("min", "mins", "minutes"), MINUTE_S),
    **dict.fromkeys(("h", "hr", "hrs", "hours"), HOUR_S),
    **dict.fromkeys(("d", "days"), DAY_S),
    "kw": 1000,
}
_SUMMARY = re.compile(r"(grand )?totals?\b|sum\b|average\b|mean\b", re.I)
_MOST_W = 1e10


@dataclass(frozen=True)
class _Table:
    columns: dict[str, Cells]  # empty text where a job gives none
    units: dict[str, float]  # of the columns that the file has
    notes: list[str]


def _named(cells: list[str], line: int, where: str) -> dict[str, tuple[int, float]]:
    """The position and unit of each column that a row names."""
    found = {}
    for position, title in enumerate(cells):
        words = " ".join(re.findall("[a-z]+", title.lower()))
        for name, pattern in _TITLES.items():
            match = re.fullmatch(pattern, words)
            if match and (unit := _UNITS.get(match.groupdict().get("unit", ""))):
                if name in found:
                    raise InputError(
                        f"{where}, line {line} has two columns for {name}.", "Keep one of them."
                    )
                found[name] = position, float(unit)
    return found


def _header(rows: list[Row], where: str) -> tuple[int, list[str]]:
    """The index of the first job's row, and the titles. Without any, the order is the usual one."""
    for index, (line, cells) in enumerate(rows):
        if len(named := _named(cells, line, where)) >= 2:
            if absent := [name for name in _REQUIRED if name not in named]:
                raise InputError(f"{where}, line {line} has no column {absent[0]}.", _LAYOUT)
            return index + 1, cells
    if rows and len(first := rows[0][1]) >= 3 and is_time(first[0]):
        return 0, list(_TITLES)
    raise InputError(f"{where} has no header that names submit, duration_s and deadline.", _LAYOUT)


def _table(path: Path) -> _Table:
    where, rows = path.name, read_rows(path)
    first, header = _header(rows, where)
    named, notes = _named(header, 0, where), []
    if not first:
        notes.append(f"{where} has no header, so it was read as {','.join(header)}.")
    rows = [(line, cells) for line, cells in rows[first:] if cells != header]
    units = {name: unit for name, (_, unit) in named.items()}
    if rows and not any(map(str.isdigit, "".join(rows[0][1]))):
        units |= _units_row(rows.pop(0), named, where)
    footer_line = None
    while rows and _is_footer(rows[-1][1]):
        footer_line = rows.pop()[0]
    if footer_line:
        notes.append(f"The text from line {footer_line} of {where} on was left out.")
    if not rows:
        raise InputError(f"{where} has no jobs.", _LAYOUT)
    for line, cells in rows:
        if any(cells[len(header) :]):
            raise InputError(
                f"{where}, line {line} has more cells than the header.",
                "Write decimals with a point, or put them in quotes.",
            )
    positions = {position for position, _ in named.values()}
    if unused := [title for at, title in enumerate(header) if title and at not in positions]:
        notes.append(f"These columns of {where} were not used: {', '.join(unused)}.")

    def column(name: str) -> Cells:
        texts = ((n, cell(cells, named[name][0]) if name in named else "") for n, cells in rows)
        return [(line, "" if text.lower() in MISSING else text) for line, text in texts]

    return _Table({name: column(name) for name in _TITLES}, units, notes)


def _units_row(row: Row, named: dict[str, tuple[int, float]], where: str) -> dict[str, float]:
    units = {}
    for name in named.keys() & {"duration_s", "watts"}:
        if text := cell(row[1], named[name][0]).strip("[]()- ").lower():
            if text not in _UNITS:
                raise InputError(f"{where}, line {row[0]}: {text!r} is not a unit.", _LAYOUT)
            units[name] = float(_UNITS[text])
    return units


def _is_footer(cells: list[str]) -> bool:
    filled = [cell for cell in cells if cell]
    if any(map(is_time, filled)):
        return False
    return bool(_SUMMARY.match(filled[0])) or not any(cell[0].isdigit() for cell in filled)


def _values(
    cells: Cells, read: Callable[[str], float | None], where: str, what: str, remedy: str
) -> list[float]:
    values = []
    for line, text in cells:
        if (value := read(text)) is None:
            raise InputError(f"{where}, line {line}: {text!r} is not {what}.", remedy)
        values.append(value)
    return values


def _sizes(table: _Table, decimal: str | None, where: str) -> list[tuple[float, float, float]]:
    """Each job's seconds, watts and GPUs."""
    columns, units = table.columns, {"watts": 1.0} | table.units
    least = {"duration_s": 1000 * (units["duration_s"] == 1), "watts": 10 / units["watts"]}
    mark = decimal_mark([(columns[n], low) for n, low in least.items()], decimal, where)

    def duration_s(text: str) -> float | None:
        value = seconds(text, mark, units["duration_s"])
        return value if 1e-3 <= value <= times.LONGEST_S else None

    def power_w(text: str) -> float | None:
        value = watts(text, mark, units["watts"]) if text else workloads.DEFAULT_POWER_W
        return value if 0 <= value <= _MOST_W else None

    def gpus(text: str) -> float | None:
        value = number(text, mark) if text else 1.0
        return value if 0 <= value <= 1e9 and value.is_integer() else None

    durations = "Give seconds above 0, or a span such as 4h."
    return list(
        zip(
            _values(columns["duration_s"], duration_s, where, "a duration", durations),
            _values(columns["watts"], power_w, where, "a power", "Give watts, 0 or more."),
            _values(columns["gpus"], gpus, where, "a number of GPUs", "Give a whole number."),
            strict=True,
        )
    )


def _span_s(text: str) -> float | None:
    try:
        return times.parse_duration(text, "")
    except InputError:
        return None


def read_jobs_file(path: Path, history: Series, hints: FileHints | None = None) -> Workload:
    """Of the hints, the time zone, the order of dates and the decimal mark apply."""
    where, hints = path.name, hints or FileHints()
    table, zone = _table(path), hints.zone()
    submits, deadlines = table.columns["submit"], table.columns["deadline"]
    dated = [(line, text) for line, text in deadlines if text and _span_s(text) is None]
    # Read together, since either column may be the one that shows the order of day and month.
    moments, notes = parse_times([*submits, *dated], where, zone, hints.dates, "--jobs")
    due = dict(zip((line for line, _ in dated), moments[len(submits) :], strict=True))

    jobs = []
    sizes = _sizes(table, hints.decimal, where)
    for submit, (line, text), size in zip(moments, deadlines, sizes, strict=False):
        duration_s, power_w, gpus = size
        span_s = _span_s(text) or duration_s + workloads.DEFAULT_SLACK_S
        jobs.append(Arrival(submit, duration_s, due.get(line, submit + span_s), power_w, int(gpus)))
        if jobs[-1].deadline < submit:
            raise InputError(
                f"{where}, line {line}: the deadline {text!r} is before the job's submission.",
                "Give the moment by which the job must end, or a span such as 24h.",
            )
        if not workloads.covered(jobs[-1], history):
            raise InputError(
                f"{where}, line {line}: the job runs from {times.iso(submit)} to "
                f"{times.iso(submit + duration_s)}, outside the history.",
                f"{workloads.span_of(history)} Give jobs within it, or a longer history.",
            )
    defaults = {"deadline": "24 h of slack", "watts": "1 kW"}
    defaults |= {"gpus": "one"} if "gpus" in table.units else {}
    for name, default in defaults.items():
        if count := sum(not text for _, text in table.columns[name]):
            notes.append(f"Jobs that give no {name} were taken to have {default}: {count:,}.")
    return Workload(jobs, f"your file {where}", table.notes + notes)
