"""`--site` and its companions, for `submit`, `estimate` and `move`."""

import os
import re
import time
from dataclasses import replace

import click

from ecosched.cli import grid_options, session
from ecosched.cli.arguments import JobOptions
from ecosched.config import Config
from ecosched.data.grid import Grid
from ecosched.errors import InputError
from ecosched.home import Home
from ecosched.reports import sites as site_reports
from ecosched.reports.layout import paragraph
from ecosched.scheduler.jobs import Job, State
from ecosched.scheduler.queue import Queue
from ecosched.scheduler.sites import offering
from ecosched.scheduler.sites.records import LOCAL, Option, Siting
from ecosched.scheduler.sites.registry import Sites

_VARIABLE = re.compile(r"([A-Za-z_]\w*)(=.*)?", re.ASCII | re.DOTALL)


def _refuse(given: dict[str, object], why: str, remedy: str) -> None:
    if option := next((option for option, value in given.items() if value), None):
        raise InputError(f"{option} {why}.", remedy)


def _export(texts: tuple[str, ...]) -> list[str]:
    """The values join the environment that is saved for the job."""
    names = []
    for text in texts:
        if not (match := _VARIABLE.fullmatch(text)):
            raise InputError("--env: that is not a variable's name.", "Give NAME or NAME=VALUE.")
        if match[2]:
            os.environ[match[1]] = match[2][1:]
        elif match[1] not in os.environ:
            raise InputError(f"--env: {match[1]} is not set.", "Export it, or give NAME=VALUE.")
        names.append(match[1])
    return names


def offer(options: JobOptions, config: Config, home: Home) -> tuple[Siting | None, dict[str, Grid]]:
    """The job's options and each one's figures. None for a job that stays on this machine."""
    names, exported = list(dict.fromkeys(options.site)), _export(options.env)
    needs_slurm = {"--nodes": (options.nodes or 1) > 1, "--slurm-option": options.slurm_options}
    if not names or LOCAL in names:
        _refuse(needs_slurm, "needs Slurm", "Name only sites that were added with --slurm.")
    if names in ([], [LOCAL]):
        return None, {}
    local_only = {"--pausable": options.pausable, "--cron": options.cron}
    local_only |= {"--checkpoint-signal": options.checkpoint_signal, "--snapshot": options.snapshot}
    _refuse(dict(local_only), "works only on this machine", "Leave it out, or --site.")
    if LOCAL not in names:
        grid = options.grid
        of_here = {"--region": grid.region, "--intensity": grid.intensity, "--pue": options.pue}
        _refuse({**of_here, "--service": grid.service}, "is each site's own", "Leave it out.")
    sites = Sites(home)
    named = [sites.get(name) for name in names if name != LOCAL]
    offering.check_slurm_options(options.slurm_options)
    lines = offering.check_command(options.command)
    siting = Siting([], exported, options.nodes, list(options.slurm_options), lines)
    for site in named:
        offering.check_site(site, options.command, siting, options.gpus)
    travels = options.command and not all(site.shared for site in named)
    size_bytes = offering.measure_project(home, os.getcwd(), options.command) if travels else 0
    grids = {s.name: offering.grid_of(s, config, home, options.grid.offline) for s in named}
    grids = offering.on_one_basis(grids | ({LOCAL: options.grid.pick(config)} if LOCAL in names else {}))
    if options.command and len(names) > 1:
        offering.probe(sites, named)
    choices = [
        Option(LOCAL, grids[LOCAL].source, grid_options.pue(options.pue, grids[LOCAL], config))
        if name == LOCAL
        else offering.option_for(sites, name, grids, size_bytes)
        for name in names
    ]
    return replace(siting, options=choices, pilot_each=options.pilot_each), grids


def first_to_answer(siting: Siting) -> Option:
    return min(siting.options, key=lambda option: option.unreachable)


def is_cut_off(job: Job, since: float, home: Home) -> bool:
    """Its site was tried after `since`, and did not answer."""
    health = Sites(home).health(job.site) if job.siting and job.siting.unreachable else None
    return bool(health and health.trouble and health.at > since)


def await_handover(queue: Queue, job: Job) -> Job:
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


def say_where_it_stands(job: Job) -> None:
    if job.site == LOCAL or not job.siting:
        return
    if job.state == State.DONE:
        text = f"Job {job.id} has ended: {job.outcome}. {job.reason}"
    elif job.cancel_requested:
        text = f"{job.site} is unreachable. Job {job.id} is cancelled as soon as it answers."
    elif job.state == State.RUNNING:
        text = f"Job {job.id} is running on {job.site}."
    elif site_reports.is_handed_over(job) and not job.siting.moving_to:
        text = f"{job.site} has job {job.id} and will start it, so this machine may sleep."
    elif job.siting.unreachable:
        text = f"{job.site} is unreachable, so keep this machine awake: {job.siting.unreachable}"
    else:
        text = f"{job.site} does not have job {job.id} yet, so keep this machine awake."
    click.echo(paragraph(text), err=True)
