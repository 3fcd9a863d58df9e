"""Following a job's progress: through a full run, or until its pilot has seen enough."""

import math
import os
import pty
import termios
import tty
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ecosched.system import atomic
from ecosched.tracker.launch import Launch
from ecosched.tracker.progress.combined import PARSED_BYTES, JobProgress
from ecosched.tracker.progress.pilot import StopRule, extrapolate
from ecosched.tracker.progress.reader import Progress, interpolate
from ecosched.tracker.records import ProgressSpec, Sample
from ecosched.tracker.run.folder import RunDir, Status

_CHUNK_BYTES = 65536
_MOST_EPOCHS_A_READING = 50  # more are kept as one entry
_MOST_POINTS = 1000
_PUBLISH_SHARE_OF_AGE, _PUBLISH_AT_LEAST_EVERY_S = 0.05, 10.0


class RunWatch:
    """A full run's progress, and an estimate that improves as it goes."""

    def __init__(self, run: RunDir, spec: ProgressSpec, from_start: bool) -> None:
        self._run = run
        self._watch = JobProgress(run.hook_folder, spec)
        logs = (run.output, run.errors)
        self._offsets = {log: 0 if from_start else _size_bytes(log) for log in logs}
        self._energy_j_at: list[tuple[float, float]] = [(0.0, 0.0)]
        self._point_gap_s = self._publish_at_s = self._read_s = self._written_s = 0.0
        self._epochs_ended = max((epoch for epoch, _ in run.epoch_ends()), default=0)

    def update(self, sample: Sample, living: set[int], succeeded: bool | None) -> None:
        """`succeeded` is None until the job has ended."""
        for log in self._offsets:
            if chunk := self._new_output(log):
                self._time_output(chunk, sample.time - os.stat(log).st_mtime, sample.active_s)
        self._read_s, final = sample.active_s, succeeded is not None
        self._watch.see_processes(sample, living)
        if sample.active_s > self._energy_j_at[-1][0] + self._point_gap_s:
            self._energy_j_at.append((sample.active_s, sample.energy_j))
            if len(self._energy_j_at) > _MOST_POINTS:
                self._energy_j_at = self._energy_j_at[::2]
                self._point_gap_s = 2 * sample.active_s / _MOST_POINTS
        is_due = final or sample.active_s >= self._publish_at_s
        if is_due and (seen := self._watch.progress(succeeded)):
            gap_s = min(sample.active_s * _PUBLISH_SHARE_OF_AGE, _PUBLISH_AT_LEAST_EVERY_S)
            self._publish_at_s = sample.active_s + gap_s
            estimate = extrapolate(seen, [*self._energy_j_at, (sample.active_s, sample.energy_j)])
            newest = replace(seen, marks=seen.marks[-1:])
            self._run.write_status(Status(sample.active_s, newest, estimate=estimate))
            self._note_epochs(seen)

    def _time_output(self, chunk: bytes, age_s: float, now_s: float) -> None:
        """A log is read once a second, but its date tells when the last line was written."""
        written_s = min(max(now_s - age_s, self._read_s), now_s)
        since_s = max(self._written_s, 2 * self._read_s - written_s)
        self._watch.see_output(chunk, written_s, since_s)
        self._written_s = written_s

    def _new_output(self, log: Path) -> bytes:
        size_bytes, offset = _size_bytes(log), self._offsets[log]
        self._offsets[log] = size_bytes
        if size_bytes <= offset:
            return b""
        start = max(offset, size_bytes - PARSED_BYTES - 1)
        with open(log, "rb") as file:
            return os.pread(file.fileno(), size_bytes - start, start)

    def _note_epochs(self, seen: Progress) -> None:
        time_at = [(done, at_s) for at_s, done in self._watch.exact_marks]
        if seen.unit != "epoch" or not time_at:
            return
        first = max(self._epochs_ended + 1, math.ceil(time_at[0][0]))
        last = math.floor(time_at[-1][0])
        stride = max(math.ceil((last - first + 1) / _MOST_EPOCHS_A_READING), 1)
        for epoch in reversed(range(last, first - 1, -stride)):
            self._run.append_epoch_end(epoch, interpolate(time_at, epoch))
            self._epochs_ended = epoch


def _size_bytes(path: Path) -> int:
    try:
        return os.stat(path).st_size
    except OSError:
        return 0


class PilotWatch:
    """Reads a pilot's output as it comes, and says when to stop."""

    def __init__(
        self, run: RunDir, spec: ProgressSpec, limit_s: float | None, launch: Launch
    ) -> None:
        self._run = run
        self._watch = JobProgress(run.hook_folder, spec)
        self._rule = StopRule(
            limit_s,
            total_given=bool(spec.epochs or spec.steps),
            expects_epochs=bool(spec.epochs) or "epoch" in launch.text().lower(),
        )
        # A terminal, because most programs hold their output back from a pipe.
        try:
            self.source, self.job_output = pty.openpty()
            tty.setraw(self.job_output)
            termios.tcsetwinsize(self.job_output, (50, 160))
        except OSError:
            self.source, self.job_output = os.pipe()
        os.set_blocking(self.source, False)
        self._log = atomic.private_opener(str(run.output), os.O_WRONLY | os.O_CREAT | os.O_APPEND)

    def read(self, elapsed_s: float | None) -> bool:
        """Log waiting output, and time it unless `elapsed_s` is None. False if there was none."""
        try:
            chunk = os.read(self.source, _CHUNK_BYTES)
        except OSError:
            return False
        with suppress(OSError):
            os.write(self._log, chunk)
        if elapsed_s is not None:
            self._watch.see_output(chunk, elapsed_s)
        return bool(chunk)

    def has_seen_enough(self, sample: Sample, living: set[int]) -> bool:
        self._watch.see_processes(sample, living)
        progress, elapsed_s = self._watch.progress(), sample.elapsed_s
        target_s = self._rule.target_s(progress, elapsed_s, self._watch.expects_training)
        if elapsed_s >= target_s and (lost := self._watch.lost_hook()):
            seen = progress or Progress("step", [(0.0, 0.0)], None)
            progress = replace(seen, lost_hook=lost)
        self._run.write_status(Status(elapsed_s, progress, target_s))
        return elapsed_s >= target_s
