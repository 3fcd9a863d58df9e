"""The source of running code: which statements hold a line, and what they mention."""

from __future__ import annotations

import ast
import gc
import linecache
import os
import re
import sys
import warnings
from functools import lru_cache
from types import CodeType
from typing import Any, Iterator

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
FORS = (ast.For, ast.AsyncFor)
LOOPS = (*FORS, ast.While)
COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_OUR_COPY = "<ecosched>"
# Or the job would print a file's syntax warnings a second time.
_QUIET = "ignore", None, Warning, re.compile(_OUR_COPY), 0
_open = open  # the job may put a mock in its place


def is_installed(filename: str) -> bool:
    return "site-packages" in filename or "dist-packages" in filename


def is_standard(filename: str) -> bool:
    return filename.startswith((_STANDARD_LIBRARY, "<frozen")) and not is_installed(filename)


def is_users(filename: str) -> bool:
    return not (is_installed(filename) or is_standard(filename))


def parse(text: str) -> Any:
    """None if the text is not Python."""
    filters: Any = warnings.filters
    filters[:0] = [] if _QUIET in filters else [_QUIET]
    collects = gc.isenabled()
    gc.disable()  # a collection would run the job's finalizers in our thread
    try:
        return ast.parse(text, _OUR_COPY)
    except (SyntaxError, ValueError):
        return None
    finally:
        if collects:
            gc.enable()


@lru_cache(maxsize=None)
def tree_of(filename: str) -> Any:
    """As it was when first asked for: the user may edit the file while the job runs."""
    if filename in linecache.cache:  # a notebook's cell
        return parse("".join(linecache.getlines(filename)))
    if filename == "<string>":
        words = getattr(sys, "orig_argv", [])
        return parse(words[-len(sys.argv)]) if words and sys.argv[:1] == ["-c"] else None
    try:
        with _open(filename, encoding="utf-8-sig", errors="replace") as file:
            return parse(file.read())
    except OSError:
        return None


def blocks_of(node: Any) -> list[list[Any]]:
    parts = [*getattr(node, "handlers", ()), *getattr(node, "cases", ())]
    own = [getattr(node, name, None) for name in ("body", "orelse", "finalbody")]
    return [block for block in own + [part.body for part in parts] if isinstance(block, list)]


def holds(node: Any, line: int) -> bool:
    return bool(node.lineno <= line <= node.end_lineno)


@lru_cache(maxsize=4096)
def trail(filename: str, line: int, column: int = 0) -> list[Any]:
    """From a line's function or module, through the statements that hold the line."""
    found: list[Any] = []
    node = tree_of(filename)
    while node:
        found = [node] if isinstance(node, FUNCTIONS) else [*found, node]
        held = [each for block in blocks_of(node) for each in block if holds(each, line)]
        begun = [each for each in held[1:] if each.col_offset <= column]  # after a semicolon
        node = next(iter(begun[::-1] + held), None)
    return found


def remainders(trail: list[Any]) -> Iterator[tuple[Any, list[Any]]]:
    """From the inside out: each statement that holds the line, and what follows it there."""
    for outer, inner in reversed(list(zip(trail, trail[1:]))):
        block = next(block for block in blocks_of(outer) if inner in block)
        rest = block[block.index(inner) + 1 :]
        if hasattr(outer, "handlers") and block is outer.body:
            rest += outer.orelse + outer.finalbody
        yield outer, rest


@lru_cache(maxsize=1024)
def definition_of(code: CodeType, filename: str) -> Any:
    tree = tree_of(filename)
    for node in statements(tree.body, into=(*FUNCTIONS, ast.ClassDef)) if tree else ():
        if isinstance(node, FUNCTIONS) and node.name == code.co_name:
            first = min(part.lineno for part in (node, *node.decorator_list))
            if first == code.co_firstlineno:
                return node
    return None


def statements(block: list[Any], into: tuple[type, ...] = ()) -> Iterator[Any]:
    """All that a block holds, but for the bodies of definitions."""
    for node in block:
        yield node
        if isinstance(node, into) or not isinstance(node, (*FUNCTIONS, ast.ClassDef)):
            for inner in blocks_of(node):
                yield from statements(inner, into)


def header_of(statement: Any) -> list[Any]:
    """A statement's own expressions, without its blocks."""
    children = ast.iter_child_nodes(statement)
    return [child for child in children if isinstance(child, (ast.expr, ast.withitem))]


@lru_cache(maxsize=4096)
def parts_of(statement: Any) -> list[Any]:
    """Every node of a statement's own expressions."""
    return [part for own in header_of(statement) for part in ast.walk(own)]


def called_name(node: Any) -> str:
    """`f` for `f(x)` and `a.f(x)`; empty for anything but a call."""
    return last_name(getattr(node, "func", None))


def last_name(node: Any) -> str:
    return str(getattr(node, "id", None) or getattr(node, "attr", ""))


@lru_cache(maxsize=4096)
def words_of(*nodes: Any) -> str:
    """The names, attributes and keys that these expressions mention."""
    every = [part for node in nodes for part in ast.walk(node)]
    keys = [n.value for n in every if isinstance(n, ast.Constant) and isinstance(n.value, str)]
    return " ".join([*filter(None, map(last_name, every)), *filter(str.isidentifier, keys)])


@lru_cache(maxsize=1024)
def stored_in(*nodes: Any) -> frozenset[str]:
    names = (part for node in nodes for part in ast.walk(node) if isinstance(part, ast.Name))
    return frozenset(name.id for name in names if isinstance(name.ctx, ast.Store))


def place_of(filename: str, line: int) -> str:
    return f"{os.path.basename(filename)}:{line}"
