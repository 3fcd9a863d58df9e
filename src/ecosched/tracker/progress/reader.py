"""How far a job has come, judged from the counters in its output."""

import math
import re
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise

from ecosched.tracker.progress.counters import Count, Line, parse_line, pattern_parser

_MOST_MARKS = 2000
_MOST_TRACKS = 50
_MOST_ROUNDS = 200
OUTPUT = "its output"

Mark = tuple[float, float]
"""Seconds since launch, and units of work done by then."""


@dataclass(frozen=True)
class Progress:
    unit: str
    marks: list[Mark]
    total: float | None
    unsure_units: float = 0.0  # the total may be more than stated by this much
    within_epoch: bool = False  # no whole epoch was timed, so neither was validation
    may_repeat: bool = False  # the counter could be one epoch or stage, not the whole job
    source: str = OUTPUT
    steps_per_epoch: float | None = None
    ranks: int = 1
    doubt: str = ""  # why the total may not be the whole job's
    at_most: bool = False  # the total is a cap
    skipped: float = 0.0  # done before this run, which resumed from there

    @property
    def done(self) -> float:
        return self.marks[-1][1]

    def counted(self) -> tuple[float, float | None, str]:
        """Done, total and unit. Sharded jobs, and those in their first epoch, count in steps."""
        per_epoch = self.steps_per_epoch
        if self.unit == "epoch" and per_epoch and (self.ranks > 1 or self.done < 1):
            total = self.total and round(self.total * per_epoch)
            return round(self.done * per_epoch), total, "step"
        return round(self.done, 2), self.total and round(self.total, 2), self.unit

    def describe(self) -> str:
        done, total, unit = self.counted()
        bound = "at least " if self.doubt else "at most " if self.at_most else ""
        of_total = f" of {bound}{total:,.10g}" if total else ""
        return f"{done:,.10g}{of_total} {unit}{'s' * ((total or done) != 1)}"


def interpolate(points: Sequence[tuple[float, float]], x: float) -> float:
    """Linear between the points, and level beyond them."""
    index = min(max(bisect_left(points, x, key=lambda point: point[0]), 1), len(points) - 1)
    (x0, y0), (x1, y1) = points[index - 1], points[index]
    return y1 if x1 == x0 else y0 + (y1 - y0) * min(max((x - x0) / (x1 - x0), 0), 1)


@dataclass
class Track:
    """One counter, from its first sighting until it starts again."""

    total: float | None
    index: int = 0  # how often it had started again before
    marks: list[Mark] = field(default_factory=list)

    @property
    def done(self) -> float:
        return self.marks[-1][1]

    def add(self, elapsed_s: float, done: float) -> None:
        if self.marks and done <= self.done:
            return
        if len(self.marks) >= _MOST_MARKS:
            self.marks = self.marks[::2]
        elapsed_s = max(elapsed_s, self.marks[-1][0]) if self.marks else elapsed_s
        if len(self.marks) > 1 and elapsed_s == self.marks[-1][0]:
            self.marks.pop()  # of lines read together, only the last was just printed
        self.marks.append((elapsed_s, done))


class ProgressReader:
    def __init__(
        self, epochs: int | None = None, steps: int | None = None, pattern: str | None = None
    ) -> None:
        self._given_epochs, self._given_steps = epochs, steps
        self.epochs_given = bool(epochs)
        self._has_pattern = pattern is not None
        self._parse = parse_line if pattern is None else pattern_parser(pattern, bool(epochs))
        self._pending = ""
        self._epochs = Track(None)
        self._first_epoch_line = Line()
        self._outer_total = math.inf  # of an unlabelled bar that turned out to count epochs
        self._epoch_holds_steps = False  # its number appeared before its steps had run
        self._steps: dict[tuple[str, float | None], list[Track]] = {}

    def feed(self, text: str, elapsed_s: float) -> None:
        *lines, self._pending = re.split(r"[\r\n]", self._pending + text)
        self._pending = self._pending[:4000]
        # A bar has no line end until it is redrawn, which would time it one update late.
        if "%|" in self._pending and "]" in self._pending.partition("%|")[2]:
            lines.append(self._pending)
        self.feed_lines(lines, elapsed_s)

    def feed_lines(self, lines: list[str], elapsed_s: float) -> None:
        for line in filter(None, map(self._parse, lines)):
            if line.nested and not self._is_epoch_loop(line):
                continue
            if (
                line.step
                and not line.nested
                and line.is_bar
                and line.step.total == self._outer_total
            ):
                line = Line(epoch=line.step, is_bar=True)
            if line.epoch:
                self._see_epoch(line, line.epoch, elapsed_s)
            if line.step:
                self._see_step(line, line.step, elapsed_s)

    def _is_epoch_loop(self, inner: Line) -> bool:
        """Tell an epoch's steps from an evaluation, by when the bar opened within its outer one."""
        key = (inner.label, inner.step.total if inner.step else None)
        outer_key = next((other for other in reversed(self._steps) if other != key), None)
        if self._counts_by_bar or not outer_key or not outer_key[1]:
            return True
        outer = self._steps[outer_key][-1]
        if outer.done > 0:
            self._steps.pop(key, None)
            return False
        del self._steps[outer_key]
        self._epochs, self._first_epoch_line = outer, Line(is_bar=True)
        self._outer_total = outer_key[1]
        return True

    @property
    def _counts_by_bar(self) -> bool:
        return self._first_epoch_line.is_bar and not self._first_epoch_line.step

    def _see_epoch(self, line: Line, epoch: Count, elapsed_s: float) -> None:
        if self._counts_by_bar and (line.step or not line.is_bar):
            return  # a bar over epochs already counts them, perhaps from another base
        # "Resuming at epoch 0" or a printed setting may precede the real counter.
        if len(self._epochs.marks) == 1 and (
            epoch.done < self._epochs.done or (epoch.total and not self._epochs.total)
        ):
            self._epochs = Track(None)
        if not self._epochs.marks:
            self._first_epoch_line = line
        self._epochs.total = self._epochs.total or epoch.total
        self._epochs.add(elapsed_s, epoch.done)

    def _see_step(self, line: Line, step: Count, elapsed_s: float) -> None:
        key = (line.label, step.total)
        if key not in self._steps and len(self._steps) >= _MOST_TRACKS:
            del self._steps[next(iter(self._steps))]
        rounds = self._steps.pop(key, [])
        self._steps[key] = rounds  # the most recently active counter comes last
        if not rounds or step.done < rounds[-1].done / 2:  # ranks may print slightly out of order
            if rounds[3:]:  # from here on, only where each round starts and ends matters
                del rounds[-3].marks[1:-1]
            rounds.append(Track(step.total, rounds[-1].index + 1 if rounds else 0))
            del rounds[:-_MOST_ROUNDS]
        rounds[-1].add(elapsed_s, step.done)
        if len(self._epochs.marks) == 1 and step.total and step.done < step.total:
            self._epoch_holds_steps = True

    def progress(self) -> Progress | None:
        """The most trustworthy reading so far; None until some counter has been seen."""
        best = self._best_reading()
        if best and self._has_pattern:
            return replace(best, source="your pattern", may_repeat=False)
        return best

    def _best_reading(self) -> Progress | None:
        whole_epochs = self._by_epochs()
        rounds = next(reversed(self._steps.values()), [])
        timed = whole_epochs and whole_epochs.total and len(whole_epochs.marks) >= 3
        if timed and not (self._given_steps and rounds):
            return whole_epochs
        by_steps = self._by_steps(rounds, whole_epochs) if rounds else None
        readings = [reading for reading in (by_steps, whole_epochs) if reading]
        return max(readings, key=lambda r: (bool(r.total), len(r.marks) > 1), default=None)

    def _by_epochs(self) -> Progress | None:
        marks, first_line = self._epochs.marks, self._first_epoch_line
        if not marks:
            return None
        total = self._given_epochs or self._epochs.total
        if self._counts_by_bar or any(done % 1 for _, done in marks):
            return Progress("epoch", list(marks), total)  # these count finished work
        from_zero = marks[0][1] == 0
        # "Epoch 3" may announce the third epoch or report on it.
        reports = first_line.has_results and not self._epoch_holds_steps
        if len(marks) > 1 and marks[0][1] <= 1:
            epoch_s = (marks[-1][0] - marks[0][0]) / (marks[-1][1] - marks[0][1])
            reports = reports and marks[0][0] > 0.5 * epoch_s
        shift = from_zero + reports - 1
        # "Epoch 0/9" may mean nine epochs or ten.
        unsure = float(from_zero and not self._given_epochs)
        return Progress("epoch", [(at_s, done + shift) for at_s, done in marks], total, unsure)

    def _by_steps(self, rounds: list[Track], epochs: Progress | None) -> Progress:
        latest = rounds[-1]
        per_round = latest.total or max(track.done for track in rounds)
        marks = [
            (at_s, track.index * per_round + done) for track in rounds for at_s, done in track.marks
        ]
        # A round's last step and the next one's first are the same point; keep the later.
        marks = [a for a, b in pairwise(marks) if a[1] < b[1]] + marks[-1:]
        if self._given_steps:
            return Progress("step", marks, self._given_steps)
        epoch_marks = epochs.marks if epochs else []
        spans_epochs = len(rounds) == 1 and (
            any(done % 1 for _, done in epoch_marks)
            or (len(epoch_marks) > 1 and latest.marks[0][0] < epoch_marks[-1][0] < marks[-1][0])
        )
        total_epochs = self._given_epochs or self._epochs.total
        within_one_epoch = len(epoch_marks) == 1 and latest.done > 1
        counts_epochs = len(rounds) == 1 and latest.total == total_epochs and not within_one_epoch
        if spans_epochs or (total_epochs and counts_epochs):
            return Progress("step", marks, latest.total)
        if total_epochs and (latest.total or len(rounds) > 1):
            first = max(epoch_marks[0][1], 0) if epoch_marks and self._epoch_holds_steps else 0
            if len(rounds) >= 3:  # start to start takes in what happens between the rounds
                marks = [(t.marks[0][0], t.index * per_round + t.marks[0][1]) for t in rounds]
            in_epochs = [(at_s, first + done / per_round) for at_s, done in marks]
            return Progress(
                "epoch",
                in_epochs,
                total_epochs,
                epochs.unsure_units if epochs else 0.0,
                within_epoch=len(rounds) < 3,
                may_repeat=len(rounds) == 1 and not self._epoch_holds_steps,
            )
        if len(rounds) > 1 or epoch_marks:  # steps of an epoch, of which there may be any number
            return Progress("step", marks, None)
        return Progress("step", marks, latest.total, may_repeat=True)
