"""Fit the forecaster's bundled coefficients to the publishers' hourly series.

    python scripts/fit_forecast.py DATA_FOLDER

Benchmarks import `fit` and `averages_before`, to rebuild both from rows before their test period.
"""

import csv
import gzip
import math
import sys
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from zoneinfo import ZoneInfo

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ecosched.data import forecast_model as model
from ecosched.data.averages import build_profile, typical_series
from ecosched.data.forecast import hourly_means
from ecosched.data.forecast_model import FEATURES, HISTORY_H, HORIZON_H, Floats
from ecosched.data.series import Series
from ecosched.units import HOUR_S

TABLE = Path(__file__).resolve().parents[1] / "src/ecosched/data/tables/forecast.csv"
ISSUE_EVERY_H = 31  # shares no factor with a day or a week
RIDGE = 1e-4
MOST_ESTIMATED_PCT = 10  # beyond this, a series is the publisher's model more than the grid


@dataclass(frozen=True)
class Zone:
    code: str
    time_zone: ZoneInfo
    series: Series


def new_year(year: int) -> float:
    return datetime(year, 1, 1, tzinfo=UTC).timestamp()


def read(path: Path) -> list[dict[str, str]]:
    opener = gzip.open if path.suffix == ".gz" else open
    with opener(path, "rt", encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def load_zone(data: Path, code: str) -> Zone:
    folder = data / "grid/series"
    time_zone = next(row["timezone"] for row in read(folder / "index.csv") if row["zone"] == code)
    rows = [row for row in read(folder / f"{code}.csv.gz") if row["intensity"]]
    starts = [datetime.fromisoformat(row["time"]).timestamp() for row in rows]
    series = Series([*starts, starts[-1] + HOUR_S], [float(row["intensity"]) for row in rows])
    return Zone(code, ZoneInfo(time_zone), series)


def training_zones(data: Path) -> list[Zone]:
    """The zones whose figures are mostly measured, and never stuck for a day."""
    return [
        load_zone(data, row["zone"])
        for row in read(data / "grid/series/quality.csv")
        if float(row["pct_estimated"] or 0) <= MOST_ESTIMATED_PCT
        and not float(row["pct_in_flat_runs_24h"])
    ]


def averages_before(zone: Zone, moment: float, start: float, end: float) -> Series:
    """The averages for a span, built as the bundled ones are, from rows that end by `moment`."""
    rows = ((begin, value) for begin, finish, value in zone.series.slots() if finish <= moment)
    return typical_series(build_profile(rows, zone.time_zone), zone.time_zone, start, end)


def _examples(zone: Zone, start: float, end: float) -> tuple[Floats, Floats]:
    """Features, and the departures that followed, for forecasts issued within the span."""
    first = int(start // HOUR_S) - HISTORY_H
    hours = int(end // HOUR_S) - first
    typical = averages_before(zone, start, first * HOUR_S, end)
    actual, usual = (
        sliding_window_view(hourly_means(s, first, hours), HISTORY_H + HORIZON_H)[::ISSUE_EVERY_H]
        for s in (zone.series, typical)
    )
    observed = actual[:, :HISTORY_H]
    usual = model.scaled_to(observed, usual)
    departures = (actual - usual)[:, HISTORY_H:]
    # In units of the zone's own spread, so that each zone has the same say.
    spread = departures.std()
    return model.features(observed, usual, np.arange(HORIZON_H)) / spread, departures / spread


def fit(zones: list[Zone], before: float) -> Floats:
    """Least squares per lead, on rows before a moment.

    Each year departs from the averages of earlier years only, as a user's year will.
    """
    squares = np.zeros((HORIZON_H, len(FEATURES), len(FEATURES)))
    products = np.zeros((HORIZON_H, len(FEATURES), 1))
    for zone in zones:
        year = datetime.fromtimestamp(zone.series.start, UTC).year + 1
        while new_year(year) < (last := min(before, zone.series.end)):
            features, departures = _examples(zone, new_year(year), min(new_year(year + 1), last))
            by_lead = features.transpose(1, 2, 0)
            squares += by_lead @ by_lead.transpose(0, 2, 1)
            products += by_lead @ departures.T[..., None]
            year += 1
    # At some leads two features are the same hour, so plain least squares has no one answer.
    ridge = RIDGE * squares[0, 0, 0] * np.eye(len(FEATURES))
    return np.linalg.solve(squares + ridge, products)[..., 0]


def main(data: Path) -> None:
    zones = training_zones(data)
    rows = np.column_stack([np.arange(HORIZON_H), fit(zones, math.inf)])
    formats = ["%d", *["%.4f"] * len(FEATURES)]
    np.savetxt(TABLE, rows, formats, ",", header=",".join(["lead_h", *FEATURES]), comments="")
    print(f"Fitted to {len(zones)} zones; wrote {TABLE.name}")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
