"""Fraunhofer ISE's Energy-Charts, for whole European countries. `/co2eq` is undocumented."""

from itertools import pairwise
from typing import Any

from ecosched.data.regions import Region
from ecosched.data.services.client import Limit
from ecosched.data.services.service import Service, intensity, pieces
from ecosched.data.slots import Origin, Slot
from ecosched.formats.units import DAY_S, HOUR_S, MINUTE_S

_LIMIT = Limit("all", 4, 2 * MINUTE_S)  # two a minute, in bursts of four
_LONGEST_RANGE_S = 365 * DAY_S
# All that have been seen to answer. Which of them do changes from week to week.
_COUNTRIES = {
    *("AT", "BA", "BE", "BG", "CH", "CY", "CZ", "DE", "DK", "EE", "ES", "FI", "FR", "GB", "GE"),
    *("GR", "HR", "HU", "IE", "IT", "LT", "LU", "LV", "MD", "ME", "NL", "NO", "PL", "PT", "RO"),
    *("RS", "SE", "SI", "SK", "XK"),
}


def parse(body: Any) -> list[Slot]:
    starts = [float(start) for start in body["unix_seconds"]]
    steps_s = [min(later - earlier, HOUR_S) for earlier, later in pairwise(starts)]
    steps_s += steps_s[-1:] or [15.0 * MINUTE_S] * len(starts)
    nothing = [None] * len(starts)
    columns = (body[key] or nothing for key in ("co2eq", "co2eq_forecast"))
    slots = []
    for start, step_s, measured, forecast in zip(starts, steps_s, *columns, strict=True):
        if (value := intensity(measured)) is not None:
            slots.append(Slot(start, start + step_s, value, Origin.OBSERVED))
        elif (value := intensity(forecast)) is not None:
            slots.append(Slot(start, start + step_s, value, Origin.FORECAST))
    return slots


class EnergyCharts(Service):
    name = "energy-charts"
    title = "Energy-Charts"
    basis = "energy-charts-average"
    default_url = "https://api.energy-charts.info"
    revised_within_s = 3 * HOUR_S

    @staticmethod
    def area_of(region: Region) -> str | None:
        if region.zone not in _COUNTRIES or region.kind in ("postcode", "neso-region"):
            return None
        return "uk" if region.zone == "GB" else region.zone.lower()

    def _get(self, start: float, end: float) -> list[Slot]:
        span = {"start": str(int(start // HOUR_S * HOUR_S)), "end": str(int(end))}
        body = self.client.get("/co2eq", _LIMIT, {"country": self.area, **span})
        if body.get("deprecated"):
            self.harvest.remarks.append("Energy-Charts says that it will withdraw these figures.")
        return parse(body)

    def fetch_recent(self, since: float) -> None:
        self.harvest.add(self.area, self._get(since, self.now + 3 * DAY_S))

    def fetch_history(self, start: float, end: float) -> None:
        for span in pieces(start, end + HOUR_S, _LONGEST_RANGE_S):
            self.harvest.add(self.area, [s for s in self._get(*span) if s.origin == "observed"])
