"""The supervisor's side of a pilot: read its output as it comes, and say when to stop."""

import os
import pty
import termios
import tty
from contextlib import suppress
from dataclasses import asdict

from ecosched import atomic
from ecosched.tracker.launch import Launch
from ecosched.tracker.pilot import PilotStatus, StopRule
from ecosched.tracker.progress import ProgressReader
from ecosched.tracker.rundir import PilotSpec, RunDir

_CHUNK_BYTES = 65536
_PARSED_BYTES = 8192  # of each chunk, so that parsing never slows a very chatty job


def _mentions_epochs(launch: Launch) -> bool:
    text = " ".join(launch.argv[1:])
    with suppress(OSError), open(launch.script or os.devnull, errors="replace") as script:
        text += script.read(1_000_000)
    return "epoch" in text.lower()


class PilotWatch:
    def __init__(self, run: RunDir, spec: PilotSpec, launch: Launch) -> None:
        self._run = run
        self._reader = ProgressReader(spec.epochs, spec.steps)
        self._rule = StopRule(
            spec.limit_s,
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
            cut = b"\n" if len(chunk) > _PARSED_BYTES else b""
            self._reader.feed((cut + chunk[-_PARSED_BYTES:]).decode(errors="replace"), elapsed_s)
        return bool(chunk)

    def has_seen_enough(self, elapsed_s: float) -> bool:
        progress = self._reader.progress()
        status = PilotStatus(elapsed_s, self._rule.target_s(progress, elapsed_s), progress)
        with suppress(OSError):
            atomic.write_json(self._run.progress_file, asdict(status), durable=False)
        return elapsed_s >= status.target_s
