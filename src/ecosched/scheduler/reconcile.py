"""What to do next, given the queue and what its runs are doing. Pure."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto

from ecosched.scheduler.jobs import Job, Kind, State
from ecosched.scheduler.planner import Machine
from ecosched.scheduler.records import Slot
from ecosched.tracker.pilot import LIMIT_S

MISSED_AFTER_S = 600.0


class Seen(Enum):
    SUPERVISED = auto()
    UNSUPERVISED = auto()
    OVER = auto()  # it has a result, or its folder is gone


class Verb(Enum):
    SETTLE = auto()
    SUPERVISE = auto()
    STOP = auto()
    REPLAN = auto()
    LAUNCH = auto()


@dataclass(frozen=True)
class Action:
    verb: Verb
    job: Job
    slot: Slot | None = None


class _Free:
    def __init__(self, machine: Machine, jobs: Sequence[Job]) -> None:
        held = [job.slot for job in jobs if job.slot]
        self._all_cpus = machine.cpus
        self.cpus = machine.cpus - sum(slot.cpus for slot in held)
        self.gpus = [g for g in machine.gpus if not any(g in slot.gpus for slot in held)]

    def gpus_for(self, job: Job) -> list[str]:
        return [uuid for uuid in job.request.visible_gpus if uuid in self.gpus]

    def fit(self, job: Job, cpus: int, gpus: int) -> Slot | None:
        # Capacity may have shrunk since submission; such a job gets the whole machine.
        slot = Slot(min(cpus, self._all_cpus), self.gpus_for(job)[:gpus])
        return slot if slot.cpus <= self.cpus and len(slot.gpus) == gpus else None

    def take(self, slot: Slot) -> None:
        self.cpus -= slot.cpus
        self.gpus = [uuid for uuid in self.gpus if uuid not in slot.gpus]

    def hold_for(self, job: Job) -> None:
        self.take(Slot(job.cpus, self.gpus_for(job)[: job.gpus]))


def reconcile(
    jobs: Sequence[Job], runs: Mapping[str, Seen], machine: Machine, now: float
) -> list[Action]:
    """`runs` has an entry, by job key, for each job that holds a slot."""
    actions = []
    for job in (job for job in jobs if job.slot):
        if runs[job.key] == Seen.OVER:
            actions.append(Action(Verb.SETTLE, job))
            continue
        if job.cancel_requested:
            actions.append(Action(Verb.STOP, job))
        if runs[job.key] == Seen.UNSUPERVISED:
            actions.append(Action(Verb.SUPERVISE, job))

    free = _Free(machine, jobs)
    waiting = [job for job in jobs if job.state == State.WAITING and job.kind == Kind.QUEUED]
    someone_is_blocked = False
    for job in sorted(waiting, key=lambda job: job.planned_start or 0):
        late_s = now - (job.planned_start or now)
        if late_s < 0:
            # A pilot may run for minutes, which a job near its deadline cannot spare.
            if job.deadline and job.deadline - job.longest_s < now + LIMIT_S:
                free.hold_for(job)
        elif not (slot := free.fit(job, job.cpus, job.gpus)):
            # The first in line keeps its share, or a stream of small jobs would starve it.
            if not someone_is_blocked and set(job.request.visible_gpus) <= set(machine.gpus):
                free.hold_for(job)
                someone_is_blocked = True
        elif late_s > MISSED_AFTER_S and job.estimate and not job.request.now:
            actions.append(Action(Verb.REPLAN, job))
            free.take(slot)
        else:
            actions.append(Action(Verb.LAUNCH, job, slot))
            free.take(slot)

    for job in (job for job in jobs if job.state == State.PILOTING and not job.slot):
        # What the job needs is not known yet, so its pilot takes all that is free.
        request = job.request
        some_gpus = max(len(free.gpus_for(job)), bool(request.visible_gpus))
        gpus = some_gpus if request.gpus is None else request.gpus
        if slot := free.fit(job, request.cpus or max(free.cpus, 1), gpus):
            actions.append(Action(Verb.LAUNCH, job, slot))
            free.take(slot)
    return actions
