"""What the planner is allowed to know of the grid at each moment of a back-test."""

import math
from bisect import bisect_left
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Literal
from zoneinfo import ZoneInfo

from ecosched.data.forecast.forecaster import HISTORY_S, forecast
from ecosched.data.forecast.model import Floats
from ecosched.data.grid import typical_for
from ecosched.data.regions import Region, averages
from ecosched.data.series import Series
from ecosched.formats import units
from ecosched.formats.units import YEAR_S
from ecosched.scheduler.backtest.weather_runs import WeatherRuns

Mode = Literal["perfect", "typical", "adaptive"]

_MOST_OFTEN_S = 30 * units.MINUTE_S  # that a new slot alone prompts a new plan


@dataclass
class Foresight:
    """Figures that never change."""

    series: Series
    description: str
    notes: list[str] = field(default_factory=list)

    def at(self, now: float, end: float) -> Series:
        return self.series

    def next_change(self, now: float) -> float:
        return math.inf


@dataclass(kw_only=True)
class Adaptive(Foresight):
    """Our forecast from the slots that have ended. `series` serves until the first has."""

    history: Series
    has_averages: bool
    coefficients: Floats | None
    weather: WeatherRuns | None = None
    delay_s: float = 0.0  # from a slot's end until its figure is published
    _latest: tuple[tuple[float, float | None], Series] | None = None

    def at(self, now: float, end: float) -> Series:
        observed = averages.ended_by(self.history, now - self.delay_s, HISTORY_S)
        if observed is None:
            return self.series
        weather = self.weather.at(now) if self.weather else None
        known = observed.end, weather.issued_hour if weather else None
        if not self._latest or self._latest[0] != known or self._latest[1].end < end:
            typical = self._typical if self.has_averages else None
            self._latest = known, forecast(typical, observed, now, end, self.coefficients, weather)
        return self._latest[1]

    def _typical(self, start: float, end: float) -> Series:
        """A job that is late may run on past the averages' end."""
        part = self.series.between(start, end)
        return Series(
            [min(start, part.start), *part.edges[1:-1], max(end, part.end)], part.g_per_kwh
        )

    def next_change(self, now: float) -> float:
        edges = self.history.edges
        index = bisect_left(edges, (now // _MOST_OFTEN_S + 1) * _MOST_OFTEN_S - self.delay_s)
        slot = edges[index] + self.delay_s if index < len(edges) else math.inf
        return min(slot, self.weather.next_change(now)) if self.weather else slot


def perfect(history: Series) -> Foresight:
    return Foresight(history, "perfect knowledge of the grid")


def foresee(
    mode: Mode,
    history: Series,
    first_submit: float,
    region: Region | None,
    basis: str | None = None,
    coefficients: Floats | None = None,
    weather: WeatherRuns | None = None,
) -> Foresight:
    if mode == "perfect":
        return perfect(history)
    earlier = averages.ended_by(history, first_submit)
    earlier_s = earlier.end - earlier.start if earlier else 0.0
    short = "No rows come" if not earlier else f"Only {units.duration(earlier_s)} of rows come"
    short += " before the first job"
    start = (earlier.end if earlier else first_submit) - HISTORY_S - units.DAY_S
    end = history.end
    zone = ZoneInfo(region.time_zone) if region and region.time_zone else UTC
    notes, has_averages = [], True
    if region and (bundled := typical_for(region, basis)) and earlier_s < YEAR_S:
        series = bundled(start, end)
        known = f"the bundled averages of {region.code}"
        notes.append(f"{short}, so this leans on {known}.")
        if datetime.fromtimestamp(first_submit, UTC).year <= region.year:
            notes[0] += f" They include rows up to {region.year}, which may flatter the saving."
    elif earlier and (mode == "typical" or earlier_s >= YEAR_S):
        series = averages.typical_series(averages.profile_of(earlier, zone), zone, start, end)
        known = f"averages, in {zone} time, of the rows before the first job"
        if earlier_s < YEAR_S:
            notes.append(f"{short}; a year's, or --region, would give better averages.")
    else:
        series, known, has_averages = Series([start, end], [1.0]), "no averages", False
        so = "no job waits" if mode == "typical" else "the forecast rests on recent days alone"
        notes.append(f"{short}, so {so}. A year's, or --region, would give it averages.")
    if mode == "typical":
        return Foresight(series, known, notes)
    return Adaptive(
        series,
        f"{known}, and each slot once it has ended" + ", with weather forecasts" * bool(weather),
        notes,
        history=history,
        has_averages=has_averages,
        coefficients=coefficients,
        weather=weather,
    )
