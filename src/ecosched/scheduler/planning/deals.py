"""What a job would save on easier terms: a later deadline, pauses, or another site. Pure."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from ecosched.data.series import Span
from ecosched.data.slots import Origin
from ecosched.formats.units import DAY_S, HOUR_S
from ecosched.scheduler.planning.board import Board
from ecosched.scheduler.planning.model import Ask, Capacity, Needs, Pausing

_USUAL_SPANS_S = (DAY_S, 2 * DAY_S, 4 * DAY_S)
_CLEARLY_MORE_PCT = 3.0
_MOST_SHOWN = 3
# Of what a provider's forecast promises for its later days, this much comes true: see
# benchmarks/deals.py. Our own forecast already fades with distance.
PROVIDERS_DELIVER = 0.8


class Place(NamedTuple):
    """The jobs as they would be on one site. Their series reach the last of `spans_s`."""

    site: str
    asks: Sequence[Ask]
    run_now_g: float  # what savings count against
    costs_g: float = 0.0  # of the pilot and the transfer
    pausing: Sequence[Pausing] = ()  # for each ask, if they could be made pausable
    capacity: Capacity = Capacity()
    taken: Sequence[tuple[Needs, Sequence[Span]]] = ()  # by other jobs, which stay where they are
    is_new: bool = False  # the user has not offered it


class Deal(NamedTuple):
    place: Place
    span_s: float | None  # from now to a new deadline
    adds_pauses: bool
    deadline: float
    finish: float
    co2_g: float

    @property
    def saving_pct(self) -> float:
        return 100 * (1 - (self.co2_g + self.place.costs_g) / self.place.run_now_g)

    @property
    def changes(self) -> int:
        return bool(self.span_s) + self.adds_pauses + self.place.is_new

    def asks_no_more_than(self, other: "Deal") -> bool:
        is_open = not self.place.is_new or self.place is other.place
        return is_open and self.deadline <= other.deadline and self.adds_pauses <= other.adds_pauses


class Alternative(NamedTuple):
    """A deal as the user is told of it."""

    deadline: float
    pausable: bool
    site: str
    finish: float
    co2_g: float
    saving_pct: float
    flags: str  # to type
    is_new_site: bool
    on_averages: bool  # the sites' live figures are not on one basis


def spans_s(longest_s: float, wait_s: float = 0.0) -> list[float]:
    """From now to each deadline worth trying, in whole days or hours. `wait_s` is to its start."""
    own = [factor * longest_s for factor in (1.5, 2) if factor * longest_s > _USUAL_SPANS_S[-1]]
    unit_s = HOUR_S if wait_s else DAY_S
    return sorted(
        {round((wait_s + span_s) / unit_s) * unit_s for span_s in (*_USUAL_SPANS_S, *own)}
    )


def deals_at(place: Place, now: float) -> Iterator[Deal]:
    """Every combination that meets its deadline. The first changes nothing but the site."""
    current = max(ask.deadline for ask in place.asks)
    longest_s = max(max(ask.longest_s, ask.duration_s) for ask in place.asks)
    wait_s = max(0.0, *(ask.earliest - now for ask in place.asks))
    spans = [span_s for span_s in spans_s(longest_s, wait_s) if now + span_s > current + HOUR_S]
    # Past the end of a user's file nothing is known, so one deadline out there is enough.
    known = sum(now + span_s < place.asks[0].series.end for span_s in spans)
    for adds_pauses in (False, True)[: 1 + bool(place.pausing)]:
        asks = place.asks
        if adds_pauses:
            asks = [replace(ask, pausing=p) for ask, p in zip(asks, place.pausing, strict=True)]
        nearest_g = None
        for span_s in (None, *spans[: known + 1]):
            deadline = now + span_s if span_s else current
            if not (planned := _planned(place, asks, deadline, now)):
                continue
            co2_g, segments = planned
            if nearest_g is None:
                nearest_g = co2_g
            elif _rests_on_a_provider(asks[0], segments, now + DAY_S):
                co2_g = nearest_g - PROVIDERS_DELIVER * (nearest_g - co2_g)
            yield Deal(place, span_s, adds_pauses, deadline, max(segments)[1], co2_g)


def _planned(
    place: Place, asks: Sequence[Ask], deadline: float, now: float
) -> tuple[float, list[Span]] | None:
    asks, capacity = [replace(ask, deadline=deadline) for ask in asks], place.capacity
    board = Board(asks, now, Needs(*capacity[:3]), capacity.hours, {}, more_to_come=True)
    for needs, spans in place.taken:
        for start, end in spans:
            board.line.add(start, end, board.packing.claim(needs, frozenset()).amount)
    for task in board.tasks:
        spot = board.choose(task)
        if not (spot and task.ask.series.covers(spot.start, spot.segments[-1][1])):
            return None
        board.put(task, spot)
    co2_g = sum(task.co2_g(task.placed) for task in board.tasks)
    return co2_g, [span for task in board.tasks for span in task.placed.segments]


def _rests_on_a_provider(ask: Ask, segments: Sequence[Span], since: float) -> bool:
    later = (ask.series.between(start, end) for start, end in segments if end > since)
    return any(Origin.FORECAST in (part.origins or ()) for part in later)


def better_deals(places: Sequence[Place], planned_pct: float, now: float) -> list[Deal]:
    """The few that save clearly more than the plan, and than any deal that asks for less."""
    kept: list[Deal] = []
    every = (deal for place in places for deal in deals_at(place, now) if deal.changes)
    for deal in sorted(every, key=lambda deal: (deal.changes, deal.deadline, -deal.saving_pct)):
        easier = (other.saving_pct for other in kept if other.asks_no_more_than(deal))
        if deal.saving_pct >= max(planned_pct, 0, *easier) + _CLEARLY_MORE_PCT:
            kept.append(deal)

    def worth(deal: Deal) -> tuple[bool, bool, int, float]:
        """The best of all; then the best of each kind of change; then the simplest."""
        kind = (deal.adds_pauses, bool(deal.span_s), deal.place.is_new)
        rivals = [d for d in kept if (d.adds_pauses, bool(d.span_s), d.place.is_new) == kind]
        beaten = [any(d.saving_pct > deal.saving_pct for d in group) for group in (kept, rivals)]
        return beaten[0], beaten[1], deal.changes, -deal.saving_pct

    return sorted(sorted(kept, key=worth)[:_MOST_SHOWN], key=lambda deal: deal.saving_pct)
