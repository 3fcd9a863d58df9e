"""Many jobs added up: totals, trends, and how good the estimates were."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date, datetime, timedelta, tzinfo
from functools import cached_property
from typing import Any

from ecosched.data.sources import summable
from ecosched.formats import units
from ecosched.formats.times import local_zone
from ecosched.reports.figures.rates import Cost, Rates, Sci
from ecosched.reports.figures.view import Figure, JobView, figures, known_sum, moment_of, user_of

LABELS = {"duration": "Duration", "energy": "Energy", "co2": "CO2"}
PERIODS = ("day", "week", "month", "year")
_LONGEST_FOR_DAYS = {"day": 21, "week": 120, "month": 1100}


def adds_up(views: Sequence[JobView]) -> bool:
    return summable(view.job.source for view in views if view.actual or view.job.pilot)


def totals(views: Sequence[JobView]) -> dict[str, Any]:
    """Only what was really used: a job that has not run adds no prediction."""
    ran = [view for view in views if view.actual]
    runs = [view.actual for view in ran if view.actual]
    extra = [u for view in views for u in (view.job.pilot, *view.job.earlier_runs) if u]
    added: dict[str, Any] = {
        "jobs": len(views),
        "runs": len(runs),
        "duration_s": known_sum(run.duration_s for run in runs),
        "energy_kwh": known_sum(run.energy_kwh for run in runs),
        "co2_g": known_sum(run.co2_g for run in runs),
        "gpu_hours": known_sum(view.gpu_hours for view in ran),
        "overhead_energy_kwh": known_sum(usage.energy_kwh for usage in extra),
        "overhead_co2_g": known_sum(usage.co2_g for usage in extra),
        "run_now_co2_g": known_sum(view.run_now_co2_g for view in ran),
        "saved_co2_g": known_sum(view.saved_co2_g for view in ran),
        "saved_by_waiting_co2_g": known_sum(view.saved_by_waiting_g for view in ran),
        "saved_by_moving_co2_g": known_sum(view.saved_by_moving_g for view in ran),
    }
    if not adds_up(views):
        added |= {key: None for key in added if key.endswith("co2_g")}
    return added


@dataclass(frozen=True)
class Accuracy:
    jobs: int
    median_error_pct: float  # whichever its sign
    bias_pct: float  # the median with its sign; above zero, predictions were too high
    ranges: int  # predictions that were a range, not a single value
    ranges_held: int


def _day_of(view: JobView, zone: tzinfo) -> date:
    return datetime.fromtimestamp(moment_of(view.job), zone).date()


def _period_of(day: date, period: str) -> str:
    if period == "week":
        return (day - timedelta(days=day.weekday())).isoformat()
    return day.isoformat()[: {"day": 10, "month": 7, "year": 4}[period]]


@dataclass(frozen=True)
class Summary:
    views: Sequence[JobView]
    rates: Rates
    asked_by: str | None = None
    scope: str = ""  # in words, the ids and filters that chose these jobs

    @cached_property
    def ran(self) -> list[JobView]:
        """In the order in which they started."""
        return sorted((v for v in self.views if v.actual), key=lambda view: moment_of(view.job))

    @cached_property
    def totals(self) -> dict[str, Any]:
        return totals(self.views)

    @cached_property
    def costs(self) -> dict[str, Cost | None]:
        return {view.job.key: self.rates.cost(view) for view in self.ran}

    def cost_of(self, views: Sequence[JobView]) -> Cost | None:
        costs = [cost for view in views if (cost := self.costs.get(view.job.key))]
        electricity = known_sum(cost.electricity for cost in costs)
        return Cost(electricity, known_sum(cost.gpus for cost in costs)) if costs else None

    @cached_property
    def sci(self) -> Sci | None:
        """The mean of the runs' scores."""
        scores = [sci for view in self.ran if (sci := self.rates.sci(view))]
        if not (scores and adds_up(self.views)):
            return None
        operational_g = statistics.fmean(sci.operational_g for sci in scores)
        return Sci(operational_g, statistics.fmean(sci.embodied_g for sci in scores))

    @cached_property
    def by(self) -> str:
        span_s = moment_of(self.ran[-1].job) - moment_of(self.ran[0].job) if self.ran else 0
        fitting = (p for p, days in _LONGEST_FOR_DAYS.items() if span_s <= days * units.DAY_S)
        return self.asked_by or next(fitting, "year")

    @cached_property
    def groups(self) -> dict[str, list[JobView]]:
        """A run counts wholly in the period in which it started. A week begins on Monday."""
        zone, found = local_zone(), defaultdict(list)
        for view in self.ran:
            job = view.job
            if self.by in PERIODS:
                key = _period_of(_day_of(view, zone), self.by)
            else:
                named = {"name": job.name, "project": job.spec.project, "site": job.site}
                key = (user_of(job) if self.by == "user" else named[self.by]) or ""
            found[key].append(view)
        return dict(sorted(found.items()))

    def periods(self) -> list[str]:
        """From the first run's to the last's, with those in which nothing ran."""
        first, last = (_day_of(view, local_zone()) for view in (self.ran[0], self.ran[-1]))
        days = (first + timedelta(days=n) for n in range((last - first).days + 1))
        return list(dict.fromkeys(_period_of(day, self.by) for day in days))

    @cached_property
    def judged(self) -> dict[str, list[tuple[JobView, Figure]]]:
        """By figure, the predictions that a whole run has put to the test."""
        found = defaultdict(list)
        for view in self.ran:
            for figure in () if view.partial else figures(view):
                if figure.error_pct is not None:
                    found[figure.key].append((view, figure))
        return found

    @cached_property
    def accuracy(self) -> dict[str, Accuracy]:
        found = {}
        for key, pairs in self.judged.items():
            errors = [figure.error_pct or 0 for _, figure in pairs]
            held = [figure.held for _, figure in pairs if figure.held is not None]
            typical = statistics.median(map(abs, errors))
            found[key] = Accuracy(
                len(errors), typical, statistics.median(errors), len(held), sum(held)
            )
        return found
