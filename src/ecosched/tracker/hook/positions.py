"""From the loops around a step to how far the whole job has come. Pure."""

from __future__ import annotations

from typing import NamedTuple

from .loops import Loop

_OUTER_LOOP = "It runs inside a loop of unknown length, and this is for one turn of that loop."


class Position(NamedTuple):
    stage: str  # a change starts the timing afresh
    unit: str
    done: float
    total: float | None
    source: str
    steps_per_epoch: float | None = None
    doubt: str = ""


class Batches(NamedTuple):
    """The DataLoader that fed the latest step."""

    passes: int  # over it or its like, the present one included
    taken: int
    length: int | None


def repeated(inner: Position, outer: list[Loop]) -> Position:
    """`inner` is run once for each turn of the loops around it, as in a sweep."""
    for loop in reversed(outer):
        if loop.length and loop.turns is not None and inner.total:
            done, total = loop.turns * inner.total + inner.done, loop.length * inner.total
            inner = inner._replace(done=done, total=total)
        elif not loop.in_library:
            return inner._replace(doubt=_OUTER_LOOP)
    return inner


def _loader_level(loops: list[Loop], batches: Batches | None) -> int | None:
    if not batches:
        return None
    named = [n for n, loop in enumerate(loops) if loop.kind == "loader"]
    # A generator or a progress bar may stand between the loop and its loader.
    wrapped = len(loops) > 1 and loops[-1].kind == "opaque" and not loops[-1].names_epochs
    return named[0] if named else len(loops) - 1 if wrapped else None


def _epoch_level(loops: list[Loop], has_loader: bool) -> int | None:
    outer = range(len(loops) - has_loader)
    named = [n for n in outer if loops[n].names_epochs]
    if named:
        return named[-1] if loops[named[-1]].length or len(named) == 1 else named[0]
    usable = [n for n in outer if loops[n].length or not loops[n].in_library]
    usable = [n for n in usable if loops[n].kind != "phases"]
    if has_loader:
        return usable[-1] if usable else None
    counted = [n for n in usable if loops[n].length]
    return counted[0] if len(counted) > 1 else None


def _within(inner: list[Loop]) -> tuple[float, float | None]:
    """The share of one turn that the loops inside it have done, and the steps in a turn."""
    share, steps = 0.0, 1.0
    for loop in inner:
        if loop.kind == "phases":  # as in `for phase in ("train", "val")`
            continue
        if loop.turns is None or not loop.length:
            return share, None
        steps *= loop.length
        share += loop.turns / steps
    return min(share + 1 / steps, 1.0), steps


def of_plain_loop(loops: list[Loop], batches: Batches | None, steps: int) -> Position:
    position = _by_loops(loops, batches, steps)
    for loop in loops:
        if loop.step_limit:
            done, limit = loop.step_limit
            if not position.total or done / limit > position.done / position.total:
                return Position(f"{loop.place} limit", "step", done, limit, position.source)
    return position


def _by_loops(loops: list[Loop], batches: Batches | None, steps: int) -> Position:
    source, loader = "its loops", _loader_level(loops, batches)
    if batches and loader is not None:
        fed = loops[loader]._replace(turns=batches.taken - 1, length=batches.length)
        loops = [*loops[:loader], fed]
    level = _epoch_level(loops, loader is not None)
    if level is None:
        if not loops or not loops[-1].length:
            return Position("steps", "step", steps, None, source)
        last = loops[-1]
        done = steps if last.turns is None else last.turns + 1
        return repeated(Position(last.place, "step", done, last.length, source), loops[:-1])
    epochs = loops[level]
    share, steps_per_epoch = _within(loops[level + 1 :])
    if epochs.turns is not None:
        finished = epochs.turns
    elif batches and loader is not None:
        finished = batches.passes - 1
    elif steps_per_epoch:
        finished = int((steps - 1) // steps_per_epoch)
    else:
        return Position("steps", "step", steps, None, source)
    whole = Position(
        epochs.place, "epoch", finished + share, epochs.length, source, steps_per_epoch
    )
    return repeated(whole, loops[:level])
