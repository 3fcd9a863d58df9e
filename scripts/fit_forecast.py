"""Fit the forecaster's bundled coefficients to the publishers' hourly series.

    python scripts/fit_forecast.py DATA_FOLDER

Benchmarks import `fit` and `averages_before`, to rebuild both from rows before their test period.
"""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from zoneinfo import ZoneInfo

import numpy as np
from build_tables import read, write
from numpy.lib.stride_tricks import sliding_window_view

from ecosched.data.forecast import model as model
from ecosched.data.forecast.forecaster import hourly_means
from ecosched.data.forecast.model import FEATURES, HISTORY_DAYS, HISTORY_H, HORIZON_H, Floats
from ecosched.data.regions.averages import ended_by, profile_of, typical_series
from ecosched.data.series import Series
from ecosched.formats.units import HOUR_S

TEST_YEAR = 2024  # left out, so that a back-test on it is fair
ISSUE_EVERY_H = 31  # shares no factor with a day or a week
NEAR_LENGTHS = (0.6, 0.8, 1.0, 1.3, 1.7)  # the histories that one set of weights will meet
RIDGE = 1e-4
MOST_ESTIMATED_PCT = 10  # beyond this, a series is the publisher's model more than the grid


@dataclass(frozen=True)
class Zone:
    code: str
    time_zone: ZoneInfo
    series: Series


def new_year(year: int) -> float:
    return datetime(year, 1, 1, tzinfo=UTC).timestamp()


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
    earlier = ended_by(zone.series, moment)
    assert earlier is not None
    return typical_series(profile_of(earlier, zone.time_zone), zone.time_zone, start, end)


def examples(zone: Zone, start: float, end: float) -> Iterator[tuple[Floats, Floats]]:
    """For each length of history: features within the span, and the departures that followed."""
    first = int(start // HOUR_S) - HISTORY_H
    hours = int(end // HOUR_S) - first
    averages = averages_before(zone, start, first * HOUR_S, end)
    actual, typical = (
        sliding_window_view(hourly_means(s, first, hours), HISTORY_H + HORIZON_H)[::ISSUE_EVERY_H]
        for s in (zone.series, averages)
    )
    for days in HISTORY_DAYS:
        seen_h = 24 * days * np.resize(NEAR_LENGTHS, len(actual))[:, None]
        recent = np.arange(HISTORY_H) >= HISTORY_H - seen_h
        observed = np.where(recent, actual[:, :HISTORY_H], np.nan)
        usual = model.scaled_to(observed, typical)
        departures = (actual - usual)[:, HISTORY_H:]
        # In units of the zone's own spread, so that each zone has the same say.
        spread = departures.std()
        yield model.features(observed, usual) / spread, departures / spread


def fit(zones: list[Zone], before: float) -> Floats:
    """Least squares for each length of history and lead, on rows before a moment.

    Each year departs from the averages of earlier years only, as a user's year will.
    """
    # Leads a whole number of days apart share their features.
    squares = np.zeros((len(HISTORY_DAYS), 24, len(FEATURES), len(FEATURES)))
    products = np.zeros((len(HISTORY_DAYS), 24, len(FEATURES), HORIZON_H // 24))
    for zone in zones:
        year = datetime.fromtimestamp(zone.series.start, UTC).year + 1
        while new_year(year) < (last := min(before, zone.series.end)):
            of_year = examples(zone, new_year(year), min(new_year(year + 1), last))
            for length, (features, departures) in enumerate(of_year):
                by_hour = features.transpose(1, 2, 0)
                by_day = departures.reshape(len(departures), -1, 24).transpose(2, 0, 1)
                squares[length] += by_hour @ by_hour.transpose(0, 2, 1)
                products[length] += by_hour @ by_day
            year += 1
    # Some features are the same hour seen twice, so plain least squares has no one answer.
    ridge = RIDGE * squares[..., :1, :1] * np.eye(len(FEATURES))
    solved = np.linalg.solve(squares + ridge, products)
    return solved.transpose(0, 3, 1, 2).reshape(len(HISTORY_DAYS), HORIZON_H, len(FEATURES))


def main(data: Path) -> None:
    zones = training_zones(data)
    coefficients = fit(zones, new_year(TEST_YEAR))
    write(
        "data/tables/forecast.csv.gz",
        ["history_days", "lead_h", *FEATURES],
        (
            [days, lead_h, *(f"{weight:.4f}" for weight in weights)]
            for days, by_lead in zip(HISTORY_DAYS, coefficients, strict=True)
            for lead_h, weights in enumerate(by_lead)
        ),
    )
    print(f"Fitted to {len(zones)} zones, on rows before {TEST_YEAR}.")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
