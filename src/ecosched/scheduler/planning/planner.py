"""Planning a whole queue for the least CO2. Pure, and the same input gives the same plan.

    asks = [Ask(key, series, duration_s, deadline, power_w=300, needs=Needs(gpus=2)), ...]
    plan = plan_queue(asks, now, Needs(math.inf, 48, math.inf), previous=plan)
    plan[key].segments, plan[key].reason

A caller that steps through time, as the daemon and the back-test do:

- Passes every unfinished job in order of arrival, each with its `stage` and with the work that
  is left as `duration_s`. Running jobs are included, since they hold capacity.
- Runs each job during its `segments`, and calls again when a job arrives, ends off plan or
  overruns, or the forecast changes. A plan stays valid until then.
- Hands back the last plan as `previous`. That is what keeps promised deadlines, and it is much
  quicker, above all for jobs whose `series` is still the same object.

Capacity is unlimited by default. With no limit, no dependencies and `min_saving_pct=0`, each
job gets its exact optimum. Nothing is added to durations or taken off deadlines.
"""

import math
import random
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

from ecosched.formats import units
from ecosched.formats.hours import Hours
from ecosched.scheduler.planning import improving
from ecosched.scheduler.planning.board import Board, in_order
from ecosched.scheduler.planning.model import (
    UNLIMITED,
    Ask,
    Hurry,
    Needs,
    Placement,
    Stage,
)
from ecosched.scheduler.planning.precedence import give_precedence
from ecosched.scheduler.planning.task import Task

_MOST_REPACKED = 800  # jobs, over all further attempts


def plan_queue(
    asks: Sequence[Ask],
    now: float,
    capacity: Needs = UNLIMITED,
    hours: Hours | None = None,
    previous: Mapping[Hashable, Placement] | None = None,
) -> dict[Hashable, Placement]:
    """A placement for every job, by key. One that cannot meet its deadline runs when it can."""
    return plan_board(Board(asks, now, capacity, hours, previous or {}))


def plan_board(board: Board) -> dict[Hashable, Placement]:
    _build(board)
    give_precedence(board)
    improving.improve(board)
    return {task.ask.key: placement(board, task) for task in board.tasks}


def slot_in(board: Board, ask: Ask, now: float) -> Placement | None:
    """A later arrival's best place on a planned board, if it is on time with nobody moving.

    Its cost does not grow with the queue. The board must have expected `more_to_come`.
    """
    task = Task(ask, len(board.tasks), now, board.packing, board.hours, None, {})
    if not (spot := board.choose(task)):
        return None
    board.put(task, spot)
    return placement(board, task)


def _build(board: Board) -> None:
    """A first plan that breaks no promise: old places first, then newcomers, hungriest first."""
    _place_immovable(board)
    homeless = _keep_previous(board)
    for task in in_order(homeless, lambda task: _claim_to_choose(board, task)):
        board.put(task, board.choose(task) or board.first_fit(task))
    if _endangered(board):
        improving.rescue(board, _endangered(board))
    if _endangered(board):
        _repack(board)
    for task in board.movable:
        task.limit = max(task.ask.deadline, task.placed.end)


def _place_immovable(board: Board) -> None:
    for task in board.tasks:
        if task.fixed:
            board.put(task, task.unbroken(board.now))
    first = [task for task in board.tasks if task.ask.hurry is Hurry.FIRST and not task.fixed]
    if first:
        # Jobs that have started keep their GPUs and memory, whoever goes first.
        holders = [task for task in board.movable if task.started and task.keeps.amount]
        for task in holders:
            board.put(task, board.first_fit(task))
        for task in in_order(first, lambda task: (not task.started, task.arrival)):
            board.put(task, board.first_fit(task))
        for task in holders:
            board.lift(task)


def _old_start(task: Task) -> float:
    return task.previous.start if task.previous else math.inf


def _holds_on(task: Task) -> bool:
    return task.started and bool(task.keeps.amount)


def _keep_previous(board: Board) -> list[Task]:
    """Each job stays, or slides later if it was held up. Returns those still without a place."""
    homeless = []
    for task in in_order(board.movable, lambda task: (not _holds_on(task), _old_start(task))):
        spot = task.former
        if any(other.spot is None for other in task.before):
            spot = None
        elif spot and not board.allows(task, spot):
            spot = board.first_fit(task, spot.start)
            if spot.end > task.limit and not (task.previous and task.previous.late):
                spot = None
        if not spot and _holds_on(task):
            spot = board.choose(task) or board.first_fit(task)
        if spot:
            board.put(task, spot)
        else:
            homeless.append(task)
    return homeless


def _claim_to_choose(board: Board, task: Task) -> tuple[int, float]:
    if task.previous:
        return 0, task.target - task.longest_s
    return (1, 0) if task.hurried else (2, -improving.hunger(board, task))


def _promised(task: Task) -> bool:
    return task.previous is not None and not task.previous.late


def _endangered(board: Board) -> list[Task]:
    """Jobs that have just become late, though they need not be."""
    return [
        task
        for task in board.movable
        if task.placed.end > task.ask.deadline
        and (task.previous is None or _promised(task))
        and board.ideal(task).end <= task.ask.deadline
    ]


def _harm(board: Board) -> tuple[int, int, int]:
    late = [task for task in board.movable if task.placed.end > task.ask.deadline]
    put_off = sum(task.placed.end > task.limit for task in late if task.previous)
    return sum(map(_promised, late)), put_off, len(late)


_PACKING_ORDERS: tuple[Callable[[Task], Any], ...] = (
    lambda task: task.target,
    lambda task: (_old_start(task), task.target - task.longest_s),
    lambda task: (not _promised(task), task.previous is None, task.target),
    lambda task: task.arrival,
)


def _rankings(board: Board) -> Iterator[list[Task]]:
    """The usual orders; then, for short queues, shaken ones in which late jobs move up."""
    for rank in _PACKING_ORDERS:
        yield sorted(board.movable, key=rank)
    rng = random.Random(0)
    urgency = {task: task.target for task in board.movable}
    for _ in range(_MOST_REPACKED // len(board.movable)):
        yield sorted(board.movable, key=lambda t: urgency[t] - 2 * rng.random() * t.longest_s)
        for task in board.movable:
            if task.placed.end > min(task.limit, task.target):
                urgency[task] -= rng.random() * (task.placed.end - task.earliest) / 2


def _repack(board: Board) -> None:
    """Deadlines come before CO2: try running everything as soon as it can, in several orders."""
    least, best = _harm(board), [task.placed for task in board.movable]
    order: list[Task] = []
    for ranking in _rankings(board):
        last_order, order = order, in_order(ranking, lambda task: not _holds_on(task))
        if order == last_order:
            continue
        for task in order:
            board.lift(task)
        for task in order:
            board.put(task, board.first_fit(task))
        if _harm(board) < least:
            least, best = _harm(board), [task.placed for task in board.movable]
            if not _endangered(board) and not least[1]:
                return
    for task in board.movable:
        board.lift(task)
    for task, spot in zip(board.movable, best, strict=True):
        board.put(task, spot)


def placement(board: Board, task: Task) -> Placement:
    spot, ask, previous = task.placed, task.ask, task.previous
    if previous and task.settled and spot is task.former and spot.start == previous.start:
        return previous
    late = spot.end > ask.deadline
    if task.fixed:
        co2_g = ask.power_w * task.duration_s * ask.series.mean(*spot.segments[0])
        co2_g /= units.JOULES_PER_KWH
        return Placement(spot.segments, spot.reserved, "It is running.", late, co2_g=co2_g)
    ideal = board.ideal(task)
    crowded = spot != ideal and (spot is not task.former or board.beats(task, ideal, spot))
    warning = _warning(board, task) if late or task.starts_in else None
    if not warning and any(other.ask.at_least for other in task.before):
        warning = "It waits for a job of unknown length, so its deadline cannot be promised."
    if previous and spot is task.former and (previous.late, previous.crowded) == (late, crowded):
        reason = previous.reason
    else:
        reason = _reason(board, task, late, crowded)
    return Placement(
        spot.segments, spot.reserved, reason, late, crowded, warning, task.co2_g(spot), ask
    )


def _warning(board: Board, task: Task) -> str:
    longest = units.duration(task.longest_s)
    if task.placed.end <= task.ask.deadline:
        return (
            f"The job may take {longest}, longer than any stretch of the available hours, so it "
            "will run on outside them. With --pausable it would rest."
        )
    if max(board.now, task.ask.earliest) + task.longest_s > task.ask.deadline:
        return (
            f"The deadline is too near: the job may take {longest}, so it starts as soon as it "
            "can and may finish late."
        )
    if task.earliest + task.longest_s > task.ask.deadline:
        return "The jobs that it waits for end too near the deadline, so it may finish late."
    if board.ideal(task).end > task.ask.deadline:
        return "The available hours leave no room before the deadline, so it may finish late."
    return "Other jobs fill the machine until too near the deadline, so this one may finish late."


def _reason(board: Board, task: Task, late: bool, crowded: bool) -> str:
    spot, ask = task.placed, task.ask
    if task.hurried:
        if ask.hurry is Hurry.NONE:
            return "It may take longer than its estimate, so it starts as soon as it can."
        if task.before:
            return "It starts as soon as the jobs that it waits for have ended."
        if crowded and ask.hurry is Hurry.POLITE:
            return "It takes the first free slot that costs no other job its deadline."
        return "It takes the first free slot." if crowded else "You asked for no delay."
    if late:
        prompt = spot.start == task.earliest
        return "The deadline leaves no room to wait." if prompt else "It takes the first free slot."
    if task.curve.flat:
        flat = "The intensity is flat until the deadline, so"
        if spot.start > task.earliest:
            return f"{flat} it takes the first free slot{_limits(board, task, False)}."
        return f"{flat} waiting gains nothing."
    mean = task.area(spot) / task.duration_s
    at_once_mean = task.curve.mean(task.earliest, task.duration_s)
    stops_now = ask.stage is Stage.RUNNING and spot.start > board.now
    if spot.start == task.earliest and len(spot.segments) == 1:
        return _why_at_once(board, task, at_once_mean, crowded)
    planned, at_once = units.number(mean), units.number(at_once_mean)
    limits = _limits(board, task, crowded)
    if pauses := len(spot.segments) - 1 + stops_now:
        net = " counting the cost of pausing" if ask.pausing and any(ask.pausing[:2]) else ""
        return (
            f"The cleanest slots before the deadline{limits}, with "
            f"{units.counted(pauses, 'pause')}: {planned} g/kWh{net}, against {at_once} for "
            "running straight through."
        )
    return (
        f"The cleanest window before the deadline{limits}: {planned} g/kWh, against {at_once} "
        "at the earliest start."
    )


def _limits(board: Board, task: Task, crowded: bool) -> str:
    text = " in the available hours" if board.hours else ""
    if task.before:
        text += ", after the jobs that it waits for"
    elif task.behind:
        text += " that leaves time for the jobs after it"
    elif crowded:
        text += " that other jobs leave free"
    return text


def _why_at_once(board: Board, task: Task, at_once_mean: float, crowded: bool) -> str:
    if task.behind:
        return "Starting at once leaves the jobs after it their best time."
    if crowded:
        return "Other jobs hold the cleaner windows before the deadline."
    if task.pausing and task.started:
        return "No pause before the deadline would save enough."
    latest = task.target - task.longest_s
    if task.ask.min_saving_pct and at_once_mean and latest > task.earliest:
        lowest = task.windows.cleanest([(task.earliest, latest)])[1]
        saving_pct = 100 * (1 - lowest / at_once_mean)
        if 0 < saving_pct < task.ask.min_saving_pct:
            return (
                f"Waiting would save only {saving_pct:.2g}%, under the "
                f"{task.ask.min_saving_pct:g}% that --min-saving asks for."
            )
    return f"No later window before the deadline{_limits(board, task, False)} is cleaner."
