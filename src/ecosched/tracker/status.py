"""What a supervisor publishes about its job's progress."""

from contextlib import suppress
from dataclasses import asdict, dataclass

from ecosched import atomic
from ecosched.tracker.estimate import RunEstimate
from ecosched.tracker.progress import Progress
from ecosched.tracker.rundir import RunDir, from_stored


@dataclass(frozen=True)
class Status:
    elapsed_s: float  # pauses left out, here and in the marks
    progress: Progress | None
    target_s: float | None = None  # when a pilot expects to stop
    estimate: RunEstimate | None = None  # of the whole job, by a full run


def write_status(run: RunDir, status: Status) -> None:
    with suppress(OSError):
        atomic.write_json(run.progress_file, asdict(status), durable=False)


def read_status(run: RunDir) -> Status | None:
    stored = atomic.read_json(run.progress_file)
    if not stored:
        return None
    parts = {
        "progress": stored["progress"] and from_stored(Progress, stored["progress"]),
        "estimate": stored["estimate"] and from_stored(RunEstimate, stored["estimate"]),
    }
    return from_stored(Status, stored | parts)
