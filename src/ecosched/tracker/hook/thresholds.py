"""Work that a loop takes up only from a later turn on, as after `learning_starts`."""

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
_SIZE = re.compile(r"(?<!step_)size|resolution|seq_?len|^res$", re.I)
_ORDERS = (ast.Lt, ast.LtE, ast.Gt, ast.GtE, ast.Eq)
_LATE_SHARE = 0.9  # of a loop: what begins after that is its ending
_CALLS_DEEP = 2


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
    work = ahead.Reader({}, "").block(block, scope.inner())
    is_heavy = any(each.kind in ("loop", "call") and not each.is_side_work for each in work)
    assigned = (t for node in block for t in getattr(node, "targets", [vars(node).get("target")]))
    return is_heavy or any(map(_SIZE.search, map(last_name, assigned))) or _learns(block, scope)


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
