"""Whether the present turn of a loop decides how much work is in it, as a data set's name does."""

from __future__ import annotations

import ast
import os
import re
from contextlib import suppress
from functools import lru_cache
from typing import Any

from . import sources, values
from .calls import Call
from .levels import LONGEST_SWEEP, UNEVEN_RATIO, Level
from .loops import Loop
from .sources import called_name, last_name, words_of

_ALIKE = ("epoch", "episode", "seed", "fold", "trial")
_GROWS = re.compile(r"append|extend|update|add")


def decides_work(level: Level, loop: Loop, calls: list[Call], inner: list[Loop]) -> bool:
    """`calls` begin with the one that holds the loop, and `inner` are the loops running in it."""
    if level.noun in _ALIKE or (level.length or 0) > LONGEST_SWEEP:
        return False
    if "inputs" not in loop.memory:
        loop.memory["inputs"] = frozenset(_items_that_differ(loop, calls[0]) | _grown(loop.node))
    names, holder = loop.memory["inputs"], loop.node
    for call in calls:
        if not (names and call.is_users and call.trail[1:]):
            break
        names = _derived(holder, call.line, names)
        own = (each.node for each in inner if each.scope is call.scope)
        if any(_mentions(getattr(node, "iter", None) or node.test, names) for node in own):
            return True
        if not (call.callee and call.callee.is_users and call.callee.trail):
            break
        holder = call.callee.trail[0]
        if _picks_function(call.trail[-1], holder, names):
            return True
        names = _passed_on(call.trail[-1], holder, names, loop.own_names())
    return False


def _items_that_differ(loop: Loop, call: Call) -> set[str]:
    """Whole numbers and settings are judged by their names and values, and files by their size."""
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


def _mentions(node: Any, names: frozenset[str]) -> bool:
    return any(isinstance(part, ast.Name) and part.id in names for part in ast.walk(node))


@lru_cache(maxsize=1024)
def _derived(holder: Any, line: int, names: frozenset[str]) -> frozenset[str]:
    """With the names that are made from them before the line."""
    body = getattr(holder, "body", None)
    for node in sources.statements(body if type(body) is list else []):
        header = sources.header_of(node)
        if node.lineno < line and isinstance(node, (ast.Assign, ast.With)):
            is_made = any(_mentions(part, names) for part in header)
            names |= sources.stored_in(*header) if is_made else frozenset()
    return names


def _calls_in(statement: Any) -> list[Any]:
    return [part for part in sources.parts_of(statement) if isinstance(part, ast.Call)]


@lru_cache(maxsize=1024)
def _picks_function(statement: Any, function: Any, names: frozenset[str]) -> bool:
    """As `getattr(self, name)()` and `STAGES[name]()` do."""
    calls = _calls_in(statement)
    is_named = getattr(function, "name", "") in map(called_name, calls)
    picked = (c.func for c in calls if not isinstance(c.func, ast.Attribute))
    return not is_named and any(_mentions(each, names) for each in picked)


@lru_cache(maxsize=1024)
def _passed_on(
    statement: Any, function: Any, names: frozenset[str], items: frozenset[str]
) -> frozenset[str]:
    """The parameters that they become. A model made from an item says nothing of its loops."""
    found: set[str] = set()
    for call in _calls_in(statement):
        if isinstance(function, sources.FUNCTIONS) and called_name(call) == function.name:
            takes = [each.arg for each in (*function.args.posonlyargs, *function.args.args)]
            owner = getattr(call.func, "value", None)
            if owner and takes and not isinstance(owner, ast.Constant) and _is_method(function):
                self_name = takes.pop(0)
                found |= {self_name} if last_name(owner) in names & items else set()
            given = [*zip(takes, call.args), *((each.arg, each.value) for each in call.keywords)]
            found |= {name for name, value in given if name and _mentions(value, names)}
    return frozenset(found)


def _is_method(function: Any) -> bool:
    return bool(function.col_offset) and "staticmethod" not in words_of(*function.decorator_list)
