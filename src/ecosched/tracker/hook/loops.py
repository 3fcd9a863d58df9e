"""The loops around the running step: how long each is, and how far it has come.

A running loop's iterator is out of reach, so this reads the loop's source and its variables.
"""

from __future__ import annotations

import ast
import linecache
import os
import re
from types import FrameType
from typing import Any, NamedTuple

from .values import Scope, called_name, is_loader

_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_PASS_THROUGH = ("enumerate", "tqdm", "track", "zip", "iter", "progress_bar")
_STEP_NAME = re.compile("step|iter|update", re.I)


class Loop(NamedTuple):
    place: str
    turns: int | None  # iterations finished before the present one
    length: int | None
    names_epochs: bool
    kind: str  # loader, phases, counted, or opaque for an iterable that says nothing
    in_library: bool
    step_limit: tuple[int, int] | None  # from `if step >= max_steps: break`


class _Source:
    """What can be told of a loop before it runs."""

    def __init__(self, node: ast.For | ast.While, filename: str) -> None:
        self.node = node
        self.place = f"{filename}:{node.lineno}"
        self.widest = range(0)
        header = [node.target, node.iter] if isinstance(node, ast.For) else [node.test]
        words = (getattr(n, "id", getattr(n, "attr", "")) for h in header for n in ast.walk(h))
        self.names_epochs = any(re.search("epoch", w, re.I) and "per" not in w for w in words)
        inside = [n for statement in node.body for n in ast.walk(statement)]
        self.assigned = {n.id for n in inside if isinstance(n, ast.Name) and _is_stored(n)}
        self.inner_targets = {
            name for n in inside if isinstance(n, ast.For) for name in _names(n.target)
        }
        self.exits = [
            comparison
            for n in inside
            if isinstance(n, ast.If) and isinstance(n.body[-1], (ast.Break, ast.Return))
            for comparison in _comparisons(n.test, (ast.Gt, ast.GtE, ast.Eq))
        ]


def _is_stored(node: ast.Name) -> bool:
    return isinstance(node.ctx, ast.Store)


def _names(target: ast.AST) -> set[str]:
    return {node.id for node in ast.walk(target) if isinstance(node, ast.Name)}


def _comparisons(test: ast.AST, operators: tuple[type, ...]) -> list[ast.Compare]:
    parts = test.values if isinstance(test, ast.BoolOp) else [test]
    compares = [part for part in parts if isinstance(part, ast.Compare)]
    return [part for part in compares if len(part.ops) == 1 and isinstance(part.ops[0], operators)]


_trees: dict[str, ast.AST | None] = {}
_sources: dict[ast.AST, _Source] = {}
_around: dict[tuple[str, int], list[_Source]] = {}


def _sources_around(filename: str, line: int) -> list[_Source]:
    """The loops of one function that hold a line, the outermost first."""
    if (filename, line) in _around:
        return _around[filename, line]
    if filename not in _trees:
        _trees[filename] = None  # stays so if the source cannot be parsed
        _trees[filename] = ast.parse("".join(linecache.getlines(filename)))
    found: list[_Source] = []
    node = _trees[filename]
    while node:
        if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)):
            found = []
        elif isinstance(node, (ast.For, ast.While)) and any(_holds(s, line) for s in node.body):
            if node not in _sources:
                _sources[node] = _Source(node, filename)
            found.append(_sources[node])
        node = next((child for child in ast.iter_child_nodes(node) if _holds(child, line)), None)
    _around[filename, line] = found
    return found


def _holds(node: Any, line: int) -> bool:
    if type(node).__name__ == "match_case":  # it has no lines of its own
        return any(_holds(child, line) for child in node.body)
    return bool(getattr(node, "lineno", line + 1) <= line <= getattr(node, "end_lineno", 0))


def _read_for(source: _Source, node: ast.For, scope: Scope) -> tuple[Any, ...]:
    iterable, target, counter, first = node.iter, node.target, None, 0
    while called_name(iterable) in _PASS_THROUGH and getattr(iterable, "args", None):
        assert isinstance(iterable, ast.Call)
        name, options = called_name(iterable), [k.value for k in iterable.keywords]
        parts = getattr(target, "elts", [])
        if name == "enumerate" and len(parts) == 2:
            counter, target = parts
            first = next((scope.whole_number(x) or 0 for x in iterable.args[1:] + options), 0)
        elif name == "zip" and parts:
            target = parts[0]
        iterable = iterable.args[0]
    values = scope.get(iterable)
    if type(values).__module__.startswith("tqdm"):
        values = values.iterable
    if is_loader(values):
        return None, None, "loader"
    if not isinstance(values, (range, list, tuple)):
        return None, None, "opaque"

    def trusted(variable: ast.AST | None) -> Any:
        is_own = isinstance(variable, ast.Name) and variable.id not in source.assigned
        return scope.get(variable) if variable and is_own else None

    if isinstance(values, range):  # its start may be a counter that has moved on since
        if values.stop == source.widest.stop and len(values) < len(source.widest):
            values = source.widest
        source.widest = values
    count, item = trusted(counter), trusted(target)
    if isinstance(count, int):
        index: int | None = count - first
    elif isinstance(values, range):
        index = values.index(item) if isinstance(item, int) and item in values else None
    else:
        places = [n for n, value in enumerate(values) if _is_same(value, item)]
        index = places[0] if len(places) == 1 else None
    is_phase = isinstance(item, str) and item.lower().startswith("train")
    return index, len(values), "phases" if is_phase else "counted"


def _is_same(value: Any, item: Any) -> bool:
    scalars = type(value) is type(item) and isinstance(item, (int, float, str))
    return bool(value == item) if scalars else value is item and item is not None


def _read_while(node: ast.While, scope: Scope) -> tuple[Any, ...]:
    for test in _comparisons(node.test, (ast.Lt, ast.LtE)):
        index, length = scope.get(test.left), scope.whole_number(test.comparators[0])
        name = str(getattr(test.left, "id", getattr(test.left, "attr", "")))
        # `while bad_epochs < patience` is no counter.
        counts = re.fullmatch(
            r"[a-z]|(\w*_)?(step|iter\w*|update|ep|epoch|it)s?(_\w+)?", name, re.I
        )
        if isinstance(index, int) and length and counts and not re.search("bad|no_|since", name):
            return index - isinstance(test.ops[0], ast.LtE), length, "counted"
    return None, None, "opaque"


def _step_limit(source: _Source, scope: Scope) -> tuple[int, int] | None:
    for test in source.exits:
        counter = ast.dump(test.left)
        limit_is_named = re.search("max|total|num|train", ast.dump(test.comparators[0]), re.I)
        own = _names(source.node.target) if isinstance(source.node, ast.For) else set()
        restarts = _names(test.left) & (source.inner_targets | own)
        if _STEP_NAME.search(counter) and limit_is_named and not restarts:
            done, limit = scope.whole_number(test.left), scope.whole_number(test.comparators[0])
            if done is not None and limit and 0 <= done <= limit + 1:
                return min(done, limit), limit
    return None


def enclosing(frame: FrameType | None, outside: tuple[str, ...] = ()) -> list[Loop]:
    """The outermost first. With `outside`, only those that call into these packages."""
    frames: list[FrameType] = []
    while frame:
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        filename = frame.f_code.co_filename
        if package in outside:
            frames.clear()
        elif package not in ("torch", "_ecosched_hook") and (
            _is_installed(filename) or not filename.startswith(_STANDARD_LIBRARY)
        ):
            frames.append(frame)
        frame = frame.f_back
    loops: list[Loop] = []
    for frame in reversed(frames):
        filename = frame.f_code.co_filename
        sources = _sources_around(filename, frame.f_lineno)
        scope = Scope(frame) if sources else None
        for source in sources:
            assert scope
            if isinstance(source.node, ast.For):
                index, length, kind = _read_for(source, source.node, scope)
            else:
                index, length, kind = _read_while(source.node, scope)
            limit, installed = _step_limit(source, scope), _is_installed(filename)
            loops.append(
                Loop(source.place, index, length, source.names_epochs, kind, installed, limit)
            )
    return loops


def _is_installed(filename: str) -> bool:
    return "site-packages" in filename or "dist-packages" in filename
