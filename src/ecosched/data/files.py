"""A user's own intensity file: `time,intensity` rows, each holding until the next."""

import re
from collections import Counter
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from ecosched.data.series import Series
from ecosched.data.sheets import Row, read_rows
from ecosched.data.stamps import is_time, parse_times
from ecosched.errors import InputError

HIGHEST_G_PER_KWH = 5000

_LAYOUT = "It needs two columns, time,intensity, with rows such as 2030-01-31T09:00:00Z,312."
_MISSING = {"", "-", "na", "n/a", "#n/a", "nan", "null", "none"}
_LIFE_CYCLE = r"life.?cycle|\blca\b"
_INTENSITY = r"intensity|co2|co₂|carbon(?!.free)|[kmw]wh|^(?:actual|forecast|value)$"
_UNIT = re.compile(r"(?<![a-z])(g|kg|lbs?|t)[ _]?(?:co[2₂]\w*?)?[ _]*(?:/|per)[ _]*([km])wh")
_GRAMS = {"g": 1.0, "kg": 1e3, "t": 1e6, "lb": 453.59237, "lbs": 453.59237}
_VALUE = re.compile(r"([-+]?(?:\d+[.,]?\d*|[.,]\d+)(?:e[-+]?\d+)?)\s*(?:g(?:co2\w*)?/kwh)?")


@dataclass(frozen=True)
class IntensityFile:
    series: Series
    basis: str | None
    notes: list[str]


def _cell(cells: list[str], column: int) -> str:
    return cells[column] if column < len(cells) else ""


def _find_table(rows: list[Row], where: str) -> tuple[list[str], list[Row], int]:
    """The header (empty if there is none), the rows under it, and the column of times."""
    for index, (_, cells) in enumerate(rows[:50]):
        times = [column for column, cell in enumerate(cells) if is_time(cell)]
        numbers = [c for c, cell in enumerate(cells) if _VALUE.fullmatch(cell.lower())]
        if not times or set(numbers) <= {times[0]}:
            continue
        # Rows just above with a time but no figure are gaps, not the header.
        while index and is_time(_cell(rows[index - 1][1], times[0])):
            index -= 1
        header = rows[index - 1][1] if index else []
        if sum(map(bool, header)) < 2:
            header = []
        elif re.match(r"\d", _cell(header, times[0])):  # a data row with a mistyped time
            header, index = (rows[index - 2][1] if index > 1 else []), index - 1
        return header, [row for row in rows[index:] if row[1] != header], times[0]
    raise InputError(f"{where} has no rows with a time and a number.", _LAYOUT)


def _value_column(header: list[str], rows: list[Row], time_column: int, where: str) -> int:
    width = max(len(cells) for _, cells in rows)
    columns = [
        column
        for column in range(width)
        if column != time_column
        and any(_VALUE.fullmatch(_cell(cells, column).lower()) for _, cells in rows)
    ]
    if header and (unnamed := [c for c in columns if c >= len(header)]):
        line = next(line for line, cells in rows if _cell(cells, unnamed[0]))
        raise InputError(
            f"{where}, line {line} has more cells than the header.",
            "Write decimals with a point, or put them in quotes.",
        )
    columns = [c for c in columns if not re.search("perc|%", _cell(header, c), re.I)]
    for preferred in (_INTENSITY, _LIFE_CYCLE, "actual", "intensity"):
        columns = [c for c in columns if re.search(preferred, _cell(header, c), re.I)] or columns
    if len(columns) != 1:
        raise InputError(f"Cannot tell which column of {where} is the intensity.", _LAYOUT)
    return columns[0]


def _value(text: str, line: int, g_per_unit: float, where: str) -> float | None:
    if text.lower() in _MISSING:
        return None
    if re.fullmatch(r"[1-4],\d{3}", text):
        raise InputError(
            f"{where}, line {line}: the comma in {text!r} could mark thousands or decimals.",
            "Write numbers without a thousands mark, and decimals with a point.",
        )
    plain = re.sub(r"(?<=\d)[ \u00a0\u202f'](?=\d{3})|,(?=\d{3}\.)|\.(?=\d{3},)", "", text.lower())
    number = _VALUE.fullmatch(plain)
    value = float(number[1].replace(",", ".")) * g_per_unit if number else -1
    if not 0 <= value <= HIGHEST_G_PER_KWH:
        raise InputError(
            f"{where}, line {line}: {text!r} is not an intensity.",
            f"Give g/kWh from 0 to {HIGHEST_G_PER_KWH}, or leave the cell empty.",
        )
    return value


def _missing_rows(moments: list[float]) -> int:
    """Rows absent from a file that is otherwise evenly spaced."""
    steps = Counter(later - earlier for earlier, later in pairwise(moments))
    usual_s, count = steps.most_common(1)[0]
    if count < 0.8 * steps.total():
        return 0
    return sum(n * (round(step_s / usual_s) - 1) for step_s, n in steps.items() if step_s > usual_s)


def read_intensity_file(path: Path) -> IntensityFile:
    where = path.name
    header, rows, time_column = _find_table(read_rows(path), where)
    column = _value_column(header, rows, time_column, where)
    title = _cell(header, column)
    unit = _UNIT.search(title.lower())
    g_per_unit = _GRAMS[unit[1]] / (1000 if unit[2] == "m" else 1) if unit else 1.0
    moments, notes = parse_times([(n, _cell(cells, time_column)) for n, cells in rows], where)

    by_moment: dict[float, float] = {}
    for moment, (line, cells) in zip(moments, rows, strict=True):
        value = _value(_cell(cells, column), line, g_per_unit, where)
        if value is not None and by_moment.setdefault(moment, value) != value:
            raise InputError(
                f"{where}, line {line} gives a second, different intensity for its time.",
                "Keep one row for each time, with date and time together in one column.",
            )
    listed, known = sorted(set(moments)), sorted(by_moment)
    if len(known) < 2:
        raise InputError(
            f"{where} has only one row with an intensity.",
            "Add more rows, or give a constant, such as --intensity 300.",
        )
    if gaps := len(listed) - len(known) + _missing_rows(listed):
        notes.append(f"{where} has gaps ({gaps} slots); the value before each is held across it.")
    if sum(map(bool, header)) > 2 or g_per_unit != 1:
        notes.append(f"Intensity was read from the column {title!r} of {where}.")
    edges = [*known, 2 * listed[-1] - listed[-2]]
    bases = {"lifecycle": _LIFE_CYCLE, "direct": "direct", "marginal": "marginal|moer"}
    basis = next((name for name, sign in bases.items() if re.search(sign, title, re.I)), None)
    return IntensityFile(Series(edges, [by_moment[m] for m in known]), basis, notes)
