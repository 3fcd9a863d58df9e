"""The forecaster's arithmetic: a linear model, per lead time, of departures from the averages.

Arrays hold one value per hour along their last axis, and one row per forecast. NaN marks an hour
that was not observed. The averages are first scaled to the observations' level, and every feature
is a departure from them. So one table of coefficients serves every zone, unit and basis, and a
grid that follows its averages is forecast to go on doing so.
"""

from functools import cache
from importlib.resources import files

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

HISTORY_H = 28 * 24
HORIZON_H = 14 * 24
FEATURES = (
    "last_hour",
    "hour_before",
    "last_6_hours",
    "last_day",
    "last_week",
    "same_hour_last_day",
    "same_hour_last_week",
    "same_hour_all_days",
)
_FADE_H = 30 * 24  # past the horizon, what was recent fades into the averages
_UNSEEN_DAYS = 1.0  # a mean of few days counts for less


def scaled_to(observed: Floats, typical: Floats) -> Floats:
    """`typical`, which starts with `observed` and may go on longer, on the observations' level."""
    seen = ~np.isnan(observed)
    usual = (typical[:, : observed.shape[1]] * seen).sum(axis=1, keepdims=True)
    scaled: Floats = typical * (np.nansum(observed, axis=1, keepdims=True) / usual)
    return scaled


def features(observed: Floats, usual: Floats, leads_h: NDArray[np.int_]) -> Floats:
    """By forecast, lead and feature. Lead 0 is the hour after the last one observed."""
    seen = ~np.isnan(observed)
    departure = np.where(seen, observed - usual[:, :HISTORY_H], 0.0)
    by_day, days_seen = departure.reshape(len(seen), -1, 24), seen.reshape(len(seen), -1, 24)

    def recent(hours: int) -> Floats:
        total: Floats = departure[:, -hours:].sum(axis=1) / seen[:, -hours:].sum(axis=1)
        return total[:, None]

    def same_hour(days: int) -> Floats:
        mean: Floats = by_day[:, -days:].sum(axis=1) / (
            days_seen[:, -days:].sum(axis=1) + _UNSEEN_DAYS
        )
        return mean[:, leads_h % 24]

    columns = [*map(recent, (1, 2, 6, 24, 168)), *map(same_hour, (1, 7, 28))]
    return np.stack(np.broadcast_arrays(*columns), axis=-1)


def predict(
    observed: Floats, usual: Floats, leads_h: NDArray[np.int_], coefficients: Floats
) -> Floats:
    """`usual` holds the history's hours and then those of `leads_h`."""
    weights = coefficients[np.minimum(leads_h, HORIZON_H - 1)]
    fade = np.exp(-np.maximum(leads_h - HORIZON_H, 0) / _FADE_H)
    departure = (features(observed, usual, leads_h) * weights).sum(axis=-1)
    predicted: Floats = usual[:, HISTORY_H:] + fade * departure
    return predicted


@cache
def bundled_coefficients() -> Floats:
    table = (files(__package__) / "tables/forecast.csv").read_text(encoding="utf-8")
    return np.loadtxt(table.splitlines(), delimiter=",", skiprows=1)[:, 1:]
