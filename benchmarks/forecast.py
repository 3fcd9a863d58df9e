"""The forecaster's error, beside repeating yesterday and beside CarbonCast.

    python benchmarks/forecast.py DATA_FOLDER

Averages and coefficients are rebuilt from rows before each test period. Forecasts are issued at
midnight UTC, as CarbonCast's are. Exits 1 if the target is missed.
"""

import sys
from collections import defaultdict
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
from zones import STANDARD, TEST_START, Zone, averages_before, fit, load_zone, read, training_zones

from ecosched.data.forecast.forecaster import HISTORY_S, HORIZON_S, forecast
from ecosched.data.regions.averages import ended_by
from ecosched.data.series import Series
from ecosched.formats.units import DAY_S, HOUR_S

CARBONCAST_START = datetime(2022, 7, 1, tzinfo=UTC).timestamp()
TARGET = 0.20


def hours(series: Series, start: float, span_s: float) -> list[float]:
    return series.between(start, start + span_s).g_per_kwh


def mape(predicted, actual) -> np.ndarray:
    """In %, for each day ahead. Hours whose actual is not above zero are left out."""
    actual = np.where(np.array(actual) > 0, actual, np.nan)
    errors = np.abs(predicted - actual) / actual
    return 100 * np.nanmean(errors.reshape(len(errors), -1, 24), axis=(0, 2))


def lower(ours, theirs) -> float:
    """The mean, over zones, of how much lower our error is."""
    return float(np.mean(1 - np.divide(ours, theirs)))


def predictions(zone: Zone, coefficients, issues, span_s: float) -> dict[str, list[list[float]]]:
    typical = averages_before(zone, TEST_START, TEST_START - HISTORY_S, zone.series.end).between

    def ours(averages, history_s: float) -> list[list[float]]:
        return [
            forecast(
                averages, ended_by(zone.series, at, history_s), at, at + span_s, coefficients
            ).g_per_kwh
            for at in issues
        ]

    return {
        "repeat yesterday": [
            hours(zone.series, at - DAY_S, DAY_S) * (span_s // DAY_S) for at in issues
        ],
        "averages alone": [typical(at, at + span_s).g_per_kwh for at in issues],
        "ours": ours(typical, HISTORY_S),
        "ours, a week of history": ours(typical, 7 * DAY_S),
        "ours, a day of history": ours(typical, DAY_S),
        "ours, no averages": ours(None, HISTORY_S),
    }


def against_yesterday(data: Path, coefficients) -> bool:
    print("2024, the next 24 hours: mean absolute error in % and in g/kWh")
    print("zone          yesterday   ours  lower   yesterday   ours  lower")
    day_ahead, by_method = [], defaultdict(list)
    for code in STANDARD:
        zone = load_zone(data, code)
        issues = np.arange(TEST_START, zone.series.end, DAY_S).tolist()
        actual = np.array([hours(zone.series, at, DAY_S) for at in issues])
        predicted = predictions(zone, coefficients, issues, DAY_S)
        pair = predicted["repeat yesterday"], predicted["ours"]
        row = [mape(p, actual)[0] for p in pair] + [np.abs(p - actual).mean() for p in pair]
        day_ahead.append(row)
        print(f"{code:12}", _pair(*row[:2]), _pair(*row[2:]))
        issues = issues[: -(HORIZON_S // DAY_S)]
        actual = [hours(zone.series, at, HORIZON_S) for at in issues]
        for name, predicted in predictions(zone, coefficients, issues, HORIZON_S).items():
            by_method[name].append(mape(predicted, actual))
    theirs_pct, ours_pct, theirs_g, ours_g = np.transpose(day_ahead)
    print(f"{'mean':12}", _pair(theirs_pct, ours_pct), _pair(theirs_g, ours_g))

    print("\nMean absolute error in %, by day ahead, for forecasts of 14 days")
    days = [1, 2, 3, 7, 14]
    print(" " * 24, *(f"{day:5}" for day in days))
    for name, errors in by_method.items():
        print(f"{name:24}", *(f"{np.mean(errors, axis=0)[day - 1]:5.1f}" for day in days))
    return min(lower(ours_pct, theirs_pct), lower(ours_g, theirs_g)) >= TARGET


def _pair(theirs, ours) -> str:
    return f"{np.mean(theirs):10.1f} {np.mean(ours):6.1f} {lower(ours, theirs):6.1%} "


def against_carboncast(data: Path, coefficients) -> None:
    """Our history is CarbonCast's own actuals, so it starts with one day and grows."""
    folder, errors = data / "grid/forecasts/carboncast", defaultdict(list)
    for listed in read(folder / "index.csv"):
        theirs, actuals = defaultdict(list), {}
        for row in read(folder / f"{listed['zone']}.csv.gz"):
            issued, at = (datetime.fromisoformat(row[k]).timestamp() for k in ("issued", "time"))
            theirs[issued].append(float(row["forecast"]))
            actuals[at] = float(row["actual"])
        starts = sorted(actuals)
        truth = Series([*starts, starts[-1] + HOUR_S], [actuals[at] for at in starts])
        zone, span_s = load_zone(data, listed["zone"]), 4 * DAY_S
        typical = averages_before(zone, CARBONCAST_START, truth.start - HISTORY_S, truth.end)
        issues = sorted(theirs)[1:]
        ours = [
            forecast(typical.between, ended_by(truth, at), at, at + span_s, coefficients).g_per_kwh
            for at in issues
        ]
        actual = [hours(truth, at, span_s) for at in issues]
        yesterday = [hours(truth, at - DAY_S, DAY_S) * 4 for at in issues]
        errors["repeat yesterday"].append(mape(yesterday, actual))
        errors["CarbonCast"].append(mape([theirs[at] for at in issues], actual))
        errors["ours"].append(mape(ours, actual))
    print(f"\nCarbonCast's {len(errors['ours'])} zones and actuals, July to December 2022")
    print("Mean absolute error in %, by day ahead: the mean of the zones, then the median")
    for name, by_zone in errors.items():
        figures = [*np.mean(by_zone, axis=0), *np.median(by_zone, axis=0)]
        print(f"{name:24}", *(f"{figure:5.1f}" for figure in figures))
    ahead = np.less(errors["ours"], errors["CarbonCast"]).sum(axis=0)
    print(f"{'zones where ours wins':24}", *(f"{count:5}" for count in ahead))


def main(data: Path) -> bool:
    zones = training_zones(data)
    met = against_yesterday(data, fit(zones, TEST_START))
    against_carboncast(data, fit(zones, CARBONCAST_START))
    print(f"\nA day-ahead error {TARGET:.0%} below yesterday's: {'met' if met else 'MISSED'}")
    return met


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    sys.exit(not main(Path(sys.argv[1])))
