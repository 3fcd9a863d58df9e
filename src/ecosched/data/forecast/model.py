"""The forecaster's arithmetic: a linear model, per lead time, of departures from the averages.

Arrays hold one value per hour along their last axis, and one row per forecast. NaN marks an hour
that was not observed. The averages are first scaled to the observations' level, and every feature
is a departure from them. So one table of coefficients serves every zone, unit and basis, and a
grid that follows its averages is forecast to go on doing so.
"""

import gzip
import math
from functools import cache
from importlib.resources import files

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Hours = NDArray[np.int_]

HISTORY_H = 28 * 24
HORIZON_H = 14 * 24
HISTORY_DAYS = (1, 3, 9, 28)
"""A short history deserves less trust, so lengths near each of these have their own weights."""

_RECENT_H = (1, 2, 6, 24, 168)
_SAME_HOUR_DAYS = (1, 7, 28)
FEATURES = (
    *(f"last_{hours}h" for hours in _RECENT_H),
    *(f"lead_hour_{days}d" for days in _SAME_HOUR_DAYS),
    *(f"issue_hour_{days}d" for days in _SAME_HOUR_DAYS[1:]),
    "carried_over",
)
_USUAL_CARRY = 0.95 ** np.arange(1, 25)
_FADE_H = 30 * 24  # past the horizon, what was recent fades into the averages


def scaled_to(observed: Floats, typical: Floats) -> Floats:
    """`typical`, which starts with `observed` and may go on longer, on the observations' level."""
    seen = ~np.isnan(observed)
    usual = typical[:, :HISTORY_H].sum(axis=1, where=seen, keepdims=True)
    scaled: Floats = typical * (observed.sum(axis=1, where=seen, keepdims=True) / usual)
    return scaled


def features(observed: Floats, usual: Floats) -> Floats:
    """By forecast, lead within a day, and feature. Lead 0 is the hour after the last observed."""
    seen = ~np.isnan(observed)
    departure = np.where(seen, observed - usual[:, :HISTORY_H], 0.0)
    by_day, seen_by_day = departure.reshape(len(seen), -1, 24), seen.reshape(len(seen), -1, 24)
    totals, counts = departure[:, ::-1].cumsum(axis=1), seen[:, ::-1].cumsum(axis=1)
    day_totals, day_counts = by_day[:, ::-1].cumsum(axis=1), seen_by_day[:, ::-1].cumsum(axis=1)

    last_hours, last_days = np.subtract(_RECENT_H, 1), np.subtract(_SAME_HOUR_DAYS, 1)
    recent = totals[:, last_hours] / counts[:, last_hours]
    same_hour = day_totals[:, last_days] / np.maximum(day_counts[:, last_days], 1)
    unusual = (by_day - same_hour[:, -1:]) * seen_by_day

    table = np.empty((len(seen), 24, len(FEATURES)))
    table[..., :5] = recent[:, None]
    table[..., 5:8] = same_hour.transpose(0, 2, 1)
    table[..., 8:10] = same_hour[:, None, 1:, -1]
    table[..., 10] = _carried_over(unusual)
    return table


def _carried_over(unusual: Floats) -> Floats:
    """The last hour's surprise, times how far surprises at that hour have lasted in this grid.

    A cloudy noon says little of the night, while a windy evening says much. A surprise
    larger than any before it has no precedent, and is taken to fade at the usual rate.
    """
    now, then, after = unusual[:, -1, -1:], unusual[:, :-1, -1:], unusual[:, 1:]
    doubt = now * now + 1e-9
    slope = ((then * after).sum(axis=1) + doubt * _USUAL_CARRY) / ((then**2).sum(axis=1) + doubt)
    carried: Floats = np.minimum(np.maximum(slope, -1), 2) * now
    return carried


def predict(observed: Floats, usual: Floats, leads_h: Hours, coefficients: Floats) -> Floats:
    """One forecast. `usual` holds the history's hours and then those of `leads_h`."""
    days_seen = np.count_nonzero(~np.isnan(observed)) / 24
    length = min(HISTORY_DAYS, key=lambda days: abs(math.log(days / days_seen)))
    # Past the horizon, the last fitted day's coefficients repeat.
    fitted_h = np.minimum(leads_h, HORIZON_H - 24 + leads_h % 24)
    weights = coefficients[HISTORY_DAYS.index(length), fitted_h]
    departure = (features(observed[None], usual[None])[0, leads_h % 24] * weights).sum(axis=1)
    fade = np.exp(np.minimum(HORIZON_H - leads_h, 0) / _FADE_H)
    predicted: Floats = usual[HISTORY_H:] + fade * departure
    return predicted


@cache
def bundled_coefficients() -> Floats:
    """By length of history, lead and feature."""
    table = gzip.decompress((files("ecosched.data") / "tables/forecast.csv.gz").read_bytes())
    rows = np.loadtxt(table.decode().splitlines(), delimiter=",", skiprows=1)
    return rows[:, 2:].reshape(len(HISTORY_DAYS), HORIZON_H, len(FEATURES))
