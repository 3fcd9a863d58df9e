"""Starting the sites' couriers. Nothing here waits, so no site can hold up a tick."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from ecosched.scheduler.backends.sites import Sites
from ecosched.scheduler.jobs.job import Job, Kind, State
from ecosched.scheduler.jobs.records import LOCAL
from ecosched.system import locks, workers
from ecosched.system.home import Home


def is_served(job: Job) -> bool:
    runs = job.kind == Kind.QUEUED or job.state == State.PILOTING
    return job.site != LOCAL and job.state != State.DONE and runs


def lock_of(home: Home, site: str) -> Path:
    return Sites(home).folder(site) / "courier.lock"


def interest_of(home: Home, site: str) -> Path:
    """Touched while a command wants fresh news."""
    return Sites(home).folder(site) / "interest"


def nudge(home: Home, jobs: Sequence[Job], eager: bool = False) -> None:
    for site in {job.site for job in jobs if is_served(job)}:
        with suppress(OSError):
            if eager:
                interest_of(home, site).touch(0o600)
            if (lock := locks.try_lock(lock_of(home, site))) is not None:
                arguments = [str(home.state), str(home.config), site]
                module = "scheduler.courier"
                workers.spawn(module, arguments, log=home.daemon_log, lock=lock)
