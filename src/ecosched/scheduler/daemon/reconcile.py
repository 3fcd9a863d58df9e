"""What to do next, given the queue and what its runs are doing. Pure."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto

from ecosched.formats.units import DAY_S
from ecosched.scheduler.jobs import dependencies
from ecosched.scheduler.jobs.job import Job, Kind, State
from ecosched.scheduler.jobs.records import LOCAL, Capacity, Share
from ecosched.tracker.progress.pilot import LIMIT_S

_MEMORY_ROUNDING_GB = 0.01


class Seen(Enum):
    SUPERVISED = auto()
    PAUSING = auto()  # supervised too, as is the next
    FROZEN = auto()
    UNSUPERVISED = auto()
    OVER = auto()  # it has a result, or its folder is gone


class Verb(Enum):
    SUPERVISE = auto()
    STOP = auto()
    REPLAN = auto()
    LAUNCH = auto()
    CHECKPOINT = auto()
    FREEZE = auto()
    MARK_PAUSED = auto()
    THAW = auto()


@dataclass(frozen=True)
class Action:
    verb: Verb
    job: Job
    slot: Share | None = None


class _Free:
    def __init__(self, machine: Capacity, held: Sequence[Share], jobs: Sequence[Job]) -> None:
        self._machine = machine
        self.cpus, self._memory_gb, self._gpus = machine.cpus, machine.memory_gb, machine.gpus
        for slot in held:
            self.take(slot)
        # A job that can use any GPU leaves alone those that others are confined to.
        lists = (job.request.visible_gpus for job in jobs if job.gpus and not job.slot)
        self._wanted = Counter(uuid for uuids in lists for uuid in uuids)

    def gpus_for(self, job: Job) -> list[str]:
        return [uuid for uuid in job.request.visible_gpus if uuid in self._gpus]

    def _share(self, job: Job, cpus: int, gpus: int) -> Share:
        free = self.gpus_for(job)
        chosen = sorted(free, key=self._wanted.__getitem__)[:gpus]
        # Capacity may have shrunk since submission; such a job gets the whole machine.
        memory_gb = min(job.memory_gb, self._machine.memory_gb)
        return Share(min(cpus, self._machine.cpus), sorted(chosen, key=free.index), memory_gb)

    def fit(self, job: Job, cpus: int, gpus: int) -> Share | None:
        if job.slot:  # frozen, so it has all but its CPUs
            slot = Share(min(cpus, self._machine.cpus), [])
            return slot if slot.cpus <= self.cpus else None
        slot = self._share(job, cpus, gpus)
        has_memory = slot.memory_gb <= max(self._memory_gb, 0) + _MEMORY_ROUNDING_GB
        return slot if slot.cpus <= self.cpus and len(slot.gpus) == gpus and has_memory else None

    def take(self, slot: Share) -> None:
        self.cpus -= slot.cpus
        self._memory_gb -= slot.memory_gb
        self._gpus = [uuid for uuid in self._gpus if uuid not in slot.gpus]

    def hold_for(self, job: Job) -> None:
        self.take(Share(job.cpus, []) if job.slot else self._share(job, job.cpus, job.gpus))


def due_at(job: Job, now: float) -> float | None:
    """When the stretch of running began, or begins, that the job is in or comes to next."""
    if job.held:
        return None
    if job.state == State.WAITING:
        # Should planning itself fail, the job must still run.
        last_chance = job.deadline - job.longest_s if job.deadline else job.queued_at + DAY_S
        return job.planned_start or max(last_chance, job.request.not_before or 0)
    if not job.plan:
        return now
    spans = job.plan.reserved
    return next((start for start, end in spans if end > now), spans[-1][0])


def _rests(job: Job, now: float) -> bool:
    due = due_at(job, now)
    return due is None or (due > now and job.request.pausable)


def _tend(job: Job, seen: Seen, now: float) -> Iterator[Verb]:
    """Bring a run into line with its row and its plan."""
    if job.cancel_requested:
        yield Verb.STOP
    elif job.state != State.PILOTING:
        rests = _rests(job, now)
        if job.checkpointing or (rests and job.request.checkpoint):
            yield Verb.CHECKPOINT
        elif rests and seen == Seen.SUPERVISED:
            yield Verb.FREEZE
        elif job.state == State.RUNNING and rests and seen == Seen.FROZEN:
            yield Verb.MARK_PAUSED
        elif job.state == State.RUNNING and not rests and seen in (Seen.PAUSING, Seen.FROZEN):
            yield Verb.THAW
    if seen == Seen.UNSUPERVISED:
        yield Verb.SUPERVISE


def reconcile(
    jobs: Sequence[Job],
    runs: Mapping[str, Seen],
    machine: Capacity,
    now: float,
    may_replan: bool = True,
) -> list[Action]:
    """`runs` has an entry, by job key, for each job that holds a slot."""
    active = [job for job in jobs if job.slot and runs[job.key] != Seen.OVER]
    actions = [Action(verb, job) for job in active for verb in _tend(job, runs[job.key], now)]
    free = _Free(machine, [job.slot for job in jobs if job.slot], jobs)
    awaited = dependencies.awaited(jobs)
    ready = [
        job
        for job in jobs
        if job.site == LOCAL
        and job.key not in awaited
        and not job.cancel_requested
        and runs.get(job.key) != Seen.OVER
    ]
    frozen = [job.slot for job in jobs if job.slot and job.state == State.PAUSED]
    actions += _starts(ready, free, _Free(machine, frozen, ()), now, may_replan)

    pilots = [job for job in ready if job.state == State.PILOTING and not job.slot]
    if pilots:
        limits_s = (job.request.pilot.limit_s if job.request.pilot else None for job in pilots)
        until = now + max(limit_s or LIMIT_S for limit_s in limits_s)
        for job in _cannot_wait(ready, now, until):
            free.hold_for(job)
    for job in pilots:
        # What the job needs is not known yet, so its pilot takes all that is free.
        request = job.request
        some_gpus = max(len(free.gpus_for(job)), bool(request.visible_gpus))
        gpus = some_gpus if request.gpus is None else request.gpus
        if slot := free.fit(job, request.cpus or max(free.cpus, 1), gpus):
            actions.append(Action(Verb.LAUNCH, job, slot))
            free.take(slot)
    return actions


def _line(ready: Sequence[Job], now: float) -> list[tuple[float, Job]]:
    """The jobs that are to start or resume, with when, soonest first."""
    line = [
        (due, job)
        for job in ready
        if job.state == State.PAUSED or (job.state == State.WAITING and job.kind == Kind.QUEUED)
        if (due := due_at(job, now)) is not None
    ]
    return sorted(line, key=lambda entry: entry[0])


def _starts(
    ready: Sequence[Job], free: _Free, eventually: _Free, now: float, may_replan: bool
) -> Iterator[Action]:
    """`eventually` is what will be free once the running jobs have ended."""
    someone_is_blocked = False
    due_now = [(due, job) for due, job in _line(ready, now) if due <= now]
    # Frozen jobs go first, since the others may be waiting for what they hold.
    for due, job in sorted(due_now, key=lambda entry: not entry[1].slot):
        if job.kind == Kind.FOREGROUND and job.slot:
            yield Action(Verb.THAW, job, replace(job.slot, cpus=job.cpus))
        elif slot := free.fit(job, job.cpus, job.gpus):
            free.take(slot)
            if may_replan and job.plan and now - due > job.leeway_s:
                yield Action(Verb.REPLAN, job)
            elif job.slot:
                yield Action(Verb.THAW, job, replace(job.slot, cpus=slot.cpus))
            else:
                yield Action(Verb.LAUNCH, job, slot)
        elif not someone_is_blocked and eventually.fit(job, job.cpus, job.gpus):
            # The first in line keeps its share, or a stream of small jobs would starve it.
            free.hold_for(job)
            someone_is_blocked = True


def _cannot_wait(ready: Sequence[Job], now: float, until: float) -> Iterator[Job]:
    """Jobs that a pilot would make late, or that would then make those behind them late."""
    latest = following = math.inf  # the next job's last possible start, and its planned one
    for due, job in reversed(_line(ready, now)):
        end = job.plan.reserved[-1][1] if job.plan else due + job.longest_s
        spare_s = job.deadline - end if job.deadline and job.deadline >= end else math.inf
        spare_s = min(spare_s, latest - min(end, following))
        latest, following = due + spare_s, due
        if now < due and latest < until:
            yield job
