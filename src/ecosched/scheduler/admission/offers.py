"""Turning the sites that the user named into a job's options."""

import os
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

from ecosched.config import Config
from ecosched.data import regions
from ecosched.data.choice import GridSpec, pick_grid
from ecosched.data.grid import Grid, bundled
from ecosched.data.own_figures import own_figures
from ecosched.data.sources import BASIS_WORDS
from ecosched.errors import EcoschedError, InputError
from ecosched.formats.tables.hints import FileHints
from ecosched.scheduler.backends import transfer, transport
from ecosched.scheduler.backends.far import directives
from ecosched.scheduler.backends.sites import Site, Sites
from ecosched.scheduler.jobs import moves
from ecosched.scheduler.jobs.folder import JobFolder
from ecosched.scheduler.jobs.job import Job
from ecosched.scheduler.jobs.records import Offer, Siting, Transfer
from ecosched.system.home import Home
from ecosched.tracker import launch

_GOOD_NEWS_HOLDS_S = 60.0
_PROBE_S = 20.0
_REFUSED = (
    ("--array", "-a", "Submit each task as a job."),
    ("--begin", "-b", "Give --not-before instead."),
    ("--clusters", "-M", "Add each cluster as a site."),
    ("--wait", "-W", "Give `submit --wait` instead."),
    ("--wrap", None, "Give the command itself."),
    ("hetjob", None, "Submit each part as a job."),
)


def grid_of(site: Site, config: Config, home: Home, offline: bool) -> Grid:
    if site.intensity and not site.region:
        return own_figures(site.intensity, None, FileHints(), [], time.time())
    grid = pick_grid(GridSpec(site.region, site.intensity, offline=offline), config, home)
    if site.region or not site.ssh:
        return grid
    note = f"Site {site.name} has no region, so it is priced as this machine is."
    return replace(grid, source=replace(grid.source, notes=[*grid.source.notes, note]))


def on_one_basis(grids: Mapping[str, Grid]) -> dict[str, Grid]:
    """Figures that count different things cannot rank sites."""

    def stated(candidates: Mapping[str, Grid]) -> set[str]:
        return {grid.source.basis or "unstated" for grid in candidates.values()} - {"unstated"}

    if len(stated(grids)) <= 1:
        return dict(grids)
    note = "The sites' live figures are not on one basis, so none are used."
    averages = {
        name: bundled(regions.find_region(grid.source.region or regions.WORLD), [note])
        for name, grid in grids.items()
        if grid.source.kind == "live"
    }
    if len(found := stated({**grids, **averages})) > 1:
        words = " and ".join(sorted(BASIS_WORDS.get(basis, basis) for basis in found))
        raise InputError(
            f"The sites' figures cannot be compared: they are {words}.",
            "Name one site, or add them again with --intensity files on one basis.",
        )
    return {**grids, **averages}


def probe(sites: Sites, named: Sequence[Site]) -> None:
    """Ask those that have not been heard from lately, all at once."""

    def ask(site: Site) -> None:
        try:
            sites.note_health(site.name, transport.describe(site, _PROBE_S)["trouble"])
        except transport.Unreachable as error:
            sites.note_health(site.name, error.cause)

    def is_fresh(site: Site) -> bool:
        health = sites.health(site.name)
        return bool(health and 0 <= time.time() - health.at < _GOOD_NEWS_HOLDS_S)

    with ThreadPoolExecutor() as pool:
        list(pool.map(ask, [site for site in named if not is_fresh(site)]))


def check_slurm_options(options: Sequence[str]) -> None:
    for long, short, remedy in _REFUSED:
        if directives.value(options, long, short) is not None:
            raise InputError(f"Slurm's {long} cannot be used through ecosched.", remedy)


def check_site(site: Site, command: Sequence[str], siting: Siting, gpus: int | None) -> None:
    if not site.slurm and (siting.directives or (siting.nodes or 1) > 1 or siting.slurm_options):
        raise InputError(
            f"A batch script, --nodes and --slurm-option need Slurm, which {site.name} lacks.",
            "Name only sites that were added with --slurm.",
        )
    if gpus and site.gpus is not None and gpus > site.gpus:
        raise InputError(
            f"--gpus {gpus} is more than the {site.gpus} of {site.name}.", "Ask for fewer."
        )
    script = next(filter(launch.names_a_script, command[:2]), "")
    if not site.shared and os.path.normpath(script).startswith("../"):
        raise InputError(
            f"{script} is outside the working directory, so it would not reach {site.name}.",
            "Submit from a folder that holds it.",
        )


def check_command(command: Sequence[str]) -> list[str]:
    """The site resolves the command, so this can check little. Returns its #SBATCH lines."""
    if not command:
        return []
    first = command[0]
    if os.path.basename(first) == "sbatch":
        raise InputError("ecosched calls sbatch itself.", "Leave it out, and name the script.")
    if launch.names_a_script(first) and not (os.path.isabs(first) or os.path.isfile(first)):
        raise launch.not_found(first)
    lines = directives.read(first) if os.path.isfile(first) else []
    check_slurm_options(directives.words(lines))
    return lines


def measure_project(home: Home, directory: str, command: Sequence[str]) -> int:
    names = transfer.files_to_send(directory, str(home.state))
    for word in command[:2]:
        name = os.path.relpath(os.path.join(directory, word), directory)
        here = not name.startswith("../") and os.path.isfile(os.path.join(directory, name))
        if here and launch.names_a_script(word) and name not in names:
            raise InputError(
                f"{word} would not be sent: .gitignore, a link or a virtual environment hides it.",
                "Move it, or take it out of .gitignore.",
            )
    return transfer.size_bytes(directory, names)


def transfer_co2_g(size_bytes: int, grids: Sequence[Grid]) -> float:
    """The route is unknown, so it is priced at the dirtiest of the job's grids."""
    now, g_per_kwh = time.time(), 0.0
    for grid in grids:
        with suppress(EcoschedError):
            g_per_kwh = max(g_per_kwh, grid.series(now, now + 1).mean(now, now + 1))
    return Transfer(size_bytes).energy_kwh * g_per_kwh


def option_for(sites: Sites, name: str, grids: Mapping[str, Grid], size_bytes: int) -> Offer:
    site, source = sites.get(name), grids[name].source
    send_bytes = 0 if site.shared else size_bytes
    send_co2_g = transfer_co2_g(send_bytes, list(grids.values()))
    pue = site.pue or source.pue or 1.0
    return Offer(name, source, pue, send_bytes, send_co2_g, unreachable=sites.is_down(name))


def folder_on(home: Home, job: Job, site: str) -> JobFolder:
    return JobFolder(home, job.with_values(moves.to_site(job, site)))


def keep_rows(home: Home, job: Job, grids: Mapping[str, Grid]) -> None:
    """Copy the figures of each site that has a file of its own."""
    for name, grid in grids.items():
        if grid.rows:
            rows = grid.rows.between(job.submitted_at, grid.rows.end)
            folder_on(home, job, name).keep_intensity(rows)
