"""From looks at a job's running loops to how far the whole job has come. Pure.

The looks build a tree of loops. Its main line, by time spent, is the nest that is counted. The
outermost loop of it that has been seen to come round gives the pace, so that all within a turn is
timed. The loops around that one multiply the total, and whatever they leave unexplained is a doubt.
"""

import math
from dataclasses import dataclass, field, replace
from itertools import pairwise

from ecosched.formats import units
from ecosched.tracker.hook.levels import INPUT, Level, Look
from ecosched.tracker.progress.reader import Mark, Progress, Track, interpolate

WORKERS = "workers"  # the key of a level that sums the shares of a pool's workers
WHOLE_TURN = 1.25  # turns to watch before one is timed: the first quarter is warm-up
_MOST_MARKS = 200
_MOST_CHILDREN = 30
_QUICK_TURN_S = 0.5  # what is inside a quicker turn is of no interest
_UNEXPLAINED_SHARE = 0.4
_REPRESENTATIVE_TRIALS = 10
_ALIKE_TURNS = 3
_LATE_SHARE = 0.9  # of a job: work that grows after that changes little
_DISPLACES_SHARE = 0.1
_LEFT_AFTER_S = 0.5
_HOLDS_STEPS = ("epoch", "fold", "trial", "seed", "run")


@dataclass
class _Loop:
    level: Level
    began_s: float
    turn_began_s: float
    seen_s: float = 0.0
    seconds: float = 0.0
    turn_size: float = 1.0  # in the track's units: turns of the outermost loop that it counts from
    track: Track = field(default_factory=lambda: Track(None))
    restarts: bool = False  # within one turn of the loop around it, so a loop is hidden there
    varies: bool = False  # in length
    is_too_quick: bool = False  # to count
    grew_s: float = 0.0  # when its turns became dearer, so that earlier ones give no pace
    has_run_whole: bool = False
    children: dict[str, "_Loop"] = field(default_factory=dict)

    @property
    def times_turned(self) -> int:
        return max(len(self.track.marks) - 1, 0)

    @property
    def is_quick(self) -> bool:
        marks = self.track.marks
        turns = (marks[-1][1] - marks[0][1]) / self.turn_size if marks[3:] else 0
        return self.is_too_quick or self.seconds < _QUICK_TURN_S * turns

    @property
    def at(self) -> str:
        return f" at {self.level.where}" if self.level.where else ""


class Nest:
    def __init__(self, epochs: int | None = None, steps: int | None = None) -> None:
        self._given_epochs, self._given_steps = epochs, steps
        self._top = _Loop(Level(""), 0.0, 0.0)
        self._root: _Loop | None = None
        self._root_look = self.latest = Look()
        self._path: list[_Loop] = []
        self._now_s = 0.0
        self._left_s: float | None = None
        self._steps, self._ranks = Track(None), 1
        self._carried: dict[str, Mark] = {}  # by unit, where the loops that are over ended
        self._repeats = False
        self.exact_marks: list[Mark] = []  # behind the latest reading, as they were taken

    def add(self, look: Look, at_s: float, steps: int = 0, ranks: int = 1) -> None:
        at_s = max(at_s, self._now_s)
        for loop in self._path:
            loop.seconds += at_s - self._now_s
        self._now_s, self.latest, self._ranks = at_s, look, max(ranks, self._ranks)
        if steps:
            self._steps.add(at_s, steps)
        self._path = self._descend(look, at_s)
        root = self._path[0] if self._path else None
        if root is not self._root and self._left_s is None:
            self._left_s = at_s
        if root and root is not self._root and self._displaces(root):
            self._carry()
            self._root = root
        if root and root is self._root:
            self._root_look, self._left_s = look, None

    def add_import(self, at_s: float) -> None:
        """A library is loading, which happens once, so the time is no part of any turn."""
        self._now_s = max(self._now_s, at_s)

    def _descend(self, look: Look, at_s: float) -> list[_Loop]:
        path, outer, position, size = [], self._top, 0.0, 1.0
        for level in look.levels:
            loop = outer.children.get(level.key)
            went_back = loop and _goes_back(loop.level, level)
            if went_back and outer is self._top:
                loop, self._repeats = None, loop is self._root
            if not loop:
                if len(outer.children) >= _MOST_CHILDREN:
                    del outer.children[min(outer.children, key=lambda k: outer.children[k].seconds)]
                loop = outer.children[level.key] = _Loop(level, at_s, at_s)
            is_new_run = outer.turn_began_s > loop.seen_s
            loop.restarts |= bool(went_back) and not is_new_run and outer is not self._top
            level = level._replace(length=level.length or loop.level.length)
            level = level._replace(uneven=level.uneven or INPUT * (loop.level.uneven == INPUT))
            loop.has_run_whole |= is_new_run and bool(loop.seen_s)
            level = level._replace(grows=None) if loop.has_run_whole else level
            if loop.level.grows and loop.level.grows[0] != (level.grows or [None])[0]:
                loop.grew_s = at_s
            loop.varies |= level.length != (loop.level.length or level.length)
            if level.turns is None:
                loop.is_too_quick = not loop.track.marks[4:]
                level = level._replace(turns=loop.level.turns)
            elif is_new_run or level.turns != loop.level.turns:
                loop.turn_began_s, loop.is_too_quick = at_s, False
            if outer is self._top or not level.length:
                position, size = 0.0, 1.0
                if is_new_run and outer is not self._top:
                    loop.track, loop.children = Track(None), {}
            else:
                size /= level.length
            position += (level.turns or 0) * size
            loop.level, loop.seen_s, loop.turn_size = level, at_s, size
            if not loop.is_too_quick:
                loop.track.add(at_s, position)
            path.append(loop)
            outer = loop
        return path

    def _displaces(self, new: _Loop) -> bool:
        """A brief loop after the main one, such as a final test, does not stand for the job."""
        old, look = self._root, self._root_look
        if not old or look.follows or look.more or new.level.noun == "epoch":
            return True
        return new.level.key == old.level.key or new.seconds >= _DISPLACES_SHARE * old.seconds

    def _carry(self) -> None:
        ended = self._reading(None, is_over=True) if self._root else None
        if ended and (ended.unit == "epoch" or self._root_look.more):
            self._carried[ended.unit] = ended.marks[-1]

    @property
    def counts_steps(self) -> bool:
        return bool(self._steps.marks)

    def around(self, since_s: float) -> list[Level]:
        """The running loops that have stayed in one turn since then."""
        levels = []
        for loop in self._path:
            if loop.is_too_quick or (loop.times_turned and loop.turn_began_s > since_s):
                break
            levels.append(loop.level)
        return levels

    def progress(
        self, printed_epochs: float | None = None, succeeded: bool | None = None
    ) -> Progress | None:
        """`printed_epochs` is a total seen in the output. `succeeded` is known at the end."""
        if self._steps.marks and (self._given_steps or not self._root):
            return self._by_steps()
        left = self._left_s is not None and self._now_s - self._left_s >= _LEFT_AFTER_S
        is_over = left or bool(succeeded)
        reading = self._reading(printed_epochs, is_over, succeeded) if self._root else None
        lacks_total = not (reading and (reading.total or reading.unit == "epoch"))
        return self._by_steps() if lacks_total and self._steps.marks else reading

    def _by_steps(self) -> Progress:
        self.exact_marks = list(self._steps.marks)
        source, ranks = self._root_look.source, self._ranks
        return Progress("step", self.exact_marks, self._given_steps, source=source, ranks=ranks)

    def _main_line(self) -> list[_Loop]:
        assert self._root
        line = [self._root]
        while (loop := line[-1]).children:
            inner = max(loop.children.values(), key=lambda child: child.seconds)
            noun, inner_noun = loop.level.noun, inner.level.noun
            holds_steps = noun in _HOLDS_STEPS or (
                inner_noun == "step" and noun in ("", "iteration")
            )
            is_passing = inner.level.occasional or inner.is_too_quick
            is_passing |= inner.level.key == WORKERS and loop.times_turned > 8
            is_passing |= loop.times_turned > 1 and inner.seconds < 0.2 * loop.seconds
            is_passing |= loop.is_quick and inner.varies and noun != "epoch"
            is_endless = not inner.level.length and (inner.times_turned > 1 or not inner.children)
            is_named = inner_noun == "epoch" and self._given_epochs
            if is_passing or (loop.is_quick and not holds_steps) or (is_endless and not is_named):
                break
            line.append(inner)
        if self._given_epochs or self._given_steps:  # the loops around an unknown one are moot
            unknown = [depth for depth, loop in enumerate(line) if not loop.level.length]
            line = line[max(unknown, default=0) :]
        return line

    def _epoch_depth(self, line: list[_Loop], printed_epochs: float | None) -> int | None:
        nouns = [loop.level.noun for loop in line]
        if "epoch" in nouns:
            return len(nouns) - 1 - nouns[::-1].index("epoch")
        for depth in reversed(range(len(line))):
            trains = self._steps.marks and nouns[depth + 1 : depth + 2] in (["step"], [""])
            is_printed = printed_epochs and line[depth].level.length == printed_epochs
            if is_printed or (trains and not nouns[depth]):
                return depth
        return 0 if self._given_epochs and (nouns[0] != "step" or line[1:]) else None

    def _reading(
        self, printed_epochs: float | None, is_over: bool, succeeded: bool | None = None
    ) -> Progress | None:
        line, look = self._main_line(), self._root_look
        given = self._given_steps or self._given_epochs
        first = line[0]
        is_endless = not first.level.length and (first.times_turned > 1 or first.is_too_quick)
        timed = next((d for d in range(len(line)) if _is_timed(line[d:])), len(line) - 1)
        timed = 0 if is_endless and not given else timed
        line = line[: timed + len(_counted_within(line[timed:]))]
        if line[-1].is_too_quick or not line[-1].track.marks:
            return None
        base = max([0, *(depth for depth, loop in enumerate(line) if not loop.level.length)])
        epoch = None if self._given_steps else self._epoch_depth(line, printed_epochs)
        epoch = None if epoch is not None and epoch < base else epoch
        named = [loop for loop in line if loop.level.key != WORKERS]
        unit, counted = ("step", named[-1]) if epoch is None else ("epoch", line[epoch])
        size, (before_s, before) = counted.turn_size, self._carried.get(unit, (0.0, 0.0))
        marks = _in_bursts(line[-1]) if line[-1].level.gathers else line[-1].track.marks
        marks = _caught_up(marks, line[base:-1]) if is_over else marks
        exact = [(at_s, round(before + position / size, 9)) for at_s, position in marks]
        turn = line[timed].turn_size / size
        total = self._total(line, base, unit, size, is_endless)
        skipped = first.level.skipped / size if not base else 0.0
        total = total and round(total + before * (not given), 6)
        ending: list[Mark] = []
        if is_over and total and succeeded is not False:
            own_total = total - look.more / size * (not base and not given)
            grain = max(line[-1].turn_size / size, 1)
            ending = self._ending(exact, own_total, line, grain, bool(succeeded))
        # Until the job succeeds or goes on to another loop, this one may have ended in a crash.
        earlier = [(before_s, before)] if before else []
        self.exact_marks = earlier + exact + (ending if succeeded else [])
        exact += ending
        grew_s = 0.0 if is_over else max(loop.grew_s for loop in line)
        paced = [mark for mark in exact if mark[0] >= grew_s] or exact[-1:]
        has_turns = timed < len(line) - 1 and not is_over
        whole = _whole_turns(paced, turn) if has_turns else []
        doubt, settles = ("", False) if given else self._doubt(line, timed)
        unturned = line[timed - 1].turn_size / size if timed else None
        settles_at = exact[0][1] + WHOLE_TURN * unturned if unturned else None
        settles_at = total if settles else settles_at
        if not (doubt or is_over) and (growth := _growth(line, exact[-1][1], total)):
            doubt, settles_at = growth
        steps = line[epoch + 1].level if epoch is not None and line[epoch + 1 :] else None
        return Progress(
            unit,
            whole or paced,
            total,
            within_epoch=bool(timed or (grew_s and has_turns and not whole)),
            source=look.source,
            steps_per_epoch=steps.length if steps and steps.key != WORKERS else None,
            ranks=self._ranks,
            doubt=doubt,
            at_most=not given and any(x.level.capped for x in (*line[: timed + 1], counted)),
            skipped=skipped,
            loops="" if given else _described(named, epoch, look.more + before * size),
            later_s=0.0 if given else look.later_s,
            settles_at=settles_at,
            has_ended=is_over,
        )

    def _total(
        self, line: list[_Loop], base: int, unit: str, size: float, is_endless: bool
    ) -> float | None:
        if self._given_steps or (self._given_epochs and unit == "epoch"):
            return self._given_steps or self._given_epochs
        if is_endless or not line[-1].level.length:
            return None
        # A loop of unknown length will at least finish its present turn.
        lengths = [x.level.length or (x.level.turns or 0) + 1 for x in line[: base + 1]]
        lengths[0] += self._root_look.more
        return math.prod(lengths) / size * (self._given_epochs or 1)

    def _ending(
        self, marks: list[Mark], total: float, line: list[_Loop], grain: float, succeeded: bool
    ) -> list[Mark]:
        """The last turns passed between two looks."""
        (first_s, first), (last_s, done) = marks[0], marks[-1]
        left_s = max(self._left_s or self._now_s, last_s)
        pace = (done - first) / (last_s - first_s) if last_s > first_s else 0.0
        unseen = pace * (left_s - line[0].seen_s)
        if any(loop.level.capped for loop in line) or not line[0].level.length:
            end = min(math.floor(done + unseen / 2) + 1, total)
        elif succeeded and not pace:
            end = total  # seen once, and nothing in it leaves early
        else:
            end = total if total - done <= 2 * (unseen + grain) + 0.02 * total else done
        due_s = last_s + (end - done) / pace if pace else left_s
        return [(min(max(due_s, line[0].seen_s), left_s), round(end, 6))] if end > done else []

    def _doubt(self, line: list[_Loop], timed: int) -> tuple[str, bool]:
        """Why the total may be too low, and whether the end of the outermost loop will tell."""
        for loop, inner in pairwise(line[: timed + 1]):
            if doubt := doubt_around(loop.level):
                return doubt, False
            if inner.restarts and inner.level.key != WORKERS:
                return f"the loop{inner.at} starts again, and nothing says how often", False
            if _hides_work(loop, inner):
                return f"the loop{loop.at} does much work outside the loop within it", False
        for depth, loop in enumerate(line):
            level = loop.level
            if not level.length:
                return doubt_around(level), False
            if level.uneven and not _is_sampled(line[depth:]):
                return doubt_around(level._replace(length=1, besides="")), False
        if self._repeats:
            return f"the loop{line[0].at} starts again, and nothing says how often", False
        return doubt_after(self._root_look), bool(self._root_look.follows)


def _is_sampled(line: list[_Loop]) -> bool:
    """Enough turns of an uneven loop were timed to speak for the rest."""
    loop = line[0]
    is_drawn = loop.level.noun == "trial" or loop.level.uneven == INPUT
    if loop.level.uneven == INPUT and not any(x.varies for x in _first_children(loop)):
        return loop.times_turned >= _ALIKE_TURNS
    return is_drawn and loop.times_turned >= _REPRESENTATIVE_TRIALS


def _growth(line: list[_Loop], done: float, total: float | None) -> tuple[str, float | None] | None:
    """The doubt that dearer turns to come leave, and the work done by when they begin."""
    for where, share in filter(None, (loop.level.grows for loop in line)):
        begins = done / share if share else None
        if not (begins and total and begins >= _LATE_SHARE * total):
            return f"later turns do more work, from {where}, and none of them was timed", begins
    return None


def doubt_around(level: Level) -> str:
    """Of a loop that is still in the turn that is being timed."""
    at = f" at {level.where}" if level.where else ""
    if not level.length:
        return f"it runs inside a loop of unknown length{at}"
    if level.besides:
        return f"each turn of the loop{at} has more work, at {level.besides}, that was not timed"
    if level.uneven:
        return f"the runs of the loop{at} differ in {level.uneven}, and only the first were timed"
    return ""


def doubt_after(look: Look) -> str:
    return f"more work follows ({look.follows})" if look.follows else ""


def _goes_back(was: Level, now: Level) -> bool:
    if was.turns is None or now.turns is None or now.gathers:
        return False
    return now.turns < was.turns / 2 and now.turns < was.turns - 1


def _counted_within(line: list[_Loop]) -> list[_Loop]:
    """A loop, and those inside it that tell how far its turn has come."""
    for depth, loop in enumerate(line[1:], 1):
        if not loop.level.length or (loop.restarts and loop.level.key != WORKERS):
            return line[:depth]
    return line


def _is_timed(line: list[_Loop]) -> bool:
    loop, marks = line[0], _counted_within(line)[-1].track.marks
    if loop.times_turned > 1:
        return True
    is_fine = len(_counted_within(line)) > 1 and bool(marks)
    return is_fine and marks[-1][1] - marks[0][1] >= WHOLE_TURN * loop.turn_size


def _hides_work(loop: _Loop, inner: _Loop) -> bool:
    marks = _counted_within([inner, *_first_children(inner)])[-1].track.marks
    seen = (marks[-1][1] - marks[0][1]) / loop.turn_size if marks else 0.0
    return bool(seen) and loop.seconds - inner.seconds > _UNEXPLAINED_SHARE * inner.seconds / seen


def _first_children(loop: _Loop) -> list[_Loop]:
    inner = max(loop.children.values(), key=lambda child: child.seconds, default=None)
    return [inner, *_first_children(inner)] if inner else []


def _whole_turns(marks: list[Mark], turn: float) -> list[Mark]:
    """Marks whole turns apart, up to the newest: each gap then holds one validation."""
    newest = marks[-1][1]
    count = math.floor((newest - marks[0][1]) / turn + 1 - WHOLE_TURN)
    if count < 1:
        return []
    time_at = [(done, at_s) for at_s, done in marks]
    back = reversed(range(0, count + 1, math.ceil(count / _MOST_MARKS)))
    return [(interpolate(time_at, newest - n * turn), newest - n * turn) for n in back]


def _caught_up(marks: list[Mark], around: list[_Loop]) -> list[Mark]:
    """The last looks may have missed an inner loop, and still seen those around it."""
    latest = [mark for loop in around for mark in loop.track.marks[-1:]]
    furthest = max([marks[-1], *latest], key=lambda mark: mark[1])
    return [*marks, furthest] if furthest[0] > marks[-1][0] else marks


def _in_bursts(loop: _Loop) -> list[Mark]:
    """Workers with equal tasks finish together, so only the start of each burst keeps time."""
    marks = loop.track.marks
    gaps_s = [b[0] - a[0] for a, b in pairwise(marks)]
    if not gaps_s[1:] or len(marks) > _MOST_MARKS:
        return marks
    long_s = max(gaps_s[1:]) / 3
    return marks[:2] + [
        mark for mark, gap in zip(marks[2:], gaps_s[1:], strict=True) if gap >= long_s
    ]


def _described(line: list[_Loop], epoch: int | None, more: float) -> str:
    """As in "50 trials x 20 epochs x 100 steps"."""
    levels = [loop.level for loop in line]
    if epoch is not None and epoch < len(levels):
        levels = [x._replace(noun="") if x.noun == "epoch" else x for x in levels]
        levels[epoch] = levels[epoch]._replace(noun="epoch")
    if levels[0].length:
        levels[0] = levels[0]._replace(length=levels[0].length + more)
    return described(levels)


def described(levels: list[Level]) -> str:
    parts = []
    for level in levels:
        noun = level.noun or ("step" if level is levels[-1] else "run")
        if not level.length:
            parts.append(f"? {noun}s")
        elif level.length != 1 or len(levels) == 1:
            parts.append(units.counted(round(level.length, 2), noun))
    return " x ".join(parts)


def within(outer: Look, inner: Look, stage: str = "") -> Look:
    """One process's loops, inside those of the process that waits for it."""
    levels = list(inner.levels)
    if levels:
        levels[0] = levels[0]._replace(key=stage + levels[0].key)
    if not outer.levels:
        follows, later_s = inner.follows or outer.follows, inner.later_s + outer.later_s
        return inner._replace(levels=levels, follows=follows, later_s=later_s)
    *around, last = outer.levels
    later = inner.follows or (levels[0].where if inner.more else "")
    last = last._replace(besides=last.besides or later)
    return outer._replace(levels=[*around, last, *levels], source=inner.source)


def scaled(printed: Progress, around: list[Level], look: Look) -> Progress:
    """A printed counter, with the loops that it runs inside and the work that follows them."""
    assert printed.total
    is_itself = [
        level.length in (printed.total, printed.total + 1) or level.noun == printed.unit == "epoch"
        for level in around
    ]
    around = around[: is_itself.index(True)] if any(is_itself) else around
    doubts = [printed.doubt * (not around), *map(doubt_around, around), doubt_after(look)]
    turns, count = 0.0, 1.0
    for level in around:
        length = level.length or (level.turns or 0) + 1
        turns, count = turns * length + (level.turns or 0), count * length
    own = Level("", noun=printed.unit, length=printed.total)
    return replace(
        printed,
        marks=[(at_s, turns * printed.total + done) for at_s, done in printed.marks],
        total=count * printed.total,
        doubt=next(filter(None, doubts), "more work follows" * bool(look.more)),
        at_most=any(level.capped for level in (*around, *look.levels[:1])),
        loops=described([*around, own]) if around else "",
        later_s=look.later_s,
    )
