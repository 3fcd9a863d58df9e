"""Recurring jobs. A schedule is a row that never runs: each tick queues a job made from it.

That job's row is added, and the schedule moved on, in one transaction: one job per tick.
"""

import shutil
from dataclasses import replace
from typing import TYPE_CHECKING

from ecosched.errors import InputError
from ecosched.formats import cron, times
from ecosched.formats.units import DAY_S
from ecosched.scheduler.admission import estimates
from ecosched.scheduler.jobs.job import Job, Kind, Outcome, State
from ecosched.scheduler.jobs.records import Capacity, Recurrence
from ecosched.scheduler.planning import asks, placement
from ecosched.scheduler.planning.placement import Columns
from ecosched.system import atomic

if TYPE_CHECKING:
    from ecosched.scheduler.daemon.queue import Queue

_MOST_RUNS = 5


def recurrence(expression: str, deadline: str | None, now: float) -> Recurrence:
    zone = times.local_zone()
    if deadline is not None:
        first, second = (
            times.parse_when(deadline, "--deadline", now + days * DAY_S, zone) for days in (0, 7)
        )
        if first == second or first <= now:
            raise InputError(
                f"--deadline: with --cron, {deadline!r} cannot be used.",
                "It counts from each tick, so give a span or a clock time, such as 8h or 09:00.",
            )
    return Recurrence(cron.check(expression, now, zone), deadline)


def _closes(schedule: Job, tick: float) -> float:
    recurs, zone = schedule.request.recurrence, schedule.request.zone()
    assert recurs
    if recurs.deadline:
        return times.parse_when(recurs.deadline, "--deadline", tick, zone)
    latest = tick + schedule.longest_s + asks.DEFAULT_SLACK_S
    return min(cron.next_tick(recurs.expression, tick, zone) or latest, latest)


def upcoming(queue: "Queue", schedule: Job, machine: Capacity, now: float) -> Columns:
    """The next tick, and where its job would go as things stand."""
    request = schedule.request
    assert request.recurrence
    after = max(now, (request.not_before or now) - 1e-3)
    tick = cron.next_tick(request.recurrence.expression, after, request.zone())
    if tick is None:
        ending = {"state": State.DONE, "outcome": Outcome.SUCCEEDED, "finished_at": now}
        return ending | {"next_tick": None, "reason": "Its last tick has passed."}
    window = {"deadline": _closes(schedule, tick), "queued_at": tick}
    trial = schedule.with_values(window | {"request": replace(request, not_before=tick)})
    columns = queue.replanner.preview(trial, machine, now)
    reason = columns["reason"].removeprefix(placement.HELD_BACK)
    return columns | {"next_tick": tick, "deadline": window["deadline"], "reason": reason}


def tick(queue: "Queue", schedule: Job, machine: Capacity, now: float) -> None:
    store, request, due = queue.store, schedule.request, schedule.next_tick
    assert request.recurrence
    assert due
    latest = cron.latest_tick(request.recurrence.expression, due, now, request.zone())
    closes = _closes(schedule, latest)
    deadline = closes if closes > now else now + max(closes - latest, 0)
    if earlier := store.successes_of_schedule(schedule, _MOST_RUNS):
        estimate = estimates.from_history(request, earlier)
        schedule = store.change(schedule, None, estimate=estimate)
    merged = " Ticks that were missed are merged into it." * (latest > due)
    runs = [job for job in store.live() if job.schedule_id == schedule.id]
    waiting = [job for job in runs if job.state == State.WAITING]
    ahead = upcoming(queue, schedule, machine, now)
    if overdue := next((job for job in waiting if (job.deadline or now) <= now), None):
        job = store.change(
            overdue,
            "It had not run by the schedule's next tick, so it takes that tick's window.",
            request=replace(overdue.request, deadline=deadline),
            deadline=deadline,
            plan=None,
        )
        text = f"A tick was merged into job {job.id}, which had not run yet."
    else:
        job = _job_for(queue, schedule, deadline, due, now)
        store.add(job, f"Queued by schedule {schedule.id}.{merged}")
        text = f"A tick queued job {job.id}.{merged}"
    store.change(schedule, text, **ahead)


def _job_for(queue: "Queue", schedule: Job, deadline: float, due: float, now: float) -> Job:
    source = queue.folder(schedule)
    request = replace(
        schedule.request,
        recurrence=None,
        deadline=deadline,
        not_before=None,
        digests={},
        snapshot_folder=str(source.snapshot),
    )
    copied = ("name", "source", "fingerprint", "cpus", "gpus", "memory_gb", "estimate")
    job = Job(
        key=f"{schedule.key}-{int(due)}",  # after a crash, the same folder is used again
        kind=Kind.QUEUED,
        request=request,
        state=State.WAITING,
        submitted_at=now,
        queued_at=now,
        deadline=deadline,
        schedule_id=schedule.id,
        **{name: getattr(schedule, name) for name in copied},
    )
    folder = queue.folder(job)
    atomic.make_private_dir(folder.path)
    if source.launch_file.exists():  # without it the run fails, and says why
        atomic.write_text(folder.launch_file, source.launch_file.read_text())
    if placement.has_own_figures(schedule) and source.intensity_file.exists():
        shutil.copy(source.intensity_file, folder.intensity_file)
    return job
