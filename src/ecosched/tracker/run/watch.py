"""Following a job's progress: by the user's pattern, else the hook, else its output."""

import math
import os
import pty
import signal
import termios
import tty
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ecosched.system import atomic
from ecosched.tracker.launch import Launch
from ecosched.tracker.progress.hook_folder import HookFolder, HookProgress
from ecosched.tracker.progress.pilot import StopRule, extrapolate
from ecosched.tracker.progress.reader import OUTPUT, Mark, Progress, ProgressReader, interpolate
from ecosched.tracker.records import ProgressSpec, Sample
from ecosched.tracker.run.folder import RunDir, Status

_CHUNK_BYTES = 65536
_PARSED_BYTES = 8192  # of each reading, so that parsing never slows a very chatty job
_PATTERN_LIMIT_S = 1.0
_MOST_POINTS = 1000
_PUBLISH_SHARE_OF_AGE, _PUBLISH_AT_LEAST_EVERY_S = 0.05, 10.0


def _too_slow(*_: object) -> None:
    raise TimeoutError


class ProgressWatch:
    def __init__(self, run: RunDir, spec: ProgressSpec) -> None:
        self._has_pattern = spec.pattern is not None
        self._output = ProgressReader(spec.epochs, spec.steps, spec.pattern)
        self._hook = HookProgress(spec.epochs, spec.steps)
        self._folder = HookFolder(run.hook_folder)

    def see_output(self, chunk: bytes, elapsed_s: float) -> None:
        cut = b"\n" if len(chunk) > _PARSED_BYTES else b""
        text = (cut + chunk[-_PARSED_BYTES:]).decode(errors="replace")
        if not self._has_pattern:
            return self._output.feed(text, elapsed_s)
        signal.signal(signal.SIGALRM, _too_slow)  # a pattern can backtrack for hours
        with suppress(TimeoutError):
            signal.setitimer(signal.ITIMER_REAL, _PATTERN_LIMIT_S)
            try:
                self._output.feed(text, elapsed_s)
            finally:
                signal.setitimer(signal.ITIMER_REAL, 0)

    def see_hook(self, sample: Sample, living: set[int]) -> None:
        for pid, record in self._folder.new_records(living):
            elapsed_s = max(sample.active_s - (sample.time - record["time"]), 0.0)
            if "text" not in record:
                self._hook.feed(pid, record, elapsed_s, living)
            elif not self._has_pattern:
                self._output.feed_lines(record["text"].splitlines(), elapsed_s)

    @property
    def expects_training(self) -> bool:
        return bool(self._folder.pids())

    def exact_marks(self, seen: Progress) -> list[Mark]:
        """The marks behind a reading, as they were taken."""
        return seen.marks if seen.source == OUTPUT or self._has_pattern else self._hook.marks

    def progress(self) -> Progress | None:
        printed = self._output.progress()
        if self._has_pattern:
            return printed
        printed_epochs = printed.total if printed and printed.unit == "epoch" else None
        hooked = self._hook.progress(printed_epochs)
        if not (hooked and printed):
            return hooked or printed
        # A loop that the hook can see no epochs in may be just one of those that are printed.
        printed_is_wider = hooked.doubt or (hooked.unit == "step" and self._output.epochs_given)
        if printed.total and (not hooked.total or (printed_is_wider and printed_epochs)):
            return replace(printed, ranks=hooked.ranks)
        return hooked


class RunWatch:
    """A full run's progress, and an estimate that improves as it goes."""

    def __init__(self, run: RunDir, spec: ProgressSpec, from_start: bool) -> None:
        self._run = run
        self._watch = ProgressWatch(run, spec)
        logs = (run.output, run.errors)
        self._offsets = {log: 0 if from_start else _size_bytes(log) for log in logs}
        self._energy_j_at: list[tuple[float, float]] = [(0.0, 0.0)]
        self._point_gap_s = self._publish_at_s = 0.0
        self._epochs_ended = max((epoch for epoch, _ in run.epoch_ends()), default=0)

    def update(self, sample: Sample, living: set[int], final: bool) -> None:
        for log in self._offsets:
            if chunk := self._new_output(log):
                self._watch.see_output(chunk, sample.active_s)
        self._watch.see_hook(sample, living)
        if sample.active_s > self._energy_j_at[-1][0] + self._point_gap_s:
            self._energy_j_at.append((sample.active_s, sample.energy_j))
            if len(self._energy_j_at) > _MOST_POINTS:
                self._energy_j_at = self._energy_j_at[::2]
                self._point_gap_s = 2 * sample.active_s / _MOST_POINTS
        if (final or sample.active_s >= self._publish_at_s) and (seen := self._watch.progress()):
            gap_s = min(sample.active_s * _PUBLISH_SHARE_OF_AGE, _PUBLISH_AT_LEAST_EVERY_S)
            self._publish_at_s = sample.active_s + gap_s
            estimate = extrapolate(seen, [*self._energy_j_at, (sample.active_s, sample.energy_j)])
            newest = replace(seen, marks=seen.marks[-1:])
            self._run.write_status(Status(sample.active_s, newest, estimate=estimate))
            self._note_epochs(seen)

    def _new_output(self, log: Path) -> bytes:
        size_bytes, offset = _size_bytes(log), self._offsets[log]
        self._offsets[log] = size_bytes
        if size_bytes <= offset:
            return b""
        start = max(offset, size_bytes - _PARSED_BYTES - 1)
        with open(log, "rb") as file:
            return os.pread(file.fileno(), size_bytes - start, start)

    def _note_epochs(self, seen: Progress) -> None:
        ended = math.floor(seen.done)
        if seen.unit != "epoch" or ended <= self._epochs_ended:
            return
        time_at = [(done, at_s) for at_s, done in self._watch.exact_marks(seen)]
        # Epochs that passed between two readings are kept as one entry.
        epochs = {math.floor(done) for done, _ in time_at if done >= self._epochs_ended + 1}
        for epoch in sorted(epoch for epoch in epochs if epoch >= time_at[0][0]):
            self._run.append_epoch_end(epoch, interpolate(time_at, epoch))
        self._epochs_ended = ended


def _size_bytes(path: Path) -> int:
    try:
        return os.stat(path).st_size
    except OSError:
        return 0


def _mentions_epochs(launch: Launch) -> bool:
    text = " ".join(launch.argv[1:])
    with suppress(OSError), open(launch.script or os.devnull, errors="replace") as script:
        text += script.read(1_000_000)
    return "epoch" in text.lower()


class PilotWatch:
    """Reads a pilot's output as it comes, and says when to stop."""

    def __init__(
        self, run: RunDir, spec: ProgressSpec, limit_s: float | None, launch: Launch
    ) -> None:
        self._run = run
        self._watch = ProgressWatch(run, spec)
        self._rule = StopRule(
            limit_s,
            total_given=bool(spec.epochs or spec.steps),
            expects_epochs=bool(spec.epochs) or _mentions_epochs(launch),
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
        self._watch.see_hook(sample, living)
        progress, elapsed_s = self._watch.progress(), sample.elapsed_s
        target_s = self._rule.target_s(progress, elapsed_s, self._watch.expects_training)
        self._run.write_status(Status(elapsed_s, progress, target_s))
        return elapsed_s >= target_s
