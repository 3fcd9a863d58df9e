"""The cleanest slots for a job that can rest between them."""

import heapq
import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import accumulate, starmap
from operator import itemgetter
from typing import NamedTuple

from ecosched.data.series import Span
from ecosched.formats.numbers import ROUNDING
from ecosched.scheduler.planning.curve import Curve

CRUMB_S = 1e-5  # less is rounding, not work
_MOST_SLOTS_WALKED, _FEWEST_FIRST_SLOTS = 10_000, 6

_Piece = tuple[float, float, float]  # start, end, g/kWh


class Terms(NamedTuple):
    idle_share: float  # of the running power
    idle_since: float | None  # for a job that has started
    pause_area: float  # what each pause must save


def take(spans: Sequence[Span], work_s: float) -> list[Span] | None:
    """The first `work_s` of the spans, if they hold that much."""
    taken: list[Span] = []
    for start, end in spans:
        if start + work_s <= end + CRUMB_S:
            return [*taken, (start, min(start + work_s, end))]
        taken.append((start, end))
        work_s -= end - start
    return None


def without_last(spans: Sequence[Span], spare_s: float) -> list[Span]:
    kept = list(spans)
    while kept and spare_s > 0:
        start, end = kept.pop()
        if end - start > spare_s:
            kept.append((start, end - spare_s))
        spare_s -= end - start
    return kept


def joined(spans: Sequence[Span]) -> list[Span]:
    """Of spans in order."""
    whole: list[Span] = []
    since, until = spans[0]
    for start, end in spans:
        if start > until + CRUMB_S:
            whole.append((since, until))
            since = start
        until = end
    return [*whole, (since, until)]


def area(curve: Curve, segments: Sequence[Span], terms: Terms) -> float:
    """Of the running, and of the rests at their share of the power."""
    running = sum(starmap(curve.area, segments))
    if not terms.idle_share:
        return running
    since = segments[0][0] if terms.idle_since is None else terms.idle_since
    return running + terms.idle_share * (curve.area(since, segments[-1][1]) - running)


def cleanest(curve: Curve, spans: Sequence[Span], work_s: float, terms: Terms) -> list[Span]:
    """The spans must hold the work. Exact, unless each pause has a price or the slots are many."""
    pieces = curve.pieces(spans)
    if terms.idle_share:
        envelope = _best_envelope(curve, pieces, work_s, terms)
        clipped = ((max(a, envelope[0]), min(b, envelope[1]), g) for a, b, g in pieces)
        pieces = [piece for piece in clipped if piece[0] < piece[1]] or pieces
    segments = _fill(pieces, work_s)
    return _without_poor_pauses(curve, segments, spans, terms) if terms.pause_area else segments


def _fill(pieces: list[_Piece], work_s: float) -> list[Span]:
    chosen: dict[float, float] = {}  # start to end
    for start, end, _ in sorted(pieces, key=itemgetter(2)):
        if end - start > work_s + CRUMB_S:
            # Part of a slot: put it against a neighbour, which saves a pause.
            joins_next = end in chosen and start not in chosen.values()
            start, end = (end - work_s, end) if joins_next else (start, start + work_s)
        chosen[start] = end
        work_s -= end - start
        if work_s <= CRUMB_S:
            break
    return joined([(start, chosen[start]) for start in sorted(chosen)])


def _best_envelope(curve: Curve, pieces: list[_Piece], work_s: float, terms: Terms) -> Span:
    """From the first start to the last end. At best, one of the two is at a slot's edge."""
    share = terms.idle_share
    if terms.idle_since is not None:
        return terms.idle_since, _best_end(curve, pieces, work_s, share, terms.idle_since)[1]
    floor = (1 - share) * area(curve, _fill(pieces, work_s), Terms(0, None, 0))
    best, envelope = math.inf, (pieces[0][0], pieces[-1][1])
    mirrored = [(-end, -start, value) for start, end, value in reversed(pieces)]
    for sign, row in ((1, pieces), (-1, mirrored)):
        for first in _first_slots(row, work_s):
            since = row[first][0]
            cost, end = _best_end(curve, row[first:], work_s, share, since, sign, best - floor)
            if cost < best * (1 - ROUNDING):
                best, envelope = cost, (since, end) if sign > 0 else (-end, -since)
    return envelope


def _first_slots(pieces: list[_Piece], work_s: float) -> list[int]:
    """Where the work could begin, cleanest first. Of many, those where a clean stretch does."""
    after_s = list(accumulate(end - start for start, end, _ in reversed(pieces)))
    possible = range(max(len(pieces) - bisect_left(after_s, work_s - CRUMB_S), 1))
    values = [value for _, _, value in pieces]
    most = max(_MOST_SLOTS_WALKED // len(pieces), _FEWEST_FIRST_SLOTS)
    if len(possible) <= most:
        return sorted(possible, key=values.__getitem__)
    clean = sorted(values)[int((len(values) - 1) * min(work_s / after_s[-1], 1))]
    falls = [n for n in possible[1:] if values[n] <= clean < values[n - 1]]
    spread = falls[:: math.ceil(len(falls) / most) or 1]
    cleanest_first = sorted(possible, key=values.__getitem__)
    return list(dict.fromkeys([0, *spread, *cleanest_first]))[: most + 1]


def _best_end(
    curve: Curve,
    pieces: list[_Piece],
    work_s: float,
    share: float,
    since: float,
    sign: int = 1,
    most_idle: float = math.inf,
) -> tuple[float, float]:
    """Extends the envelope piece by piece, trading the dirtiest work for the newest piece."""
    chosen: list[list[float]] = []  # a heap of [-g/kWh, seconds]
    missing_s, running, idle, reached = work_s, 0.0, 0.0, since
    best = (math.inf, pieces[-1][1])
    for start, end, value in pieces:
        if start > reached:
            idle += share * sign * curve.area(sign * reached, sign * start)
        if idle > most_idle:
            break
        used_s = min(missing_s, end - start)
        missing_s -= used_s
        running += used_s * value
        while missing_s <= CRUMB_S:
            cost = (1 - share) * running + idle + share * used_s * value
            if cost < best[0] * (1 - ROUNDING):
                best = (cost, start + used_s)
            room_s = end - start - used_s
            if room_s <= CRUMB_S or not chosen or -chosen[0][0] <= value:
                break
            traded_s = min(room_s, chosen[0][1])
            running += traded_s * (value + chosen[0][0])
            used_s += traded_s
            chosen[0][1] -= traded_s
            if chosen[0][1] <= 0:
                heapq.heappop(chosen)
        if used_s:
            heapq.heappush(chosen, [-value, used_s])
        idle += share * (end - start) * value
        reached = end
    return best


def _without_poor_pauses(
    curve: Curve, segments: list[Span], spans: Sequence[Span], terms: Terms
) -> list[Span]:
    """Slides a segment against its neighbour wherever the pause between them does not pay."""
    kept = segments[:1]
    for following in segments[1:]:
        kept.append(following)
        while len(kept) > 1:
            (a, b), (c, d) = pair = kept[-2:]
            if d > spans[bisect_right(spans, (a, math.inf)) - 1][1]:
                break
            # Only the outer ends of the whole run change how long it idles.
            local = terms
            if terms.idle_share:
                first = kept[0][0] if terms.idle_since is None else terms.idle_since
                local = terms._replace(idle_since=None if first == a else first)
            back, on = [(a, b + d - c)], [(c - (b - a), d)]
            slid_area, slid = min((area(curve, back, local), back), (area(curve, on, local), on))
            if slid_area > area(curve, pair, local) + terms.pause_area:
                break
            kept[-2:] = slid
    return kept
