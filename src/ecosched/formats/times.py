"""Durations, moments and cron expressions as users type them. Inside, moments are Unix seconds."""

import os
import re
import warnings
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime, time, timedelta, tzinfo
from functools import cache

from ecosched.errors import InputError
from ecosched.formats.options import refuse
from ecosched.formats.units import DAY_S, HOUR_S, MINUTE_S

LONGEST_S = 3650 * DAY_S
_HOURS_IN_A_DAY = 24

_UNIT_S = {
    "ms": 1e-3,
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), MINUTE_S),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), HOUR_S),
    **dict.fromkeys(("d", "day", "days"), DAY_S),
    **dict.fromkeys(("w", "week", "weeks"), 7 * DAY_S),
}
_PART = re.compile(r"(\d+(?:\.\d+)?|\.\d+)\s*([a-z]+)\s*")
# Slurm's 1-02:00:00 and 1-02:00, and Python's "1 day, 2:00:00". A bare 4:00 could mean two things.
_STOPWATCH = re.compile(
    r"(?:(\d{1,4})(?:-| days?,? ))?(\d{1,6}):([0-5]\d)(?::([0-5]\d(?:\.\d+)?)|(?(1)|(?!)))"
)
_CLOCK = re.compile(
    r"(?:(today|tomorrow)\s+(?:at\s+)?)?(\d{1,2})(?::(\d\d))?(?::(\d\d))?\s*(am|pm)?"
)


def span_in(text: str) -> float | None:
    """In seconds, if the text is a duration."""
    text = text.strip().lower()
    if watch := _STOPWATCH.fullmatch(text):
        days, hours, minutes, seconds = (float(part or 0) for part in watch.groups())
        return days * DAY_S + hours * HOUR_S + minutes * MINUTE_S + seconds
    total_s, position = 0.0, 0
    while (part := _PART.match(text, position)) and part[2] in _UNIT_S:
        total_s += float(part[1]) * _UNIT_S[part[2]]
        position = part.end()
    return total_s if text and position == len(text) else None


def parse_duration(text: str, option: str) -> float:
    span_s = span_in(text)
    if span_s is None:
        raise InputError(
            f"{option}: {text!r} is not a duration.",
            "Give a number with a unit, such as 90s, 45m, 1.5h, 2h30m or 3d; or 4:00:00.",
        )
    if not 0 < span_s <= LONGEST_S:
        raise InputError(
            f"{option}: {text!r} is out of range.", "Give more than 0s and at most ten years."
        )
    return span_s


def _clock_time(text: str, now: float, zone: tzinfo) -> float | None:
    match = _CLOCK.fullmatch(text)
    if not match or not (match[3] or match[5]):
        return None
    day_word, hour, half = match[1], int(match[2]), match[5]
    if half:
        if not 1 <= hour <= 12:
            return None
        hour = hour % 12 + (12 if half == "pm" else 0)
    clock = time(hour, int(match[3] or 0), int(match[4] or 0))
    today = datetime.fromtimestamp(now, zone).date()
    moment = datetime.combine(today, clock, zone).timestamp()
    if day_word == "tomorrow" or (day_word is None and moment <= now):
        moment = datetime.combine(today + timedelta(days=1), clock, zone).timestamp()
    return moment


def _moment(text: str, now: float, zone: tzinfo) -> float | None:
    words = " ".join(text.lower().split())
    if words == "now":
        return now
    span_s = span_in(words.removeprefix("in ").removeprefix("+"))
    on_the_clock = (clock := _CLOCK.fullmatch(words)) and int(clock[2]) < _HOURS_IN_A_DAY
    if span_s is not None and not on_the_clock:
        return now + span_s
    try:
        if (moment := _clock_time(words, now, zone)) is not None:
            return moment
        stamp = datetime.fromisoformat(words.upper())
        return (stamp if stamp.tzinfo else stamp.replace(tzinfo=zone)).timestamp()
    except (ValueError, OverflowError):
        return None


def parse_when(text: str, option: str, now: float, zone: tzinfo) -> float:
    """A span from now, the next time a clock in `zone` shows a time, or an ISO 8601 moment."""
    moment = _moment(text, now, zone)
    if moment is None:
        raise InputError(
            f"{option}: {text!r} is not a time.",
            "Use a span (90s, 12h, 2d), a clock time (09:00, 'tomorrow 9am') "
            "or ISO 8601 (2030-01-31T09:00).",
        )
    if not 0 <= moment <= now + LONGEST_S:
        raise InputError(
            f"{option}: {text!r} is out of range.", "Give a time from 1970 to ten years ahead."
        )
    return moment


def parse_moment(text: str, option: str) -> float:
    zone = local_zone()
    return parse_when(text, option, datetime.now(UTC).timestamp(), zone)


def which_of_two(moments: Mapping[str, float | None]) -> Iterator[str]:
    """A warning for each option whose time comes twice, because the clocks go back then."""
    for option, moment in moments.items():
        if moment and not moment % MINUTE_S:  # else it was a span, not a time on the clock
            first = datetime.fromtimestamp(moment, local_zone())
            if (second := first.replace(fold=1)).timestamp() > moment:
                yield (
                    f"The clocks go back, so {first:%H:%M} comes twice on {first:%d %b}. {option} "
                    f"is the first, at {first:%H:%M %Z}. For the second, give "
                    f"{second.isoformat(timespec='minutes')}."
                )


def parse_zone(text: str, option: str) -> str:
    from zoneinfo import ZoneInfo

    try:
        return ZoneInfo(text).key
    except (LookupError, ValueError, OSError):
        raise refuse(text, option, "Give a time zone's name, such as Europe/Berlin.") from None


def zone_named(name: str | None) -> tzinfo:
    from zoneinfo import ZoneInfo

    return ZoneInfo(name) if name else local_zone()


def local_zone_name() -> str | None:
    return getattr(local_zone(), "key", None)


def local_zone() -> tzinfo:
    return _local_zone(os.environ.get("TZ"))


@cache
def _local_zone(variable: str | None) -> tzinfo:
    import tzlocal

    try:
        with warnings.catch_warnings(action="ignore"):
            return tzlocal.reload_localzone()
    except (LookupError, ValueError, OSError):  # a POSIX rule in TZ, or a misconfigured system
        from dateutil import tz

        return tz.tzlocal()


def iso(moment: float) -> str:
    return datetime.fromtimestamp(moment, UTC).isoformat()


def clock(moment: float, pattern: str = "%a %d %b %H:%M:%S %Z") -> str:
    return datetime.fromtimestamp(moment, local_zone()).strftime(pattern)


_CRON_EXAMPLE = "Give minute, hour, day, month and weekday in quotes, such as --cron '0 1 * * *'."


def check_cron(text: str, now: float, zone: tzinfo) -> str:
    """The expression as it is stored."""
    from croniter import croniter  # slow to load, and few commands need it

    # croniter reads the range 5-5 as every value.
    expression = re.sub(r"\b0*(\w+)-0*\1\b(/\d+)?", r"\1", " ".join(text.lower().split()))
    if re.search(r"\b[rh]\b", expression):
        raise InputError(f"--cron: {text!r} has a random field.", "Give a fixed time.")
    if not croniter.is_valid(expression):
        raise InputError(f"--cron: {text!r} is not a cron expression.", _CRON_EXAMPLE)
    if next_tick(expression, now, zone) is None:
        raise InputError(f"--cron: {text!r} names no date that is still to come.", _CRON_EXAMPLE)
    return expression


def _tick(expression: str, moment: float, zone: tzinfo, backwards: bool) -> float | None:
    from croniter import croniter

    ticks = croniter(expression, datetime.fromtimestamp(moment, zone))
    hours = ticks.expanded[1]
    every_hour = hours == ["*"] or len(hours) == _HOURS_IN_A_DAY
    while True:
        try:
            tick: float = ticks.get_prev(float) if backwards else ticks.get_next(float)
        except (ValueError, OverflowError):
            return None
        # When the clocks go back an hour comes twice. A job for that hour runs in the first.
        if every_hour or not datetime.fromtimestamp(tick, zone).fold:
            return tick


def next_tick(expression: str, after: float, zone: tzinfo) -> float | None:
    return _tick(expression, after, zone, backwards=False)


def latest_tick(expression: str, due: float, now: float, zone: tzinfo) -> float:
    """The last one up to `now`, given that the tick at `due` has come."""
    latest = _tick(expression, int(now) + 1, zone, backwards=True)
    return latest if latest is not None and due < latest <= now else due
