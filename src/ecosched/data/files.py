"""A user's own intensity file: rows of a time and an intensity, each holding until the next."""

import re
import statistics
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice, pairwise
from pathlib import Path

from ecosched.data.series import Series
from ecosched.data.slots import Origin
from ecosched.errors import InputError
from ecosched.formats import times, units
from ecosched.formats.tables.cells import MISSING, NUMBER, intensities
from ecosched.formats.tables.columns import Layout, cell, find_layout
from ecosched.formats.tables.hints import FileHints
from ecosched.formats.tables.sheets import Row, iter_rows
from ecosched.formats.tables.stamps import is_time, names_zone, parse_times

_ROWS_FOR_LAYOUT = 2000
_SUMMARY = re.compile(r"(?:grand |sub)?(?:total|sum|average|mean|min|max|median|count)\b", re.I)
_MOSTLY, _MOSTLY_ON_A_GRID = 0.8, 0.6
_LOWEST_PLAUSIBLE_G_PER_KWH = 2


@dataclass(frozen=True)
class IntensityFile:
    series: Series
    basis: str | None
    notes: list[str]


@dataclass
class _Cells:
    """Only the two columns are kept, so that a wide file takes no more memory than a narrow one."""

    times: list[tuple[int, str]] = field(default_factory=list)
    values: list[tuple[int, str]] = field(default_factory=list)
    stood_in: int = 0
    footer_line: int | None = None


def _data_rows(
    rows: Iterable[Row], layout: Layout, wanted: str | None, where: str
) -> Iterator[Row]:
    for line, cells in rows:
        if line < layout.first_line or cells == layout.header:
            continue
        if wanted and wanted.strip().casefold() not in map(str.casefold, cells):
            continue
        if layout.header and any(map(NUMBER.fullmatch, cells[len(layout.header) :])):
            raise InputError(
                f"{where}, line {line} has more cells than the header.",
                "Write decimals with a point, or put them in quotes.",
            )
        yield line, cells


def _collect(rows: Iterable[Row], layout: Layout) -> _Cells:
    found = _Cells()
    for line, cells in rows:
        text = cell(cells, layout.column)
        if layout.stand_in is not None and text.lower() in MISSING:
            text = cell(cells, layout.stand_in)
            found.stood_in += text.lower() not in MISSING
        found.times.append((line, layout.time_of(cells)))
        found.values.append((line, text))
    while found.times and not is_time(label := found.times[-1][1]) and not label[:1].isdigit():
        if NUMBER.fullmatch(found.values[-1][1]) and not _SUMMARY.match(label):
            break
        found.footer_line = found.times.pop()[0]
        found.values.pop()
    return found


def _by_moment(
    rows: Iterable[tuple[float, float | None, tuple[int, str]]], keep: str | None, where: str
) -> tuple[dict[float, float], int]:
    """One value for each time, and how many times had several."""
    values: dict[float, float] = {}
    rivals: dict[float, list[float]] = {}
    for moment, value, (line, text) in rows:
        if value is None:
            continue
        if moment not in values:
            values[moment] = value
            continue
        if value != values[moment] and not keep:
            raise InputError(
                f"{where}, line {line} gives a second, different intensity for {text!r}.",
                "Choose with --intensity-duplicates first, last or mean. If the file holds several "
                "regions, pick one with --intensity-where; if clocks went back, give "
                "--intensity-timezone.",
            )
        rivals.setdefault(moment, [values[moment]]).append(value)
    rivals = {moment: listed for moment, listed in rivals.items() if len(set(listed)) > 1}
    for moment, listed in rivals.items() if keep != "first" else ():
        values[moment] = listed[-1] if keep == "last" else statistics.fmean(listed)
    return values, len(rivals)


def _series(listed: Sequence[float], values: dict[float, float], marks_ends: bool) -> Series:
    """A gap is an empty cell, or rows absent from a file that is otherwise evenly spaced."""
    steps = Counter(later - earlier for earlier, later in pairwise(listed))
    usual_s, count = min(steps.items(), key=lambda item: (-item[1], item[0]))
    on_grid = all(step_s % usual_s == 0 for step_s in steps)
    even = count >= max(3, (_MOSTLY_ON_A_GRID if on_grid else _MOSTLY) * steps.total())
    if marks_ends:
        bounds = [listed[0] - (usual_s if even else listed[1] - listed[0]), *listed]
    else:
        bounds = [*listed, listed[-1] + (usual_s if even else listed[-1] - listed[-2])]
    edges: list[float] = []
    g_per_kwh: list[float] = []
    origins: list[str] = []
    for moment, (start, end) in zip(listed, pairwise(bounds), strict=True):
        if (value := values.get(moment)) is None:
            continue
        # A step that the file often takes is a coarser part of it, not a gap.
        if even and end - start >= 2 * usual_s and steps[end - start] < max(3, count / 4):
            start, end = (end - usual_s, end) if marks_ends else (start, start + usual_s)
        if not edges:
            edges.append(start)
        elif start > edges[-1]:
            edges.append(start)
            g_per_kwh.append(g_per_kwh[-1])
            origins.append(Origin.HELD.value)
        edges.append(end)
        g_per_kwh.append(value)
        origins.append(Origin.FILE.value)
    return Series(edges, g_per_kwh, origins if Origin.HELD in origins else None)


def _gap_notes(series: Series, empty_cells: int, where: str) -> list[str]:
    slots = zip(pairwise(series.edges), series.origins or (), strict=False)
    gaps = [span for span, origin in slots if origin == Origin.HELD]
    if not gaps:
        ends = f"{where} has gaps at its start or end: {empty_cells} empty cells were left out."
        return [ends] if empty_cells else []
    total = units.duration(sum(end - start for start, end in gaps))
    return [
        f"{where} has gaps ({len(gaps)}, {total} in all, the first at {times.iso(gaps[0][0])}); "
        "the value before each is held across it."
    ]


def _reading_notes(
    layout: Layout, cells: _Cells, series: Series, zoned: bool, where: str
) -> list[str]:
    converted = f", times {layout.g_per_unit:g} for g/kWh" * (layout.g_per_unit != 1)
    offsets = ", and times with their own offset from UTC" * zoned
    notes = [f"Intensity was read from column {layout.title(layout.column)}{converted}{offsets}."]
    if cells.stood_in and layout.stand_in is not None:
        title = layout.title(layout.stand_in)
        notes.append(f"{cells.stood_in} rows have no actual figure, so {title} was read there.")
    if layout.marks_ends:
        notes.append(f"Each time under {layout.time_title!r} was taken for the end of its slot.")
    if cells.footer_line:
        notes.append(f"The text from line {cells.footer_line} of {where} on was left out.")
    if 0 < max(series.g_per_kwh) < _LOWEST_PLAUSIBLE_G_PER_KWH:
        notes.append(
            "These figures are very low. If they are kg/kWh, give --intensity-unit kg/kWh."
        )
    return notes


def read_intensity_file(path: Path, hints: FileHints | None = None) -> IntensityFile:
    where, hints, rows = path.name, hints or FileHints(), iter_rows(path)
    first_rows = list(islice(rows, _ROWS_FOR_LAYOUT))
    layout = find_layout(first_rows, hints, where)
    cells = _collect(_data_rows(chain(first_rows, rows), layout, hints.where, where), layout)
    if hints.where and not cells.times:
        raise InputError(
            f"No row of {where} has the cell {hints.where!r}.", "Check --intensity-where."
        )
    zoned = all(names_zone(text) for _, text in cells.times[:_ROWS_FOR_LAYOUT])
    zone = hints.zone() or (None if zoned else layout.zone(where))
    moments, time_notes = parse_times(cells.times, where, zone, hints.dates, "--intensity")
    numbers = intensities(cells.values, layout.g_per_unit, hints.decimal, where)
    values, doubled = _by_moment(
        zip(moments, numbers, cells.times, strict=True), hints.duplicates, where
    )
    if len(values) < 2:
        raise InputError(
            f"{where} has only one row with an intensity.",
            "Add more rows, or give a constant, such as --intensity 300.",
        )
    listed = sorted(set(moments))
    series = _series(listed, values, layout.marks_ends)
    notes = _gap_notes(series, len(listed) - len(values), where)
    notes += _reading_notes(layout, cells, series, zoned, where) + time_notes
    if doubled:
        notes.append(f"{doubled} times have several values; the {hints.duplicates} was taken.")
    return IntensityFile(series, layout.basis, notes)
