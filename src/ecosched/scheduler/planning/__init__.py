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

from collections.abc import Hashable, Mapping, Sequence

from ecosched.hours import Hours
from ecosched.scheduler.planning import building, improving, reasons
from ecosched.scheduler.planning.board import Board
from ecosched.scheduler.planning.model import (
    UNLIMITED,
    Ask,
    Hurry,
    Needs,
    Pausing,
    Placement,
    Span,
    Stage,
)

__all__ = [
    "UNLIMITED",
    "Ask",
    "Hurry",
    "Needs",
    "Pausing",
    "Placement",
    "Span",
    "Stage",
    "plan_queue",
]


def plan_queue(
    asks: Sequence[Ask],
    now: float,
    capacity: Needs = UNLIMITED,
    hours: Hours | None = None,
    previous: Mapping[Hashable, Placement] | None = None,
) -> dict[Hashable, Placement]:
    """A placement for every job, by key. One that cannot meet its deadline runs when it can."""
    board = Board(asks, now, capacity, hours, previous or {})
    building.build(board)
    improving.improve(board)
    return {task.ask.key: reasons.placement(board, task) for task in board.tasks}
