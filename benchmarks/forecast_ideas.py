"""What each idea for a better `adaptive` gives, fitted on 2022 and scored on 2023.

    python benchmarks/forecast_ideas.py DATA_FOLDER

2024 plays no part. The planner's choice for one 4 h job due in 24 h is redone here in numpy, so
that a job can be submitted at every hour and the stopping rule can be changed.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from zones import STANDARD, Zone, averages_before, fit, new_year, training_zones

from ecosched.data.forecast import model as model
from ecosched.data.forecast.forecaster import hourly_means
from ecosched.data.forecast.model import FEATURES, HISTORY_H, Floats
from ecosched.formats.units import HOUR_S

JOB_H, SLACK_H = 4, 20
NEIGHBOURS = 3
CAUTIONS = (-0.1, -0.05, -0.02, 0.02, 0.05, 0.1, 0.2)  # in standard errors; below 0 waits longer


@dataclass(frozen=True)
class Year:
    """One row for each hour of a year, looking at the next 24."""

    features: Floats
    usual: Floats
    actual: Floats

    def predicted(self, weights: Floats, columns: slice = slice(None)) -> Floats:
        return self.usual + (self.features[..., columns] * weights).sum(axis=-1)


def year_of(zone: Zone, year: int) -> Year:
    start, end = new_year(year), new_year(year + 1)
    first = int(start // HOUR_S) - HISTORY_H
    averages = averages_before(zone, start, first * HOUR_S, end)
    actual, typical = (
        sliding_window_view(hourly_means(s, first, int(end // HOUR_S) - first), HISTORY_H + 24)
        for s in (zone.series, averages)
    )
    observed = actual[:, :HISTORY_H]
    usual = model.scaled_to(observed, typical)
    return Year(model.features(observed, usual), usual[:, HISTORY_H:].copy(), actual[:, HISTORY_H:])


def weights_of(years: list[Year], columns: slice = slice(None)) -> Floats:
    scaled = [(y.features[..., columns], y.actual - y.usual) for y in years]
    features = np.concatenate([x / y.std() for x, y in scaled])
    departures = np.concatenate([y / y.std() for _, y in scaled])
    return np.array(
        [np.linalg.lstsq(features[:, h], departures[:, h], rcond=1e-4)[0] for h in range(24)]
    )


def windows(hours: Floats) -> Floats:
    return sliding_window_view(hours, JOB_H, axis=1).mean(axis=2)


def saving(predicted: Floats, actual: Floats, margins: Floats | None = None) -> float:
    """Each hour, a job starts unless a later window looks cleaner by more than its margin."""
    seen, true = windows(predicted), windows(actual)
    later = seen if margins is None else seen + margins
    submits = np.arange(len(seen) - SLACK_H)
    paid = true[submits + SLACK_H, 0]
    for waited in reversed(range(SLACK_H)):
        now = submits + waited
        starts = seen[now, 0] <= later[now, 1 : SLACK_H - waited + 1].min(axis=1)
        paid = np.where(starts, true[now, 0], paid)
    return 1 - paid.sum() / true[submits, 0].sum()


def standard_errors(predicted: Floats, actual: Floats) -> Floats:
    """Of the forecast gain from waiting, by hours waited."""
    errors = windows(predicted - actual)
    return (errors - errors[:, :1]).std(axis=0)


def surprises(year: Year) -> Floats:
    return year.features[:, 0, [FEATURES.index(f) for f in ("last_1h", "last_6h", "last_24h")]]


def from_neighbours(errors: Floats, others: list[tuple[Floats, Floats]]) -> Floats:
    """Next year's errors, as told by the zones whose surprises best explain this year's."""

    def unexplained(pair: tuple[Floats, Floats]) -> float:
        return np.linalg.lstsq(pair[0], errors)[1].sum()

    then, now = map(np.hstack, zip(*sorted(others, key=unexplained)[:NEIGHBOURS], strict=True))
    return now @ np.linalg.lstsq(then, errors)[0]


def main(data: Path) -> None:
    zones = training_zones(data)
    kept = fit(zones, new_year(2023))[-1, :24]
    tuning, scoring, signals = {}, {}, {}
    for zone in zones:
        years = year_of(zone, 2022), year_of(zone, 2023)
        signals[zone.code] = tuple(map(surprises, years))
        if zone.code in STANDARD:
            tuning[zone.code], scoring[zone.code] = years
    perfect = np.mean([saving(year.actual, year.actual) for year in scoring.values()])

    def show(idea: str, predict: Callable[[str, Year], Floats], caution: float = 0.0) -> None:
        got = [saving(predict(z, y), y.actual, caution * spread[z]) for z, y in scoring.items()]
        print(f"{idea:44}  {np.mean(got):6.2%}  {np.mean(got) / perfect:10.1%}", flush=True)

    def with_neighbours(code: str, year: Year) -> Floats:
        errors = tuning[code].actual - tuning[code].predicted(kept)
        others = [pair for other, pair in signals.items() if other != code]
        return year.predicted(kept) + from_neighbours(errors, others)

    def tuned_saving(caution: float) -> float:
        return sum(
            saving(y.predicted(kept), y.actual, caution * spread[z]) for z, y in tuning.items()
        )

    spread = {z: standard_errors(y.predicted(kept), y.actual) for z, y in tuning.items()}
    plain = slice(FEATURES.index("issue_hour_7d"))
    plain_weights, caution = weights_of([*tuning.values()], plain), max(CAUTIONS, key=tuned_saving)
    print(f"{'2023, twelve zones':44}  saving  of perfect")
    show("averages alone", lambda z, y: y.usual)
    show("recent departures only", lambda z, y: y.predicted(plain_weights, plain))
    show("the product: also how surprises carry over", lambda z, y: y.predicted(kept))
    show(f"+ a stopping rule, {caution:+} standard errors", lambda z, y: y.predicted(kept), caution)
    show("+ each zone's own coefficients", lambda z, y: y.predicted(weights_of([tuning[z]])))
    show(f"+ {NEIGHBOURS} neighbouring zones", with_neighbours)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
