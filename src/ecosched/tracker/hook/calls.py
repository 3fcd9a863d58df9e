"""The frames of a stack, each with its variables and the loops that hold its line."""

from __future__ import annotations

import ast
import opcode
import re
import sys
from functools import lru_cache
from itertools import islice
from types import CodeType, FrameType
from typing import Any

from . import libraries, sources
from .passes import GENERATOR
from .sources import called_name, words_of
from .values import Scope

COMPREHENSION_FRAMES = ("<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>")
# Their loops start, carry or wait for the work, and never repeat it.
_PLUMBING = re.compile(
    r"_ecosched_hook|torch|tqdm|rich|click|typer|fire|absl|accelerate|jax|numpy|IPython|ipykernel|"
    r"tornado|traitlets|zmq|papermill|nbclient|nbconvert|jupyter_\w+|_pytest|pluggy|joblib|loky|"
    r"wrapt|decorator|multiprocess|debugpy|_pydev\w+|coverage"
)
_RESUMABLE = GENERATOR | 0x80 | 0x200  # with the flags of coroutines and of their generators
_STARTS_WORKER = ("_bootstrap", "_bootstrap_inner")
_STARTS_WORK = re.compile(r"start|launch|run|spawn|submit|exec|call|train|pop|next|^get", re.I)


class Call:
    """A frame, as it stood when the look began."""

    def __init__(self, frame: FrameType, callee: Call | None) -> None:
        self.frame, self.callee, self.line = frame, callee, frame.f_lineno or 0
        self.filename, self.name = frame.f_code.co_filename, frame.f_code.co_name
        self.package = str(frame.f_globals.get("__name__")).partition(".")[0]
        self.is_users = sources.is_users(self.filename) and self.package != "_ecosched_hook"
        self.is_read = self.is_users or _is_library(self.filename, self.package)
        self._instruction, self.levels_before = frame.f_lasti, 0
        self.counted: libraries.Count | None = None  # in the library that it calls
        self._scope: Scope | None = None

    @property
    def trail(self) -> list[Any]:
        column = _column(self.frame.f_code, self._instruction) if self.is_users else 0
        return sources.trail(self.filename, self.line, column)

    @property
    def site(self) -> str:
        """Tells this call from others of the same function."""
        return f"{self.line}.{self.trail[-1].col_offset}" if self.trail[1:] else str(self.line)

    @property
    def scope(self) -> Scope:
        if not self._scope:
            self._scope = Scope.of_frame(self.frame, self.callee.frame if self.callee else None)
            has_source = self.is_read and not libraries.count_for(self.filename, self.name)
            self._scope.function = next(iter(self.trail), None) if has_source else None
        return self._scope

    @property
    def has_yielded(self) -> bool:
        """Of the outermost: the thread ran on meanwhile, and a resting generator has no caller."""
        return bool(self.frame.f_code.co_flags & _RESUMABLE)

    @property
    def is_fetching(self) -> bool:
        """Its callee is making the next item of a loop."""
        callee = self.callee
        if not callee:
            return False
        is_generator = callee.frame.f_code.co_flags & GENERATOR
        is_inline = callee.name == "<genexpr>" and not isinstance(self.trail[-1], sources.FORS)
        fetches = is_generator or callee.name in ("__next__", "next", "fetch_batch")
        return bool(fetches and not is_inline)

    def is_in_header(self, loop: Any) -> bool:
        return isinstance(loop, sources.FORS) and self.line <= (loop.iter.end_lineno or 0)

    @property
    def is_polling(self) -> bool:
        return any(map(_polls, self._loops()))

    def loops(self) -> list[Any]:
        """A loop that only polls other processes is a wait, and repeats no work."""
        return [node for node in self._loops() if not _polls(node) or _starts_more(node)]

    def _loops(self) -> list[Any]:
        if self.name == "<lambda>" or not self.is_read:
            return []
        if not (self.is_users or _may_loop(self.frame.f_code)):
            return []  # which spares parsing most of a library's files
        statements, comprehensions = _loops_at(self.filename, self.line)
        if self.name in COMPREHENSION_FRAMES:
            bound = set(self.frame.f_code.co_varnames + self.frame.f_code.co_cellvars)
            return [c for c in comprehensions if sources.stored_in(c.target) <= bound]
        if sys.version_info >= (3, 12):  # which runs them in the frame around them
            inlined = [c for c in comprehensions if self.scope.get(c.target) is not None]
            statements = statements + inlined
        last = self.trail[-1] if self.trail else None
        if isinstance(last, sources.FORS) and self.callee and not self.is_fetching:
            return [node for node in statements if node is not last]  # it has not begun
        return statements


@lru_cache(maxsize=4096)
def _called_in(loop: Any) -> set[str]:
    return {called_name(part) for part in ast.walk(loop)} if isinstance(loop, ast.While) else set()


def _polls(loop: Any) -> bool:
    called = _called_in(loop)
    return "sleep" in called and bool(called & {"poll", "is_alive"})


def _starts_more(loop: Any) -> bool:
    return any(map(_STARTS_WORK.search, _called_in(loop)))


@lru_cache(maxsize=None)
def _is_library(filename: str, package: str) -> bool:
    return sources.is_installed(filename) and not _PLUMBING.fullmatch(package)


@lru_cache(maxsize=4096)
def _column(code: Any, instruction: int) -> int:
    """Python tells it from 3.11 on."""
    positions = code.co_positions() if hasattr(code, "co_positions") else ()
    return next((at[2] or 0 for at in islice(positions, max(instruction, 0) // 2, None)), 0)


@lru_cache(maxsize=4096)
def _may_loop(code: CodeType) -> bool:
    names = {opcode.opname[number] for number in code.co_code[::2]}
    jumps_back = sys.version_info < (3, 11) or any("BACKWARD" in name for name in names)
    return jumps_back or "FOR_ITER" in names


@lru_cache(maxsize=4096)
def _loops_at(filename: str, line: int) -> tuple[list[Any], list[Any]]:
    """The loops that hold a line and will come round again: statements, and comprehensions."""
    trail, found = sources.trail(filename, line), []
    if not trail[1:]:
        return [], []
    if isinstance(trail[-1], sources.LOOPS):
        found.append(trail[-1])
    leaves = isinstance(trail[-1], ast.Return)
    for (outer, rest), inner in zip(sources.remainders(trail), trail[::-1]):
        leaves = leaves or any(isinstance(node, (ast.Break, ast.Return)) for node in rest)
        if isinstance(outer, sources.LOOPS) and inner in outer.body:
            found += [] if leaves else [outer]  # as a loop that retries does
            leaves = False
    parts = sources.parts_of(trail[-1])
    around = [p for p in parts if isinstance(p, sources.COMPREHENSIONS) and sources.holds(p, line)]
    return found[::-1], [loop for each in around for loop in each.generators]


@lru_cache(maxsize=4096)
def is_occasional(filename: str, line: int, loop: Any, is_counter: bool) -> bool:
    """The line is under a test such as `step % 100 == 0`, or of the loop's counter."""
    trail = sources.trail(filename, line)
    inside = trail[trail.index(loop) :] if loop in trail else trail
    tests = [node.test for node in inside if isinstance(node, ast.If)]
    own = sources.stored_in(loop.target) if is_counter else frozenset()
    periodic = any(isinstance(part, ast.Mod) for test in tests for part in ast.walk(test))
    return periodic or bool(own.intersection(words_of(*tests).split()))


@lru_cache(maxsize=4096)
def mapped_over(statement: Any, function: str) -> Any:
    """The call that was handed this function, and now calls it from compiled code."""
    parts = sources.parts_of(statement)
    if any(called_name(part) == function for part in parts):
        return None
    calls = (part for part in parts if isinstance(part, ast.Call))
    return next((call for call in calls if function in map(sources.last_name, call.args)), None)


def calls_of(frame: FrameType | None) -> list[Call]:
    """The outermost first. Left out are a forked worker's parent, and a library's import."""
    found: list[Call] = []
    while frame:
        call = Call(frame, found[-1] if found else None)
        if call.name in _STARTS_WORKER and not call.is_users:
            break
        if call.name == "_worker_loop" and call.package == "torch":
            return []
        found.append(call)
        if call.filename.startswith("<frozen importlib") and not any(c.is_users for c in found):
            found = [call]
        frame = frame.f_back
    return found[::-1]
