"""`--max-co2` and `--max-energy`: refusing a job beforehand, and limiting its run."""

from collections.abc import Sequence

from ecosched.data.grid import Grid
from ecosched.errors import InputError
from ecosched.formats import units
from ecosched.formats.units import JOULES_PER_KWH
from ecosched.scheduler.jobs.job import Job
from ecosched.scheduler.jobs.records import Usage
from ecosched.tracker.records import Budget

_LOOK_AHEAD_S = 14 * units.DAY_S  # at least; past its last slot, that slot's intensity holds


def refusal(job: Job) -> str | None:
    """Why a job that has been estimated and planned may not run, if it may not."""
    request, estimate, prediction = job.request, job.estimate, job.prediction
    if request.max_energy_kwh and estimate and estimate.energy_kwh > request.max_energy_kwh:
        figures = map(units.energy, (estimate.energy_kwh, request.max_energy_kwh))
        return "The estimate, {}, is over the budget of {} (--max-energy).".format(*figures)
    if request.max_co2_g and prediction and prediction.co2_g > request.max_co2_g:
        figures = map(units.mass, (prediction.co2_g, request.max_co2_g))
        return "The estimate, {} of CO2, is over the budget of {} (--max-co2).".format(*figures)
    return None


def for_run(job: Job, grid: Grid, now: float, spent: Sequence[Usage] = ()) -> list[Budget]:
    """The limits in a supervisor's terms, so that they hold while no daemon runs.

    `spent` is what earlier parts of the same run have used.
    """
    request, kwh_per_joule, budgets = job.request, job.request.pue / JOULES_PER_KWH, []
    if request.max_energy_kwh:
        left_kwh = request.max_energy_kwh - sum(usage.energy_kwh for usage in spent)
        budgets.append(Budget(units.energy(request.max_energy_kwh), left_kwh, [kwh_per_joule]))
    if request.max_co2_g:
        try:
            series = grid.series(now, now + max(_LOOK_AHEAD_S, 2 * job.longest_s))
        except InputError:  # its figures are gone, which the report says; the job still has to run
            return budgets
        budgets.append(
            Budget(
                f"{units.mass(request.max_co2_g)} of CO2",
                request.max_co2_g - sum(usage.co2_g or 0 for usage in spent),
                [g_per_kwh * kwh_per_joule for g_per_kwh in series.g_per_kwh],
                series.edges[1:-1],
            )
        )
    return budgets
