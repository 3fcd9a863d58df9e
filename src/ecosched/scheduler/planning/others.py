"""Other users' reservations, as jobs that the planner cannot move. Pure.

Every member works out the same winner of a clash, so one of them moves and the other stays.
"""

import math
from collections.abc import Hashable, Iterator, Mapping, Sequence

from ecosched.data.series import Series
from ecosched.scheduler.jobs.job import Job, State
from ecosched.scheduler.jobs.records import Hurry
from ecosched.scheduler.planning.model import Ask, Capacity, Needs, Placement, Reservation
from ecosched.scheduler.planning.planner import plan_queue
from ecosched.scheduler.planning.timeline import Packing, Timeline


def reservations_of(job: Job, all_gpus: float) -> Iterator[Reservation]:
    """A frozen job keeps its place through its pauses."""
    if not job.plan:
        return
    spans, needs = job.plan.reserved, Needs(job.cpus, job.gpus, job.memory_gb)
    spans = spans if job.spec.checkpoint_signal else [(spans[0][0], spans[-1][1])]
    only = job.usable_gpus if job.gpus and len(job.usable_gpus) < all_gpus else ()
    for start, end in spans:
        yield Reservation("", start, end, needs, only, job.plan.promised_at or job.queued_at)


def _fixed(key: Hashable, each: Reservation, now: float, capacity: Capacity) -> Ask:
    start = max(each.start, now)
    only = frozenset(each.only_gpus if len(each.only_gpus) < capacity.gpus else ())
    flat, length_s = Series([start, each.end], [1.0]), each.end - start
    return Ask(
        key,
        flat,
        length_s,
        each.end,
        0.0,
        earliest=start,
        needs=capacity.beyond_spare(each.needs) if each.user else each.needs,
        hurry=Hurry.FIRST,
        only_gpus=only,
    )


def _winners(jobs: Sequence[Job], now: float, capacity: Capacity) -> Iterator[Reservation]:
    """Theirs, without those that clash with an earlier promise to one of these jobs."""
    waiting = (job for job in jobs if job.state == State.WAITING)
    ours = [each for job in waiting for each in reservations_of(job, capacity.gpus)]
    last_end = max(each.end for each in capacity.others)
    ahead = (r for r in (*capacity.others, *ours) if now < r.end and r.start < last_end)
    ordered = sorted(ahead, key=lambda each: (each.promised_at, each.start))
    asks = [_fixed(n, each, now, capacity) for n, each in enumerate(ordered)]
    packing = Packing(asks, Needs(*capacity[:3]))
    line, kept = Timeline(packing.empty, now, None), list[Reservation]()
    for each, ask in zip(ordered, asks, strict=True):
        claim = packing.claim(ask.needs, ask.only_gpus)
        if fits := line.fits(ask.earliest, each.end, claim):
            line.add(ask.earliest, each.end, claim.amount)
            kept += [] if each.user else [each]
        if each.user and (fits or not any(r.start < each.end and each.start < r.end for r in kept)):
            yield each


def taken(
    jobs: Sequence[Job],
    asks: Sequence[Ask],
    previous: Mapping[Hashable, Placement],
    now: float,
    capacity: Capacity,
) -> list[Ask]:
    """To be planned ahead of `asks`, which are those of `jobs`."""
    if not capacity.others:
        return []
    waiting = [job for job in jobs if job.state == State.WAITING]
    heeding = [job for job in waiting if job.heeds_others(now, capacity.patience_s)]
    until = min((job.deadline or now for job in heeding), default=math.inf) + capacity.patience_s
    theirs = [r._replace(end=min(r.end, until)) for r in _winners(jobs, now, capacity)]
    if len(heeding) < len(waiting):
        alone = plan_queue(asks, now, Needs(*capacity[:3]), capacity.hours, previous)
        for job in (job for job in waiting if not job.heeds_others(now, capacity.patience_s)):
            start, end = alone[job.key].start, alone[job.key].reserved[-1][1]
            theirs = [each for each in theirs if each.end <= start or end <= each.start]
    ahead = (each for each in theirs if max(each.start, now) < each.end)
    return [_fixed(("other", n), each, now, capacity) for n, each in enumerate(ahead)]
