"""The intensities of any span, from what is on disk. Nothing here touches the network."""

import math
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from ecosched.data import cache, regions
from ecosched.data.forecast.outlook import Outlook
from ecosched.data.regions.averages import Typical
from ecosched.data.series import Series
from ecosched.data.sources import MARGINAL, Source, SourceKind
from ecosched.errors import InputError
from ecosched.formats.units import HOUR_S
from ecosched.system.atomic import Stamp, stamp_of


def typical_for(region: regions.Region | None, basis: str | None) -> Typical | None:
    """The averages that may lend their shape. Marginal rates follow another one."""
    return region.typical if region and region.hourly and basis != MARGINAL else None


def weather_path(folder: Path, region: regions.Region) -> Path:
    return cache.path_of(folder, cache.WEATHER_SERVICE, region.zone)


@lru_cache(maxsize=32)
def _outlook(
    paths: tuple[Path, Path], stamps: tuple[Stamp | None, ...], region: str, basis: str | None
) -> Outlook | None:
    if not (known := cache.read(paths[0]).slots):
        return None
    typical = typical_for(regions.find_region(region), basis)
    return Outlook(known, typical, cache.read_weather(paths[1]))


@lru_cache(maxsize=256)
def _typical(region: str, first_hour: int, last_hour: int) -> Series:
    return regions.find_region(region).typical(first_hour * HOUR_S, last_hour * HOUR_S)


@dataclass(frozen=True)
class Grid:
    source: Source
    rows: Series | None = None  # a user's file, or our forecast from one that has ended
    history: Outlook | None = None  # the file that has ended
    cache_folder: Path | None = None
    kept: Series | None = None  # the slots that priced a finished job

    def outlook(self) -> Outlook | None:
        """Where our forecaster has observations to work on."""
        source, folder, region = self.source, self.cache_folder, self.source.region or regions.WORLD
        if not (source.kind == "live" and folder and source.service and source.area):
            return self.history
        figures = cache.path_of(folder, source.service, source.area)
        paths = figures, weather_path(folder, regions.find_region(region))
        return _outlook(paths, tuple(map(stamp_of, paths)), region, source.basis)

    def series(self, start: float, end: float) -> Series:
        """From the freshest figures on disk. Jobs that share a source share the work."""
        source, region = self.source, self.source.region or regions.WORLD
        if self.rows:
            return self.rows.between(start, end)
        if self.kept and self.kept.covers(start, end):
            return self.kept.between(start, end)
        if source.flat_g_per_kwh is not None:
            return Series([start, max(end, start + 1)], [source.flat_g_per_kwh])
        if source.kind == "typical":
            return _typical(region, math.floor(start / HOUR_S), math.ceil(end / HOUR_S))
        if source.kind == "live" and (outlook := self.outlook()):
            return outlook.series(start, end)
        if self.kept:
            return self.kept.between(start, end)
        raise InputError(
            f"The figures of {source.description} are no longer stored.", "Submit the job again."
        )


def bundled(region: regions.Region, notes: list[str]) -> Grid:
    if region.hourly:
        text, flat = f"time-of-day averages of 2021-{region.year}", None
    else:
        text, flat = f"annual average of {region.year}", region.g_per_kwh
    zone = f" for {region.zone}" if region.zone != region.code else ""
    kind: SourceKind = "typical" if region.hourly else "annual"
    description = f"bundled {text}{zone} ({region.publisher})"
    return Grid(
        Source(kind, description, region.basis, region.code, region.name, flat, notes, region.pue)
    )
