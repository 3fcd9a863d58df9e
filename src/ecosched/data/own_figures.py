"""`--intensity`: the user's constant, their file, or our forecast from a file that has ended."""

import re
from datetime import UTC, tzinfo
from functools import partial
from pathlib import Path
from zoneinfo import ZoneInfo

from ecosched.data import slots
from ecosched.data.cache import WeatherRecord
from ecosched.data.files import IntensityFile, read_intensity_file
from ecosched.data.forecast.outlook import HORIZON_S, Outlook
from ecosched.data.grid import Grid, typical_for
from ecosched.data.regions import Region, averages
from ecosched.data.slots import Origin
from ecosched.data.sources import Source
from ecosched.errors import InputError
from ecosched.formats import times, units
from ecosched.formats.numbers import HIGHEST_G_PER_KWH
from ecosched.formats.tables.hints import FileHints
from ecosched.formats.units import DAY_S, HOUR_S, YEAR_S

_NUMBER = re.compile(r"([-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|nan|inf)\s*(?:g|g/kwh)?", re.I)
_STALE_S = 2 * DAY_S


def constant(text: str) -> float | None:
    """None where the text is not a number, and so names a file."""
    number = _NUMBER.fullmatch(text.strip())
    if number and not 0 <= float(number[1]) <= HIGHEST_G_PER_KWH:
        raise InputError(
            f"The intensity {text!r} is out of range.",
            f"Give g/kWh from 0 to {HIGHEST_G_PER_KWH}, or a CSV file.",
        )
    return float(number[1]) if number else None


def own_figures(
    text: str,
    region: Region | None,
    hints: FileHints,
    notes: list[str],
    now: float,
    weather: WeatherRecord | None = None,
) -> Grid:
    code, name, pue = (region.code, region.name, region.pue) if region else (None, None, None)
    if (g_per_kwh := constant(text)) is not None:
        words = f"your constant {g_per_kwh:g} g/kWh"
        return Grid(Source("constant", words, None, code, name, g_per_kwh, notes, pue))
    path = Path(text).expanduser()
    file = read_intensity_file(path, hints)
    notes, end = notes + file.notes, file.series.end
    if end > now:
        words = f"your file {path.name}"
        return Grid(Source("file", words, file.basis, code, name, None, notes, pue), file.series)
    notes.append(
        f"{path.name} ended {units.duration(now - end)} ago, at {times.iso(end)}, so it serves as "
        "history for our own forecast."
        + " That is too long ago to say anything about today's weather."
        * (now - end > _STALE_S)
    )
    history = Outlook(slots.of_series(file.series, Origin.FILE), _averages(file, region), weather)
    words = f"our forecast from your file {path.name}"
    source = Source("history", words, file.basis, code, name, None, notes, pue)
    return Grid(source, history.series(now - HOUR_S, now + HORIZON_S), history)


def _averages(file: IntensityFile, region: Region | None) -> averages.Typical | None:
    """The file's own, if it holds every season; otherwise the region's."""
    series = file.series
    if series.end - series.start < YEAR_S:
        return typical_for(region, file.basis)
    zone: tzinfo = ZoneInfo(region.time_zone) if region and region.time_zone else UTC
    return partial(averages.typical_series, averages.profile_of(series, zone), zone)
