"""Which jobs a report is about."""

import re
import time
from dataclasses import dataclass
from datetime import datetime, timedelta, tzinfo
from fnmatch import fnmatchcase

from ecosched.errors import InputError
from ecosched.formats import times
from ecosched.formats.numbers import whole
from ecosched.formats.options import Parser, option, parse_text
from ecosched.reports.figures.view import moment_of, user_of
from ecosched.scheduler.jobs.job import Job

_CALENDAR = re.compile(r"(\d{4})(?:-(\d\d?)(?:-(\d\d?))?)?")


def _period(words: str, now: float, zone: tzinfo) -> tuple[datetime, datetime] | None:
    if words in ("today", "yesterday"):
        day = datetime.fromtimestamp(now, zone) - timedelta(days=words == "yesterday")
        words = day.date().isoformat()
    if not (match := _CALENDAR.fullmatch(words)):
        return None
    first = datetime(int(match[1]), int(match[2] or 1), int(match[3] or 1), tzinfo=zone)
    if match[3]:
        return first, first + timedelta(days=1)
    if match[2]:
        return first, (first + timedelta(days=31)).replace(day=1)
    return first, first.replace(year=first.year + 1)


def parse_bound(text: str, option: str, now: float, zone: tzinfo) -> tuple[float, float]:
    """The start and the end of a year, month or day; or a moment, twice. A span counts back."""
    words = text.strip().lower()
    try:
        if period := _period(words, now, zone):
            return period[0].timestamp(), period[1].timestamp()
        if words[:4].isdecimal() and words[4:5] == "-":
            stamp = datetime.fromisoformat(words.upper())
            moment = (stamp if stamp.tzinfo else stamp.replace(tzinfo=zone)).timestamp()
        else:
            moment = now - times.parse_duration(words.removesuffix(" ago"), option)
    except (ValueError, OverflowError, InputError):
        raise InputError(
            f"{option}: {text!r} is not a date.",
            "Give a day, month or year (2030-01-31, 2030-01, 2030), today, yesterday, a span back "
            "from now (30d) or ISO 8601 (2030-01-31T09:00).",
        ) from None
    return moment, moment


def _matches(value: str | None, patterns: tuple[str, ...]) -> bool:
    folded = (value or "").casefold()
    wanted = (pattern.casefold() for pattern in patterns)
    return not patterns or any(folded == each or fnmatchcase(folded, each) for each in wanted)


def _bound(end: int) -> Parser:
    return lambda text, name: parse_bound(text, name, time.time(), times.local_zone())[end]


@dataclass(frozen=True)
class Selection:
    since: float | None = option(
        "--since", _bound(0), "DATE", "From 2030-01-31, 2030-01, or 30d back."
    )
    until: float | None = option(
        "--until", _bound(1), "DATE", "To the end of that day, month or year."
    )
    names: tuple[str, ...] = option("--name", parse_text, "TEXT", "Such as 'unet*'.", many=True)
    projects: tuple[str, ...] = option("--project", parse_text, "TEXT", "Of this one.", many=True)
    sites: tuple[str, ...] = option("--site", parse_text, "NAME", "On this one.", many=True)
    sweeps: tuple[int, ...] = option("--sweep", whole(0), "ID", "Of this sweep.", many=True)
    users: tuple[str, ...] = option("--user", parse_text, "NAME", "Of this user.", many=True)

    def __post_init__(self) -> None:
        if self.since is not None and self.until is not None and self.since >= self.until:
            raise InputError("--since is not earlier than --until.", "Leave time between them.")

    def __bool__(self) -> bool:
        return self != Selection()

    def holds(self, job: Job) -> bool:
        moment = moment_of(job)
        return (
            (self.since is None or moment >= self.since)
            and (self.until is None or moment < self.until)
            and _matches(job.name, self.names)
            and _matches(job.spec.project, self.projects)
            and _matches(job.site, self.sites)
            and (not self.sweeps or job.sweep_id in self.sweeps)
            and (not self.users or _matches(user_of(job), self.users))
        )
