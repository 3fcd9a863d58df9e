"""`--max-co2` and `--max-energy`: refusing a job beforehand, and limiting its run."""

from ecosched.data.grid import Grid
from ecosched.errors import InputError
from ecosched.formats import units
from ecosched.formats.units import JOULES_PER_KWH
from ecosched.scheduler.jobs.job import Job
from ecosched.tracker.records import Budget

_LOOK_AHEAD_S = 14 * units.DAY_S  # at least; past its last slot, that slot's intensity holds


def refusal(job: Job) -> str | None:
    """Why a job that has been estimated and planned may not run, if it may not."""
    spec, estimate, prediction = job.spec, job.estimate, job.prediction
    if spec.max_energy_kwh and estimate and estimate.energy_kwh > spec.max_energy_kwh:
        figures = map(units.energy, (estimate.energy_kwh, spec.max_energy_kwh))
        return "The estimate, {}, is over the budget of {} (--max-energy).".format(*figures)
    if spec.max_co2_g and prediction and prediction.co2_g > spec.max_co2_g:
        figures = map(units.mass, (prediction.co2_g, spec.max_co2_g))
        return "The estimate, {} of CO2, is over the budget of {} (--max-co2).".format(*figures)
    return None


def check(job: Job) -> None:
    if reason := refusal(job):
        raise InputError(reason, "Nothing was queued. Raise the budget, or shorten the job.")


def for_run(job: Job, grid: Grid, now: float) -> list[Budget]:
    """The limits in a supervisor's terms, so that they hold while no daemon runs."""
    spent = [job.actual] if job.actual else []  # by earlier parts of the same run
    spec, kwh_per_joule, budgets = job.spec, job.pue / JOULES_PER_KWH, []
    if spec.max_energy_kwh:
        left_kwh = spec.max_energy_kwh - sum(usage.energy_kwh for usage in spent)
        budgets.append(Budget(units.energy(spec.max_energy_kwh), left_kwh, [kwh_per_joule]))
    if spec.max_co2_g:
        try:
            series = grid.series(now, now + max(_LOOK_AHEAD_S, 2 * job.longest_s))
        except InputError:  # its figures are gone, which the report says; the job still has to run
            return budgets
        budgets.append(
            Budget(
                f"{units.mass(spec.max_co2_g)} of CO2",
                spec.max_co2_g - sum(usage.co2_g or 0 for usage in spent),
                [g_per_kwh * kwh_per_joule for g_per_kwh in series.g_per_kwh],
                series.edges[1:-1],
            )
        )
    return budgets
