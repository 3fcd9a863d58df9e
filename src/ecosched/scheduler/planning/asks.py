"""Stored jobs, in the planner's terms."""

import math
from collections.abc import Sequence

from ecosched.data.series import Series
from ecosched.formats.units import JOULES_PER_KWH
from ecosched.scheduler.accounting.pricing import prospect
from ecosched.scheduler.jobs.folder import JobFolder
from ecosched.scheduler.jobs.job import Job, State
from ecosched.scheduler.jobs.records import Hurry
from ecosched.scheduler.planning.model import (
    DEFAULT_SLACK_S,
    Ask,
    Capacity,
    Needs,
    Pausing,
    Stage,
    ahead,
    usual_restart_s,
)
from ecosched.scheduler.planning.planner import plan_queue
from ecosched.tracker.meters.hardware import RAM_W_PER_GB
from ecosched.tracker.run.folder import time_worked_s

LAUNCH_S = 1.0  # reserved on top of a job's longest time, for starting it
_DRIFT_S = 2.0  # that a job may be off its plan without moving every job behind it
_OVERRUN_STEP = 0.25
_LEAST_OVERRUN_STEP_S = 5.0
_IDLE_GPU_W = 50.0  # an idle CUDA context adds 26 to 66 W (arXiv 2605.23918)
_THAW_S = 0.25
_STOPPED_UNTIL = 2.0  # times its longest estimate; by then it may be starting over each time
_STAGES = {State.WAITING: Stage.WAITING, State.RUNNING: Stage.RUNNING, State.PAUSED: Stage.PAUSED}


def _pausing(job: Job, worked_s: float, capacity: Capacity) -> Pausing | None:
    if job.spec.checkpoint_signal:
        assert job.estimate
        if worked_s > _STOPPED_UNTIL * job.longest_s + _LEAST_OVERRUN_STEP_S:
            return None
        usual_s = usual_restart_s(job.estimate.duration_s)
        return Pausing(restart_s=job.spec.restart_cost_s or usual_s)
    if not job.spec.pausable:
        return None
    idle_w = (job.gpus * _IDLE_GPU_W + job.memory_gb * RAM_W_PER_GB) * job.pue
    return Pausing(
        idle_w, _THAW_S, Needs(job.cpus * capacity.has_own_queue, job.gpus, job.memory_gb)
    )


def _work_left_s(
    job: Job, folder: JobFolder, worked_s: float, restart_s: float, now: float
) -> tuple[float, float]:
    """The likely time, and the time to reserve."""
    assert job.estimate
    likely_s, longest_s = job.estimate.duration_s, job.longest_s
    needed_s = longest_s - worked_s
    if job.state != State.WAITING and (live := prospect(job, folder.run()).estimate):
        likely_s, needed_s = live.duration_s, max(longest_s, live.duration_s) - worked_s
        longest_s = live.duration_range_s[1] if likely_s > longest_s else longest_s
    reserve_s = longest_s - worked_s + LAUNCH_S
    if longest_s <= worked_s:
        reserve_s = max(_OVERRUN_STEP * worked_s, _LEAST_OVERRUN_STEP_S)
    if job.plan and job.plan.reserved[0][0] <= now and (spans := ahead(job.plan.reserved, now)):
        booked_s = sum(end - start for start, end in spans) - restart_s * (len(spans) - 1)
        if max(needed_s - _DRIFT_S, 0) < booked_s <= reserve_s + _DRIFT_S:
            reserve_s = booked_s
    return min(likely_s - worked_s, reserve_s) if likely_s > worked_s else reserve_s / 2, reserve_s


def ask_for(
    job: Job,
    folder: JobFolder,
    series: Series,
    after: Sequence[Job],
    capacity: Capacity,
    now: float,
) -> Ask:
    spec, estimate = job.spec, job.estimate
    assert estimate
    assert job.deadline
    worked_s = 0.0 if job.state == State.WAITING else time_worked_s(folder.run())
    pausing = _pausing(job, worked_s, capacity)
    restart_s = pausing.restart_s if pausing else 0.0
    likely_s, reserve_s = _work_left_s(job, folder, worked_s, restart_s, now)
    confined = job.gpus and set(job.usable_gpus) < set(capacity.gpu_ids)
    return Ask(
        job.key,
        series,
        likely_s,
        job.deadline,
        power_w=estimate.energy_kwh * JOULES_PER_KWH / max(estimate.duration_s, 1e-9),
        longest_s=reserve_s,
        earliest=job.next_tick or job.not_before or -math.inf,
        needs=Needs(job.cpus, job.gpus, job.memory_gb),
        after=tuple(other.key for other in after),
        # Once its estimate has proved wrong, no saving is worth the risk to its deadline.
        min_saving_pct=100.0 if worked_s > job.longest_s else spec.min_saving_pct,
        pausing=pausing,
        stage=Stage.PAUSED if job.checkpointing else _STAGES[job.state],
        hurry=job.hurry,
        priority=spec.priority,
        at_least=estimate.at_least,
        only_gpus=frozenset(job.usable_gpus if confined else ()),
    )


def default_deadline(job: Job, after: Sequence[Job], capacity: Capacity, now: float) -> float:
    """A day after it could end at the soonest. A chain of jobs shares that day."""
    start = max(now, job.not_before or now)
    end = start + job.longest_s
    if capacity.hours and job.hurry == Hurry.NONE:
        flat, reserve_s = Series([start, end + 1], [1.0]), job.longest_s + LAUNCH_S
        alone = Ask(0, flat, reserve_s, start, pausing=_pausing(job, 0.0, capacity))
        end = plan_queue([alone], start, hours=capacity.hours)[0].reserved[-1][1]
    behind = (max(other.deadline or now, now) + job.longest_s + 2 * LAUNCH_S for other in after)
    return max([end + DEFAULT_SLACK_S, *behind])
