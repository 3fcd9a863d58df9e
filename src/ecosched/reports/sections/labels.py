"""Telling jobs apart in a list."""

import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from ecosched.scheduler.jobs.job import Job, Kind

_SECRET = r"(?:key|token|secret|password|passwd|credentials?|auth)"
_BEFORE_A_SECRET = (
    rf"{_SECRET}=",
    rf"(?<![^\s'])-[\w.-]*{_SECRET} (?!--)",
    r"://[^\s/:@]+:(?=[^\s/@]+@)",
    r"Bearer ",
)
_SECRETS = re.compile(rf"""({"|".join(_BEFORE_A_SECRET)})(?:'[^']*'|"[^"]*"|[^\s'"])+""", re.I)


def _masked(text: str) -> str:
    """Reports are sent to other people, so what looks like a password is left out."""
    return _SECRETS.sub(r"\1***", text)


def id_ranges(ids: Iterable[int]) -> str:
    """As the commands take them: 3 5-9."""
    runs: list[list[int]] = []
    for job_id in sorted(ids):
        if runs and runs[-1][-1] == job_id - 1:
            runs[-1][1:] = [job_id]
        else:
            runs.append([job_id])
    return " ".join("-".join(map(str, run)) for run in runs)


def noun(job: Job) -> str:
    return "Schedule" if job.kind == Kind.SCHEDULE else "Job"


def params_text(job: Job) -> str:
    pairs = (f"{name}={shlex.quote(value)}" for name, value in job.captured.params.items())
    return " ".join(map(_masked, pairs))


def arguments_text(job: Job) -> str:
    return " ".join(_arguments(job))


def _arguments(job: Job) -> list[str]:
    """Each option is kept together with its value."""
    found: list[str] = []
    for word in job.spec.command[1:]:
        if found and found[-1].startswith("-") and " " not in found[-1] and word[:2] != "--":
            found[-1] += f" {shlex.quote(word)}"
        else:
            found.append(shlex.quote(word))
    return list(map(_masked, found))


def labels(jobs: Sequence[Job]) -> dict[str, str]:
    """By key, each job's name and the arguments in which it differs from others of that name."""
    namesakes, found = defaultdict(list), {}
    for job in jobs:
        if job.sweep_id:
            found[job.key] = f"{job.name} {params_text(job)}"
        else:
            namesakes[job.name].append(job)
    for name, group in namesakes.items():
        commands = {job.spec.command: job for job in group}
        arguments = {command: _arguments(job) for command, job in commands.items()}
        counts = Counter(each for some in arguments.values() for each in set(some))
        for job in group:
            own = (each for each in arguments[job.spec.command] if counts[each] < len(commands))
            found[job.key] = " ".join([name, *own])
    return found
