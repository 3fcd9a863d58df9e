"""Runs from the CSV histories of CodeCarbon and eco2AI, found by the names of their columns."""

import re
from collections import defaultdict
from dataclasses import dataclass, replace
from datetime import tzinfo
from pathlib import Path

from ecosched.errors import InputError
from ecosched.formats.tables import sheets, stamps
from ecosched.formats.tables.cells import MISSING, number_in
from ecosched.formats.times import iso
from ecosched.formats.units import DAY_S

CODECARBON, ECO2AI = "CodeCarbon", "eco2AI"
# By tool, our word for each of its columns. Figures are in s, kWh and kg in both.
_COLUMNS = {
    CODECARBON: {
        "timestamp": "time",
        "duration": "duration_s",
        "energy_consumed": "energy_kwh",
        "emissions": "co2_kg",
        "run_id": "id",
        "project_name": "project",
        "task_name": "name",
        "cpu_energy": "cpu",
        "gpu_energy": "gpu",
        "ram_energy": "ram",
        "country_iso_code": "country",
        "gpu_count": "gpus",
        "pue": "pue",
    },
    ECO2AI: {
        "start_time": "time",
        "duration(s)": "duration_s",
        "power_consumption(kWh)": "energy_kwh",
        "CO2_emissions(kg)": "co2_kg",
        "id": "id",
        "project_name": "project",
        "experiment_description": "name",
        "epoch": "epoch",
        "GPU_name": "gpu_names",
        "region/country": "country",
    },
}
_NEEDED = ("time", "duration_s", "energy_kwh", "co2_kg")
_PARTS = ("cpu", "gpu", "ram")
_NUMERIC = (*_NEEDED[1:], *_PARTS, "pue", "gpus")
_LARGEST = 1e9
_DAYS_BEFORE_1970 = 25569
_EITHER_MARK = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")

_Row = tuple[int, str, dict[str, str]]
"""A line number, the tool that wrote it, and its cells by our words."""


@dataclass(frozen=True)
class PeerRun:
    tool: str
    identity: str
    name: str
    project: str | None
    started_at: float
    duration_s: float
    energy_kwh: float
    co2_g: float | None
    components: dict[str, float]
    country: str
    gpus: int
    pue: float | None
    epochs: int


def _bare(title: str) -> str:
    return re.sub(r"[^a-z0-9]", "", title.lower())


_BY_TITLE = {tool: {_bare(k): v for k, v in names.items()} for tool, names in _COLUMNS.items()}


def _header(cells: list[str], where: str) -> tuple[str, dict[str, int]] | None:
    titles = [_bare(cell) for cell in cells]
    for tool, words in _BY_TITLE.items():
        found = [(words[title], at) for at, title in enumerate(titles) if title in words]
        columns = dict(found)
        absent = [
            k for k, word in _COLUMNS[tool].items() if word in _NEEDED and word not in columns
        ]
        if len(absent) > 1:
            continue
        if absent or len(columns) < len(found):
            fault = f"has no column {absent[0]}" if absent else "names a column twice"
            raise InputError(f"{where}: this {tool} header {fault}.", "Give the file as written.")
        return tool, columns
    return None


def _rows(path: Path) -> tuple[list[_Row], list[int]]:
    """The rows, and the lines that hold no run. Joined files may have several headers."""
    rows, skipped, layout, width = [], [], None, 0
    for line, cells in sheets.iter_rows(path):
        named = not layout or any(cell.lower().startswith("duration") for cell in cells)
        if named and (header := _header(cells, f"{path}, line {line}")):
            layout, width = header, len(cells)
        elif layout:
            if any(cells[width:]):
                raise InputError(
                    f"{path}, line {line}: it has more cells than the header.",
                    "Quote any cell that holds the separator.",
                )
            row = {word: cells[at] for word, at in layout[1].items() if at < len(cells)}
            torn = len(cells) < width and len(cells) <= max(layout[1][w] for w in _NEEDED) + 1
            empty = any(row.get(word, "").lower() in MISSING for word in _NEEDED[:3])
            if torn or empty or row["time"].lower().startswith(("total", "sum")):
                skipped.append(line)
            else:
                rows.append((line, layout[0], row))
    if not layout:
        raise InputError(
            f"{path} has neither CodeCarbon's columns nor eco2AI's.",
            "It needs timestamp, duration, energy_consumed and emissions; or start_time, "
            "duration(s), power_consumption(kWh) and CO2_emissions(kg).",
        )
    return rows, skipped


def _decimal_mark(rows: list[_Row], path: Path) -> str | None:
    cells = [(line, row[word]) for line, _, row in rows for word in _NUMERIC if row.get(word)]
    doubtful = [(line, text) for line, text in cells if _EITHER_MARK.fullmatch(text)]
    clear = (text for _, text in cells if not _EITHER_MARK.fullmatch(text))
    marks = {text[at] for text in clear if (at := max(text.rfind("."), text.rfind(","))) >= 0}
    if len(marks) == 1:
        return marks.pop()
    for line, text in doubtful:
        if marks or "," in text:
            raise InputError(
                f"{path}, line {line}: the mark in {text!r} could be for thousands or decimals.",
                "Say which marks decimals: --decimal point or comma.",
            )
    return None


def _run(row: _Row, moment: float, mark: str | None, path: Path) -> PeerRun:
    line, tool, cells = row

    def figure(word: str) -> float | None:
        if (text := cells.get(word, "")).lower() in MISSING:
            return None
        value = number_in(text, mark)
        if value is None or not 0 <= value < _LARGEST:
            title = next(title for title, ours in _COLUMNS[tool].items() if ours == word)
            raise InputError(
                f"{path}, line {line}: {text!r} in {title} is not a number of 0 or more.",
                "Mend the cell, or empty it. Nothing was imported.",
            )
        return value

    duration_s, co2_kg = figure("duration_s") or 0.0, figure("co2_kg")
    project, name = cells.get("project") or None, cells.get("name", "")
    devices = re.findall(r"(\d+) device", cells.get("gpu_names", ""))
    identity = cells.get("id", "").lower() or f"{project} {name} {moment:.0f}"
    return PeerRun(
        tool,
        f"{identity} {name}" if tool == CODECARBON and name else identity,
        name or project or tool,
        project,
        moment - duration_s * (tool == CODECARBON),  # its timestamp is the end
        duration_s,
        figure("energy_kwh") or 0.0,
        None if co2_kg is None else 1e3 * co2_kg,
        {part: kwh for part in _PARTS if (kwh := figure(part))},
        cells.get("country", "").partition("/")[0].strip().upper(),
        int(figure("gpus") or sum(map(int, devices))),
        figure("pue"),
        int(bool(re.search(r"\d", cells.get("epoch", "")))),
    )


def _time_text(text: str) -> str:
    """A spreadsheet may have left its count of days since 1899 in place of a time."""
    if not re.fullmatch(r"[45]\d{4}([.,]\d+)?", text):
        return text
    seconds = round((float(text.replace(",", ".")) - _DAYS_BEFORE_1970) * DAY_S)
    return iso(seconds).removesuffix("+00:00")


def _whole(pieces: list[PeerRun]) -> PeerRun:
    """CodeCarbon writes running totals at each flush, and eco2AI a row for each epoch."""
    if pieces[0].tool == CODECARBON:
        return max(pieces, key=lambda piece: piece.duration_s)
    grams = [piece.co2_g for piece in pieces if piece.co2_g is not None]
    return replace(
        min(pieces, key=lambda piece: piece.started_at),
        duration_s=sum(piece.duration_s for piece in pieces),
        energy_kwh=sum(piece.energy_kwh for piece in pieces),
        co2_g=sum(grams) if len(grams) == len(pieces) else None,
        epochs=sum(piece.epochs for piece in pieces),
    )


def read_history(
    path: Path, zone: tzinfo, dates: str | None = None, decimal: str | None = None
) -> tuple[list[PeerRun], list[str]]:
    """The runs, and notes on what had to be assumed. Both tools write local times."""
    rows, skipped = _rows(path)
    times = [(line, _time_text(cells["time"])) for line, _, cells in rows]
    moments, notes = stamps.parse_times(times, str(path), zone, dates, "-") if rows else ([], [])
    mark = {"point": ".", "comma": ","}[decimal] if decimal else _decimal_mark(rows, path)
    pieces: dict[str, dict[object, PeerRun]] = defaultdict(dict)
    for row, moment in zip(rows, moments, strict=True):
        run = _run(row, moment, mark, path)
        same_row = (moment, row[2].get("epoch")) if run.tool == ECO2AI else row[0]
        pieces[run.identity][same_row] = run
    if skipped:
        listed = ", ".join(map(str, skipped[:5])) + " and more" * bool(skipped[5:])
        notes.append(f"Left out for want of a time, duration or energy: line {listed} of {path}.")
    runs = [_whole(list(each.values())) for each in pieces.values()]
    return sorted(runs, key=lambda run: run.started_at), notes
