"""Grid zones and countries, and finding one from what the user typed."""

import csv
import difflib
import unicodedata
from dataclasses import dataclass, replace
from functools import cache
from importlib.resources import files

from ecosched.errors import InputError

WORLD = "WORLD"
_ALIASES = {"uk": "GB"}


@dataclass(frozen=True)
class Region:
    code: str
    name: str
    g_per_kwh: float
    year: int
    publisher: str
    time_zone: str | None = None  # set where time-of-day averages are bundled
    other_names: tuple[str, ...] = ()

    @property
    def hourly(self) -> bool:
        return self.time_zone is not None


def _table(name: str) -> list[dict[str, str]]:
    text = (files(__package__) / "tables" / name).read_text(encoding="utf-8")
    return list(csv.DictReader(text.splitlines()))


def _fold(text: str) -> str:
    letters = unicodedata.normalize("NFKD", text.casefold())
    return "".join(c for c in letters if c.isalnum())


@cache
def all_regions() -> dict[str, Region]:
    """By code. A zone's figure includes imports, so it wins over the country's."""
    regions = {
        row["code"]: Region(
            row["code"],
            row["name"],
            float(row["g_per_kwh"]),
            int(row["year"]),
            "Electricity Maps",
            row["time_zone"] or None,
        )
        for row in _table("zones.csv")
    }
    for row in _table("countries.csv"):
        country = Region(
            row["code"], row["name"], float(row["g_per_kwh"]), int(row["year"]), "Ember"
        )
        region = regions.get(country.code, country)
        regions[region.code] = replace(region, other_names=(row["iso3"], row["name"]))
    return dict(sorted(regions.items()))


@cache
def _by_spelling() -> dict[str, Region]:
    regions = all_regions()
    spellings = {alias: regions[code] for alias, code in _ALIASES.items()}
    spellings |= {_fold(name): r for r in regions.values() for name in (r.name, *r.other_names)}
    return spellings | {_fold(code): region for code, region in regions.items()}


def search(query: str) -> list[Region]:
    wanted = _fold(query)
    found = {r.code: r for spelling, r in _by_spelling().items() if wanted in spelling}
    return [found[code] for code in sorted(found)]


def find_region(text: str) -> Region:
    spellings, wanted = _by_spelling(), _fold(text)
    if wanted in spellings:
        return spellings[wanted]
    near = [spellings[s] for s in difflib.get_close_matches(wanted, spellings, 4, cutoff=0.65)]
    near = list(dict.fromkeys(near + (search(text) if wanted else [])))[:5]
    choices = ", ".join(f"{region.code} ({region.name})" for region in near)
    raise InputError(
        f"Unknown region {text!r}.",
        (f"Did you mean {choices}?\n" if near else "") + "`ecosched regions` lists them all.",
    )


def region_of_time_zone(name: str) -> Region | None:
    """The one region that an IANA time zone points to, if there is just one."""
    codes = {row["time_zone"]: row["code"] for row in _table("time_zones.csv")}
    return all_regions().get(codes.get(name, ""))
