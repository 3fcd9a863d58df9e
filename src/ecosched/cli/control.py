"""`start`, `pause`, `resume`, `cancel` and `retry`."""

import time
from collections.abc import Callable
from typing import TYPE_CHECKING

import click

from ecosched.cli import options
from ecosched.cli.options import JOB_ID

if TYPE_CHECKING:
    from ecosched.scheduler.jobs.job import Job


_PAUSE_PATIENCE_S = 10.0


def advance_and_print(
    job_id: int, as_json: bool, until: "Callable[[Job], bool]" = lambda job: True
) -> None:
    from ecosched.cli import handover, session
    from ecosched.reports.render.listings import standing
    from ecosched.scheduler.daemon.queue import Queue
    from ecosched.scheduler.jobs.job import State
    from ecosched.scheduler.jobs.records import LOCAL
    from ecosched.system.home import Home

    queue = Queue(Home.find())
    since = time.time()
    session.advance(queue)
    job = session.wait_until(
        queue,
        queue.store.get(job_id),
        lambda j: until(j) or handover.is_cut_off(j, since, queue.home),
    )
    if job.site != LOCAL and not job.cancel_requested:
        job = handover.attend(queue, job)
    if job.site == LOCAL or job.state == State.DONE:
        message = standing(job, time.time())
    else:
        message = handover.standing(job)
    session.print_job(queue, job, as_json, message)
    session.print_warnings([] if job.state == State.DONE else job.all_warnings)


@click.command()
@click.argument("job_id", type=JOB_ID, metavar="ID")
@options.as_json
def start(job_id: int, as_json: bool) -> None:
    """Start a waiting job as soon as a slot is free.

    \b
    Example:
      ecosched start 3
    """
    from ecosched.cli import session
    from ecosched.scheduler.daemon import control

    control.start(session.open_queue(), job_id)
    advance_and_print(job_id, as_json)


@click.command()
@click.argument("job_id", type=JOB_ID, metavar="ID")
@options.as_json
def pause(job_id: int, as_json: bool) -> None:
    """Pause a running job until `resume`.

    It is frozen, and keeps its memory and GPUs. One that was submitted with --checkpoint-signal
    is told to save and exit instead.

    \b
    Example:
      ecosched pause 3
    """
    from ecosched.cli import session
    from ecosched.scheduler.daemon import control
    from ecosched.scheduler.jobs.job import State

    control.pause(session.open_queue(), job_id)
    give_up_at = time.monotonic() + _PAUSE_PATIENCE_S
    advance_and_print(
        job_id, as_json, lambda job: job.state == State.PAUSED or time.monotonic() > give_up_at
    )


@click.command()
@click.argument("job_id", type=JOB_ID, metavar="ID")
@options.as_json
def resume(job_id: int, as_json: bool) -> None:
    """Run a paused job from now to its end.

    \b
    Example:
      ecosched resume 3
    """
    from ecosched.cli import session
    from ecosched.scheduler.daemon import control

    control.resume(session.open_queue(), job_id)
    advance_and_print(job_id, as_json)


@click.command()
@click.argument("job_id", type=JOB_ID, metavar="ID")
@options.as_json
def cancel(job_id: int, as_json: bool) -> None:
    """Cancel a job. A running one gets SIGTERM, then 10 s to exit.

    \b
    Example:
      ecosched cancel 3
    """
    from ecosched.scheduler.daemon import control
    from ecosched.scheduler.daemon.queue import Queue
    from ecosched.system.home import Home

    # Before any tick, which could start the very job that is being cancelled.
    control.cancel(Queue(Home.find()), job_id)
    advance_and_print(job_id, as_json, until=lambda job: False)


@click.command()
@click.argument("job_id", type=JOB_ID, metavar="ID")
@options.deadline
@options.now
@options.epochs
@options.duration
@options.budgets
@options.as_json
def retry(
    job_id: int,
    deadline: str | None,
    now: bool,
    epochs: int | None,
    duration: str | None,
    max_co2: str | None,
    max_energy: str | None,
    as_json: bool,
) -> None:
    """Queue a failed, cancelled or lost job again, under the same id.

    \b
    Example:
      ecosched retry 3 --now
    """
    from ecosched.cli import arguments, session
    from ecosched.scheduler.daemon import control

    control.retry(
        session.open_queue(),
        job_id,
        now=now,
        deadline=arguments.when(deadline, "--deadline", time.time()),
        duration_s=arguments.span_s(duration, "--duration"),
        epochs=epochs,
        max_co2_g=arguments.grams(max_co2),
        max_energy_kwh=arguments.kwh(max_energy),
    )
    advance_and_print(job_id, as_json)


@click.command()
@click.argument("job_id", type=JOB_ID, metavar="ID")
@options.site
@click.option("--not-before", metavar="WHEN", help="The earliest start.")
@options.deadline
@options.as_json
def move(
    job_id: int, site: tuple[str, ...], not_before: str | None, deadline: str | None, as_json: bool
) -> None:
    """Plan a job that has not started for other times or sites.

    \b
    Example:
      ecosched move 3 --site stockholm --not-before 22:00
    """
    from ecosched.cli import arguments, session
    from ecosched.errors import EcoschedError
    from ecosched.scheduler.sites import moving

    if not (site or not_before or deadline):
        raise click.UsageError("Give --site, --not-before or --deadline.")
    queue, now = session.open_queue(), time.time()
    window = (
        arguments.when(not_before, "--not-before", now),
        arguments.when(deadline, "--deadline", now),
    )
    moving.move(queue, job_id, list(dict.fromkeys(site)), *window)
    advance_and_print(job_id, as_json)
    if site and (job := queue.store.get(job_id)).site not in site and job.started_at:
        raise EcoschedError(f"Job {job_id} had already started on {job.site}, so it stays there.")
