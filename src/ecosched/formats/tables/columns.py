"""Finding the table in a sheet, and in it the times, the intensities and their unit."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta, tzinfo

from ecosched.errors import InputError
from ecosched.formats.tables.cells import NUMBER, unit_in
from ecosched.formats.tables.hints import FileHints
from ecosched.formats.tables.sheets import Row
from ecosched.formats.tables.stamps import is_time

_LIFE_CYCLE = r"life.?cycle|(?<![a-z])lca(?![a-z])"
_INTENSITY = r"intensit|co2|co₂|carbon(?!.free)|emission|moer|[km]wh|^(?:actual|forecast|value)$"
_ACTUAL, _FORECAST = "actual|observed|measured", "forecast|predict"
_SOMETHING_ELSE = (
    r"perc|%|price|cost|[€$£]|\b(?:eur|usd|gbp)\b|\b[mgk]w\b|temperat|(?:low|zero).carb"
)
_NOT_WHEN = r"creat|updat|issued|generated|publish"
_END = r"(?<![a-z])(?:to|end|ending|until)(?![a-z])"
_BASES = {"lifecycle": _LIFE_CYCLE, "marginal": "marginal|moer", "direct": "(?<!in)direct"}
_CLOCK = re.compile(r"\d{1,2}:\d\d(?::\d\d)?(?:\s*[ap]m|z|[+-]\d\d:?\d\d)?", re.I)
_SERIAL = re.compile(r"[3-7]\d{4}(?:[.,]\d+)?")  # a spreadsheet's count of days
_SERIAL_ZERO = datetime(1899, 12, 30, tzinfo=UTC)
_NAMED_ZONE = re.compile(r"[a-z]+/[a-z_/]+|(?:utc|gmt) ?[+-][\d:]+", re.I)
_SOME_ZONE = re.compile(
    r"(?<![a-z])(?:local|[cewm]es?[tz]|bst|ist|jst|[ecmp][sd]t|ae[sd]t)(?![a-z])"
)
_UNIT_LIKE = re.compile(r"[-%]?|[\[(].*|utc|\S*[kmg]wh?|y{4}.*|dd.*", re.I)
_LONGEST_PREAMBLE = 100


def cell(cells: list[str], column: int) -> str:
    return cells[column] if column < len(cells) else ""


def _has(pattern: str, title: str) -> bool:
    return bool(re.search(pattern, title, re.I))


@dataclass(frozen=True)
class Layout:
    first_line: int
    header: list[str]  # empty if there is none
    time_column: int
    clock_column: int | None
    time_title: str
    marks_ends: bool  # each time ends its slot
    column: int
    stand_in: int | None  # the forecast, for rows that have no actual yet
    g_per_unit: float

    def time_of(self, cells: list[str]) -> str:
        text = _serial_time(cell(cells, self.time_column))
        if self.clock_column is None or not (clock := cell(cells, self.clock_column)):
            return text
        return f"{text} {clock}" if ":" in clock else f"{text} {clock}:00"

    def title(self, column: int) -> str:
        return repr(cell(self.header, column)) if cell(self.header, column) else str(column + 1)

    @property
    def basis(self) -> str | None:
        title = cell(self.header, self.column)
        return next((name for name, sign in _BASES.items() if _has(sign, title)), None)

    def zone(self, where: str) -> tzinfo | None:
        """The one that the header names."""
        title = self.time_title.lower()
        if named := _NAMED_ZONE.search(title):
            try:
                return FileHints(timezone=named[0]).zone()
            except InputError:  # "Date/Time"
                pass
        if _SOME_ZONE.search(title):
            raise InputError(
                f"The header {self.time_title!r} of {where} says that its times are not UTC.",
                "Name their zone, as in --intensity-timezone Europe/Berlin.",
            )
        return UTC if _has("utc|gmt", title) else None


def _serial_time(text: str) -> str:
    if not _SERIAL.fullmatch(text):
        return text
    seconds = round(float(text.replace(",", ".")) * 1440) * 60  # cells keep only a few decimals
    return (_SERIAL_ZERO + timedelta(seconds=seconds)).replace(tzinfo=None).isoformat()


def _time_columns(cells: list[str], above: list[str]) -> list[int]:
    return [
        column
        for column, text in enumerate(cells)
        if is_time(text) or (_SERIAL.fullmatch(text) and _has("date|time", cell(above, column)))
    ]


def _find_table(rows: list[Row], where: str) -> tuple[int, list[int]]:
    """The index of the first row of data, and its columns of times."""
    for index, (_, cells) in enumerate(rows):
        times = _time_columns(cells, rows[index - 1][1] if index else [])
        if not times or all(c in times or not NUMBER.fullmatch(t) for c, t in enumerate(cells)):
            continue
        # Rows just above with a time but no figure are gaps, and one with a mistyped time is data.
        while index and re.match(r"\d", cell(rows[index - 1][1], times[0])):
            above = rows[index - 1][1]
            if not (is_time(above[times[0]]) or any(map(NUMBER.fullmatch, above))):
                break
            index -= 1
        if index <= _LONGEST_PREAMBLE:
            return index, times
    raise InputError(
        f"{where} is not a time series: it has no rows with a date, a time and a number.",
        "It needs rows such as 2030-01-31T09:00:00Z,312. For a yearly figure, give the number "
        "itself, as in --intensity 300, or use --region.",
    )


def _header(above: list[list[str]]) -> tuple[list[str], list[list[str]]]:
    """The titles, and the rows between them and the data, which may hold units."""
    wide = [index for index, cells in enumerate(above) if sum(map(bool, cells)) >= 2]
    titled = [index for index in wide if not all(map(_UNIT_LIKE.fullmatch, above[index]))]
    if wide:
        index = (titled or wide)[-1]
        return above[index], above[index + 1 :]
    return (above[-1], []) if above and not above[-1][0] else ([], [])


def _named(wanted: str, header: list[str], width: int, option: str, where: str) -> int:
    """By title, by number, or by a part of just one title."""
    titles, wanted = [title.casefold() for title in header], wanted.strip().casefold()
    if wanted in titles:
        return titles.index(wanted)
    if wanted.isdecimal() and len(wanted) < 9 and 1 <= int(wanted) <= width:
        return int(wanted) - 1
    if len(partly := [c for c, title in enumerate(titles) if wanted in title]) == 1:
        return partly[0]
    raise InputError(
        f"{option}: {wanted!r} is not one column of {where}.",
        f"Give a number from 1 to {width}"
        + (f", or one of: {', '.join(map(repr, header))}." if header else "."),
    )


def _narrowed(columns: list[int], header: list[str], *tests: Callable[[str], bool]) -> list[int]:
    for test in tests:
        columns = [c for c in columns if test(cell(header, c))] or columns
    return columns


def _value_column(header: list[str], numeric: list[int], where: str) -> int:
    columns = _narrowed(
        [c for c in numeric if not _has(_SOMETHING_ELSE, cell(header, c))],
        header,
        lambda title: _has(_INTENSITY, title),
        lambda title: _has("intensit|/ ?[km]wh|per.[km]wh|^actual$|^forecast$", title),
        lambda title: _has(_LIFE_CYCLE, title),
        lambda title: _has(_ACTUAL, title),
        lambda title: not _has(_FORECAST, title),
    )
    if len(columns) != 1:
        choices = (repr(cell(header, c)) if header else str(c + 1) for c in columns or numeric)
        raise InputError(
            f"Cannot tell which column of {where} is the intensity: {', '.join(choices)}.",
            "Name it with --intensity-column.",
        )
    return columns[0]


def _stand_in(header: list[str], column: int) -> int | None:
    """The column that differs from the actual one only in being a forecast."""
    twins = [re.sub(f"{_ACTUAL}|{_FORECAST}(?:ed)?", "", title.lower()) for title in header]
    if not _has(_ACTUAL, cell(header, column)):
        return None
    forecasts = (c for c, title in enumerate(header) if _has(_FORECAST, title))
    return next((c for c in forecasts if twins[c] == twins[column]), None)


def _clock_column(header: list[str], data: list[list[str]], date_column: int) -> int | None:
    """Where the time of day stands apart from the date."""
    date = cell(data[0], date_column)
    for column, text in enumerate(data[0]) if ":" not in date and not date.isdigit() else []:
        hours = cell(header, column).lower() == "hour" and text.isdecimal()
        if _CLOCK.fullmatch(text) or (hours and all(cell(c, column) != "24" for c in data)):
            return column
    return None


def find_layout(rows: list[Row], hints: FileHints, where: str) -> Layout:
    """From the first rows of a sheet."""
    index, times = _find_table(rows, where)
    above, data = [cells for _, cells in rows[:index]], [cells for _, cells in rows[index:]]
    header, beneath = _header(above)
    width = max(len(header), *map(len, data))
    if hints.time_column:
        time_column = _named(hints.time_column, header, width, "--intensity-time-column", where)
    else:
        time_column = _narrowed(
            times,
            header,
            lambda title: not _has(_NOT_WHEN, title),
            lambda title: not _has(_END, title),
            lambda title: _has("utc|gmt", title),
        )[0]
    clock_column = _clock_column(header, data, time_column)
    if hints.column:
        column = _named(hints.column, header, width, "--intensity-column", where)
    else:
        numeric = [
            c
            for c in range(len(header) or width)
            if c not in (*times, clock_column) and any(NUMBER.fullmatch(cell(r, c)) for r in data)
        ]
        column = _value_column(header, numeric, where)
    unit_cells = [cell(data[0], c) for c, title in enumerate(header) if _has("^units?$", title)]
    titles = [" ".join(cells) for cells in above if cells is not header and cells not in beneath]
    places = [cell(header, column), *(cell(cells, column) for cells in beneath), *unit_cells]
    time_title = " ".join(cell(header, c) for c in (time_column, clock_column) if c is not None)
    return Layout(
        rows[index][0],
        header,
        time_column,
        clock_column,
        time_title,
        _has(_END, time_title) and not _has("from|start", time_title),
        column,
        None if hints.column else _stand_in(header, column),
        unit_in([*places, *titles], hints.unit, where),
    )
