"""What the live view can do to jobs. Nothing here can queue a command, or change one."""

import time
from collections.abc import Collection, Sequence
from typing import Literal, NamedTuple, get_args

import msgspec

from ecosched.api.client import Client
from ecosched.errors import InputError
from ecosched.formats.units import counted
from ecosched.reports.render import listings
from ecosched.reports.sections.labels import id_ranges
from ecosched.scheduler.jobs.job import Job, Kind, State

Verb = Literal["start", "hold", "release", "pause", "resume", "move", "cancel"]


class Order(msgspec.Struct, forbid_unknown_fields=True):
    verb: Verb
    job: int | None = None
    sweep: int | None = None
    options: dict[Literal["site", "not_before", "deadline"], str] = msgspec.field(
        default_factory=dict
    )


class Control(NamedTuple):
    verb: Verb
    question: str  # asked first, where it cannot be undone


def _fitting(job: Job) -> set[Verb]:
    """For the buttons only. The queue decides, and says why it refuses."""
    if job.state == State.DONE or job.kind == Kind.TRACKED or job.cancel_requested:
        return set()
    if job.state in (State.RUNNING, State.PAUSED):
        return {"resume" if job.held or job.state == State.PAUSED else "pause", "cancel"}
    found: set[Verb] = {"release" if job.held else "hold", "cancel"}
    if job.kind == Kind.QUEUED:
        found |= {"start", "move"} if job.state == State.WAITING else {"start"}
    return found


def _about_cancelling(jobs: Sequence[Job], dependents: Collection[int]) -> str:
    if jobs[0].kind == Kind.SCHEDULE:
        return "The schedule is removed, with its jobs that have not started."
    said = ["This ends it." if len(jobs) == 1 else f"This ends {counted(len(jobs), 'point')}."]
    if any(job.state in (State.RUNNING, State.PAUSED) for job in jobs):
        said.append("Work that has not been saved is lost.")
    if dependents:
        said.append(f"The jobs that wait for it are cancelled too: {id_ranges(dependents)}.")
    return " ".join(said)


def offered(jobs: Sequence[Job], dependents: Collection[int]) -> list[Control]:
    """For one job, or for a sweep's points."""
    jobs = [job for job in jobs if job.state != State.DONE]
    fitting = {verb for job in jobs for verb in _fitting(job)}
    questions = {
        "start": "It starts as soon as there is room, without waiting for cleaner electricity.",
        "cancel": _about_cancelling(jobs, dependents) if jobs else "",
    }
    return [Control(verb, questions.get(verb, "")) for verb in get_args(Verb) if verb in fitting]


def carry_out(client: Client, order: Order) -> list[str]:
    """Returns what to tell the user."""
    if (order.job is None) == (order.sweep is None):
        raise InputError("Name one job or one sweep.", "Reload the page.")
    options = {str(name): text.strip() for name, text in order.options.items() if text.strip()}
    if order.verb == "move" and not options:
        raise InputError("There is nowhere to move it.", "Give a time or a site.")
    jobs = client.select(sweep=order.sweep) if order.job is None else client.select(order.job)
    refusals = jobs.control(order.verb, **options)
    if not (changed := [job.record for job in jobs if job.id not in refusals]):
        raise next(iter(refusals.values()), InputError("No jobs match.", "Reload the page."))
    said = [" ".join(listings.standing(changed[0], time.time()).split())]
    if jobs[1:]:
        said = [f"Changed {counted(len(changed), 'point')} of sweep {order.sweep}."]
    if refusals:
        said.append(f"Left as they were: {id_ranges(refusals)}. {refusals[min(refusals)].cause}")
    unfinished = (job for job in changed if job.state != State.DONE)
    return said + list(dict.fromkeys(text for job in unfinished for text in job.all_warnings))[:3]
