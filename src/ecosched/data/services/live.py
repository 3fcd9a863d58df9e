"""Choosing among the services for a region, and falling back when they fail."""

import time
from dataclasses import replace
from pathlib import Path

from ecosched.data.grid import Grid
from ecosched.data.regions import Region
from ecosched.data.services import SERVICES
from ecosched.data.services.feed import Feed
from ecosched.data.services.service import Access
from ecosched.data.sources import MARGINAL, Source
from ecosched.errors import InputError
from ecosched.formats import units
from ecosched.formats.units import DAY_S

AUTO, NONE = "auto", "none"
_STILL_USEFUL_S = 2 * DAY_S  # figures that ended longer ago say no more than the averages
_MARGINAL = (
    "These are marginal rates: they show what running at another time changes. They are not a "
    "footprint, and cannot be compared with average figures."
)


class Patience:
    """The time that one command may spend waiting for services."""

    def __init__(self, total_s: float = 4.0, each_s: float = 3.0) -> None:
        self._ends_at, self._each_s = time.monotonic() + total_s, each_s

    def next_s(self) -> float:
        return min(self._each_s, self._ends_at - time.monotonic())


def parse_service(text: str) -> tuple[str, str]:
    """A service's name, and the area after a colon, which only WattTime needs."""
    name, _, area = text.strip().partition(":")
    name = name.lower().replace("_", "-")
    if name not in (*SERVICES, AUTO, NONE) or (area and name != "watttime"):
        raise InputError(
            f"There is no grid service {text!r}.",
            f"Give {AUTO}, {NONE}, {', '.join(SERVICES)} or watttime:REGION.",
        )
    return name, area.upper()


def candidates(
    region: Region, option: str | None, at_home: bool, access: Access, folder: Path
) -> tuple[list[Feed], list[str]]:
    """The feeds to try, best first, and a note if the config's pin does not apply here."""
    name, area = parse_service(option or access.setting("service") or AUTO)
    if name == NONE:
        return [], []
    every = (Feed(s, s.area_of(region) or "", folder, access) for s in SERVICES.values())
    available = [feed for feed in every if feed.area and not feed.missing_credentials]
    available = [feed for feed in available if feed.service.is_default_for(feed.area)]
    if any(feed.service.credentials for feed in available):  # a user with a key has chosen
        available = [feed for feed in available if not feed.service.is_slow]
    if name == AUTO:
        return available, []
    service = SERVICES[name]
    area = (area if option or at_home else "") or service.area_of(region) or ""
    pinned = Feed(service, area, folder, access)
    if not area:
        cause = f"{service.title} has no figures for {region.label}."
        if not option:
            return available, [cause]
        named = "Name its own region, as in --service watttime:CAISO_NORTH."
        raise InputError(cause, named if name == "watttime" else "Leave out --service.")
    if (missing := pinned.missing_credentials) and not access.offline:
        raise InputError(
            f"{service.title} needs {' and '.join(missing)}.",
            f"Run `ecosched config set {missing[0]}`, or set ECOSCHED_{missing[0].upper()}.",
        )
    return [pinned], []


def is_usable(feed: Feed, now: float) -> bool:
    known = feed.record().slots
    return bool(known) and known[-1].end > now - _STILL_USEFUL_S and known[0].start < now + DAY_S


def _attached(source: Source, feed: Feed, fallback: str | None) -> Source:
    notes = [note for note in source.notes if note != source.fallback]
    return replace(
        source,
        notes=list(dict.fromkeys(notes + ([fallback] if fallback else []))),
        service=feed.service.name,
        area=feed.area,
        service_url=feed.access.from_environment(feed.service.url_setting()),
        offline=feed.access.offline,
        fallback=fallback,
    )


def on_feed(source: Source, feed: Feed, now: float, fallback: str | None = None) -> Source:
    """The same place, with the feed's figures in place of all others."""
    record, title = feed.record(), feed.service.title
    forecast = record.has_forecast(now)
    marginal = feed.service.basis == MARGINAL
    area = f" for {feed.area}" if marginal else ""
    live = replace(
        source,
        kind="live",
        description=f"{title}{area}" + ("" if forecast else ", with our own forecast"),
        basis=feed.service.basis,
        flat_g_per_kwh=None,
        notes=source.notes + record.remarks + [_MARGINAL] * marginal,
        issued_at=record.issued_at if forecast else record.fetched_at,
    )
    return _attached(live, feed, fallback)


def best(bundled: Grid, feeds: list[Feed], now: float, budget: Patience) -> Grid:
    """The first service with a fresh forecast, else with anything usable, else `bundled`."""
    troubles: list[str] = []
    for feed in feeds:
        if feed.service.basis == MARGINAL and any(
            is_usable(f, now) for f in feeds if f is not feed
        ):
            continue
        trouble = feed.refresh(now, budget.next_s())
        if not feed.is_fresh(now):
            troubles.append(f"{feed.service.title} {trouble or 'sent no figures'}.")
        elif not is_usable(feed, now):
            troubles.append(f"{feed.service.title} sent no figures for these days.")
        elif feed.record().has_forecast(now):
            break
    usable = [feed for feed in feeds if is_usable(feed, now)]
    if not usable:
        if not feeds or feeds[0].access.offline:
            return bundled
        note = " ".join([*troubles, f"Used instead: the {bundled.source.description}."])
        # Marginal rates never take the place of an average that a job was planned on.
        awaited = next((feed for feed in feeds if feed.service.basis != MARGINAL), None)
        if awaited:
            return Grid(_attached(bundled.source, awaited, note))
        return Grid(replace(bundled.source, notes=[*bundled.source.notes, note], fallback=note))
    # An average, even a stale one, comes before a marginal rate.
    chosen = min(
        usable,
        key=lambda feed: (
            feed.service.basis == MARGINAL,
            not feed.is_fresh(now),
            not feed.record().has_forecast(now),
        ),
    )
    if not chosen.is_fresh(now):
        age = units.duration(max(now - (chosen.record().fetched_at or now), 0))
        troubles.append(f"Used instead: cached figures of {chosen.service.title}, {age} old.")
    elif troubles:
        troubles.append(f"Used instead: {chosen.service.title}.")
    source = on_feed(bundled.source, chosen, now, " ".join(troubles) or None)
    return Grid(source, cache_folder=chosen.folder)
