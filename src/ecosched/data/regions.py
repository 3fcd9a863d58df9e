"""Every place that has a bundled figure: zones, countries, states and cloud regions."""

import csv
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cache
from importlib.resources import files
from zoneinfo import ZoneInfo

from ecosched.data import averages, places
from ecosched.data.series import Series

WORLD = "WORLD"
# These span separate grids, so their national figure is no guess for anyone's socket.
COUNTRIES_OF_MANY_GRIDS = {"AU", "CA", "RU", "US"}
# NESO's regions, in the order of its ids. Only its live figures tell them apart.
BRITISH_REGIONS = (
    *("North Scotland", "South Scotland", "North West England", "North East England"),
    *("Yorkshire", "North Wales and Merseyside", "South Wales", "West Midlands", "East Midlands"),
    *("East England", "South West England", "South England", "London", "South East England"),
    *("England", "Scotland", "Wales"),
)


@dataclass(frozen=True)
class Region:
    code: str
    name: str
    kind: str
    zone: str  # whose figures these are: a cloud region has those of the grid that it is on
    g_per_kwh: float
    year: int
    basis: str
    publisher: str
    time_zone: str | None = None  # set where time-of-day averages are bundled
    other_names: tuple[str, ...] = ()
    pue: float | None = None
    other_zone: str | None = None  # where sources dispute a cloud region's grid

    @property
    def hourly(self) -> bool:
        return self.time_zone is not None

    @property
    def label(self) -> str:
        return f"{self.code} ({self.name})"

    def typical(self, start: float, end: float) -> Series:
        """The time-of-day averages of an `hourly` region."""
        assert self.time_zone
        profile = averages.bundled_profile(self.zone)
        return averages.typical_series(profile, ZoneInfo(self.time_zone), start, end)

    def part(self, code: str, name: str, kind: str) -> "Region":
        """A place inside this one, with no figures of its own."""
        return replace(self, code=code, name=name, kind=kind, other_names=())


def _table(name: str) -> list[dict[str, str]]:
    text = (files(__package__) / "tables" / name).read_text(encoding="utf-8")
    return list(csv.DictReader(text.splitlines()))


def _region(row: dict[str, str], kind: str, basis: str, publisher: str) -> Region:
    figure = float(row["g_per_kwh"]), int(row["year"]), basis, publisher
    names = tuple(filter(None, row.get("other_names", "").split("|")))
    code = row["code"]
    return Region(code, row["name"], kind, code, *figure, row.get("time_zone") or None, names)


@cache
def all_regions() -> dict[str, Region]:
    """By code. A zone's figure is life-cycle and includes imports, so it wins over any other."""
    found = {
        row["code"]: _region(row, "zone", "lifecycle", "Electricity Maps")
        for row in _table("zones.csv")
    }
    for row in _table("countries.csv"):
        region = found.get(row["code"]) or _region(row, "", "lifecycle-generation", "Ember")
        found[region.code] = replace(region, kind="country", other_names=(row["iso3"], row["name"]))
    for row in _table("areas.csv"):
        found[row["code"]] = _region(row, row["kind"], row["basis"], row["publisher"])
    for number, name in enumerate(BRITISH_REGIONS, 1):
        found[f"GB-{number}"] = found["GB"].part(f"GB-{number}", name, "neso-region")
    for row in _table("cloud_regions.csv"):
        region = found[row["zone"]].part(row["code"], row["name"], "cloud")
        found[region.code] = replace(region, other_zone=row["other_zone"] or None)
    pues = {row["code"]: float(row["pue"]) for row in _table("cloud_pue.csv")}
    for code, region in found.items():
        if region.kind == "cloud":
            found[code] = replace(region, pue=pues.get(code) or pues[code.split(":")[0] + ":*"])
    return dict(sorted(found.items()))


@cache
def _directory() -> "places.Directory":
    return places.Directory(all_regions())


def search(query: str) -> list[Region]:
    return _directory().search(query)


def named(name: str) -> list[Region]:
    return _directory().named(name)


def find_region(text: str) -> Region:
    """By code, ISO-3 code, name, cloud region or British postcode."""
    return _directory().find(text)


def other_readings(text: str) -> list[Region]:
    """The states that share an abbreviation with the country that `text` is the code of."""
    return _directory().other_readings(text)


@cache
def _overlaps() -> dict[str, list[str]]:
    zones = defaultdict(list)
    for row in _table("overlaps.csv"):
        for place in row["places"].split():
            zones[place].append(row["zone"])
    return dict(zones)


def hourly_zones_in(region: Region) -> list[Region]:
    """For a state without hourly data, the grid zones that serve it and have some."""
    return [all_regions()[code] for code in _overlaps().get(region.code, [])]


def region_of_time_zone(name: str) -> Region | None:
    """The one region that an IANA time zone points to, if there is just one."""
    codes = {row["time_zone"]: row["code"] for row in _table("time_zones.csv")}
    return all_regions().get(codes.get(name, ""))
