"""Weather forecasts as they were issued, and what was known of the weather at each moment."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Mapping

import numpy as np

from ecosched.data.forecast.forecaster import HISTORY_S
from ecosched.data.forecast.model import Floats
from ecosched.data.forecast.weather import QUANTITIES, Weather
from ecosched.formats.units import DAY_S, HOUR_S

USABLE_AFTER_S = 6 * HOUR_S  # a model's run takes hours to compute and publish
_SUN_BEFORE_H = 3
_LONGEST_BRIDGED_H = 12


class WeatherRuns:
    def __init__(self, rows: Mapping[float, Floats]) -> None:
        """By time of issue, rows of lead in hours, wind, temperature, and the last 3 h of sun."""
        self.issued = sorted(rows)
        self._runs = [_hourly(issued, rows[issued]) for issued in self.issued]
        self._latest: tuple[int, Weather] | None = None

    def at(self, now: float) -> Weather | None:
        """Each hour as the newest usable run has it."""
        count = bisect_right(self.issued, now - USABLE_AFTER_S)
        if not count:
            return None
        if not self._latest or self._latest[0] != count:
            oldest = bisect_left(self.issued, self.issued[count - 1] - HISTORY_S - 7 * DAY_S)
            runs = self._runs[oldest:count]
            first = min(run.first_hour for run in runs)
            end = max(run.first_hour + len(run.values) for run in runs)
            values = np.full((end - first, len(QUANTITIES)), np.nan)
            for run in runs:
                hours = values[run.first_hour - first :][: len(run.values)]
                np.copyto(hours, run.values, where=~np.isnan(run.values))
            self._latest = count, Weather(first, values, runs[-1].issued_hour)
        return self._latest[1]

    def reaches(self, now: float) -> bool:
        """Whether the newest usable run still looks ahead."""
        count = bisect_right(self.issued, now - USABLE_AFTER_S)
        newest = self._runs[count - 1]
        return bool(count) and newest.first_hour + len(newest.values) > now / HOUR_S

    def next_change(self, now: float) -> float:
        index = bisect_right(self.issued, now - USABLE_AFTER_S)
        return self.issued[index] + USABLE_AFTER_S if index < len(self.issued) else math.inf


def _hourly(issued: float, rows: Floats) -> Weather:
    rows = rows[rows[:, 0].argsort()]
    hours = issued / HOUR_S + rows[:, 0]
    first = math.floor(hours[0])
    middles = np.arange(first, max(math.ceil(hours[-1]), first + 1)) + 0.5
    values = np.full((len(middles), len(QUANTITIES)), np.nan)
    for column, before_h in enumerate((0, 0, _SUN_BEFORE_H / 2)):
        known = ~np.isnan(rows[:, column + 1])
        if known.any():
            at = hours[known] - before_h
            is_near = np.abs(middles[:, None] - at).min(axis=1) <= _LONGEST_BRIDGED_H / 2
            values[is_near, column] = np.interp(middles[is_near], at, rows[known, column + 1])
    return Weather(first, values, issued / HOUR_S)
