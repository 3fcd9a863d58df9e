"""What a job can take along to a later start, and saying so at once of what it cannot."""

import os
import re
import shutil
from collections.abc import Sequence
from pathlib import Path

from ecosched.errors import InputError
from ecosched.scheduler.backends import starters
from ecosched.scheduler.jobs.records import LOCAL
from ecosched.scheduler.jobs.spec import JobSpec
from ecosched.system import atomic
from ecosched.system.home import Home
from ecosched.tracker import gpu_view
from ecosched.tracker.launch import Launch, stdin_beside

_DESCRIPTOR = re.compile(r"(?:^|[=:,@])(/(?:dev|proc/self)/fd/(?![012]\b)\d+)$")
_NEEDS_AGENT = re.compile(r"\b(ssh|scp|sftp|rsync|git (push|pull|fetch|clone))\s")


def refuse_descriptors(command: Sequence[str]) -> None:
    for found in filter(None, map(_DESCRIPTOR.search, command)):
        if os.path.exists(found[1]):
            raise InputError(
                f"{found[1]} lasts only as long as this command, so the job could not read or "
                "write it later. It usually comes from <(...) or >(...).",
                "Use a file, or let the job make it: bash -c 'COMMAND <(...)'. `ecosched run` "
                "passes it on as it is.",
            )


def keep_stdin(launch_file: Path) -> None:
    target = stdin_beside(launch_file)
    with (
        open(0, "rb", closefd=False) as given,
        open(target, "wb", opener=atomic.private_opener) as kept,
    ):
        shutil.copyfileobj(given, kept)
        kept.flush()
        os.fsync(kept.fileno())


def share_stdin(launch_file: Path, other_launch_file: Path) -> None:
    """Each job has a name of its own for the one copy, so any of them can be cleared away."""
    source, target = stdin_beside(launch_file), stdin_beside(other_launch_file)
    if source.exists() and not target.exists():
        try:
            os.link(source, target)
        except OSError:
            shutil.copy(source, target)


def arrange(home: Home, spec: JobSpec, launch: Launch | None) -> list[str]:
    """Returns a warning for each thing that the job may yet have to do without."""
    if not launch or LOCAL not in (spec.sites or [LOCAL]):
        return []
    found = starters.leave_one_if_needed(home, launch)
    if spec.gpus and (last := max(gpu_view.places(launch), default=0)) >= spec.gpus:
        found.append(f"The job names cuda:{last}, which it does not see with --gpus {spec.gpus}.")
    variables = launch.environment.keys()
    if {"SSH_AUTH_SOCK", "SSH_CONNECTION"} <= variables and _NEEDS_AGENT.search(launch.text()):
        found.append(
            "The job seems to use ssh, and a forwarded agent ends with this login. Give it a key "
            "that is on this machine."
        )
    if "SLURM_JOB_ID" in variables and "ECOSCHED_RUN" not in variables:
        found.append(
            "This shell is in a Slurm allocation, which may end before the job does. To have "
            "Slurm run it, see `ecosched site add --help`."
        )
    return found
