"""`--site` and its companions, for `submit` and `estimate`."""

import os
from dataclasses import replace

from ecosched.cli import arguments, grid_options
from ecosched.cli.arguments import JobOptions
from ecosched.config import Config
from ecosched.data.grid import Grid
from ecosched.errors import InputError
from ecosched.scheduler.admission import offers
from ecosched.scheduler.backends.sites import Sites
from ecosched.scheduler.jobs.records import LOCAL, Offer, Siting
from ecosched.system.home import Home


def _refuse(given: dict[str, object], why: str, remedy: str) -> None:
    if option := next((option for option, value in given.items() if value), None):
        raise InputError(f"{option} {why}.", remedy)


def offer(options: JobOptions, config: Config, home: Home) -> tuple[Siting | None, dict[str, Grid]]:
    """The job's options and each one's figures. None for a job that stays on this machine."""
    names, exported = list(dict.fromkeys(options.site)), list(arguments.variables(options.env))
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
    offers.check_slurm_options(options.slurm_options)
    lines = offers.check_command(options.command)
    siting = Siting([], exported, options.nodes, list(options.slurm_options), lines)
    for site in named:
        offers.check_site(site, options.command, siting, options.gpus)
    travels = options.command and not all(site.shared for site in named)
    size_bytes = offers.measure_project(home, os.getcwd(), options.command) if travels else 0
    grids = {s.name: offers.grid_of(s, config, home, options.grid.offline) for s in named}
    grids = offers.on_one_basis(
        grids | ({LOCAL: options.grid.pick(config)} if LOCAL in names else {})
    )
    if options.command and len(names) > 1:
        offers.probe(sites, named)
    choices = [
        Offer(LOCAL, grids[LOCAL].source, grid_options.pue(options.pue, grids[LOCAL], config))
        if name == LOCAL
        else offers.option_for(sites, name, grids, size_bytes)
        for name in names
    ]
    return replace(siting, options=choices, pilot_each=options.pilot_each), grids
