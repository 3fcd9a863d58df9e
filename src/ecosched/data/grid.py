"""Which intensity figures apply, and where they came from. Nothing here touches the network."""

import math
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Literal

from ecosched.data import cache, regions
from ecosched.data.bases import MARGINAL
from ecosched.data.outlook import Outlook, Typical
from ecosched.data.series import Series
from ecosched.errors import InputError
from ecosched.units import HOUR_S

Kind = Literal["live", "typical", "annual", "constant", "file", "history"]


@dataclass(frozen=True)
class Settlement:
    """What priced a finished run, once the service has been heard."""

    finished_at: float  # of the run that it is about
    shares: dict[str, float]  # of the run's time, by the origin of its slots
    final: bool  # the service will revise no more


@dataclass(frozen=True)
class Source:
    """The provenance that travels with every figure priced from it."""

    kind: Kind
    description: str
    basis: str | None  # None where the user's figures do not say
    region: str | None
    region_name: str | None
    flat_g_per_kwh: float | None = None
    notes: list[str] = field(default_factory=list)
    pue: float | None = None  # a cloud region's
    # The service in use or, beside bundled figures, the one to return to.
    service: str | None = None
    area: str | None = None
    service_url: str | None = None  # where the submitter's environment gave one
    offline: bool = False
    issued_at: float | None = None
    fallback: str | None = None  # why these are not the service's fresh figures; also a note
    settlement: Settlement | None = None

    def unsettled(self) -> "Source":
        return replace(self, settlement=None)


def typical_for(region: regions.Region | None, basis: str | None) -> Typical | None:
    """The averages that may lend their shape. Marginal rates follow another one."""
    return region.typical if region and region.hourly and basis != MARGINAL else None


@lru_cache(maxsize=32)
def _outlook(
    path: Path, stamp: cache.Stamp | None, region: str, basis: str | None
) -> Outlook | None:
    known = cache.read(path).slots
    return Outlook(known, typical_for(regions.find_region(region), basis)) if known else None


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
        if source.kind == "live" and self.cache_folder and source.service and source.area:
            path = cache.path_of(self.cache_folder, source.service, source.area)
            if outlook := _outlook(path, cache.stamp_of(path), region, source.basis):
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
    kind: Kind = "typical" if region.hourly else "annual"
    description = f"bundled {text}{zone} ({region.publisher})"
    return Grid(
        Source(kind, description, region.basis, region.code, region.name, flat, notes, region.pue)
    )
