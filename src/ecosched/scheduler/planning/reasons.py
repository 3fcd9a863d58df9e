"""A job's place in the finished plan, and one sentence that says why."""

from ecosched.formats import units
from ecosched.scheduler.planning.board import Board
from ecosched.scheduler.planning.model import Hurry, Placement, Stage
from ecosched.scheduler.planning.task import Task


def placement(board: Board, task: Task) -> Placement:
    spot, ask, previous = task.placed, task.ask, task.previous
    if previous and task.settled and spot is task.former:
        return previous
    late = spot.end > ask.deadline
    if task.fixed:
        co2_g = ask.power_w * task.duration_s * ask.series.mean(*spot.segments[0])
        co2_g /= units.JOULES_PER_KWH
        return Placement(spot.segments, spot.reserved, "It is running.", late, co2_g=co2_g)
    ideal = board.ideal(task)
    crowded = spot != ideal and (spot is not task.former or board.beats(task, ideal, spot))
    warning = _warning(board, task) if late or task.starts_in else None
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
        counted = " counting the cost of pausing" if ask.pausing and any(ask.pausing[:2]) else ""
        return (
            f"The cleanest slots before the deadline{limits}, with {pauses} "
            f"pause{'s' * (pauses > 1)}: {planned} g/kWh{counted}"
            f", against {at_once} for running straight through."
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
