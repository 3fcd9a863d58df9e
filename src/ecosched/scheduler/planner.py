"""Choosing a job's start. Pure: the moment, the grid and the other jobs are passed in."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from ecosched import units
from ecosched.data.series import Series
from ecosched.scheduler.window import Span, cleanest_start

DEFAULT_SLACK_S = units.DAY_S
LAUNCH_S = 1.0  # kept free before a deadline, for starting the job
_NEAR_EQUAL = 0.005


@dataclass(frozen=True)
class Machine:
    cpus: int
    gpus: list[str]


@dataclass(frozen=True)
class Booking:
    start: float
    end: float
    cpus: int
    gpus: int


@dataclass(frozen=True)
class Ask:
    duration_s: float
    longest_s: float
    earliest: float
    deadline: float
    cpus: int = 1
    gpus: int = 0
    min_saving_pct: float = 2.0


@dataclass(frozen=True)
class Plan:
    start: float
    reason: str
    crowded: bool = False
    warning: str | None = None


def free_starts(ask: Ask, machine: Machine, bookings: Sequence[Booking]) -> list[Span]:
    """Every span of starts at which the job fits beside the others. The last has no end."""
    changes: dict[float, list[int]] = defaultdict(lambda: [0, 0])
    for booking in bookings:
        for moment, sign in ((booking.start, 1), (booking.end, -1)):
            changes[moment][0] += sign * booking.cpus
            changes[moment][1] += sign * booking.gpus
    spare_cpus, spare_gpus = max(machine.cpus - ask.cpus, 0), max(len(machine.gpus) - ask.gpus, 0)
    spans, free_from, full, cpus, gpus = [], ask.earliest, False, 0, 0
    for moment, (more_cpus, more_gpus) in sorted(changes.items()):
        cpus, gpus, was_full = cpus + more_cpus, gpus + more_gpus, full
        full = cpus > spare_cpus or (gpus > spare_gpus and ask.gpus > 0)
        if full and not was_full and moment - ask.longest_s >= free_from:
            spans.append((free_from, moment - ask.longest_s))
        if was_full and not full:
            free_from = max(moment, ask.earliest)
    return [*spans, (free_from, math.inf)]


def _cautious(series: Series, start: float, end: float) -> Series:
    """Time that the figures do not cover is never taken to be cleaner than their mean."""
    edges, values = list(series.edges), list(series.g_per_kwh)
    mean = series.mean(series.start, series.end)
    if start < series.start:
        edges, values = [start, *edges], [max(values[0], mean), *values]
    if end > series.end:
        edges, values = [*edges, end], [*values, max(values[-1], mean)]
    return Series(edges, values)


def plan(ask: Ask, series: Series, machine: Machine, bookings: Sequence[Booking]) -> Plan:
    latest = ask.deadline - ask.longest_s - LAUNCH_S
    if latest < ask.earliest:
        return Plan(
            ask.earliest,
            "The deadline leaves no room to wait.",
            warning=f"The deadline is too near: the job may take {units.duration(ask.longest_s)}, "
            "so it starts as soon as it can and may finish late.",
        )
    free = free_starts(ask, machine, bookings)
    allowed = [(first, min(last, latest)) for first, last in free if first <= latest]
    if not allowed:
        return Plan(
            free[0][0],
            "It takes the first free slot.",
            crowded=True,
            warning="Other jobs fill the machine until too near the deadline, so this one may "
            "finish late.",
        )
    series = _cautious(series, ask.earliest, ask.deadline)
    start, reason = _choose(ask, series, allowed)
    alone = [(ask.earliest, latest)]
    crowded = allowed != alone and start != _choose(ask, series, alone)[0]
    return Plan(start, reason + " Other jobs hold the slot it would prefer." * crowded, crowded)


def _choose(ask: Ask, series: Series, allowed: list[Span]) -> tuple[float, str]:
    soonest = allowed[0][0]
    if len(set(series.g_per_kwh)) == 1:
        return (
            soonest,
            "The intensity is flat until the deadline, so waiting gains nothing.",
        )
    soonest_mean = series.mean(soonest, soonest + ask.duration_s)
    saving_pct = 0.0
    # An earlier, near-equal window is better, unless only the very cleanest clears the threshold.
    for tolerance in (_NEAR_EQUAL, 0.0) if ask.min_saving_pct else (0.0,):
        start = cleanest_start(series, ask.duration_s, allowed, tolerance)
        if start == soonest:
            continue
        mean = series.mean(start, start + ask.duration_s)
        saving_pct = 100 * (1 - mean / soonest_mean)
        if saving_pct >= ask.min_saving_pct:
            return start, (
                f"The cleanest window before the deadline: {units.number(mean)} g/kWh, against "
                f"{units.number(soonest_mean)} at the earliest start."
            )
    if saving_pct:
        return soonest, (
            f"Waiting would save only {saving_pct:.2g}%, under the {ask.min_saving_pct:g}% "
            "that --min-saving asks for."
        )
    return soonest, "No later window before the deadline is cleaner."
