"""Whether the present turn of a loop decides how much work is in it, as a data set's name does."""

from __future__ import annotations

import ast
import os
import re
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

from . import ahead, sources, values
from .calls import Call
from .levels import LONGEST_SWEEP, UNEVEN_RATIO, Level
from .loops import Loop
from .sources import called_name, last_name, words_of

_ALIKE = ("epoch", "episode", "seed", "fold", "trial")
_ARITHMETIC = ("range", "trange", "arange", "tqdm", "int", "round", "ceil", "min", "max", "pow")
_GROWS = re.compile(r"append|extend|update|add")


class _Names(NamedTuple):
    """Those whose values come from the item."""

    every: frozenset[str]
    are_counts: bool = False  # which arithmetic passes on, but not a call: they may be seeds

    def are_in(self, node: Any) -> bool:
        if isinstance(node, ast.Name):
            return node.id in self.every
        if self.are_counts and isinstance(node, ast.Call):
            given = [*map(self.are_in, node.args)]
            is_window = called_name(node) == "range" and given[:2] == [True, True]
            return called_name(node) in _ARITHMETIC and any(given) and not is_window
        return any(map(self.are_in, ast.iter_child_nodes(node)))


def decides_work(level: Level, loop: Loop, calls: list[Call], inner: list[Loop]) -> bool:
    """`calls` begin with the one that holds the loop, and `inner` are the loops running in it."""
    if level.noun in _ALIKE or (level.length or 0) > LONGEST_SWEEP:
        return False
    if "inputs" not in loop.memory:
        items = frozenset(_items_that_differ(loop, calls[0]) | _grown(loop.node))
        loop.memory["inputs"] = _Names(items), _Names(loop.counts(), True)
    return any(_reach_work(names, loop, calls, inner) for names in loop.memory["inputs"])


def _reach_work(names: _Names, loop: Loop, calls: list[Call], inner: list[Loop]) -> bool:
    holder, is_in_a_step = loop.node, False
    for call in calls:
        if not (names.every and call.is_users and call.trail[1:]):
            break
        names = _derived(holder, call.line, names)
        own = [each.node for each in inner if each.scope is call.scope]
        is_in_a_step |= bool(own)  # where what is called is a model, and no stage
        if any(names.are_in(getattr(node, "iter", None) or node.test) for node in own):
            return True
        if _picks_branch(call, holder, names, loop.memory):
            return True
        if not (call.callee and call.callee.is_users and call.callee.trail):
            break
        holder = call.callee.trail[0]
        if not is_in_a_step and _picks_function(call.trail[-1], holder, names):
            return True
        names = _passed_on(call.trail[-1], holder, names, loop.own_names())
    return False


def _picks_branch(call: Call, holder: Any, names: _Names, memory: dict[Any, Any]) -> bool:
    """The line is in one arm of a test of the item, and the other arm has work too."""
    trail = call.trail[call.trail.index(holder) :] if holder in call.trail else []
    for node, inside in zip(trail, trail[1:]):
        if isinstance(node, ast.If) and names.are_in(node.test) and node not in memory:
            other = node.orelse if inside in node.body else node.body
            memory[node] = ahead.has_work(other, call.scope)
    return any(map(memory.get, trail))


def _items_that_differ(loop: Loop, call: Call) -> set[str]:
    """Settings are judged by their names and values instead, and files by their size."""
    items = call.scope.get(getattr(loop.node, "iter", None))
    with suppress(Exception):
        if values.is_uniform(items) and int not in map(type, items):
            sizes = [os.path.getsize(path) for path in items if os.path.isfile(path)]
            if len(sizes) == len(items) and max(sizes) < UNEVEN_RATIO * min(sizes):
                return set()
    are_settings = type(items) in (list, tuple) and all(map(values.own_attributes, items))
    found = ((name, call.scope.get(ast.Name(name))) for name in loop.own_names())
    return {
        name
        for name, item in found
        if type(item) not in (int, bool, dict, type(None))
        if values.is_uniform([item]) or not are_settings
    }


@lru_cache(maxsize=1024)
def _grown(loop: Any) -> frozenset[str]:
    """What each turn hands to the next in a larger or smaller form, as a labelled pool."""
    names: set[str] = set()
    made_afresh: set[str] = set()
    for node in getattr(loop, "body", []):
        if isinstance(node, ast.Assign):
            for name in sources.stored_in(*node.targets):
                is_kept = name in words_of(node.value).split() and name not in made_afresh
                (names if is_kept else made_afresh).add(name)
        elif isinstance(node, ast.AugAssign):
            names.add(last_name(node.target))
        elif isinstance(node, ast.Expr) and _GROWS.fullmatch(called_name(node.value)):
            names.add(last_name(getattr(vars(node.value)["func"], "value", None)))
    return frozenset(names - made_afresh - {""})


@lru_cache(maxsize=1024)
def _derived(holder: Any, line: int, names: _Names) -> _Names:
    """With the names that are made from them before the line."""
    body = getattr(holder, "body", None)
    for node in sources.statements(body if type(body) is list else []):
        header = sources.header_of(node)
        if node.lineno < line and isinstance(node, (ast.Assign, ast.With)):
            made = sources.stored_in(*header) if any(map(names.are_in, header)) else frozenset()
            names = names._replace(every=names.every | made)
    return names


def _calls_in(statement: Any) -> list[Any]:
    return [part for part in sources.parts_of(statement) if isinstance(part, ast.Call)]


@lru_cache(maxsize=1024)
def _picks_function(statement: Any, function: Any, names: _Names) -> bool:
    """As `getattr(self, name)()` and `STAGES[name]()` do."""
    calls = _calls_in(statement)
    is_named = getattr(function, "name", "") in map(called_name, calls)
    picked = (c.func for c in calls if not isinstance(c.func, ast.Attribute))
    return not is_named and any(map(names.are_in, picked))


@lru_cache(maxsize=1024)
def _passed_on(statement: Any, function: Any, names: _Names, items: frozenset[str]) -> _Names:
    """The parameters that they become. A model made from an item says nothing of its loops."""
    found: set[str] = set()
    for call in _calls_in(statement):
        if isinstance(function, sources.FUNCTIONS) and called_name(call) == function.name:
            takes = [each.arg for each in (*function.args.posonlyargs, *function.args.args)]
            owner = getattr(call.func, "value", None)
            if owner and takes and not isinstance(owner, ast.Constant) and _is_method(function):
                self_name = takes.pop(0)
                found |= {self_name} if last_name(owner) in names.every & items else set()
            given = [*zip(takes, call.args), *((each.arg, each.value) for each in call.keywords)]
            found |= {name for name, value in given if name and names.are_in(value)}
    return names._replace(every=frozenset(found))


def _is_method(function: Any) -> bool:
    return bool(function.col_offset) and "staticmethod" not in words_of(*function.decorator_list)
