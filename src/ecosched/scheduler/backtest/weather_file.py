"""A user's file of weather forecasts, as they were issued."""

from collections import defaultdict
from pathlib import Path

import numpy as np

from ecosched.data.regions import Region
from ecosched.data.series import Series
from ecosched.errors import InputError
from ecosched.formats.tables.cells import Quantity
from ecosched.formats.tables.reader import Layout, read_table
from ecosched.formats.tables.table import Table
from ecosched.formats.times import iso, parse_duration
from ecosched.formats.units import HOUR_S
from ecosched.scheduler.backtest.weather_runs import WeatherRuns
from ecosched.scheduler.backtest.workloads import span_of

_LAYOUT = Layout(
    {
        "issued": "issued?(at|time|utc)?",
        "lead_h": "lead(time)?(h|hours?)?",
        "wind": r"wind(speed)?(\d+m)?(ms)?",
        "temperature": r"temp(erature)?(2m)?c?",
        "sun": r"sun(light)?(prev3h)?(wm2)?",
        "zone": "zone",
    },
    ("issued", "lead_h"),
    "It needs the columns issued and lead_h, and any of wind_10m_ms, temperature_2m_c and "
    "sun_prev_3h_wm2, with rows such as 2030-01-31T00:00Z,3,5.2,11.0,140.",
)


def _hours(text: str, name: str) -> float:
    return parse_duration(text, name) / HOUR_S


_REMEDY = "Fix it, or leave the cell empty."
# Their scale does not matter, since each one's effect is learnt. Only the impossible is refused.
_QUANTITIES = {
    "lead_h": Quantity("a lead time", "Give the hours after `issued`, 0 to 1000.", _hours, 0, 1000),
    "wind": Quantity("a wind speed", _REMEDY, None, 0, 400),
    "temperature": Quantity("a temperature", _REMEDY, None, -150, 350),
    "sun": Quantity("an amount of sunlight", _REMEDY, None, -10, 2000),
}


def _keep_one_zone(table: Table, region: Region | None) -> None:
    cells = [text.upper() for text in table.texts("zone")]
    zones = sorted(set(cells) - {""})
    wanted = next((z for z in zones if region and z in (region.zone, region.code.upper())), None)
    if wanted:
        notes = list(table.notes)
        table.keep((cell == wanted for cell in cells), "for other zones")
        table.notes[:] = notes
    elif zones[1:]:
        cause = f"has no rows for {region.zone}" if region else "holds several zones"
        listed = ", ".join(zones[:12])
        raise InputError(f"{table.where} {cause}.", f"Give --region with one of {listed}.")
    elif zones and region:
        table.notes.append(f"The weather is that of {zones[0]}, and the region is {region.zone}.")


def read_weather_file(
    path: Path, history: Series, region: Region | None
) -> tuple[WeatherRuns, list[str]]:
    """With notes on how it was read."""
    table = read_table(path, _LAYOUT)
    _keep_one_zone(table, region)
    issues = table.moments("issued") if table.lines else []
    rows = np.array([table.numbers(name, each) for name, each in _QUANTITIES.items()], float).T
    if np.isnan(rows[:, 1:]).all():
        raise InputError(f"{table.where} has no wind, temperature or sunlight.", _LAYOUT.remedy)
    runs: dict[float, dict[float, int]] = defaultdict(dict)
    for row, (issued, lead_h) in enumerate(zip(issues, rows[:, 0].tolist(), strict=True)):
        if np.isnan(lead_h):
            raise table.error(row, "lead_h is empty", _QUANTITIES["lead_h"].remedy)
        earlier = runs[issued].setdefault(lead_h, row)
        if earlier != row and not np.array_equal(rows[earlier], rows[row], equal_nan=True):
            fault = f"line {table.lines[earlier]} gives other figures for the same issue and lead"
            raise table.error(row, fault, "Keep one of them, or add a zone column.")
    if not any(history.start <= issued < history.end for issued in runs):
        raise InputError(
            f"The forecasts in {table.where} were issued from {iso(min(runs))} to "
            f"{iso(max(runs))}. {span_of(history)}",
            "Give weather and a history of the same days.",
        )
    if absent := [name for name in _QUANTITIES if name not in table.columns]:
        table.notes.append(f"{table.where} has no column for {' or '.join(absent)}.")
    by_issue = {issued: rows[list(leads.values())] for issued, leads in runs.items()}
    return WeatherRuns(by_issue), table.notes
