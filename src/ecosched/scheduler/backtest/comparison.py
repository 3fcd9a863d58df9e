"""A whole back-test: the plan, beside starting at once and beside perfect knowledge."""

from dataclasses import dataclass, replace

from ecosched.data.forecast.model import Floats
from ecosched.data.regions import Region
from ecosched.data.series import Series
from ecosched.errors import InputError
from ecosched.scheduler.backtest.foresight import Foresight, Mode, foresee, perfect
from ecosched.scheduler.backtest.replay import Rules, Score, replay, score
from ecosched.scheduler.backtest.workloads import Arrival, Workload
from ecosched.scheduler.planning.model import Hurry


@dataclass(frozen=True)
class Comparison:
    workload: Workload
    rules: Rules
    mode: Mode
    knowledge: str  # what the planner was shown
    run_now: Score  # each job at its submission, whatever the capacity
    first_free: Score | None  # each as soon as its GPUs are free, where they are limited
    planned: Score
    perfect: Score
    notes: list[str]

    @property
    def share_of_perfect_pct(self) -> float | None:
        best_g = self.run_now.co2_g - self.perfect.co2_g
        saved_g = self.run_now.co2_g - self.planned.co2_g
        return 100 * saved_g / best_g if best_g > 1e-9 * self.run_now.co2_g else None


def _within(job: Arrival, history: Series) -> Arrival:
    """Hours that the history lacks cannot be priced, so no job may choose them."""
    return replace(job, deadline=min(job.deadline, history.end))


def compare(
    history: Series,
    workload: Workload,
    mode: Mode,
    rules: Rules,
    region: Region | None = None,
    basis: str | None = None,
    coefficients: Floats | None = None,
) -> Comparison:
    jobs = workload.jobs
    if rules.gpus is not None and (most := max(job.gpus for job in jobs)) > rules.gpus:
        number = 1 + [job.gpus for job in jobs].index(most)
        raise InputError(
            f"Job {number} needs {most} GPUs, and --gpus allows {rules.gpus}.",
            f"Give --gpus {most} or more.",
        )

    def run(foresight: Foresight, rules: Rules) -> Score:
        segments = replay([_within(job, history) for job in jobs], foresight, rules)
        return score(jobs, segments, history, rules.paused_share)

    first_submit = min(job.submit for job in jobs)
    foresight = foresee(mode, history, first_submit, region, basis, coefficients)
    planned = run(foresight, rules)
    best = planned if mode == "perfect" else run(perfect(history), rules)
    run_now = score(jobs, [[(job.submit, job.submit + job.duration_s)] for job in jobs], history)
    first_free = None
    if rules.gpus is not None:
        first_free = run(perfect(history), Rules(rules.gpus, hurry=Hurry.FIRST))

    notes = workload.notes + foresight.notes
    if cut := sum(job.deadline > history.end for job in jobs):
        notes.append(f"Jobs due after the history ends were planned to finish within it: {cut}.")
    ends = (ran[-1][1] for each in (planned, best, first_free) if each for ran in each.segments)
    if max(ends) > history.end:
        notes.append("Jobs queued for GPUs ran past the history's end, where its last value holds.")
    return Comparison(
        workload, rules, mode, foresight.description, run_now, first_free, planned, best, notes
    )
