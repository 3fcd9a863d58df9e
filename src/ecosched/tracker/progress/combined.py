"""A job's progress from all that tells it: the user's pattern, else its loops, else its output."""

import signal
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from ecosched.tracker.progress import nest
from ecosched.tracker.progress.counters import Count, Line
from ecosched.tracker.progress.family import Family, look_from
from ecosched.tracker.progress.hook_folder import HookFolder
from ecosched.tracker.progress.reader import Mark, Progress, ProgressReader
from ecosched.tracker.records import ProgressSpec, Sample

PARSED_BYTES = 8192  # of each reading, so that parsing never slows a very chatty job
_PATTERN_LIMIT_S = 1.0
_BRIEF_EPOCH_S = 3.0
_LONE_COUNTER = "only one counter was seen, which may be a preamble or one epoch"


def _too_slow(*_: object) -> None:
    raise TimeoutError


def _is_too_quick_for_looks(marks: list[Mark]) -> bool:
    (first_s, first), (last_s, last) = marks[0], marks[-1]
    return last_s - first_s <= _BRIEF_EPOCH_S * (last - first)


class JobProgress:
    def __init__(self, hook_folder: Path, spec: ProgressSpec) -> None:
        self._spec, self._folder = spec, HookFolder(hook_folder)
        self._output = ProgressReader(spec.epochs, spec.steps, spec.pattern)
        self._family, self._nest = Family(), nest.Nest(spec.epochs, spec.steps)
        self._steps: dict[int, tuple[int, int]] = {}
        self._elapsed_s = 0.0
        self.exact_marks: list[Mark] = []  # behind the latest reading, as they were taken

    def see_output(self, chunk: bytes, elapsed_s: float, since_s: float | None = None) -> None:
        cut = b"\n" if len(chunk) > PARSED_BYTES else b""
        text = (cut + chunk[-PARSED_BYTES:]).decode(errors="replace")
        if self._spec.pattern is None:
            return self._output.feed(text, elapsed_s, since_s)
        signal.signal(signal.SIGALRM, _too_slow)  # a pattern can backtrack for hours
        with suppress(TimeoutError):
            signal.setitimer(signal.ITIMER_REAL, _PATTERN_LIMIT_S)
            try:
                self._output.feed(text, elapsed_s, since_s)
            finally:
                signal.setitimer(signal.ITIMER_REAL, 0)

    def see_processes(self, sample: Sample, living: set[int]) -> None:
        family, stage, self._elapsed_s = self._family, self._family.stage, sample.active_s
        records = sorted(self._folder.new_records(living), key=lambda each: each[1]["time"])
        # What a process said before it ended belongs to the stage that it was in.
        ended = [pid not in living and family.knows(pid) for pid, _ in records]
        last = max((place for place, has_ended in enumerate(ended, 1) if has_ended), default=0)
        self._feed(records[:last], sample)
        family.refresh(living, sample.active_s)
        self._feed(records[last:], sample)
        if not family.is_hooked:
            self._nest.add(family.look()[0], sample.active_s)
        is_given = self._spec.epochs or self._spec.steps or self._spec.pattern
        if stage and family.stage not in (stage, None) and not is_given:
            self._output.next_stage()
        self._output.argv = family.argv or self._output.argv

    def _feed(self, records: list[tuple[int, dict[str, Any]]], sample: Sample) -> None:
        latest = dict(records)
        for pid, record in records:
            at_s = max(sample.active_s - (sample.time - record["time"]), 0.0)
            if "epochs" in record:
                if self._spec.pattern is None:
                    self._output.see(Line(Count(*record["epochs"]), is_bar=True), at_s)
                continue
            if not record["looks"]:
                self._nest.add_import(at_s)
                continue
            self._family.note(pid, [look_from(look) for look in record["looks"]], at_s)
            self._steps[pid] = record["steps"], record["ranks"]
            if len(latest) > 2 and record is not latest[pid]:
                continue  # many workers say much the same
            look, pids = self._family.look()
            # A launcher that only repeats its child's last look is no sighting of the child.
            is_echo = pid != pids[-1] and look.levels == self._nest.latest.levels
            if pid in pids and not is_echo:
                self._nest.add(look, at_s, *self._steps[pids[-1]])

    @property
    def expects_training(self) -> bool:
        return bool(self._folder.pids())

    def lost_hook(self) -> str:
        return self._family.lost_hook() if self._spec.hook else ""

    def progress(self, succeeded: bool | None = None) -> Progress | None:
        """`succeeded` is known once the job has ended."""
        printed = self._output.progress(self._elapsed_s if succeeded else None)
        if self._spec.pattern is not None and not printed:
            return None
        epochs = printed.total if printed and printed.unit == "epoch" else None
        looped = None if self._spec.pattern else self._nest.progress(epochs, succeeded)
        if printed and (not looped or self._is_better(printed, looped)):
            printed = self._in_context(replace(printed, ranks=looped.ranks if looped else 1))
            self.exact_marks = [] if self._output.is_unsure_of_ends else printed.marks
            return printed
        # Lines are timed more closely than looks.
        self.exact_marks = self._nest.exact_marks
        if printed and looped and not printed.within_epoch:
            printed = self._in_context(printed)
            if (printed.unit, printed.total) == (looped.unit, looped.total):
                if not self._output.is_unsure_of_ends:
                    self.exact_marks = printed.marks
                elif succeeded is None and _is_too_quick_for_looks(printed.marks):
                    self.exact_marks = []  # the job's end will tell what each line meant
        return looped

    def _is_better(self, printed: Progress, looped: Progress) -> bool:
        if not printed.total:
            return not looped.total and len(printed.marks) > 1 and printed.unit == "epoch"
        if self._spec.epochs and looped.unit != "epoch":
            return True
        if looped.has_ended:
            return printed.marks[-1][0] > looped.marks[-1][0] + 1 and printed.total != looped.total
        if not looped.total or len(looped.marks) < 3 <= len(printed.marks):
            return True
        if self._spec.steps:
            return not self._nest.counts_steps
        # Epochs that no loop on the stack accounts for.
        is_wider = "?" in looped.loops or not self._family.is_hooked
        return printed.unit == "epoch" and looped.unit != "epoch" and is_wider

    def _in_context(self, printed: Progress) -> Progress:
        if not printed.total or self._spec.epochs or self._spec.steps:
            return printed
        printed = nest.scaled(
            printed, self._nest.around(printed.marks[0][0] + 1), self._nest.latest
        )
        is_placed = self._family.is_hooked and self._nest.latest.levels  # so what follows is known
        if printed.may_repeat and not (printed.doubt or is_placed):
            return replace(printed, doubt=_LONE_COUNTER)
        return printed
