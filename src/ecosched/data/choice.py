"""From a `GridSpec` to the figures that a command works with."""

import os
import time
from dataclasses import replace
from pathlib import Path

from ecosched.config import Config
from ecosched.data import cache, regions, slots, weather
from ecosched.data.grid import Grid, bundled, weather_path
from ecosched.data.services import SERVICES, live
from ecosched.data.services.client import Client, Limit, RequestLog, ServiceError
from ecosched.data.services.feed import Feed
from ecosched.data.services.service import Access
from ecosched.data.sources import GridSpec
from ecosched.errors import EcoschedError, InputError
from ecosched.formats import times
from ecosched.formats.units import DAY_S, MINUTE_S
from ecosched.system import atomic
from ecosched.system.home import Home

_LONGEST_HISTORY_S = 31 * DAY_S
_NEARLY_ALL = 0.9
_HOW_TO_SET = "Set yours with `ecosched config set region CODE`; `ecosched regions` lists them."
BY_IP = "by-ip"
_DEFAULT_URL = "https://ipinfo.io"
_BUDGET_S = 3.0
_REMEDY = "Give the region yourself; `ecosched regions` lists them."


def access_for(config: Config, offline: bool = False) -> Access:
    return Access(replace(config, offline=config.offline or offline), os.environ)


def resolve_region(text: str, access: Access, home: Home) -> tuple[regions.Region, list[str]]:
    """The region, and notes wherever it may not be the one that was meant."""
    if text.strip().lower() == BY_IP:
        region = locate(access, home.grid)
        return region, [f"Region {region.label} is a guess from your IP address. {_HOW_TO_SET}"]
    region, notes = regions.find_region(text), []
    # Few people outside the Americas mean Delaware by DE.
    if region.code == "CA" or str(times.local_zone()).startswith(("America/", "US/")):
        notes += [
            f"{text} was taken for {region.name}. For {other.name}, give {other.code}."
            for other in regions.other_readings(text)
        ]
    if region.other_zone and not region.zone.startswith(region.other_zone + "-"):
        notes.append(
            f"{region.code} is placed in {region.zone} by its coordinates; other sources say "
            f"{region.other_zone}."
        )
    return region, notes


def hourly_hint(region: regions.Region) -> list[str]:
    if not (zones := regions.hourly_zones_in(region)):
        return []
    listed = ", ".join(zone.label for zone in zones)
    return [f"{region.name} has only an annual figure. Its grid zones with hourly data: {listed}."]


def guessed_region(time_zone: str) -> tuple[regions.Region, list[str]]:
    """A declared guess, or else the world."""
    if guess := regions.region_of_time_zone(time_zone):
        note = f"Region {guess.code} is a guess from your time zone, {time_zone}. {_HOW_TO_SET}"
        return guess, [note]
    note = f"No region is set, so this uses the world average. {_HOW_TO_SET}"
    return regions.all_regions()[regions.WORLD], [note]


def pick_grid(spec: GridSpec, config: Config, home: Home) -> Grid:
    """The user's own figures, else the best service's, else the bundled ones.

    This may ask a service, for a few seconds at most.
    """
    access = access_for(config, spec.offline)
    text = os.environ.get("ECOSCHED_REGION") or None if spec.region is None else spec.region
    intensity, hints, at_home = spec.intensity, spec.hints, text is None
    if intensity is not None and spec.service not in (None, live.NONE):
        raise InputError("--intensity and --service contradict each other.", "Give only one.")
    if at_home:
        text = config.region
        if intensity is None and not spec.service:
            intensity, hints = config.intensity, hints.over(config.file_hints())
    region, notes = resolve_region(text, access, home) if text is not None else (None, [])
    if at_home and region and region.pue and config.pue != 1:  # both describe the same building
        region = region._replace(pue=config.pue)
    if intensity is not None:
        from ecosched.data.own_figures import own_figures

        known = None
        if region and config.weather:
            known = cache.read_weather(weather_path(home.grid, region))
        own = own_figures(intensity, region, hints, notes, time.time(), known)
        return _with_weather(own, access, home)
    if region is None:
        region, notes = guessed_region(str(times.local_zone()))
    feeds, remarks = live.candidates(region, spec.service, at_home, access, home.grid)
    fallback = bundled(region, notes + remarks + hourly_hint(region))
    return _with_weather(live.best(fallback, feeds, time.time(), live.Patience()), access, home)


def _with_weather(grid: Grid, access: Access, home: Home) -> Grid:
    """Has it fetched if it is due, and notes what it does."""
    weather.keep_fresh(grid.source, home.grid, access, time.time())
    if not (access.config.weather and weather.zone_of(grid.source)):
        return grid
    notes = [*grid.source.notes, weather.standing(grid, home.grid, access)]
    return replace(grid, source=replace(grid.source, notes=notes))


def fetch_history(grid: Grid, start: float, end: float, access: Access) -> list[str]:
    """Ask a live grid's service about a past span that is not cached. Returns notes on failure."""
    source, now = grid.source, time.time()
    if not (source.service and source.area and grid.cache_folder) or start >= now:
        return []
    feed, end = (
        Feed(SERVICES[source.service], source.area, grid.cache_folder, access),
        min(end, now),
    )
    known = feed.record().slots
    if sum(slots.shares(known, start, end).values()) > _NEARLY_ALL:
        return []
    end = min(end, start + _LONGEST_HISTORY_S)
    trouble = feed.observe(start, end, now, live.Patience().next_s())
    return [f"For the past, {feed.service.title} {trouble}."] if trouble else []


def pick_grids(spec: GridSpec, config: Config, home: Home) -> list[Grid]:
    """One for each region, on one basis where that can be had."""
    if len(spec.regions) < 2:
        return [pick_grid(spec, config, home)]
    if spec.intensity is not None:
        raise InputError(
            "--intensity gives every region the same figures, so there is nothing to compare.",
            "Leave it out, or give one --region.",
        )
    access = access_for(config, spec.offline)
    resolved = {
        r.code: (r, notes) for r, notes in (resolve_region(t, access, home) for t in spec.regions)
    }
    averages = [bundled(region, notes + hourly_hint(region)) for region, notes in resolved.values()]
    offers = [
        live.candidates(region, spec.service, False, access, home.grid)[0]
        for region, _ in resolved.values()
    ]
    common = set.intersection(*({feed.service.basis for feed in feeds} for feeds in offers))
    budget, now = live.Patience(), time.time()
    grids = [
        live.best(fallback, [feed for feed in feeds if feed.service.basis in common], now, budget)
        for fallback, feeds in zip(averages, offers, strict=True)
    ]
    grids = [_with_weather(grid, access, home) for grid in grids]
    one_basis = len({grid.source.basis for grid in grids}) == 1
    if spec.service or not any(offers) or (one_basis and (common or access.offline)):
        return grids
    note = "The regions have no live figures on a common basis, so none are used."
    notes = [[*filter(None, [g.source.fallback]), note] for g in grids]
    return [
        Grid(replace(grid.source, notes=grid.source.notes + more))
        for grid, more in zip(averages, notes, strict=True)
    ]


def locate(access: Access, folder: Path) -> regions.Region:
    if access.offline:
        raise InputError("The region cannot be looked up by IP address while offline.", _REMEDY)
    ledger = RequestLog(atomic.make_private_dir(folder) / "ip-lookup.limits")
    url = access.setting("ip_lookup_url") or _DEFAULT_URL
    try:
        body = Client(url, ledger, access.environment, [], _BUDGET_S).get(
            "/json", Limit("all", 30, MINUTE_S)
        )
    except ServiceError as error:
        raise EcoschedError(f"The IP look-up {error}.", _REMEDY) from None
    place = body if isinstance(body, dict) else {}
    country = regions.all_regions().get(str(place.get("country")))
    if not country:
        raise EcoschedError("The IP look-up named no country that has figures.", _REMEDY)
    for region in regions.named(str(place.get("region"))):
        finer = region.hourly or country.code in regions.COUNTRIES_OF_MANY_GRIDS
        if finer and region.code.startswith(f"{country.code}-") and region.zone == region.code:
            return region
    return country
