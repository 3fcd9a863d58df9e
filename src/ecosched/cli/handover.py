"""Staying with a job until its site has it, and saying where it stands."""

import time

from ecosched.cli import session
from ecosched.formats.times import clock
from ecosched.reports.render.terminal import paragraph
from ecosched.reports.sections import sites as site_reports
from ecosched.scheduler.backends.sites import Sites
from ecosched.scheduler.daemon.queue import Queue
from ecosched.scheduler.jobs.job import Job, State
from ecosched.scheduler.jobs.records import LOCAL
from ecosched.system.home import Home


def is_cut_off(job: Job, since: float, home: Home) -> bool:
    """Its site was tried after `since`, and did not answer."""
    health = Sites(home).health(job.site) if job.siting and job.siting.unreachable else None
    return bool(health and health.trouble and health.at > since)


def attend(queue: Queue, job: Job) -> Job:
    """Stay until the site has the job, so that the user knows when the laptop may sleep."""
    since, unfinished = time.time(), {other.id for other in queue.store.live()}

    def is_settled(job: Job) -> bool:
        assert job.siting
        if job.state != State.WAITING or job.site == LOCAL or unfinished & set(job.request.after):
            return True
        handed = site_reports.is_handed_over(job) and not job.siting.moving_to
        return handed or is_cut_off(job, since, queue.home)

    try:
        return session.wait_until(queue, job, is_settled)
    except KeyboardInterrupt:
        return job


def standing(job: Job) -> str:
    assert job.siting
    start = job.planned_start or 0
    when = clock(start) if start > time.time() else "as soon as it can"
    if job.state == State.DONE:
        text = f"Job {job.id} has ended: {job.outcome}. {job.reason}"
    elif job.cancel_requested:
        text = f"{job.site} is unreachable. Job {job.id} is cancelled as soon as it answers."
    elif job.state != State.WAITING or job.site == LOCAL:
        text = f"Job {job.id} is {job.state} on {job.site}."
    elif site_reports.is_handed_over(job) and not job.siting.moving_to:
        text = f"{job.site} has job {job.id} and starts it {when}. This machine may sleep."
    elif job.siting.moving_to:
        text = f"Job {job.id} moves to {job.siting.moving_to} once {job.site} has given it up."
    elif job.siting.unreachable:
        text = f"{job.site} is unreachable, so keep this machine awake: {job.siting.unreachable}"
    else:
        text = f"{job.site} does not have job {job.id} yet, so keep this machine awake."
    return paragraph(text)
