"""When a cron expression ticks. Pure."""

import re
from datetime import datetime, tzinfo

from croniter import croniter

from ecosched.errors import InputError

_EXAMPLE = "Give minute, hour, day, month and weekday in quotes, such as --cron '0 1 * * *'."
_HOURS_IN_A_DAY = 24


def check(text: str, now: float, zone: tzinfo) -> str:
    """The expression as it is stored."""
    # croniter reads the range 5-5 as every value.
    expression = re.sub(r"\b0*(\w+)-0*\1\b(/\d+)?", r"\1", " ".join(text.lower().split()))
    if re.search(r"\b[rh]\b", expression):
        raise InputError(f"--cron: {text!r} has a random field.", "Give a fixed time.")
    if not croniter.is_valid(expression):
        raise InputError(f"--cron: {text!r} is not a cron expression.", _EXAMPLE)
    if next_tick(expression, now, zone) is None:
        raise InputError(f"--cron: {text!r} names no date that is still to come.", _EXAMPLE)
    return expression


def _tick(expression: str, moment: float, zone: tzinfo, backwards: bool) -> float | None:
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
