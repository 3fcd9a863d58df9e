"""The supervisor's side of a pilot: read its output as it comes, and say when to stop."""

import os
import pty
import termios
import tty
from contextlib import suppress

from ecosched import atomic
from ecosched.tracker.launch import Launch
from ecosched.tracker.pilot import StopRule
from ecosched.tracker.rundir import ProgressSpec, RunDir, Sample
from ecosched.tracker.status import Status, write_status
from ecosched.tracker.watch import ProgressWatch

_CHUNK_BYTES = 65536


def _mentions_epochs(launch: Launch) -> bool:
    text = " ".join(launch.argv[1:])
    with suppress(OSError), open(launch.script or os.devnull, errors="replace") as script:
        text += script.read(1_000_000)
    return "epoch" in text.lower()


class PilotWatch:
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
        write_status(self._run, Status(elapsed_s, progress, target_s))
        return elapsed_s >= target_s
