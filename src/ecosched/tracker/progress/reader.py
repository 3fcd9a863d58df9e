"""How far a job has come, judged from the counters in its output."""

import math
import re
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise

from ecosched.formats import units
from ecosched.tracker.progress.counters import Count, Line, MediaClock, parse_line, pattern_parser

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
    loops: str = ""  # that were counted, as in "20 epochs x 100 steps"
    later_s: float = 0.0  # of plain sleep, after the counted work
    settles_at: float | None = None  # the work done by when a longer look would know more
    lost_hook: str = ""  # why a Python process of the job had none
    has_ended: bool = False  # the counted work has, though the job may not have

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
        if total:
            return f"{done:,.10g} of {bound}{units.counted(total, unit)}"
        return units.counted(done, unit)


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


def _finished(seen: Progress, end_s: float) -> Progress:
    """A job that ended well has also done the work after its last line."""
    marks, total = seen.marks, seen.total
    if not (total and marks[1:]) or seen.done >= total:
        return seen
    (_, before), (last_s, done) = marks[-2:]
    unit_s = (last_s - marks[0][0]) / (done - marks[0][1])
    if total - done > 1.5 * (done - before):
        return seen
    if seen.unit == "epoch" and total - done == 1 and end_s - last_s < 0.5 * unit_s:
        return replace(seen, marks=[(at_s, n + 1) for at_s, n in marks])  # each line was an end
    return replace(seen, marks=[*marks, (min(last_s + unit_s * (total - done), end_s), total)])


class ProgressReader:
    def __init__(
        self, epochs: int | None = None, steps: int | None = None, pattern: str | None = None
    ) -> None:
        self._given_epochs, self._given_steps = epochs, steps
        self.argv: Sequence[str] = ()  # of the program that prints; its numbers confirm a total
        self.is_unsure_of_ends = False  # whether an epoch's line comes before it or after
        self._has_pattern = pattern is not None
        self._parse = parse_line if pattern is None else pattern_parser(pattern, bool(epochs))
        self._pending = ""
        self.next_stage()

    def next_stage(self) -> None:
        """Another program has started, with counters of its own."""
        self._epochs = Track(None)
        self._earlier_epochs = 0.0  # before their counter started again
        self._series: Line | None = None
        self._media = MediaClock()
        self._first_epoch_line = Line()
        self._outer_total = math.inf  # of an unlabelled bar that turned out to count epochs
        self._epoch_holds_steps = False  # its number appeared before its steps had run
        self._steps: dict[tuple[str, float | None], list[Track]] = {}

    def feed(self, text: str, elapsed_s: float, since_s: float | None = None) -> None:
        """With `since_s`, the lines are taken to have come evenly from then on."""
        *lines, self._pending = re.split(r"[\r\n]", self._pending + text)
        self._pending = self._pending[:4000]
        # A bar has no line end until it is redrawn, which would time it one update late.
        if "%|" in self._pending and "]" in self._pending.partition("%|")[2]:
            lines.append(self._pending)
        found = [line for text in lines if (line := self._line(text))]
        gap_s = 0.0 if since_s is None or not found else (elapsed_s - since_s) / len(found)
        for place, line in enumerate(found, 1):
            self.see(line, elapsed_s - gap_s * (len(found) - place))

    def _line(self, text: str) -> Line | None:
        return (not self._has_pattern and self._media.read(text, self.argv)) or self._parse(text)

    def see(self, line: Line, elapsed_s: float) -> None:
        if line.nested and not self._is_epoch_loop(line):
            return
        if line.step and not line.nested and line.is_bar and line.step.total == self._outer_total:
            line = Line(epoch=line.step, is_bar=True)
        if line.series:
            self._series = line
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
        if self._epochs.marks[1:] and epoch.done <= min(1, self._epochs.done - 2):
            self._earlier_epochs += self._epochs.total or self._epochs.done
            self._epochs, self._steps = Track(None), {}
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

    def progress(self, succeeded_s: float | None = None) -> Progress | None:
        """The most trustworthy reading so far, if any. `succeeded_s` is when the job ended well."""
        if not (best := self._best_reading()):
            return None
        best = self._in_series(_finished(best, succeeded_s) if succeeded_s else best)
        self.is_unsure_of_ends &= not succeeded_s
        numbers = {float(n) for word in self.argv[1:] for n in re.findall(r"\b\d{1,12}\b", word)}
        if best.unit == "step" and (best.total in numbers or self._media.total_s):
            best = replace(best, may_repeat=False)
        return replace(best, source="your pattern", may_repeat=False) if self._has_pattern else best

    def _in_series(self, one: Progress) -> Progress:
        """Of several trainings in a row, as under "Fold 2/5"."""
        series, before = self._series, self._earlier_epochs if one.unit == "epoch" else 0.0
        marks = [(at_s, before + done) for at_s, done in one.marks]
        if not one.total or self._given_epochs or self._given_steps:
            return replace(one, marks=marks)
        is_repeated = series and series.label in ("fold", "trial", "seed") and one.unit == "epoch"
        if series and series.series and series.series.total and is_repeated:
            count = series.series.total
            loops = f"{units.counted(count, series.label)} x {units.counted(one.total, 'epoch')}"
            return replace(one, marks=marks, total=count * one.total, loops=loops)
        doubt = "its epochs start again, and nothing says how often" if before else ""
        if series and not doubt:
            doubt = f"it counts {series.label}s as well, which may repeat this work or add to it"
        return replace(one, marks=marks, total=before + one.total, doubt=doubt)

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
            is_late = marks[0][0] > 0.5 * epoch_s
            self.is_unsure_of_ends = is_late and not (reports or self._epoch_holds_steps)
            reports = reports and is_late
        elif not self._epoch_holds_steps:
            self.is_unsure_of_ends = not reports
        shift = from_zero + reports - 1
        # "Epoch 0/9" may mean nine epochs or ten.
        unsure = float(from_zero and not self._given_epochs)
        ends = [(at_s, done + shift) for at_s, done in marks]
        stride = ends[1][1] - ends[0][1] if ends[1:] else 1
        return Progress("epoch", ends, total, unsure, skipped=max(ends[0][1] - stride, 0))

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
