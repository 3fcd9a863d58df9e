"""One job while it is being planned, and where it would go on a given timeline."""

from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from typing import Any, NamedTuple, TypeVar, cast

from ecosched.data.series import Span
from ecosched.formats.hours import Hours
from ecosched.formats.numbers import ROUNDING
from ecosched.formats.units import HOUR_S, JOULES_PER_KWH
from ecosched.scheduler.planning import pausing
from ecosched.scheduler.planning.curve import Curve, Windows, latest_start
from ecosched.scheduler.planning.model import Ask, Hurry, Placement, Stage
from ecosched.scheduler.planning.timeline import CLOSED, Claim, Packing, Timeline

_NEAR_EQUAL = 0.005
_EACH_PAUSE_SAVES = 0.001  # of the job's CO2
# A share of a month's CO2 outweighs a whole evening's peak, so margins count only this much work.
_MARGINS_COUNT_S = 8 * HOUR_S
_NO_CLAIM = Claim(0, 0)
_Value = TypeVar("_Value")


class Spot(NamedTuple):
    segments: list[Span]
    reserved: list[Span]
    start: float
    end: float  # of what is reserved


def spot_of(segments: list[Span], reserved: list[Span]) -> Spot:
    return Spot(segments, reserved, segments[0][0], reserved[-1][1])


class Task:
    def __init__(
        self,
        ask: Ask,
        arrival: int,
        now: float,
        packing: Packing,
        hours: Hours | None,
        previous: Placement | None,
        known: dict[Hashable, Any],
    ) -> None:
        self._known = known  # by all tasks, so that a sweep's points do the same work once
        self.ask, self.arrival, self.now, self.previous = ask, arrival, now, previous
        self.duration_s = max(ask.duration_s, pausing.CRUMB_S)
        self.longest_s = max(ask.longest_s, self.duration_s)
        self.started = ask.stage is not Stage.WAITING
        self.hurried = ask.hurry is not Hurry.NONE or ask.at_least
        self.pausing = ask.pausing if ask.hurry is Hurry.NONE else None
        self.fixed = ask.stage is Stage.RUNNING and not self.pausing
        self.movable = not self.fixed and ask.hurry is not Hurry.FIRST
        self.earliest = now if ask.stage is Stage.RUNNING else max(now, ask.earliest)
        self.target = ask.deadline  # or sooner, to leave its dependants their time
        # No move may end it after this: its deadline or, if it is late, its end as planned.
        self.limit = ask.deadline
        if previous and previous.late:
            self.limit = max(ask.deadline, previous.reserved[-1][1])
        self.claim = packing.claim(ask.needs, ask.only_gpus)
        self.keeps = packing.claim(ask.pausing.keeps, ask.only_gpus) if ask.pausing else _NO_CLAIM
        # A job that no available stretch can hold must at least start in one.
        self.starts_in: Hours | None = None
        if hours and ask.hurry is Hurry.NONE:
            if self.pausing or self.longest_s <= hours.longest_s:
                self.claim = Claim(self.claim.amount, self.claim.mask | CLOSED)
            else:
                self.starts_in = hours
        self.before: list[Task] = []
        self.behind: list[Task] = []
        self.spot: Spot | None = None
        self.former: Spot | None = None  # the previous plan's, for the work that is left
        self.ideal: Spot | None = None  # if it were alone
        self.settled = False  # as good as alone, in a plan that still applies

    @property
    def placed(self) -> Spot:
        assert self.spot
        return self.spot

    def margin(self, share: float) -> float:
        """The share of its CO2 below which a difference is not worth acting on."""
        if not self.ask.min_saving_pct:
            return ROUNDING
        return share * min(_MARGINS_COUNT_S / self.duration_s, 1) if self.pausing else share

    @cached_property
    def curve(self) -> Curve:
        end = max(self.ask.deadline, self.earliest + self.longest_s)
        series, start = self.ask.series, self.now if self.started else self.earliest
        return self.once((id(series), start, end), lambda: Curve(series, start, end))

    @cached_property
    def windows(self) -> Windows:
        terms = self.curve, self.duration_s, self.earliest, self.target - self.longest_s
        return self.once(terms, lambda: Windows(*terms))

    def once(self, key: Hashable, work_out: Callable[[], _Value]) -> _Value:
        if key not in self._known:
            self._known[key] = work_out()
        return cast(_Value, self._known[key])

    @cached_property
    def likeness(self) -> Hashable:
        """Equal for tasks that could trade places, and nothing would change."""
        ask = self.ask
        if self.started or self.before or self.behind:
            return self
        lengths = self.duration_s, self.longest_s, self.earliest, ask.deadline
        wishes = ask.min_saving_pct, ask.pausing, ask.hurry, ask.at_least, ask.priority
        return id(ask.series), lengths, ask.power_w, self.claim, self.keeps, wishes

    @cached_property
    def _terms(self) -> pausing.Terms:
        costs, power_w = self.ask.pausing, self.ask.power_w
        if not costs:
            return pausing.Terms(0.0, None, 0.0)
        margin_s = self.margin(_EACH_PAUSE_SAVES) * self.duration_s * bool(self.ask.min_saving_pct)
        mean = self.curve.mean(self.earliest, self.duration_s)
        idle_share = min(costs.idle_w / power_w, 1.0) if power_w else 0.0
        since = self.now if self.started else None
        return pausing.Terms(idle_share, since, (costs.restart_s + margin_s) * mean)

    def area(self, spot: Spot) -> float:
        if not self.ask.pausing:
            return self.curve.area(*spot.segments[0])
        return pausing.area(self.curve, spot.segments, self._terms)

    def co2_g(self, spot: Spot) -> float:
        return self.area(spot) * self.ask.power_w / JOULES_PER_KWH

    def unbroken(self, start: float) -> Spot:
        lost_s = self._restarts_s([(start, start)])
        end = start + (self.longest_s + lost_s)
        return Spot([(start, start + (self.duration_s + lost_s))], [(start, end)], start, end)

    def _restarts_s(self, segments: Sequence[Span]) -> float:
        if not self.pausing:
            return 0.0
        stops_now = self.ask.stage is Stage.RUNNING and segments[0][0] > self.now
        return self.pausing.restart_s * (len(segments) - 1 + stops_now)

    def along(self, spans: Sequence[Span]) -> Spot | None:
        """The job run through the spans from their start, if they are long enough."""
        if not self.pausing:
            return self.unbroken(spans[0][0])
        lost_s = 0.0
        while segments := pausing.take(spans, self.duration_s + lost_s):
            if self._restarts_s(segments) > lost_s:
                lost_s = self._restarts_s(segments)
            elif reserved := pausing.take(spans, self.longest_s + lost_s):
                return spot_of(segments, reserved)
            else:
                break
        return None

    def fits(self, line: Timeline, spot: Spot) -> bool:
        if self.starts_in and not self.starts_in.is_open(spot.start):
            return False
        if self.keeps.mask and not line.fits(self._held_from(spot), spot.end, self.keeps):
            return False
        return all(line.fits(start, end, self.claim) for start, end in spot.reserved)

    def _held_from(self, spot: Spot) -> float:
        return self.now if self.started else spot.start

    def book(self, line: Timeline, spot: Spot, sign: int) -> None:
        for start, end in spot.reserved:
            line.add(start, end, sign * (self.claim.amount - self.keeps.amount))
        if self.keeps.amount:
            line.add(self._held_from(spot), spot.end, sign * self.keeps.amount)

    def _stretches(self, line: Timeline, first: float, last: float) -> list[Span]:
        """Where it can keep what it holds through its pauses."""
        if not self.started:
            return line.free(first, last, self.keeps, self.longest_s)
        held = line.free(self.now, last, self.keeps)
        return [(first, held[0][1])] if held and held[0][0] == self.now else []

    def _starts(self, line: Timeline, first: float, last: float) -> list[Span]:
        """The ranges of starts from which it can run unbroken."""
        length_s = self.longest_s + (self.pausing.restart_s if self.pausing else 0.0)
        free = line.free(first, last, self.claim, length_s)
        ranges = [(start, max(start, latest_start(end, length_s))) for start, end in free]
        if self.starts_in:
            opened = self.starts_in.open_spans
            return [span for start, end in ranges for span in opened(start, end + 1e-3)]
        return ranges

    def soonest(self, line: Timeline, first: float, last: float) -> Spot | None:
        if self.pausing or (self.started and self.keeps.mask):
            for start, end in self._stretches(line, first, last):
                free = line.free(start, end, self.claim, 0.0 if self.pausing else self.longest_s)
                if free and (spot := self.along(free)):
                    return spot
            return None
        ranges = self._starts(line, first, last)
        return self.unbroken(ranges[0][0]) if ranges else None

    def cleanest(self, line: Timeline, first: float, last: float) -> Spot | None:
        """The best place within the bounds, if it saves enough over the soonest."""
        if self.hurried or self.curve.flat:
            return self.soonest(line, first, last)
        if self.pausing:
            return self._cleanest_with_pauses(line, first, last)
        ranges = self._starts(line, first, last)
        if not ranges:
            return None
        share = self.ask.min_saving_pct / 100
        if not share:
            return self.unbroken(self.windows.cleanest(ranges)[0])
        enough = self.curve.mean(ranges[0][0], self.duration_s) * (1 - share)
        # An earlier, near-equal window is better, unless only the very cleanest saves enough.
        for tolerance in (_NEAR_EQUAL, 0.0):
            start, mean = self.windows.cleanest(ranges, tolerance)
            if mean <= enough:
                return self.unbroken(start)
        return self.unbroken(ranges[0][0])

    def _cleanest_with_pauses(self, line: Timeline, first: float, last: float) -> Spot | None:
        soonest = self.soonest(line, first, last)
        if not soonest:
            return None
        options, margin = [soonest], self.margin(_NEAR_EQUAL)
        if self._terms.pause_area and (ranges := self._starts(line, first, last)):
            whole = self.unbroken(self.windows.cleanest(ranges)[0])
            options += [whole] if self.fits(line, whole) else []
        areas = [self.area(spot) for spot in options]
        # Most jobs fit whole in the cleanest slot, or so nearly that no pause could pay.
        with_a_pause_s = self.duration_s + self._restarts_s([(self.now, self.now)] * 2)
        if min(areas) > min(self.curve.values) * with_a_pause_s * (1 + ROUNDING):
            for start, end in self._stretches(line, first, last):
                if spot := self._in_pieces(line.free(start, end, self.claim)):
                    options.append(spot)
                    areas.append(self.area(spot))
        enough = min(min(areas) * (1 + margin), areas[0] * (1 - self._least_saving()))
        return next((s for s, area in zip(options, areas, strict=True) if area <= enough), soonest)

    def _least_saving(self) -> float:
        """Once pausing has been found worth it, the rest of the job need not prove that again."""
        share = self.ask.min_saving_pct / 100
        rests = self.ask.stage is Stage.PAUSED or (self.previous and self.previous.segments[1:])
        return self.margin(share) if rests and share < 1 else share

    def _in_pieces(self, free: list[Span]) -> Spot | None:
        usable = pausing.without_last(free, self.longest_s - self.duration_s)
        lost_s = 0.0
        while pausing.take(usable, self.duration_s + lost_s):
            segments = pausing.cleanest(self.curve, usable, self.duration_s + lost_s, self._terms)
            if self._restarts_s(segments) > lost_s:
                lost_s = self._restarts_s(segments)
                continue
            done = segments[-1][1]
            onward = [(max(start, done), end) for start, end in free if end > done]
            return self.along(pausing.joined([*segments, *onward]))
        return None
