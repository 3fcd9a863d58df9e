"""Lowering a plan's CO2: lift a few jobs that are in each other's way, and place them anew.

A move stands only if it is a gain and ends no job after its limit, so promises survive it.
The effort is counted in moves, not seconds, so a plan does not depend on the machine's speed.
"""

import random
from collections.abc import Sequence
from functools import partial

from ecosched.data.series import Span
from ecosched.formats.numbers import ROUNDING
from ecosched.scheduler.planning.board import CLEAR_GAIN, Board, in_order
from ecosched.scheduler.planning.task import Spot, Task

_MOST_MOVES = 600
_MOVES_PER_NEWCOMER = (3, 60)  # in a long queue, and in a short one
_MOST_MOVES_FOR_OLD_JOBS = 8
_MOST_LIFTED = 5
_MOST_LIFTED_IN_RESCUE = 24
_MOST_RESCUES = 12
_MOST_LOOKED_AT = 300
_CLEARLY_LESS_DELAY = 0.9


def hunger(board: Board, task: Task) -> float:
    """Watts for each share of the machine that the job takes."""
    shares = (need / has for need, has in zip(task.ask.needs, board.capacity, strict=True) if has)
    return task.ask.power_w / (max(shares, default=0) or 1)


def improve(board: Board) -> None:
    _sweep(board)
    wanting = [task for task in board.movable if _has_regrets(board, task)]
    if not wanting or len(board.movable) < 2:
        return
    rescue(board, [task for task in wanting if task.hurried and not task.previous])
    fewest, most = _MOVES_PER_NEWCOMER
    each = min(max(_MOST_MOVES // len(board.movable), fewest), most)
    newcomers = sum(task.previous is None for task in board.movable)
    moves = min(newcomers * each + min(2 * len(wanting), _MOST_MOVES_FOR_OLD_JOBS), _MOST_MOVES)
    rng, changed = random.Random(int(board.now)), False
    is_short = len(board.movable) <= _MOST_LOOKED_AT
    for _ in range(moves):
        seed = rng.choice(wanting)
        group = _group(board, seed, rng)
        # Among many, like jobs gain nothing by it. A few may, by starting off-centre.
        rivals = [t for t in group[1:] if is_short or t.likeness != seed.likeness]
        if rivals and _replace(board, _shuffled(board, group, rng), rng):
            changed = True
            wanting = [task for task in wanting if task not in group]
            wanting += [task for task in group if _has_regrets(board, task)]
            if not wanting:
                break
    if changed:
        _sweep(board)


def rescue(board: Board, tasks: Sequence[Task]) -> None:
    """Let each job choose ahead of those in its way, provided that they stay within limits."""
    for task in tasks[:_MOST_RESCUES]:
        ideal = board.ideal(task)
        wanted = (ideal.start, ideal.end) if task.hurried else (task.earliest, task.target)
        others = [*_relatives(task), *_in_the_way(task, board.movable, [wanted])]
        group = list(dict.fromkeys([task, *others]))[:_MOST_LIFTED_IN_RESCUE]
        rank = partial(_rescue_rank, task)
        if not _replace(board, in_order(group, rank)) and len(others) > _MOST_LIFTED_IN_RESCUE:
            # In a long queue of short jobs, only clearing one whole window makes room.
            others = _in_the_way(task, board.movable, [(ideal.start, ideal.end)])
            if task.placed.end > task.ask.deadline:
                _replace(board, in_order(dict.fromkeys([task, *others]), rank))


def _rescue_rank(rescued: Task, task: Task) -> tuple[bool, float]:
    return task is not rescued, task.target - task.longest_s


def _sweep(board: Board) -> None:
    """Each job in turn takes the best place that the others leave."""
    restless = [task for task in board.movable if not _content(board, task)]
    # Jobs that want to be earlier go front to back, and the others back to front.
    later = {task for task in restless if board.ideal(task).start > task.placed.start}
    for task in sorted(restless, key=lambda t: (t in later, t.placed.start * (-1) ** (t in later))):
        old = board.lift(task)
        new = board.choose(task)
        board.put(task, new if new and not old.end <= task.target < new.end else old)


def _content(board: Board, task: Task) -> bool:
    spot = task.placed
    if task.settled and spot is task.former:
        return True
    ideal = board.ideal(task)
    return spot == ideal or (spot is task.former and not board.beats(task, ideal, spot))


def _has_regrets(board: Board, task: Task) -> bool:
    if _content(board, task):
        return False
    ideal, actual = _score([(task, board.ideal(task))]), _score([(task, task.placed)])
    return _is_gain(ideal, actual, ROUNDING)


_Score = tuple[int, float, float]


def _score(spots: Sequence[tuple[Task, Spot]]) -> _Score:
    """Missed deadlines, then the delay of those in a hurry or late, then CO2."""
    late, delay_s, co2_g = 0, 0.0, 0.0
    for task, spot in spots:
        if spot.end > task.ask.deadline:
            late += 1
            delay_s += spot.end - task.ask.deadline
        if task.hurried:
            delay_s += spot.start - task.earliest
        co2_g += task.co2_g(spot)
    return late, round(delay_s, 3), co2_g


def _is_gain(new: _Score, old: _Score, margin: float) -> bool:
    if margin > ROUNDING and _CLEARLY_LESS_DELAY * old[1] <= new[1] <= old[1]:
        new = new[0], old[1], new[2]  # not worth changing the order of jobs in a hurry
    return new < (old[0], old[1], old[2] * (1 - margin))


def _relatives(task: Task) -> list[Task]:
    found = [task]
    for member in found:
        if len(found) > _MOST_LIFTED_IN_RESCUE:
            break
        found += [other for other in (*member.before, *member.behind) if other not in found]
    return [other for other in found[1:] if other.movable]


def _in_the_way(task: Task, others: Sequence[Task], spans: Sequence[Span]) -> list[Task]:
    mask = task.claim.mask
    return [
        other
        for other in others
        if (spot := other.spot) and other.claim.mask & mask and other is not task
        for start, end in spans
        if spot.start <= end and start <= spot.end
    ]


def _group(board: Board, seed: Task, rng: random.Random) -> list[Task]:
    others = board.movable
    if len(others) > _MOST_LOOKED_AT:
        first = rng.randrange(len(others) - _MOST_LOOKED_AT + 1)
        others = others[first : first + _MOST_LOOKED_AT]
    ideal, spot = board.ideal(seed), seed.placed
    spans = [(ideal.start, ideal.end), (spot.start, spot.end)]
    if rng.random() < 0.5:
        spans = [(seed.earliest, seed.limit)]
    near = list(dict.fromkeys([*_relatives(seed), *_in_the_way(seed, others, spans)]))
    near = [task for task in near if task.ask.priority == seed.ask.priority]
    return [seed, *rng.sample(near, min(len(near), rng.randint(1, _MOST_LIFTED)))]


def _shuffled(board: Board, group: list[Task], rng: random.Random) -> list[Task]:
    if rng.random() < 0.5:
        return sorted(group, key=lambda task: -hunger(board, task) * rng.uniform(0.5, 1.5))
    return rng.sample(group, len(group))


def _replace(board: Board, order: list[Task], rng: random.Random | None = None) -> bool:
    """Places the jobs anew in this order, and takes it all back unless that is a gain."""
    old = [(task, board.lift(task)) for task in order]
    # Two jobs may share a trough best with neither in its middle, so one may start off-centre.
    nudged = _nudged(board, order[0], rng) if rng and rng.random() < 0.5 else None
    if nudged:
        board.put(order[0], nudged)
    for task in (*order[1:], order[0]) if nudged else order:
        if task.spot:
            board.lift(task)
        if not (spot := board.choose(task)):
            break
        board.put(task, spot)
    else:
        told = any(task.previous and task.ask.min_saving_pct for task in order)
        new = [(task, task.placed) for task in order]
        if _is_gain(_score(new), _score(old), CLEAR_GAIN / len(order) if told else ROUNDING):
            for task, spot in new:
                task.limit = min(task.limit, max(task.ask.deadline, spot.end))
            return True
    for task in order:
        if task.spot:
            board.lift(task)
    for task, spot in old:
        board.put(task, spot)
    return False


def _nudged(board: Board, task: Task, rng: random.Random) -> Spot | None:
    if task.hurried or task.started:
        return None
    first, last = board.bounds(task)
    reach_s, middle = task.longest_s, board.ideal(task).start
    near = [start for start in task.windows.corners if abs(start - middle) <= reach_s]
    start = rng.choice(near if near and rng.random() < 0.7 else [first, *task.windows.corners])
    return task.soonest(board.line, max(first, start), min(last, task.limit))
