"""A stored job, in a site's terms."""

import hashlib
import math
import os
import socket
import time
from dataclasses import asdict, replace

from ecosched.errors import InputError
from ecosched.scheduler.accounting import budgets
from ecosched.scheduler.backends.far import directives
from ecosched.scheduler.backends.protocol import Order
from ecosched.scheduler.backends.sites import Site
from ecosched.scheduler.backends.transport import Message
from ecosched.scheduler.jobs.folder import JobFolder
from ecosched.scheduler.jobs.job import Job, State
from ecosched.scheduler.jobs.moves import siting_of
from ecosched.system.home import Home
from ecosched.tracker.launch import Launch
from ecosched.tracker.progress.pilot import LIMIT_S
from ecosched.tracker.records import RunSpec

_PILOT_SPARE_MINUTES = 10
_GPU_OPTIONS = ("--gres", "--gpus", "-G")
_NO_COPY_LIMIT_BYTES = 1e18


def project_name(home: Home, site: Site, directory: str) -> str:
    whose = ascii((socket.gethostname(), str(home.state), site.name, directory))
    return hashlib.sha256(whose.encode()).hexdigest()[:16]


def _slurm_options(job: Job, site: Site) -> tuple[list[str], list[str]]:
    """#SBATCH lines, the site's before the script's; and what was typed, which beats both."""
    request, siting = job.request, siting_of(job)
    defaults = {"--job-name": job.name, "--partition": site.partition, "--account": site.account}
    if siting.nodes and not siting.directives:
        defaults["--ntasks-per-node"] = "1"
    if not _may_use_srun(job):  # what it used in its pilot, which may have been elsewhere
        names_gpus = any(
            o.startswith(_GPU_OPTIONS) for o in site.slurm_options + siting.slurm_options
        )
        defaults["--gres"] = f"gpu:{job.gpus}" if job.gpus and not names_gpus else None
        defaults["--cpus-per-task"] = str(job.cpus) if job.cpus > 1 else None
    typed = {
        "--nodes": siting.nodes,
        "--cpus-per-task": request.cpus,
        "--gres": request.gpus and f"gpu:{request.gpus}",
        "--mem": request.memory_gb and f"{math.ceil(request.memory_gb * 1e9 / 2**20)}M",
    }
    lines = [f"{option}={value}" for option, value in defaults.items() if value]
    options = [f"{option}={value}" for option, value in typed.items() if value]
    options += siting.slurm_options
    if job.state == State.PILOTING and request.pilot:  # a short job gets a node sooner
        minutes = math.ceil((request.pilot.limit_s or LIMIT_S) / 60) + _PILOT_SPARE_MINUTES
        options.append(f"--time={minutes}")
    return [*map(directives.line_for, lines + site.slurm_options), *siting.directives], options


def order_for(home: Home, job: Job, site: Site) -> Message:
    request, siting, folder = job.request, siting_of(job), JobFolder(home, job)
    if not (launch := Launch.load(folder.launch_file)):
        raise InputError("Its saved environment is gone.")
    names = siting.exported if site.ssh else ["PATH", *siting.exported]
    lines, options = _slurm_options(job, site) if site.slurm else ([], [])
    piloting = job.state == State.PILOTING
    order = Order(
        request.command,
        request.directory,
        None if site.shared else project_name(home, site, request.directory),
        {name: launch.environment[name] for name in names if name in launch.environment},
        site.setup,
        request.cpus if piloting else job.cpus,
        request.gpus if piloting else job.gpus,
        request.gpus is not None,
        site.cpus,
        site.gpus,
        script=bool(siting.directives),
        uses_srun=site.slurm and _may_use_srun(job),
        directives=lines,
        sbatch_options=options,
    )
    pilot = request.pilot if piloting else None
    if pilot and not site.shared:
        pilot = replace(pilot, copy_limit_bytes=_NO_COPY_LIMIT_BYTES)
    limits = [] if piloting else budgets.for_run(job, folder.grid(), _soonest(job))
    spec = RunSpec("", pilot=pilot, progress=request.progress, budgets=limits)
    return {"order": asdict(order), "spec": asdict(spec)}


def _soonest(job: Job) -> float:
    return max(time.time(), job.request.not_before or 0)


def _may_use_srun(job: Job) -> bool:
    program = os.path.basename(job.request.command[0])
    return bool(siting_of(job).directives) or not (
        program.startswith("python") or program.endswith(".py")
    )
