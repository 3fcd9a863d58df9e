"""The US Energy Information Administration's hourly fuel mix, for each balancing authority.

It reports generation, so the intensity is ours, and leaves out imports. The endpoint is the one
behind EIA's grid monitor: it needs no key, is undocumented, takes half a minute and is a day late.
"""

from collections import defaultdict
from collections.abc import Mapping
from datetime import UTC, datetime
from statistics import median
from typing import Any

from ecosched.data.regions import Region
from ecosched.data.services.client import Limit, ServiceError
from ecosched.data.services.service import Service, pieces, spelled
from ecosched.data.slots import Origin, Slot
from ecosched.formats.units import DAY_S, HOUR_S

Mix = Mapping[float, Mapping[str, float]]
"""By the end of each hour, as EIA labels them, the MW of each fuel that was reported."""

# Life-cycle medians of the IPCC (2014), which has none for oil; that one is Electricity Maps'.
# Storage, and fuels that EIA does not name, count as the rest of that hour's mix.
_G_PER_KWH = {"COL": 820, "OIL": 650, "NG": 490, "SUN": 45, "SNB": 45, "GEO": 38, "WAT": 24}
_G_PER_KWH |= {"NUC": 12, "WND": 11, "WNB": 11}
_NEVER_ALL_OFF, _OF_THE_DAY = {"NG", "NUC", "COL"}, {"SUN", "SNB"}
_LARGE_SHARE = 0.1
_MOST_FROM_USUAL = 3.0  # times more or less generation than the median hour's
_CONTEXT_S = 3 * DAY_S  # an hour is judged by those around it
_LONGEST_RANGE_S = 20 * DAY_S  # 16 fuels then fit in one reply
_MOST_ROWS = 10_000
_LIMIT = Limit("all", 30, HOUR_S)
_PICKS_THE_RIGHT_HOURS = {"ERCO", "PJM", "CISO", "ISNE"}  # see benchmarks/weather.py
_NOT_REPORTED = ("US-AK", "US-HI")


def parse(body: Any, authority: str) -> Mix:
    mix: dict[float, dict[str, float]] = defaultdict(dict)
    for series in body[0]["data"]:
        if (series["RESPONDENT_ID"], series["TIME_ZONE"]) != (authority, "UTC"):
            raise ServiceError("sent figures for another area or time zone", 200)
        for text, mw in zip(series["VALUES"]["DATES"], series["VALUES"]["DATA"], strict=True):
            if mw is not None:
                end = datetime.strptime(text, "%m/%d/%Y %H:%M:%S").replace(tzinfo=UTC)
                mix[end.timestamp()][series["FUEL_TYPE_ID"]] = float(mw)
    return mix


def _hour_ending(label: float, authority: str) -> float:
    """Some authorities mislabel their hours, as Singularity's Open Grid Emissions records."""
    day = spelled(label, "%Y-%m-%d")
    if authority == "PJM" or (authority == "CISO" and day < "2022-06-16"):
        return label + HOUR_S
    is_late = authority == "CISO" and "2023-11-01" <= day < "2024-12-01"
    return label - HOUR_S * is_late


def intensities(mix: Mix, authority: str) -> list[Slot]:
    """Without the hours that cannot be true: a large fuel missing or at zero, or a wild total."""
    hours = {
        _hour_ending(label, authority): {
            fuel: max(mw, 0) for fuel, mw in fuels.items() if fuel in _G_PER_KWH
        }
        for label, fuels in sorted(mix.items())
    }
    totals = {end: total for end, fuels in hours.items() if (total := sum(fuels.values())) > 0}
    required: dict[float, set[str]] = defaultdict(set)  # by the time of day
    for fuel in _G_PER_KWH:
        large = [end for end in totals if hours[end].get(fuel, 0) >= _LARGE_SHARE * totals[end]]
        # A quarter of the hours will do, so that days of false zeros do not pass for the usual.
        if 4 * len(large) >= len(totals):
            for end in large if fuel in _OF_THE_DAY else totals:
                required[end % DAY_S].add(fuel)

    def is_whole(end: float) -> bool:
        fuels, needed = hours[end], required[end % DAY_S]
        return needed <= fuels.keys() and all(fuels[fuel] for fuel in needed & _NEVER_ALL_OFF)

    whole = {end: total for end, total in totals.items() if is_whole(end)}
    usual_mw, found = median(whole.values() or [0]), []
    for end, total in whole.items():
        if usual_mw / _MOST_FROM_USUAL <= total <= usual_mw * _MOST_FROM_USUAL:
            g_per_kwh = sum(_G_PER_KWH[fuel] * mw for fuel, mw in hours[end].items()) / total
            found.append(Slot(end - HOUR_S, end, round(g_per_kwh, 2), Origin.OBSERVED))
    return found


class Eia(Service):
    name = "eia"
    title = "EIA"
    basis = "eia-generation"
    default_url = "https://www.eia.gov/electricity/930-api"
    fresh_s = 2 * HOUR_S
    revised_within_s = 2 * DAY_S
    first_history_s = 28 * DAY_S
    is_slow = True

    @staticmethod
    def area_of(region: Region) -> str | None:
        parts = region.zone.split("-")
        is_authority = parts[0] == "US" and len(parts) == 3
        return parts[2] if is_authority and not region.zone.startswith(_NOT_REPORTED) else None

    @staticmethod
    def is_default_for(area: str) -> bool:
        return area in _PICKS_THE_RIGHT_HOURS

    def fetch_recent(self, since: float) -> None:
        self.fetch_history(since, self.now)
        self.harvest.remarks.append(
            "EIA's figures come about a day late, and count this grid's own generation, not its "
            "imports. Their level can differ from other sources' by a third or more."
        )

    def fetch_history(self, start: float, end: float) -> None:
        start, end = (start - _CONTEXT_S) // HOUR_S * HOUR_S, min(end + _CONTEXT_S, self.now)
        mix: dict[float, Mapping[str, float]] = {}
        try:
            # Newest first: if time runs out, the days that matter most are in.
            for span in reversed(list(pieces(start, end, _LONGEST_RANGE_S))):
                first, last = (spelled(at, "%m%d%Y %H:00:00") for at in span)
                query = {"type[0]": "NG", "respondent[0]": self.area, "start": first, "end": last}
                query |= {"frequency": "hourly", "timezone": "UTC"}
                query |= {"limit": str(_MOST_ROWS), "offset": "0"}
                path = "/region_data_by_fuel_type/series_data"
                mix |= parse(self.client.get(path, _LIMIT, query), self.area)
        finally:
            self.harvest.add(self.area, intensities(mix, self.area))
