"""Marking jobs whose figures are due in MLflow. A worker sends them, so no round waits."""

import traceback
from collections.abc import Iterable
from pathlib import Path

from ecosched import config
from ecosched.errors import InputError
from ecosched.scheduler.jobs.folder import JobFolder
from ecosched.scheduler.jobs.job import Job, State
from ecosched.system import atomic, locks, workers
from ecosched.system.home import Home


def is_wanted(home: Home) -> bool:
    try:
        return config.load(home.config).mlflow
    except (InputError, OSError):  # a slip in the settings must not keep a job from starting
        return False


def outbox(home: Home) -> Path:
    return home.state / "mlflow"


def marks(home: Home) -> list[Path]:
    """Each is named by a job's key."""
    return list(outbox(home).glob("[!.]*.due"))


def note_files(home: Home, job: Job) -> list[Path]:
    return sorted(JobFolder(home, job).path.glob("run-*/mlflow.json"))


def post(home: Home, jobs: Iterable[Job]) -> None:
    """For jobs that have ended, or been priced again. Never raises."""
    try:
        ended = [job for job in jobs if job.state == State.DONE]
        for job in ended:
            if note_files(home, job):
                mark = atomic.make_private_dir(outbox(home)) / f"{job.key}.due"
                atomic.write_json(mark, job.revision, durable=False)
        if ended and marks(home) and (lock := locks.try_lock(outbox(home) / "lock")) is not None:
            workers.spawn("api.mlflow", home.arguments, log=home.state / "mlflow.log", lock=lock)
    except Exception:
        home.log(f"Could not start to send figures to MLflow.\n{traceback.format_exc()}")
