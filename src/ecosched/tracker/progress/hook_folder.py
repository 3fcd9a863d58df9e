"""The supervisor's end of the hook: putting it into a job, and judging what it reports."""

import json
import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from ecosched.system import atomic
from ecosched.tracker.progress.reader import Mark, Progress, Track, interpolate

SITE = Path(__file__).parents[1] / "hook" / "site"  # running jobs have it in their PYTHONPATH
VARIABLE = "ECOSCHED_HOOK"


class Stepper(NamedTuple):
    """A process that has answered a request to hold."""

    steps: int
    held: bool
    ranks_here: int  # in its process group and on this host; zero if it is in none


def without_hook(environment: dict[str, str]) -> dict[str, str]:
    """A job submitted from inside another must not report to that one."""
    if VARIABLE not in environment:
        return environment
    kept = {name: value for name, value in environment.items() if name != VARIABLE}
    own_path = kept.pop("PYTHONPATH", "").split(os.pathsep)
    own_path = [entry for entry in own_path if not entry.endswith("tracker/hook/site")]
    return kept | ({"PYTHONPATH": os.pathsep.join(own_path)} if any(own_path) else {})


class HookFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._offsets: dict[int, int] = {}

    def install(self, environment: dict[str, str]) -> dict[str, str]:
        """The environment in which Python processes load the hook."""
        atomic.make_private_dir(self.path)
        (self.path / "hold").touch(0o600)
        self.hold_at(0)
        search_path = os.pathsep.join(filter(None, [str(SITE), environment.get("PYTHONPATH")]))
        return environment | {VARIABLE: str(self.path), "PYTHONPATH": search_path}

    def pids(self) -> list[int]:
        """The processes that have loaded a training library, living or not."""
        try:
            return [int(name[:-6]) for name in os.listdir(self.path) if name.endswith(".marks")]
        except (OSError, ValueError):
            return []

    def new_records(self, living: set[int]) -> Iterator[tuple[int, dict[str, Any]]]:
        for pid in self.pids():
            path, offset = self.path / f"{pid}.marks", self._offsets.get(pid, 0)
            with suppress(OSError):
                size_bytes = path.stat().st_size
                if size_bytes > offset:
                    with open(path, "rb") as file:
                        file.seek(offset)
                        whole, end, _ = file.read().rpartition(b"\n")
                    self._offsets[pid] = offset + len(whole + end)
                    for line in whole.splitlines():
                        with suppress(ValueError):
                            yield pid, json.loads(line)
                elif not size_bytes and pid not in living and not os.path.exists(f"/proc/{pid}"):
                    path.unlink()  # spawned DataLoader workers would leave thousands

    def hold_at(self, steps: int) -> None:
        """Zero lets every process go on."""
        with suppress(FileNotFoundError), open(self.path / "hold", "r+b", buffering=0) as file:
            file.write(b"%20d" % steps)  # in place, since the hook keeps the file open

    def steppers(self, living: set[int]) -> dict[int, Stepper]:
        answers = {pid: atomic.read_json(self.path / f"{pid}.steps") for pid in living}
        return {pid: Stepper(**answer) for pid, answer in answers.items() if answer}

    def has_stepped(self, pid: int) -> bool:
        with suppress(OSError), open(self.path / f"{pid}.marks", "rb") as file:
            file.seek(max(0, os.fstat(file.fileno()).st_size - 16384))
            return b'"steps"' in file.read()
        return False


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
