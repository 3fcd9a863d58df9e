"""How far a job has come, judged from what the hook reports."""

import math
from typing import Any

from ecosched.tracker.progress.reader import Mark, Progress, Track, interpolate

WARM_UP_EPOCHS = 0.25
_MOST_MARKS = 200
_SILENT_RANK_S = 60.0
_SEVERAL = "It trains in one process after another, and this is for the latest alone."


class HookProgress:
    def __init__(self, epochs: int | None, steps: int | None) -> None:
        self._given_epochs, self._given_steps = epochs, steps
        self._pid: int | None = None
        self._presumed_alive_until_s = 0.0
        self._followed_several = False
        self._latest: dict[str, Any] = {}
        self._units, self._steps = Track(None), Track(None)

    @property
    def marks(self) -> list[Mark]:
        return self._units.marks

    def feed(self, pid: int, record: dict[str, Any], elapsed_s: float, living: set[int]) -> None:
        if pid != self._pid:
            if self._pid in living or elapsed_s < self._presumed_alive_until_s:
                return
            self._followed_several = self._pid is not None
            self._pid, self._latest, self._steps = pid, {}, Track(None)
        # A rank that srun started is outside our tree, so only its reports show that it lives.
        outside = record["ranks"] > 1 and pid not in living
        self._presumed_alive_until_s = elapsed_s + _SILENT_RANK_S * outside
        stage = [self._latest.get(key) for key in ("stage", "unit")]
        # More than a whole epoch back is a new training; less may be another phase of this one.
        if stage != [record["stage"], record["unit"]] or record["done"] < self._units.done - 1:
            self._units = Track(None)
        self._latest = record
        self._units.add(elapsed_s, record["done"])
        self._steps.add(elapsed_s, record["steps"])

    def progress(self, printed_epochs: float | None) -> Progress | None:
        """`printed_epochs` is a total seen in the job's output, for a loop that shows none."""
        latest = self._latest
        if not latest:
            return None
        unit, marks, total = latest["unit"], self._units.marks, latest["total"]
        doubt = latest["doubt"] or _SEVERAL * self._followed_several
        within_epoch = False
        if self._given_steps:
            unit, marks, total, doubt = "step", self._steps.marks, self._given_steps, ""
        elif unit == "epoch":
            total = self._given_epochs or total or printed_epochs
            doubt = "" if self._given_epochs else doubt
            if latest["steps_per_epoch"] or any(done % 1 for _, done in marks):
                whole = _whole_epochs(marks)
                marks, within_epoch = whole or marks, not whole
        return Progress(
            unit,
            list(marks),
            total,
            within_epoch=within_epoch,
            source=latest["source"],
            steps_per_epoch=latest["steps_per_epoch"],
            ranks=latest["ranks"],
            doubt=doubt,
        )


def _whole_epochs(marks: list[Mark]) -> list[Mark]:
    """Marks whole epochs apart, up to the newest: each gap then holds one validation."""
    newest = marks[-1][1]
    count = math.floor(newest - marks[0][1] - WARM_UP_EPOCHS)
    if count < 1:
        return []
    time_at = [(done, at_s) for at_s, done in marks]
    back = reversed(range(0, count + 1, math.ceil(count / _MOST_MARKS)))
    return [(interpolate(time_at, newest - epochs), newest - epochs) for epochs in back]
