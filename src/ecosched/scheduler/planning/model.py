"""What goes into the planner, and what comes out."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from ecosched.data.series import Series, Span
from ecosched.formats.hours import Hours
from ecosched.formats.units import DAY_S
from ecosched.scheduler.jobs.records import Hurry as Hurry

DEFAULT_SLACK_S = DAY_S
_RESTART_S, _MOST_RESTART_SHARE = 120.0, 0.05


def ahead(spans: Sequence[Span], now: float) -> list[Span]:
    return [(max(start, now), end) for start, end in spans if end > now]


class Needs(NamedTuple):
    """What a job takes, or what a machine has."""

    cpus: float = 0
    gpus: float = 0
    memory_gb: float = 0


UNLIMITED = Needs(math.inf, math.inf, math.inf)


class Reservation(NamedTuple):
    """What another user of this machine has, or has been promised."""

    user: str
    start: float
    end: float
    needs: Needs
    only_gpus: tuple[str, ...] = ()  # those that it has, or is confined to
    promised_at: float = 0.0  # 0 once it runs


class Capacity(NamedTuple):
    """What a back end has for jobs."""

    cpus: float = math.inf
    gpus: float = math.inf
    memory_gb: float = math.inf
    gpu_ids: tuple[str, ...] = ()  # where we hand them out
    hours: Hours | None = None
    has_own_queue: bool = False  # it takes a run ahead of its time, and finds room for it
    unreachable: bool = False
    others: tuple[Reservation, ...] = ()
    patience_s: float = math.inf  # with those, past a job's deadline
    spare: Needs = Needs()  # what our settings leave to them
    usual_wait_s: float = 0.0  # in its own queue

    @property
    def running(self) -> list[Reservation]:
        return [each for each in self.others if not each.promised_at]

    def beyond_spare(self, needs: Needs) -> Needs:
        return Needs(*(max(need - spare, 0) for need, spare in zip(needs, self.spare, strict=True)))

    @property
    def busy(self) -> Needs:
        """The part of this capacity that other users' runs have."""
        return self.beyond_spare(
            Needs(*map(sum, zip(*(r.needs for r in self.running), strict=True)))
        )


class Pausing(NamedTuple):
    """What it costs to pause a job."""

    idle_w: float = 0.0  # drawn while paused
    restart_s: float = 0.0  # work added by each pause
    keeps: Needs = Needs()  # held while paused


def usual_restart_s(duration_s: float) -> float:
    """What a job loses each time that it saves, exits and starts again, if nobody says."""
    return min(_RESTART_S, _MOST_RESTART_SHARE * duration_s)


class Stage(Enum):
    WAITING = auto()
    RUNNING = auto()
    PAUSED = auto()


@dataclass(slots=True)
class Ask:
    key: Hashable
    series: Series
    duration_s: float  # the likely work that is left
    deadline: float
    power_w: float = 1000.0
    longest_s: float = 0.0  # if more than `duration_s`, this is what must fit
    earliest: float = -math.inf
    needs: Needs = field(default_factory=Needs)
    after: tuple[Hashable, ...] = ()  # keys that are not among the asks count as finished
    min_saving_pct: float = 2.0
    pausing: Pausing | None = None  # None runs unbroken
    stage: Stage = Stage.WAITING
    hurry: Hurry = Hurry.NONE
    priority: int = 0
    at_least: bool = False  # it may take any time, so it starts early within the available hours
    only_gpus: frozenset[str] = frozenset()  # if it may not use them all


@dataclass(slots=True)
class Placement:
    segments: list[Span]  # when it runs, if it takes its likely time
    reserved: list[Span]  # the same, and on to its longest time
    reason: str = ""
    late: bool = False
    crowded: bool = False  # other jobs keep it from the time that it would choose alone
    warning: str | None = None
    co2_g: float = 0.0  # of the work that is left, pauses included
    ask: Ask | None = field(default=None, repr=False, compare=False)  # that it answers
    stands: bool = False  # the caller knows that nothing better has opened up since

    @property
    def start(self) -> float:
        return self.segments[0][0]
