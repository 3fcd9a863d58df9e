"""Which intensity figures apply, and where they came from."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal
from zoneinfo import ZoneInfo

from ecosched.data import averages, regions
from ecosched.data.files import HIGHEST_G_PER_KWH, read_intensity_file
from ecosched.data.series import Series
from ecosched.errors import InputError

_NUMBER = re.compile(r"([-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|nan|inf)\s*(?:g|g/kwh)?", re.I)
_HOW_TO_SET = "Set yours with `ecosched config set region CODE`; `ecosched regions` lists them."


@dataclass(frozen=True)
class Source:
    """The provenance that travels with every figure priced from it."""

    kind: Literal["typical", "annual", "constant", "file"]
    description: str
    basis: str | None  # None where the user's figures do not say
    region: str | None
    region_name: str | None
    flat_g_per_kwh: float | None = None
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Grid:
    source: Source
    rows: Series | None = None  # a user's file, or the slots that priced a finished job

    def series(self, start: float, end: float) -> Series:
        if self.rows:
            return self.rows.between(start, end)
        if self.source.flat_g_per_kwh is not None:
            return Series([start, max(end, start + 1)], [self.source.flat_g_per_kwh])
        region = regions.all_regions()[self.source.region or regions.WORLD]
        if self.source.kind != "typical" or region.time_zone is None:
            raise InputError(
                f"The figures of {self.source.description} are no longer stored.",
                "Submit the job again.",
            )
        profile = averages.bundled_profile(region.code)
        return averages.typical_series(profile, ZoneInfo(region.time_zone), start, end)


def choose_grid(region_text: str | None, intensity_text: str | None, time_zone: str) -> Grid:
    """The user's own figures, else their region's, else a declared guess or the world's."""
    region = regions.find_region(region_text) if region_text is not None else None
    if intensity_text is not None:
        return _own_figures(intensity_text, region)
    if region:
        return _bundled(region, [])
    if guess := regions.region_of_time_zone(time_zone):
        note = f"Region {guess.code} is a guess from your time zone, {time_zone}. {_HOW_TO_SET}"
        return _bundled(guess, [note])
    note = f"No region is set, so this uses the world average. {_HOW_TO_SET}"
    return _bundled(regions.all_regions()[regions.WORLD], [note])


def _bundled(region: regions.Region, notes: list[str]) -> Grid:
    if region.hourly:
        text, flat = f"time-of-day averages of 2021-{region.year} ({region.publisher})", None
    else:
        text, flat = f"annual average of {region.year} ({region.publisher})", region.g_per_kwh
    kind: Literal["typical", "annual"] = "typical" if region.hourly else "annual"
    return Grid(Source(kind, f"bundled {text}", "lifecycle", region.code, region.name, flat, notes))


def _own_figures(text: str, region: regions.Region | None) -> Grid:
    code, name = (region.code, region.name) if region else (None, None)
    if number := _NUMBER.fullmatch(text.strip()):
        g_per_kwh = float(number[1])
        if not 0 <= g_per_kwh <= HIGHEST_G_PER_KWH:
            raise InputError(
                f"The intensity {text!r} is out of range.",
                f"Give g/kWh from 0 to {HIGHEST_G_PER_KWH}, or a CSV file.",
            )
        return Grid(
            Source("constant", f"your constant {g_per_kwh:g} g/kWh", None, code, name, g_per_kwh)
        )
    path = Path(text).expanduser()
    file = read_intensity_file(path)
    source = Source("file", f"your file {path.name}", file.basis, code, name, None, file.notes)
    return Grid(source, file.series)
