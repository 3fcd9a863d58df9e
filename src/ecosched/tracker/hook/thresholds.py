"""Work that a loop's first turns lack: it begins at a later one, or comes now and then."""

from __future__ import annotations

import ast
import re
from contextlib import suppress
from functools import lru_cache
from typing import Any, Iterator, NamedTuple

from . import ahead, sources
from .calls import Call
from .levels import Level
from .loops import MEASURES, Loop, comparisons
from .sources import last_name, words_of
from .values import Scope

_DEARER = re.compile(
    r"\b(backward|\w*grad(?<!no_grad)_?|train_\w*step|partial_fit|trainable)\b|"
    r"freez|frozen|discriminator"
)
_EVALUATES = re.compile(r"no_grad|inference_mode|eval|\bval(id|_|\b)|test")
_SIZE = re.compile(r"(?<!step_)size|resolution|seq_?len|^res$", re.I)
_ORDERS = (ast.Lt, ast.LtE, ast.Gt, ast.GtE, ast.Eq)
_LATE_SHARE = 0.9  # of a loop: what begins after that is its ending
_CALLS_DEEP = 2
_PERIODS_TO_SEE = 2
_OUTWEIGHS = 2  # a step of evaluation costs about a third of one of training


class _Threshold(NamedTuple):
    """One reading of a comparison: either side may turn out to be the counter."""

    counter: Any
    limit: Any
    later: tuple[Any, ...]  # the statements that run once it is reached


def nearest(calls: list[Call], loops: list[tuple[Level, Loop]], memory: dict[Any, Any]) -> Any:
    """Where the work next grows, and the share of the way there. None if it does not.

    `memory` lasts as long as the outermost loop, since a test is not always on the stack.
    """
    lengths = {name: level.length for level, loop in loops for name in loop.own_names()}
    for call in calls:
        around = [*call.trail[:1]] if call.levels_before else call.loops()
        for each in _thresholds_in(around[0]) if call.is_users and around else ():
            if memory.get(each, 0) is not None:
                memory[each] = _seen(each, call.scope, lengths, memory.get(each))
    ahead = [seen[1:] for seen in memory.values() if seen and seen[1]]
    return max(ahead, key=lambda seen: seen[1], default=None)


def _seen(threshold: _Threshold, scope: Scope, lengths: dict[str, Any], before: Any) -> Any:
    """Its counter, place and share. The place is empty until the counter is known to be one."""
    count, limit = scope.number(threshold.counter), scope.number(threshold.limit)
    if type(count) is not int or limit is None:
        return before or ()
    was, where = before[:2] if before else (count, "")
    name = last_name(threshold.counter)
    is_late = limit >= _LATE_SHARE * (lengths.get(name) or float("inf")) - 1
    if count >= limit or limit <= 0 or count < was or is_late:
        return None
    if not where and (count > was or name in lengths):
        if not _is_dearer(threshold.later, scope):
            return None
        where = sources.place_of(scope.filename, threshold.counter.lineno)
    return count, where, max(count, 0) / limit


@lru_cache(maxsize=1024)
def _thresholds_in(holder: Any) -> list[_Threshold]:
    found = []
    for test, then, otherwise in _choices(getattr(holder, "body", [])):
        for compared in comparisons(test, _ORDERS):
            left, right, how = compared.left, compared.comparators[0], type(compared.ops[0])
            is_periodic = any(isinstance(part, ast.Mod) for part in ast.walk(compared))
            if not is_periodic and not MEASURES.search(words_of(compared)):
                found.append(_Threshold(left, right, otherwise if how in _ORDERS[:2] else then))
                found.append(_Threshold(right, left, otherwise if how in _ORDERS[2:4] else then))
    return [each for each in found if each.later and type(each.counter) is not ast.Constant]


def _choices(block: list[Any]) -> Iterator[tuple[Any, tuple[Any, ...], tuple[Any, ...]]]:
    """Each test, with what runs if it holds and if it does not."""
    for place, node in enumerate(block):
        if isinstance(node, ast.If):
            skips = isinstance(node.body[-1], (ast.Continue, ast.Return))
            leaves = isinstance(node.body[-1], (ast.Break, ast.Return, ast.Raise))
            rest = block[place + 1 :] if skips else []
            yield node.test, () if leaves else tuple(node.body), (*node.orelse, *rest)
        elif isinstance(node, ast.Assign):
            tests = (part.test for part in ast.walk(node) if isinstance(part, ast.IfExp))
            yield from ((test, (node,), (node,)) for test in tests)
        if not isinstance(node, (*sources.FUNCTIONS, ast.ClassDef)):
            for inner in sources.blocks_of(node):
                yield from _choices(inner)


def _is_dearer(block: tuple[Any, ...], scope: Scope) -> bool:
    assigned = (t for node in block for t in getattr(node, "targets", [vars(node).get("target")]))
    is_resized = any(map(_SIZE.search, map(last_name, assigned)))
    words = words_of(*block)
    if is_resized or _DEARER.search(words):
        return True
    return not _EVALUATES.search(words) and (ahead.has_work(block, scope) or _learns(block, scope))


def _learns(block: Any, scope: Scope, depth: int = 0) -> bool:
    if _DEARER.search(words_of(*block)):
        return True
    calls = (part for node in block for part in ast.walk(node) if isinstance(part, ast.Call))
    for call in calls if depth < _CALLS_DEEP else ():
        with suppress(Exception):
            called = ahead.users_function(call, scope)
            if _learns(called.node.body, Scope.of_call(called, call, scope), depth + 1):
                return True
    return False


def unseen_interlude(level: Level, loop: Loop) -> str:
    """Where work under `epoch % 25 == 0` outweighs the turns between, until it has been timed."""
    if "interlude" not in loop.memory and level.turns is not None:
        loop.memory["interlude"] = _interlude(loop, level.turns, level.length or float("inf"))
    where, seen_by = loop.memory.get("interlude", ("", 0))
    return str(where) if (level.turns or 0) < seen_by else ""


def _interlude(loop: Loop, turns: float, length: float) -> tuple[str, float]:
    body, scope = getattr(loop.node, "body", []), loop.scope
    for node in body if sources.is_users(scope.filename) else ():
        parts = ast.walk(node.test) if isinstance(node, ast.If) else ()
        periods = (p.right for p in parts if isinstance(p, ast.BinOp) and type(p.op) is ast.Mod)
        period = scope.number(next(periods, None))
        if period and period <= length and scope.truth(node.test) is not False:
            usual = _costs([each for each in body if each is not node], scope)
            pairs = zip(_costs(node.body, scope), usual)
            if any(extra > _OUTWEIGHS * period * cost for extra, cost in pairs if cost):
                where = sources.place_of(scope.filename, node.lineno)
                return f"the work at {where}", turns + _PERIODS_TO_SEE * period
    return "", 0


def _costs(block: list[Any], scope: Scope) -> tuple[float, float]:
    """Its loops' steps, or 1 if it has none, and its seconds of sleep. 0 if either is unknown."""
    work = ahead.Reader({}, "").block(block, scope.inner())
    steps = [each.amount or 0 for each in work if each.kind in ("loop", "call")]
    sleeps_s = [each.amount or 0 for each in work if each.kind == "sleep"]
    return max(sum(steps), 1) * all(steps), sum(sleeps_s) * all(sleeps_s)
