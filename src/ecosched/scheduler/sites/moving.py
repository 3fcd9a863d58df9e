"""Moving a job that has not started to another time or site, by hand."""

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ecosched import config
from ecosched.errors import InputError
from ecosched.scheduler.admission import offers
from ecosched.scheduler.admission.submission import check_times
from ecosched.scheduler.backends.sites import Sites
from ecosched.scheduler.daemon.queue import Queue
from ecosched.scheduler.jobs import moves
from ecosched.scheduler.jobs.job import Job, Kind, State
from ecosched.scheduler.jobs.records import LOCAL, Offer, Siting


def _check(job: Job) -> None:
    if job.kind != Kind.QUEUED or job.state != State.WAITING or job.cancel_requested:
        raise InputError(
            f"Job {job.id} is {job.state}, so it cannot be moved.",
            "Only a job that is planned and has not started can be.",
        )


def _siting(job: Job) -> Siting:
    return job.siting or Siting([Offer(LOCAL, job.source, job.request.pue)])


def _new_options(queue: Queue, job: Job, names: Sequence[str]) -> list[Offer]:
    """For the sites that it was not submitted with. This may ask a grid service."""
    home, siting, request = queue.home, _siting(job), job.request
    new = [name for name in names if name not in (option.site for option in siting.options)]
    if not new:
        return []
    if LOCAL in new or request.pausable or request.snapshot or job.schedule_id:
        raise InputError(f"Job {job.id} was not made to run on {new[0]}.", "Submit it again.")
    sites, settings = Sites(home), config.load(home.config)
    named = [sites.get(name) for name in new]
    for site in named:
        offers.check_site(site, request.command, siting, job.gpus)
    travels = not all(site.shared for site in named)
    size_bytes = offers.measure_project(home, request.directory, request.command) if travels else 0
    job = job.with_values({"siting": siting})
    grids = {o.site: offers.folder_on(home, job, o.site).grid() for o in siting.options}
    fresh = {s.name: offers.grid_of(s, settings, home, job.source.offline) for s in named}
    agreed = offers.on_one_basis(grids | fresh)
    if any(agreed[name].source != grid.source for name, grid in grids.items()):
        raise InputError(
            f"The figures of {new[0]} cannot be compared with those of job {job.id}.",
            "Submit it again.",
        )
    options = [offers.option_for(sites, name, agreed, size_bytes) for name in new]
    widened = job.with_values({"siting": replace(siting, options=siting.options + options)})
    offers.keep_rows(home, widened, {name: agreed[name] for name in new})
    return options


def move(
    queue: Queue,
    job_id: int,
    names: Sequence[str],
    not_before: float | None,
    deadline: float | None,
) -> None:
    job = queue.store.get(job_id)
    _check(job)
    options = _new_options(queue, job, names)
    with queue.exclusive():
        job = queue.store.get(job_id)
        _check(job)
        request = job.request
        values: dict[str, Any] = dict.fromkeys(("plan", "planned_start"))
        if not_before or deadline:
            request = replace(
                request,
                not_before=not_before or request.not_before,
                deadline=deadline or request.deadline,
                now=False,
            )
            check_times(request, time.time())
            values |= {"request": request, "deadline": request.deadline, "forced": False}
        if names and (options or job.siting):
            siting = _siting(job)
            siting = replace(siting, options=siting.options + options, only=list(names))
            target = None if job.site in names else names[0]
            values["siting"] = replace(siting, moving_to=target)
            if target and not siting.handover:
                values |= moves.to_site(job.with_values(values), target)
        queue.store.change(job, "Asked to move.", **values)
