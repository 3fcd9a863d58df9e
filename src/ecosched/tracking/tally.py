"""A tracked block's running totals, its epochs, and the prediction made from the first ones."""

from contextlib import suppress
from itertools import pairwise

from ecosched import units
from ecosched.data.series import Series
from ecosched.errors import EcoschedError
from ecosched.scheduler import budgets, estimates, pricing
from ecosched.scheduler.folder import JobFolder
from ecosched.scheduler.jobs import Job
from ecosched.scheduler.records import Prediction
from ecosched.tracker.estimate import estimate_run
from ecosched.tracker.progress import Progress
from ecosched.tracker.rundir import Sample
from ecosched.tracker.status import Status, write_status
from ecosched.tracking.figures import Actual, Predicted
from ecosched.units import JOULES_PER_KWH

_PREDICTING_EPOCHS = 3
_REREAD_GRID_S = 600.0
_PUBLISH_S = 1.0


class Tally:
    def __init__(self, job: Job, folder: JobFolder, first: Sample) -> None:
        self.job = job
        self.epochs_ended = 0
        self._folder, self._run = folder, folder.run()
        self._first_ends = [first]
        self._last = first
        self._co2_g: float | None = 0.0
        self._series: Series | None = None
        self._read_at = self._published_s = 0.0

    def add(self, sample: Sample) -> None:
        if abs(sample.time - self._read_at) > _REREAD_GRID_S:
            self._read_at = sample.time
            with suppress(EcoschedError):
                until = max(sample.time, self._last.time) + _REREAD_GRID_S
                self._series = self._folder.grid().series(min(sample.time, self._last.time), until)
        if self._series and self._co2_g is not None:
            self._co2_g += pricing.co2_g([self._last, sample], self._series, self.job.request.pue)
        else:
            self._co2_g = None
        self._last = sample

    @property
    def _energy_kwh(self) -> float:
        return self._last.energy_j * self.job.request.pue / JOULES_PER_KWH

    def actual(self, methods: dict[str, str]) -> Actual:
        last = self._last
        return Actual(last.elapsed_s, self._energy_kwh, self._co2_g, last.cpu_s, methods)

    @property
    def _last_predicting_epoch(self) -> int:
        """Never the run's last: that would be no prediction."""
        total = self.job.request.progress.epochs
        return min(_PREDICTING_EPOCHS, total - 1) if total else 0

    @property
    def is_settled(self) -> bool:
        return self.epochs_ended >= self._last_predicting_epoch

    def end_epoch(self) -> Predicted | None:
        """A new prediction after each of the first epochs."""
        self.epochs_ended += 1
        last, total = self._last, self.job.request.progress.epochs
        with suppress(OSError):
            self._run.append_epoch_end(self.epochs_ended, last.elapsed_s)
        if last.elapsed_s - self._published_s >= _PUBLISH_S:
            self._published_s = last.elapsed_s
            seen = Progress("epoch", [(last.elapsed_s, self.epochs_ended)], total)
            write_status(self._run, Status(last.elapsed_s, seen))
        if not total or self.epochs_ended > self._last_predicting_epoch:
            return None
        self._first_ends.append(last)
        return self._predict(total)

    def _predict(self, total: int) -> Predicted:
        # From end to end, so that work between the epochs is predicted too.
        epochs = [
            (after.elapsed_s - before.elapsed_s, after.energy_j - before.energy_j)
            for before, after in pairwise(self._first_ends)
        ]
        basis = f"Estimated from {len(epochs)} of {total:,} epochs."
        estimate = estimates.in_kwh(estimate_run(epochs, total), self.job.request.pue, basis)
        start, prediction = self._first_ends[0].time, None
        with suppress(EcoschedError):
            end = start + estimate.duration_s
            g_per_kwh = self._folder.grid().series(start, end).mean(start, end)
            co2_g, low_g, high_g = (
                kwh * g_per_kwh for kwh in (estimate.energy_kwh, *estimate.energy_range_kwh)
            )
            prediction = Prediction(co2_g, (low_g, high_g), co2_g)
        self.job = self.job.with_values({"estimate": estimate, "prediction": prediction})
        return Predicted(
            estimate.duration_s,
            estimate.energy_kwh,
            prediction.co2_g if prediction else None,
            estimate.duration_range_s,
            estimate.energy_range_kwh,
        )

    def budgets(self) -> str:
        kwh, co2_g = self.job.request.max_energy_kwh, self.job.request.max_co2_g
        limits = [kwh and units.energy(kwh), co2_g and f"{units.mass(co2_g)} of CO2"]
        return " or ".join(str(limit) for limit in limits if limit)

    def over_budget(self) -> str | None:
        request = self.job.request
        used = ((self._energy_kwh, request.max_energy_kwh), (self._co2_g, request.max_co2_g))
        if any(limit and (amount or 0) >= limit for amount, limit in used):
            return f"The block has reached its budget of {self.budgets()}."
        return budgets.refusal(self.job) if self.is_settled else None
