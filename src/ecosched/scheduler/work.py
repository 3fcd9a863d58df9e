"""How many epochs and steps a run did, kept with its figures so that runs can be compared."""

from dataclasses import dataclass

from ecosched.tracker.rundir import RunDir
from ecosched.tracker.status import read_status


@dataclass(frozen=True)
class Work:
    epochs: float | None = None
    steps: float | None = None
    total_epochs: float | None = None
    total_steps: float | None = None


def of(run: RunDir) -> Work | None:
    status = read_status(run)
    if not (progress := status and status.progress):
        return None
    done, total, per_epoch = progress.done, progress.total, progress.steps_per_epoch
    if progress.unit != "epoch":
        return Work(steps=done, total_steps=total)
    done = max(done, max((epoch for epoch, _ in run.epoch_ends()), default=0))
    if not per_epoch:
        return Work(epochs=done, total_epochs=total)
    return Work(done, round(done * per_epoch), total, total and round(total * per_epoch))
