"""`start`, `cancel` and `retry`."""

import time

import click

from ecosched.cli import options
from ecosched.cli.options import JOB_ID


def _advance_and_print(job_id: int, as_json: bool, until_done: bool = False) -> None:
    from ecosched.cli import session
    from ecosched.home import Home
    from ecosched.reports.layout import clock, paragraph
    from ecosched.scheduler.jobs import State
    from ecosched.scheduler.queue import Queue

    queue = Queue(Home.find())
    session.advance(queue)
    job = queue.store.get(job_id)
    if until_done:
        job = session.wait_until(queue, job)
    if job.state == State.DONE or job.slot:
        standing = f"is {job.state}" if job.slot else f"has ended: {job.outcome}"
    elif job.planned_start and job.planned_start > time.time():
        standing = f"will start {clock(job.planned_start)}"
    else:
        standing = "waits for a free slot"
    session.print_job(queue, job, as_json, paragraph(f"Job {job_id} {standing}."))
    session.print_warnings([] if until_done else job.warnings)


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
    from ecosched.scheduler import control

    control.start(session.open_queue(), job_id)
    _advance_and_print(job_id, as_json)


@click.command()
@click.argument("job_id", type=JOB_ID, metavar="ID")
@options.as_json
def cancel(job_id: int, as_json: bool) -> None:
    """Cancel a job. A running one gets SIGTERM, then 10 s to exit.

    \b
    Example:
      ecosched cancel 3
    """
    from ecosched.home import Home
    from ecosched.scheduler import control
    from ecosched.scheduler.queue import Queue

    # Before any tick, which could start the very job that is being cancelled.
    control.cancel(Queue(Home.find()), job_id)
    _advance_and_print(job_id, as_json, until_done=True)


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
    from ecosched.scheduler import control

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
    _advance_and_print(job_id, as_json)
