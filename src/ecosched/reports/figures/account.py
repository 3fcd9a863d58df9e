"""One job in depth: where its CO2 error and its saving came from."""

from dataclasses import dataclass
from functools import cached_property

from ecosched.data.series import Series
from ecosched.data.sources import is_observed
from ecosched.errors import EcoschedError
from ecosched.reports.figures.rates import Cost, Rates
from ecosched.reports.figures.view import JobView, without_rounding
from ecosched.scheduler.accounting.samples import Epochs, Trace
from ecosched.scheduler.jobs.job import Job, Kind


@dataclass(frozen=True)
class ErrorSplit:
    """Predicted less actual CO2, in grams, and the parts that add up to it."""

    total: float
    energy: float  # the energy's error, at the predicted intensity
    intensity: float  # the rest: timing and the grid's forecast together
    timing: float | None  # it ran at other times than planned, by the forecast at submission
    grid_forecast: float | None  # the grid did otherwise; unknown until it has been observed


@dataclass(frozen=True)
class Saving:
    """In grams. `shifted` less the three costs is `net`."""

    shifted: float
    pilot: float
    pauses: float | None  # None once the samples are gone; `shifted` is then net of them
    transfer: float
    net: float
    by_waiting: float | None  # these two add up to `net`
    by_moving: float | None


@dataclass(frozen=True)
class Account:
    view: JobView
    rates: Rates

    @cached_property
    def record(self) -> Trace:
        view = self.view
        if not (view.folder and view.actual):
            return Trace([], [])
        return Trace.of(view.folder.run(), view.job.pue)

    def series(self, start: float, end: float, elsewhere: Job | None = None) -> Series | None:
        """`elsewhere` is the job as it would be on another site."""
        folder = self.view.folder
        try:
            grid = folder.of(elsewhere or self.view.job).grid() if folder else None
            return grid.series(start, end) if grid else None
        except EcoschedError:
            return None

    @cached_property
    def priced_with(self) -> Series | None:
        job, intervals = self.view.job, self.record.intervals
        if not intervals:
            return None
        return self.series(min(job.queued_at, intervals[0].start), intervals[-1].end)

    @cached_property
    def forecast(self) -> Series | None:
        """The intensities that the prediction was made with."""
        kept = self.view.folder.kept_forecast() if self.view.folder else None
        return kept or (None if self.view.job.source.kind == "live" else self.priced_with)

    @cached_property
    def error_split(self) -> ErrorSplit | None:
        job, actual = self.view.job, self.view.whole
        if self.view.partial or not (job.estimate and job.prediction and actual):
            return None
        if actual.co2_g is None or not job.estimate.energy_kwh:
            return None
        total = job.prediction.co2_g - actual.co2_g
        energy = job.prediction.co2_g * (1 - actual.energy_kwh / job.estimate.energy_kwh)
        rest = total - energy
        if job.source.kind in ("file", "constant"):  # the same figures priced both
            return ErrorSplit(total, energy, rest, rest, 0.0)
        if not (self.forecast and self.priced_with) or actual != self.view.actual:
            return ErrorSplit(total, energy, rest, None, None)
        grid = self.record.priced(self.forecast) - self.record.priced(self.priced_with)
        moved = without_rounding(grid, actual.co2_g) != 0
        known = moved or is_observed(job.source)
        return ErrorSplit(total, energy, rest, rest - grid, grid if known else None)

    @cached_property
    def saving(self) -> Saving | None:
        view, net = self.view, self.view.saved_co2_g
        if net is None or view.job.kind in (Kind.FOREGROUND, Kind.TRACKED):
            return None
        pilot = (view.job.pilot and view.job.pilot.co2_g) or 0.0
        pauses: float | None = 0.0
        if view.actual and view.actual.paused_energy_kwh:
            pauses = self.record.priced_pauses(self.priced_with) if self.priced_with else None
        transfer, causes = view.moving_cost_g, (view.saved_by_waiting_g, view.saved_by_moving_g)
        return Saving(net + pilot + (pauses or 0) + transfer, pilot, pauses, transfer, net, *causes)

    @cached_property
    def epochs(self) -> list[Epochs]:
        return self.record.epochs(self.priced_with)

    def grouped_epochs(self, most: int) -> list[Epochs]:
        """At most so many entries. The first stays apart, since it holds the start-up."""
        first, rest = self.epochs[:1], self.epochs[1:]
        size = max(-(-len(rest) // (most - 1)), 1)
        return first + [_joined(rest[at : at + size]) for at in range(0, len(rest), size)]

    @cached_property
    def cost(self) -> Cost | None:
        return self.rates.cost(self.view, self.record)


def _joined(group: list[Epochs]) -> Epochs:
    return Epochs(
        min(each.first for each in group),
        max(each.last for each in group),
        sum(each.duration_s for each in group),
        sum(each.energy_kwh for each in group),
        None if group[0].co2_g is None else sum(each.co2_g or 0 for each in group),
    )
