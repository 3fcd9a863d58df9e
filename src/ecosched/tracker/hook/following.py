"""The work after the running loops: it adds to their total, leaves a doubt, or is slight."""

from __future__ import annotations

import ast
import json
import linecache
import math
import os
import re
from contextlib import suppress
from typing import Any, Iterator

from . import ahead, sources
from .ahead import Work
from .calls import COMPREHENSION_FRAMES, Call
from .levels import Look
from .sources import called_name
from .values import Unknown

_TRAINING_NOUNS = ("epoch", "trial", "fit", "tree", "round", "timestep", "iteration")
_TRAINING_FUNCTION = re.compile(r"_?(fit|train|learn)")
_LEARNS = re.compile(r"\b(\w*loss|grads?|backward|train_step)\b")
_FEW_TURNS = 20
_MOST_REMEMBERED = 500


class Following:
    def __init__(self) -> None:
        self._work: dict[Any, list[tuple[Any, list[Work]]]] = {}

    def add_to(self, look: Look, calls: list[Call], loops: list[Any], has_stepped: bool) -> Look:
        """`loops` are the nodes of the look's levels, or None for one that a library counted."""
        levels = list(look.levels)
        running = {node: level.length for node, level in zip(loops, levels) if node}
        is_known = look.source != Look().source or any(x.noun in _TRAINING_NOUNS for x in levels)
        after: dict[int, list[Work]] = {}  # by the number of levels around it
        route: tuple[Any, ...] = tuple(running)[:2]
        for call in calls:
            route += (
                call.filename,
                call.site if call.is_users else call.line,
                call.callee and call.callee.name,
            )
            if call.levels_before >= len(levels) and not look.waiting:
                break
            # What a library does after its own training is its own tidying up.
            if call.is_users or (call.is_read and not is_known and not look.waiting):
                if len(self._work) > _MOST_REMEMBERED:
                    self._work.clear()
                if route not in self._work:
                    self._work[route] = list(_read_on(call, running))
                for holder, work in self._work[route]:
                    depth = loops.index(holder) + 1 if holder in running else call.levels_before
                    after.setdefault(depth, []).extend(work)
        # Of the function that holds the loop: one further out may only be getting ready.
        holder_name = [c.name for c in calls if not c.levels_before][-1] if calls else ""
        trains = has_stepped or is_known or bool(_TRAINING_FUNCTION.match(holder_name))
        trains = trains or any(_LEARNS.search(sources.words_of(node)) for node in [*running][:1])
        for depth, work in after.items():
            sizes = [level.length for level in levels[depth : depth + 3]]
            is_exact = bool(sizes) and all(sizes) and levels[-1].noun != "epoch"
            steps = math.prod(filter(None, sizes))
            where = next((w.where for w in work if _matters(w, steps, is_exact, trains)), "")
            if depth == 0:
                look = _with_later_calls(look._replace(follows=where), work, running)
            elif depth < len(levels) or look.waiting:
                outer = levels[depth - 1]
                again = (w.where for w in work if _is_long(w, outer.noun == "epoch"))
                levels[depth - 1] = outer._replace(besides=where or next(again, ""))
        return look._replace(levels=levels)


def _matters(work: Work, steps: float, is_exact: bool, trains: bool) -> bool:
    """Beside so many steps of the running loops. A training outweighs what commonly follows one."""
    if work.kind == "call":
        return not (trains and work.is_side_work)
    if work.kind == "unknown":
        return not (trains or work.is_side_work)
    if work.kind != "loop":
        return work.amount is None and not work.is_side_work
    if work.trains or not trains:
        return work.trains or not work.is_side_work or (work.amount or math.inf) > steps / 10
    if work.is_side_work:
        return is_exact and (work.amount or 0) > steps
    return (work.amount or math.inf) > max(steps / 4, _FEW_TURNS)


def _is_long(work: Work, in_an_epoch: bool) -> bool:
    """An epoch that runs its loop twice is validating."""
    sleeps = work.kind == "sleep" and (work.amount or 0) > ahead.LONG_SLEEP_S
    return sleeps or (work.kind == "same" and not in_an_epoch)


def _with_later_calls(look: Look, work: list[Work], running: Any) -> Look:
    """Later calls of the running code add to its total, and so does plain sleep."""
    more, lengths = 0.0, [level.length for level in look.levels]
    for each in work:
        depth = list(running).index(each.loop) if each.kind == "same" else None
        if depth is None or (depth and each.is_side_work):
            continue
        within = lengths[1 : depth + 1]
        if not (each.amount and len(running) == len(lengths) and all(within)):
            return look._replace(follows=each.where)
        more += each.amount / math.prod(filter(None, within))
    later_s = sum(each.amount or 0 for each in work if each.kind == "sleep")
    return look._replace(more=more, later_s=later_s)


def _read_on(call: Call, running: Any) -> Iterator[tuple[Any, list[Work]]]:
    trail = call.trail
    if not trail[1:] or call.name in (*COMPREHENSION_FRAMES, "<lambda>"):
        return
    current = call.callee.name if call.callee else ""
    is_opaque = call.callee and not call.callee.is_users and current not in ("sleep", "__init__")
    reader, scope = ahead.Reader(running, current if is_opaque else ""), call.scope.inner()

    def holder_of(node: Any) -> Any:
        around = trail[: trail.index(node) + 1]
        return next((each for each in reversed(around) if each in running), None)

    statement = trail[-1]
    if statement not in running and not (isinstance(statement, sources.FORS) and call.is_fetching):
        work = [w for c in _pending_calls(statement, current) for w in reader.call(c, scope)]
        scope.assign(statement)
        for block in sources.blocks_of(statement) if current != "__exit__" else ():
            work += [each._replace(amount=None) for each in reader.block(block, scope)]
        yield holder_of(statement), work
    changing = (sources.stored_in(node) for node in trail if isinstance(node, sources.LOOPS))
    for outer, rest in sources.remainders(trail):
        if not holder_of(outer):
            scope.bound.update({name: Unknown for names in changing for name in names})
        yield holder_of(outer), reader.block(rest, scope)
        if any(isinstance(node, ast.Return) for node in (statement, *rest)):
            return
    if "ipykernel" in call.filename and call.name == "<module>":
        cells = _later_cells("".join(linecache.getlines(call.filename)))
        work = [Work("", "call")] if cells is None else reader.block(cells, scope)
        yield None, [each._replace(where="a later cell") for each in work]


def _pending_calls(statement: Any, current: str) -> list[Any]:
    """Those of the running statement that come after the present one, as `fit(prepare())` has."""
    parts = sources.parts_of(statement)
    is_comprehension = current.startswith("<")
    running = [
        part
        for part in parts
        if (
            isinstance(part, sources.COMPREHENSIONS)
            if is_comprehension
            else called_name(part) == current
        )
    ]
    if not running or not current:
        return []
    end = min((part.end_lineno, part.end_col_offset) for part in running)
    calls = (part for part in parts if isinstance(part, ast.Call))
    return [call for call in calls if (call.end_lineno, call.end_col_offset) > end]


def _later_cells(cell: str) -> list[Any] | None:
    """Of the notebook that this kernel's parent runs. None if that cannot be found."""
    with suppress(Exception):
        parent = f"/proc/{os.getppid()}"
        with open(f"{parent}/cmdline") as file:
            name = re.findall(r"\0([^\0-][^\0]*\.ipynb)(?=\0)", file.read())[0]
        with open(os.path.join(parent, "cwd", name), encoding="utf-8") as file:
            cells = [each for each in json.load(file)["cells"] if each["cell_type"] == "code"]
        texts = ["".join(each["source"]) for each in cells]
        lines = set(cell.splitlines())
        shared = [len(lines.intersection(text.splitlines())) for text in texts]
        later = "\n".join(texts[shared.index(max(shared)) + 1 :])
        later = re.sub(r"(?m)^(\s*)(!.*(python|\.sh)|%run).*", r"\1system()", later)
        return list(sources.parse(re.sub(r"(?m)^(\s*)[!%].*", r"\1pass", later)).body)
    return None
