"""When a pilot has seen enough, and what it says about the whole job."""

import math
from dataclasses import dataclass, replace
from itertools import pairwise

from ecosched.tracker.progress.estimate import DRIFT, RunEstimate, estimate_run, relative_error
from ecosched.tracker.progress.reader import Mark, Progress, interpolate

QUIET_LIMIT_S = 60.0  # while no total is in sight
LIMIT_S = 300.0

# Experiment loggers would record the pilot as a run of its own.
ENVIRONMENT = {
    "ECOSCHED_PILOT": "1",
    "WANDB_MODE": "disabled",
    "COMET_MODE": "offline",
    "COMET_START_ONLINE": "0",
    "NEPTUNE_MODE": "offline",
    "CLEARML_OFFLINE_MODE": "1",
    "DISABLE_MLFLOW_INTEGRATION": "TRUE",
    "PAGER": "cat",  # its output is a terminal, where `git log` would wait for a key
    "GIT_PAGER": "cat",
}

_STRETCHES = 6
_STEADY_WATCH_S = (2.0, 30.0)  # at least, and at most, for a rate that has settled
_STEADY_SHARE_OF_JOB = 0.04
_SETTLED_ERROR = 0.05
_UNSURE_WATCH_S = 8.0
_SEE_THE_END_S = {False: 15.0, True: 120.0}  # by whether the job is known to have epochs
# What a pilot may spend on being surer: little of a long job, and more of a short one.
_AFFORDABLE_SHARE, _SHORT_JOB_SHARE, _SHORT_JOB_AFFORDS_S = 0.04, 0.25, 60.0
_UNSEEN_VALIDATION = 0.25
_SLOWING = 1.5  # the last stretch over the first, where each was longer than the one before
_SLOWING_EACH = 1.04  # or it is one step down in speed, as when a neighbour starts
# A machine's speed wanders over tens of seconds, so a brief look can be steady and still be off.
_BRIEF_S, _BRIEF_DRIFT = 60.0, 0.25


def _steady_marks(marks: list[Mark]) -> list[Mark]:
    """Marks after the warm-up, thinned to a few stretches of equal work."""
    if len(marks) < 2 or marks[-1][0] <= marks[0][0]:
        return []
    warm = marks[-1][0] - (marks[-1][0] - marks[0][0]) * 0.8
    first = next(
        i for i, (at_s, done) in enumerate(marks) if done > 0 and (at_s >= warm or len(marks) < 6)
    )
    steady = marks[min(first, len(marks) - 2) :]
    count = min(len(steady) - 1, _STRETCHES)
    time_at = [(done, at_s) for at_s, done in steady]
    low, high = steady[0][1], steady[-1][1]
    amounts = (low + (high - low) * index / count for index in range(count + 1))
    return [(interpolate(time_at, done), done) for done in amounts]


def seconds_per_unit(progress: Progress) -> float | None:
    steady = _steady_marks(progress.marks)
    return (steady[-1][0] - steady[0][0]) / (steady[-1][1] - steady[0][1]) if steady else None


@dataclass(frozen=True)
class StopRule:
    limit_s: float | None  # the user's own
    total_given: bool
    expects_epochs: bool

    def target_s(self, progress: Progress | None, elapsed_s: float, loading: bool = False) -> float:
        """The elapsed time at which to stop, as things stand.

        `loading` says that a training library is in use, so steps are likely to come.
        """
        total = progress.total if progress else None
        hopeful = total or self.total_given or (loading and not progress)
        limit_s = self.limit_s or (LIMIT_S if hopeful else QUIET_LIMIT_S)
        unit_s = seconds_per_unit(progress) if progress else None
        # Steps with no total may yet be followed by an epoch line that has one.
        if not progress or not unit_s or not (total or progress.unit == "epoch"):
            return limit_s
        last_s, done = progress.marks[-1]
        job_s = last_s + unit_s * ((total or done) - done) + progress.later_s
        if progress.has_ended or (total and done >= total):
            # It is about to exit, or to start its real work.
            return min(limit_s, last_s + QUIET_LIMIT_S)
        affordable_s = max(
            job_s * _AFFORDABLE_SHARE, min(job_s * _SHORT_JOB_SHARE, _SHORT_JOB_AFFORDS_S)
        )
        target_s = _settled_at_s(progress, elapsed_s, job_s, affordable_s if total else math.inf)

        # The end of a short counter shows whether it was the job, an epoch or a preamble.
        if progress.settles_at:
            # A long training is too dear to sit out, whatever follows it.
            is_preamble = progress.unit != "epoch" or progress.settles_at != total
            worth_s = _SEE_THE_END_S[bool(progress.doubt) and is_preamble]
            round_end_s = last_s + unit_s * (progress.settles_at - done)
            if round_end_s - progress.marks[0][0] <= worth_s or round_end_s <= affordable_s:
                target_s = max(target_s, round_end_s, elapsed_s + 0.5)
            target_s = max(target_s, progress.marks[0][0] + _UNSURE_WATCH_S * progress.within_epoch)
        elif progress.may_repeat or progress.within_epoch:
            round_end_s = job_s
            if progress.unit == "epoch":
                needed = math.floor(progress.marks[0][1]) + 2
                round_end_s = last_s + unit_s * (needed - done)
            worth_s = _SEE_THE_END_S[self.expects_epochs and progress.may_repeat]
            if round_end_s <= (worth_s if progress.may_repeat else max(worth_s, affordable_s)):
                target_s = max(target_s, round_end_s, elapsed_s + 0.5)
            target_s = max(target_s, progress.marks[0][0] + _UNSURE_WATCH_S)
        return min(target_s, limit_s)


def _settled_at_s(progress: Progress, elapsed_s: float, job_s: float, affordable_s: float) -> float:
    steady = _steady_marks(progress.marks)
    stretches_s = [b[0] - a[0] for a, b in pairwise(steady)]
    least_s, most_s = _STEADY_WATCH_S
    watch_s = min(max(job_s * _STEADY_SHARE_OF_JOB, least_s), most_s)
    last_s, watched_s = progress.marks[-1][0], sum(stretches_s)
    past_warm_up = steady[0][1] > 0
    if watched_s >= watch_s and past_warm_up and last_s + stretches_s[-1] > affordable_s:
        return last_s
    if len(stretches_s) > 1 and relative_error(stretches_s) > _SETTLED_ERROR:
        watch_s *= 3
    if watched_s >= watch_s and len(stretches_s) >= (3 if watched_s < most_s else 2):
        return last_s
    return max(steady[0][0] + watch_s, elapsed_s + 0.5)


def is_slowing(progress: Progress) -> bool:
    """Each turn costs more than the one before, so the first ones say too little."""
    stretches_s = [b[0] - a[0] for a, b in pairwise(_steady_marks(progress.marks))]
    grows = all(later_s > _SLOWING_EACH * s for s, later_s in pairwise(stretches_s))
    return len(stretches_s) == _STRETCHES and grows and stretches_s[-1] > _SLOWING * stretches_s[0]


def extrapolate(progress: Progress, energy_j_at: list[tuple[float, float]]) -> RunEstimate | None:
    """The whole job, from its marks and the (seconds, joules so far) of its pilot."""
    steady = _steady_marks(progress.marks)
    if not steady or progress.has_ended or not progress.total or progress.total <= steady[-1][1]:
        return None
    points = [(0.0, 0.0), *((at_s, interpolate(energy_j_at, at_s)) for at_s, _ in steady)]
    stretches = [(max(b[0] - a[0], 0), max(b[1] - a[1], 0)) for a, b in pairwise(points)]
    stretch_units = steady[1][1] - steady[0][1]
    drift = _BRIEF_DRIFT if steady[-1][0] - steady[0][0] < _BRIEF_S else DRIFT

    def for_units(remaining: float) -> RunEstimate:
        return estimate_run(stretches, len(stretches) + remaining / stretch_units, drift=drift)

    remaining = (
        progress.total - steady[-1][1] + progress.later_s / (seconds_per_unit(progress) or 1)
    )
    likely = for_units(remaining)
    longest = for_units(
        (remaining + progress.unsure_units) * (1 + _UNSEEN_VALIDATION * progress.within_epoch)
    )
    return replace(
        likely,
        duration_range_s=(likely.duration_range_s[0], longest.duration_range_s[1]),
        energy_range_j=(likely.energy_range_j[0], longest.energy_range_j[1]),
    )
