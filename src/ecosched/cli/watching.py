"""`queue --watch`."""

import shutil
import time
from collections.abc import Iterator
from contextlib import suppress

import click
from rich.console import Console
from rich.live import Live
from rich.text import Text

from ecosched.cli import session
from ecosched.reports.figures.view import JobView
from ecosched.reports.render import live
from ecosched.scheduler.daemon.queue import Queue
from ecosched.scheduler.jobs.job import Job, Kind

_SAMPLES_PER_JOB = 2000
_PIPED_LINES = 60


def _frames(queue: Queue, interval_s: float, on_screen: bool) -> Iterator[str]:
    """Until no job is left. Those that end meanwhile stay in view."""
    watched: dict[str, Job] = {}
    ended: list[Job] = []
    while True:
        session.revive(queue)
        jobs = {job.key: job for job in queue.store.live() if job.kind != Kind.ESTIMATE}
        gone = [job.id or 0 for key, job in watched.items() if key not in jobs]
        ended = [job for job in ended if job.key not in jobs]
        ended += [queue.store.get(job_id) for job_id in queue.store.outcomes(gone)]
        watched = jobs
        views = [
            JobView.of(queue, j, most_samples=_SAMPLES_PER_JOB) for j in (*ended, *jobs.values())
        ]
        height = shutil.get_terminal_size().lines if on_screen else _PIPED_LINES
        yield live.frame(views, time.time(), height)
        if not jobs:
            return
        time.sleep(interval_s)


def watch(queue: Queue, interval_s: float) -> None:
    console = Console(color_system=None)
    on_screen = console.file.isatty() and not console.is_dumb_terminal
    frames = _frames(queue, interval_s, on_screen)
    with suppress(KeyboardInterrupt):
        if on_screen:
            with Live(console=console, auto_refresh=False) as screen:
                for frame in frames:
                    screen.update(Text(frame, no_wrap=True, overflow="crop"), refresh=True)
        else:
            for frame in frames:
                click.echo(f"{frame}\n")
        click.echo("No unfinished jobs.")
