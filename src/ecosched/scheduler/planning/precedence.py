"""`--priority`: higher jobs choose their time first, as far as the others' deadlines allow."""

from ecosched.scheduler.planning.board import Board, in_order
from ecosched.scheduler.planning.task import Task

_MOST_ATTEMPTS = 8


def give_precedence(board: Board) -> None:
    """A job that would lose its deadline keeps its place, and the rest choose again around it."""
    waiting = [task for task in board.movable if not task.started]
    lowest = min((task.ask.priority for task in waiting), default=0)
    favoured = (task for task in waiting if task.ask.priority > lowest)
    if not any(board.beats(task, board.ideal(task), task.placed) for task in favoured):
        return
    old = {task: task.placed for task in waiting}
    for _ in range(_MOST_ATTEMPTS):
        order = in_order(waiting, lambda t: (not t.hurried, -t.ask.priority, old[t].start))
        if not (homeless := _choose_again(board, order)):
            return
        for task in order:
            if task.spot:
                board.lift(task)
        for task in order:
            board.put(task, old[task])
        waiting = [task for task in waiting if task not in homeless]


def _choose_again(board: Board, order: list[Task]) -> set[Task]:
    """Returns those that found no place within their limits."""
    homeless = set[Task]()
    for task in order:
        board.lift(task)
    for task in order:
        if (spot := board.choose(task)) and homeless.isdisjoint(task.before):
            board.put(task, spot)
        else:
            homeless.add(task)
    return homeless
