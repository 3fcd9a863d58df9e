"""What recurs by the week: the hours in which a machine may run jobs, and electricity prices."""

import re
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta, tzinfo
from functools import cached_property

from ecosched.errors import InputError
from ecosched.formats.units import DAY_S, HOUR_S, MINUTE_S

_Span = tuple[float, float]
_WEEK_S = 7 * DAY_S
_DAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
_GROUPS = {"daily": "mon-sun", "weekdays": "mon-fri", "weekends": "sat-sun", "weekend": "sat-sun"}
_CLOCK = r"(\d{1,2})(?::(\d\d))?(?::(\d\d))? ?(am|pm)?"
_TERM = re.compile(rf"(?:{_CLOCK}-{_CLOCK}|([a-z]+)(?:-([a-z]+))?)(?:[ ,]+|$)")
_EXAMPLES = (
    "Give days, times or both, such as '19:00-07:00', 'Mon-Fri 18:00-08:00; Sat-Sun' or "
    "'not Mon-Fri 09:00-17:00'."
)


@dataclass(frozen=True)
class Hours:
    week: tuple[_Span, ...]  # open, in seconds on the wall clock from Monday 00:00
    zone: tzinfo

    @cached_property
    def longest_s(self) -> float:
        twice = [*self.week, *((start + _WEEK_S, end + _WEEK_S) for start, end in self.week)]
        return max(end - start for start, end in _merged(twice))

    def open_spans(self, start: float, end: float) -> list[_Span]:
        day = datetime.fromtimestamp(start, self.zone).date()
        monday, spans = day - timedelta(days=day.weekday()), []
        while self._moment(monday, 0) < end:
            spans += [(self._moment(monday, a), self._moment(monday, b)) for a, b in self.week]
            monday += timedelta(weeks=1)
        return _merged([(max(a, start), min(b, end)) for a, b in spans])

    def closed_spans(self, start: float, end: float) -> list[_Span]:
        return _between(self.open_spans(start, end), start, end)

    def is_open(self, moment: float) -> bool:
        return any(start == moment for start, _ in self.open_spans(moment, moment + 1))

    def _moment(self, monday: date, clock_s: float) -> float:
        midnight = datetime(monday.year, monday.month, monday.day, tzinfo=self.zone)
        return (midnight + timedelta(seconds=clock_s)).timestamp()


def _merged(spans: list[_Span]) -> list[_Span]:
    merged: list[_Span] = []
    for start, end in sorted(span for span in spans if span[0] < span[1]):
        if merged and start <= merged[-1][1]:
            merged[-1] = (merged[-1][0], max(end, merged[-1][1]))
        else:
            merged.append((start, end))
    return merged


def _between(spans: list[_Span], start: float, end: float) -> list[_Span]:
    edges = [start, *(edge for span in spans for edge in span), end]
    return _merged(list(zip(edges[::2], edges[1::2], strict=True)))


def _day(word: str) -> int:
    (day,) = (n for n, name in enumerate(_DAYS) if len(word) > 1 and name.startswith(word))
    return day


def _clock_s(hour: str, minute: str | None, second: str | None, half: str | None) -> int:
    hours, minutes, seconds = int(hour), int(minute or 0), int(second or 0)
    if half and not 1 <= hours <= 12:
        raise ValueError(hour)
    hours = hours % 12 + 12 * (half == "pm") if half else hours
    clock_s = hours * HOUR_S + minutes * MINUTE_S + seconds
    if minutes > 59 or seconds > 59 or clock_s > DAY_S:
        raise ValueError(hour)
    return clock_s


def _rules(text: str) -> list[tuple[list[int], list[_Span]]]:
    """Days and their times. A day that follows a time begins the next rule."""
    rules: list[tuple[list[int], list[_Span]]] = [([], [])]
    while text:
        if not (term := _TERM.match(text)):
            raise ValueError(text)
        if term[9]:
            if rules[-1][1]:
                if not rules[-1][0]:  # "9-17 Mon-Fri" and "18-8, Sat-Sun" mean different things
                    raise ValueError(text)
                rules.append(([], []))
            first, last = _day(term[9]), _day(term[10] or term[9])
            rules[-1][0].extend((first + n) % 7 for n in range((last - first) % 7 + 1))
        else:
            start, end = _clock_s(*term.groups()[:4]), _clock_s(*term.groups()[4:8])
            if start == end:
                raise ValueError(text)
            rules[-1][1].append((start, end if end > start else end + DAY_S))
        text = text[term.end() :]
    if rules == [([], [])]:
        raise ValueError(text)
    return rules


def _week(text: str, name: str) -> list[_Span]:
    words = re.sub(r" ?(?:[-\u2013\u2014]|\bto\b) ?", "-", " ".join(text.lower().split()))
    words = re.sub(r"[a-z]+", lambda word: _GROUPS.get(word[0], word[0]), words)
    if words == "always":
        return [(0, _WEEK_S)]
    spans: dict[bool, list[_Span]] = {True: [], False: []}
    excluding = False
    for part in words.strip("; ").split(";"):
        rule = re.sub(r"^(not|except) ", "", part.strip())
        excluding = excluding or rule != part.strip()
        try:
            rules = _rules(rule)
        except ValueError:
            raise InputError(f"{name}: {part.strip()!r} cannot be read.", _EXAMPLES) from None
        for days, times in rules:
            for day in days or range(7):
                for start, end in times or [(0, DAY_S)]:
                    start, end = start + day * DAY_S, end + day * DAY_S
                    spans[excluding] += [(start, min(end, _WEEK_S)), (0, end - _WEEK_S)]
    closed = _between(_merged(spans[False]), 0, _WEEK_S) if spans[False] else []
    if week := _between(_merged(closed + spans[True]), 0, _WEEK_S):
        return week
    raise InputError(f"{name}: {text!r} leaves no time to run.", _EXAMPLES)


def parse(text: str, name: str, zone: tzinfo) -> Hours | None:
    """None where the machine is always available."""
    week = _week(text, name)
    return None if week == [(0, _WEEK_S)] else Hours(tuple(week), zone)


def check(text: str, name: str) -> str:
    _week(text, name)
    return text


_PART = re.compile(r"(-?(?:\d{1,9}\.?\d*|\.\d+)(?:e-\d+)?)(?:\s+(?:at|on)\s+(.+))?", re.I)


@dataclass(frozen=True)
class Tariff:
    usual_per_kwh: float
    exceptions: tuple[tuple[float, Hours], ...] = ()  # a later one beats an earlier one

    def steps(self, start: float, end: float) -> tuple[list[float], list[float]]:
        """The moments at which the price may change, and the prices between them."""
        end = max(end, start + 1)
        spans = [(a, b, p) for p, when in self.exceptions for a, b in when.open_spans(start, end)]
        edges = sorted({start, end, *(edge for a, b, _ in spans for edge in (a, b))})
        prices = [
            next((p for a, b, p in reversed(spans) if a <= edge < b), self.usual_per_kwh)
            for edge in edges[:-1]
        ]
        return edges, prices


def parse_tariff(text: str, name: str, zone: tzinfo) -> Tariff:
    texts = text.strip("; ").split(";")
    parts = [part for each in texts if (part := _PART.fullmatch(each.strip()))]
    if len(parts) < len(texts) or parts[0][2] or not all(part[2] for part in parts[1:]):
        raise InputError(
            f"{name}: {text!r} cannot be used.",
            "Give a price per kWh such as 0.30, or the usual price and then the others with their "
            "hours: '0.30; 0.12 at 23:00-07:00; 0.20 on Sat-Sun'.",
        )
    usual, exceptions = float(parts[0][1]), []
    for part in parts[1:]:
        if when := parse(part[2], name, zone):
            exceptions.append((float(part[1]), when))
        else:  # at all hours
            usual, exceptions = float(part[1]), []
    return Tariff(usual, tuple(exceptions))


def check_tariff(text: str, name: str) -> str:
    parse_tariff(text, name, UTC)
    return text
