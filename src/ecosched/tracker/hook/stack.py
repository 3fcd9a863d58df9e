"""From a thread's stack to the nest of its running loops, and the work that follows them."""

from __future__ import annotations

import ast
import linecache
import math
import opcode
import re
import sys
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any, Iterator

from . import ahead, libraries, sources
from .levels import Framework, Level, Look, share_done
from .loops import Loop, only_waits
from .sources import called_name, words_of
from .values import Scope, Unknown

# Their loops start, carry or wait for the work, and never repeat it.
_PLUMBING = re.compile(
    r"_ecosched_hook|torch|tqdm|rich|click|typer|fire|absl|accelerate|jax|numpy|IPython|ipykernel|"
    r"tornado|traitlets|zmq|papermill|nbclient|nbconvert|jupyter_\w+|_pytest|pluggy|joblib|loky|"
    r"wrapt|decorator|multiprocess|debugpy|_pydev\w+|coverage"
)
_WAITS_IN = re.compile(
    r"/(threading|subprocess|selectors|queue|connection|popen_\w+|parallel)\.py$"
)
_TRAINERS = ("lightning", "pytorch_lightning", "transformers", "keras", "tf_keras")
_TAKES_TASKS = ("worker", "_worker", "_process_worker")
_STARTS_WORKER = ("_bootstrap", "_bootstrap_inner")
_TRAINING_NOUNS = ("epoch", "trial", "fit", "tree", "round", "timestep")
_RESUMED_NOUNS = ("epoch", "step", "round", "episode")
_TRAINING_FUNCTION = re.compile(r"_?(fit|train|learn)")
_COMPREHENSION_FRAMES = ("<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>")
_GENERATOR = 0x20
_DEEPEST = 6
_LONG_SLEEP_S = 10
_MOST_REMEMBERED = 500
_LOOKS_TO_JUDGE, _MOST_CHANGES_A_LOOK = 8, 0.35


class _Call:
    """A frame, as it stood when the look began."""

    def __init__(self, frame: FrameType, callee: _Call | None) -> None:
        self.frame, self.callee, self.line = frame, callee, frame.f_lineno or 0
        self.filename, self.name = frame.f_code.co_filename, frame.f_code.co_name
        self.package = str(frame.f_globals.get("__name__")).partition(".")[0]
        self.is_users = sources.is_users(self.filename) and self.package != "_ecosched_hook"
        self.is_read = self.is_users or _is_library(self.filename, self.package)
        self.levels_before = 0
        self.counted: libraries.Count | None = None  # in the library that it calls
        self._scope: Scope | None = None

    @property
    def trail(self) -> list[Any]:
        return sources.trail(self.filename, self.line)

    @property
    def scope(self) -> Scope:
        if not self._scope:
            self._scope = Scope.of_frame(self.frame, self.callee.frame if self.callee else None)
            has_source = self.is_read and not libraries.count_for(self.filename, self.name)
            self._scope.function = next(iter(self.trail), None) if has_source else None
        return self._scope

    @property
    def is_fetching(self) -> bool:
        """Its callee is making the next item of a loop."""
        callee = self.callee
        if not callee:
            return False
        is_generator = callee.frame.f_code.co_flags & _GENERATOR
        is_inline = callee.name == "<genexpr>" and not isinstance(self.trail[-1], sources.FORS)
        fetches = is_generator or callee.name in ("__next__", "next", "fetch_batch")
        return bool(fetches and not is_inline)

    def is_in_header(self, loop: Any) -> bool:
        return isinstance(loop, sources.FORS) and self.line <= (loop.iter.end_lineno or 0)

    def loops(self) -> list[Any]:
        if self.name == "<lambda>" or not self.is_read:
            return []
        if not (self.is_users or _may_loop(self.frame.f_code)):
            return []  # which spares parsing most of a library's files
        statements, comprehensions = _loops_at(self.filename, self.line)
        if self.name in _COMPREHENSION_FRAMES:
            bound = set(self.frame.f_code.co_varnames + self.frame.f_code.co_cellvars)
            return [c for c in comprehensions if sources.stored_in(c.target) <= bound]
        if sys.version_info >= (3, 12):  # which runs them in the frame around them
            inlined = [c for c in comprehensions if self.scope.get(c.target) is not None]
            statements = statements + inlined
        last = self.trail[-1] if self.trail else None
        if isinstance(last, sources.FORS) and self.callee and not self.is_fetching:
            return [node for node in statements if node is not last]  # it has not begun
        return statements


@lru_cache(maxsize=None)
def _is_library(filename: str, package: str) -> bool:
    return sources.is_installed(filename) and not _PLUMBING.fullmatch(package)


@lru_cache(maxsize=4096)
def _may_loop(code: CodeType) -> bool:
    names = {opcode.opname[number] for number in code.co_code[::2]}
    jumps_back = sys.version_info < (3, 11) or any("BACKWARD" in name for name in names)
    return jumps_back or "FOR_ITER" in names


@lru_cache(maxsize=4096)
def _loops_at(filename: str, line: int) -> tuple[list[Any], list[Any]]:
    """The loops that hold a line and will come round again: statements, and comprehensions."""
    trail, leaves, found = sources.trail(filename, line), False, []
    if not trail[1:]:
        return [], []
    if isinstance(trail[-1], sources.LOOPS):
        found.append(trail[-1])
    leaves = isinstance(trail[-1], ast.Return)
    for (outer, rest), inner in zip(ahead.remainders(trail), trail[::-1]):
        leaves = leaves or any(isinstance(node, (ast.Break, ast.Return)) for node in rest)
        if isinstance(outer, sources.LOOPS) and inner in outer.body:
            found += [] if leaves else [outer]  # as a loop that retries does
            leaves = False
    parts: list[Any] = [part for own in sources.header_of(trail[-1]) for part in ast.walk(own)]
    around = [p for p in parts if isinstance(p, sources.COMPREHENSIONS) and sources.holds(p, line)]
    return found[::-1], [loop for each in around for loop in each.generators]


@lru_cache(maxsize=4096)
def _is_occasional(filename: str, line: int, loop: Any) -> bool:
    """The line is under a test such as `step % 100 == 0`, within the loop."""
    trail = sources.trail(filename, line)
    inside = trail[trail.index(loop) :] if loop in trail else trail
    tests = [node.test for node in inside if isinstance(node, ast.If)]
    own = sources.stored_in(loop.target) if hasattr(loop, "target") else frozenset()
    periodic = any(isinstance(part, ast.Mod) for test in tests for part in ast.walk(test))
    return periodic or bool((own - {"phase"}).intersection(words_of(*tests).split()))


@lru_cache(maxsize=4096)
def _mapped_over(statement: Any, function: str) -> Any:
    """The call that was handed this function, and now calls it from compiled code."""
    parts: list[Any] = [part for own in sources.header_of(statement) for part in ast.walk(own)]
    if any(called_name(part) == function for part in parts):
        return None
    calls = (part for part in parts if isinstance(part, ast.Call))
    return next((call for call in calls if function in map(sources.last_name, call.args)), None)


def _calls(frame: FrameType | None) -> list[_Call]:
    """The outermost first. Left out are a forked worker's parent, and a library's import."""
    found: list[_Call] = []
    while frame:
        call = _Call(frame, found[-1] if found else None)
        if call.name in _STARTS_WORKER and not call.is_users:
            break
        if call.name == "_worker_loop" and call.package == "torch":
            return []
        found.append(call)
        if call.filename.startswith("<frozen importlib") and not any(c.is_users for c in found):
            found = [call]
        frame = frame.f_back
    return found[::-1]


class _Nest:
    """The levels of one look, with what each was read from."""

    def __init__(self) -> None:
        self.levels: list[Level] = []
        self.loops: list[Loop | None] = []
        self.route = ""  # the calls since the latest level
        self.occasional = self.is_complete = False

    def add(self, level: Level, loop: Loop | None = None) -> None:
        self.levels.append(level._replace(occasional=self.occasional))
        self.loops.append(loop)
        self.route, self.occasional = "", False

    def cut(self, count: int) -> None:
        del self.levels[count:], self.loops[count:]


class StackReader:
    """For one thread."""

    def __init__(self) -> None:
        self._memories: dict[tuple[str, ...], tuple[Any, dict[str, Any]]] = {}
        self._work: dict[Any, list[tuple[Any, list[ahead.Work]]]] = {}

    def look(self, frame: FrameType, framework: Framework | None, steps: int) -> Look | None:
        """None while a library loads, which happens once and is no part of any turn."""
        calls, nest, source = _calls(frame), _Nest(), Look().source
        if calls and calls[-1].filename.startswith("<frozen importlib"):
            return None
        caller: _Call | None = None
        for count, call in enumerate(calls):
            call.levels_before = len(nest.levels)
            if framework and call.package in framework.packages:
                for level in framework.levels:
                    nest.add(level._replace(key=nest.route + level.key))
                source, calls = framework.source, calls[:count]
                break
            if call.package in _TRAINERS and call.name in ("fit", "train"):
                calls = calls[:count]  # it is getting ready, or has finished
                break
            self._read(call, caller, nest)
            caller = call if call.is_read and "utils/parallel" not in call.filename else caller
            if nest.is_complete or len(nest.levels) >= _DEEPEST:
                calls = calls[: count + 1]
                break
        self._count_by_watching(nest, steps)
        _apply_limits(nest)
        last = _Call(frame, None)
        waiting = not last.is_users and bool(_WAITS_IN.search(last.filename))
        if last.is_users and last.trail[1:]:
            words = words_of(*sources.header_of(last.trail[-1]))
            waiting = bool(re.search(r"\b(system|wait|waitpid)\b", words))
        is_worker = any(not c.is_users and c.name in _TAKES_TASKS for c in calls)
        look = Look(nest.levels, source, waiting=waiting, is_worker=is_worker)
        is_training = bool(
            steps or framework or any(_TRAINING_FUNCTION.match(c.name) for c in calls)
        )
        return (
            self._with_work_ahead(look, calls, nest, is_training)
            if nest.levels or waiting
            else look
        )

    def _memory(self, nest: _Nest, key: str) -> dict[str, Any]:
        """It lasts while the loops around this one stay in their turns."""
        path = (*(level.key for level in nest.levels), key)
        turns = [level.turns for level in nest.levels]
        if len(self._memories) > _MOST_REMEMBERED:
            self._memories = {kept: m for kept, m in self._memories.items() if len(kept) < 3}
        if path not in self._memories or self._memories[path][0] != turns:
            self._memories[path] = turns, {}
        return self._memories[path][1]

    def _read(self, call: _Call, caller: _Call | None, nest: _Nest) -> None:
        count = libraries.count_for(call.filename, call.name)
        if count:
            self._read_library(count, call, caller, nest)
        elif call.name in ("mapstar", "starmapstar") and call.package == "multiprocessing":
            _read_map(call, None, nest)
        elif call.name == "_run_trial" and call.package == "optuna" and nest.levels:
            uneven = libraries.suggested_size(call.scope)
            nest.levels = [
                x._replace(uneven=uneven) if x.noun == "trial" else x for x in nest.levels
            ]
        if count or not call.is_read:
            return
        claimed: list[Any] = []
        for position, node in enumerate(call.loops()):
            line = node.iter.lineno if hasattr(node, "iter") else node.lineno
            key = _key_for(nest, f"{call.name}:{line}")
            memory = self._memory(nest, key)
            memory["is_first"] = call.name in _COMPREHENSION_FRAMES and position == 0
            loop = Loop(node, call.scope, call.line, memory)
            level = loop.level(key, claimed)
            claimed += [counter.test for counter in loop.counters]
            is_fetching = call.is_in_header(node) and call.is_fetching
            if loop.phase:
                nest.route += loop.phase
                continue
            is_counted = level.length and level.turns is not None
            if is_fetching and not is_counted and _fetches_with_count(call):
                nest.route = key + "="  # the generator's loop, or the pool's count, stands in
                return
            if nest.levels or level.noun not in _RESUMED_NOUNS or level.turns is None:
                level = level._replace(skipped=0)
            elif level.length:
                turns, length = level.turns + level.skipped, level.length + level.skipped
                level = level._replace(turns=turns, length=length)
            gathers = call.is_users and only_waits(call.trail[-1])
            nest.add(level._replace(gathers=gathers or is_fetching), loop)
            nest.is_complete = nest.is_complete or is_fetching or loop.in_bytes
            nest.occasional = _is_occasional(call.filename, call.line, node)
        if not nest.route.endswith("="):
            nest.route += f"{call.line}>" if call.is_users and call.callee else ""
        if call.is_users and call.callee and call.callee.is_users and call.trail[1:]:
            mapping = _mapped_over(call.trail[-1], call.callee.name)
            if mapping:
                is_map = called_name(mapping) == "map" and len(mapping.args) == 2
                _read_map(call, mapping.args[1] if is_map else mapping, nest)

    def _read_library(
        self, count: libraries.Count, call: _Call, caller: _Call | None, nest: _Nest
    ) -> None:
        if caller and caller.counted is count:
            return  # one pool, in several frames
        key = _key_for(nest, count.noun)
        site = (caller.scope, caller.trail[-1]) if caller and caller.trail[1:] else None
        level = libraries.level_of(count, call.scope, site, self._memory(nest, key), key)
        if level:
            nest.add(level)
            nest.is_complete = count.is_all
            if caller:
                caller.counted = count

    def _count_by_watching(self, nest: _Nest, steps: int) -> None:
        """Where no variable tells a slow loop's turn, count its changes."""
        for depth, (level, loop) in enumerate(zip(nest.levels, nest.loops)):
            if level.turns is not None or not loop:
                continue
            memory, item = loop.memory, loop.item_ids()
            inner = [*nest.levels[depth + 1 : depth + 2], Level("")][0]
            inner_loop = [*nest.loops[depth + 1 : depth + 2], None][0]
            serial = inner_loop.serial if inner_loop else None
            now = item, inner.turns or 0, serial or 0
            was = memory.setdefault("seen", {}).get(inner.key, now)
            changed = item != memory.get("item", item) if item else now[1] < was[1]
            memory["seen"][inner.key], memory["item"] = now, item
            memory["looks"] = memory.get("looks", 0) + 1
            if serial is not None and not item:
                first = memory.setdefault("serials", {}).setdefault(inner.key, serial * (depth > 0))
                memory["turns"] = max(memory.get("turns", 0), (serial - first))
            else:
                memory["turns"] = memory.get("turns", 0) + changed
                often = memory["turns"] > _MOST_CHANGES_A_LOOK * max(
                    memory["looks"], _LOOKS_TO_JUDGE
                )
                memory["too_fast"] = memory.get("too_fast") or often
            turns = None if memory.get("too_fast") else memory["turns"]
            lengths = [each.length for each in nest.levels[1:2]]
            if (
                steps
                and depth == 0
                and level.length
                and not item
                and serial is None
                and all(lengths)
            ):
                by_steps = steps // math.prod(filter(None, lengths))
                turns = by_steps if turns is None or not lengths else turns
            nest.levels[depth] = level._replace(turns=turns)

    def _with_work_ahead(
        self, look: Look, calls: list[_Call], nest: _Nest, is_training: bool
    ) -> Look:
        levels = nest.levels
        running = {loop.node: x.length for loop, x in zip(nest.loops, levels) if loop}
        is_known = (
            any(level.noun in _TRAINING_NOUNS for level in levels) or look.source != Look().source
        )
        after: dict[int, list[ahead.Work]] = {}  # by the number of levels around it
        route: tuple[Any, ...] = tuple(running)[:2]
        for call in calls:
            route += (call.line,)
            if call.levels_before >= len(levels) and not look.waiting:
                break
            if call.is_users or (call.is_read and not is_known and not look.waiting):
                own = [loop.node if loop else None for loop in nest.loops]
                for holder, work in self._work_in(call, running, route):
                    depth = (
                        own.index(holder) + 1 if holder in own and holder else call.levels_before
                    )
                    after.setdefault(depth, []).extend(work)
        is_training = is_training or is_known
        for depth, work in after.items():
            sizes = [level.length for level in levels[depth:]][:3]
            is_counted = sizes and None not in sizes and levels[-1].noun != "epoch"
            steps = math.prod(filter(None, sizes)) if is_counted else None
            if depth == 0:
                look = _with_later_calls(look, work, running, steps, is_training)
            elif depth < len(levels) or look.waiting:
                same = next((each.where for each in work if each.kind == "same"), "")
                where = ahead.first_of_note(work, steps, is_training) or same
                sleeps = (
                    w.where for w in work if w.kind == "sleep" and (w.amount or 0) > _LONG_SLEEP_S
                )
                where = where or next(sleeps, "")
                levels[depth - 1] = levels[depth - 1]._replace(besides=where)
        return look

    def _work_in(self, call: _Call, running: Any, route: Any) -> Iterator[tuple[Any, Any]]:
        """What follows in a frame, by the innermost of its loops that holds it."""
        key = (call.filename, *route, call.callee and call.callee.name)
        if key not in self._work:
            if len(self._work) > _MOST_REMEMBERED:
                self._work.clear()
            self._work[key] = list(_read_on(call, running))
        return iter(self._work[key])


def _read_on(call: _Call, running: Any) -> Iterator[tuple[Any, list[ahead.Work]]]:
    trail = call.trail
    if not trail[1:] or call.name in (*_COMPREHENSION_FRAMES, "<lambda>"):
        return
    current = call.callee.name if call.callee else ""
    is_opaque = call.callee and not call.callee.is_users and current not in ("sleep", "__init__")
    reader, scope = ahead.Reader(running, current if is_opaque else ""), call.scope.inner()

    def holder_of(node: Any) -> Any:
        around = trail[: trail.index(node) + 1]
        return next((each for each in reversed(around) if each in running), None)

    statement = trail[-1]
    if statement not in running and not (isinstance(statement, sources.FORS) and call.is_fetching):
        work = [w for c in ahead.pending_calls(statement, current) for w in reader.call(c, scope)]
        scope.assign(statement)
        for block in sources.blocks_of(statement):
            work += [each._replace(amount=None) for each in reader.block(block, scope)]
        yield holder_of(statement), work
    changing = (sources.stored_in(node) for node in trail if isinstance(node, sources.LOOPS))
    for outer, rest in ahead.remainders(trail):
        if not holder_of(outer):
            scope.bound.update({name: Unknown for names in changing for name in names})
        yield holder_of(outer), reader.block(rest, scope)
        if any(isinstance(node, ast.Return) for node in (statement, *rest)):
            return
    if "ipykernel" in call.filename and call.name == "<module>":
        cells = ahead.later_cells("".join(linecache.getlines(call.filename)))
        work = [ahead.Work("", "call")] if cells is None else reader.block(cells, scope)
        yield None, [each._replace(where="a later cell") for each in work]


def _with_later_calls(
    look: Look, work: list[ahead.Work], running: Any, steps: float | None, is_training: bool
) -> Look:
    """Later calls of the running code add to its total, and so does plain sleep."""
    more, lengths = 0.0, [level.length for level in look.levels]
    is_plain = len(running) == len(lengths)
    for each in work:
        if each.kind == "same":
            within = lengths[1 : list(running).index(each.loop) + 1]
            if not (each.amount and is_plain and all(within)):
                return look._replace(follows=each.where)
            more += each.amount / math.prod(filter(None, within))
    later_s = sum(each.amount or 0 for each in work if each.kind == "sleep")
    follows = ahead.first_of_note(work, steps, is_training)
    return look._replace(more=more, later_s=later_s, follows=follows)


def _key_for(nest: _Nest, name: str) -> str:
    return nest.route[:-1] if nest.route.endswith("=") else nest.route + name


def _fetches_with_count(call: _Call) -> bool:
    callee = call.callee
    while callee and callee.name != "fetch_batch":
        if libraries.count_for(callee.filename, callee.name) or callee.loops():
            return True
        callee = callee.callee
    return False


def _read_map(call: _Call, items: Any, nest: _Nest) -> None:
    if call.callee:
        argument = [*call.callee.frame.f_code.co_varnames, ""][0]
        key = nest.route + call.name
        level = libraries.map_level(call.scope, items, call.callee.scope.inner(), argument, key)
        nest.add(level._replace(where=sources.place_of(call.filename, call.line)))


def _apply_limits(nest: _Nest) -> None:
    """A counter such as `step >= max_steps` replaces a loop and all inside it, if it ends first."""
    for depth, (level, loop) in enumerate(zip(nest.levels, nest.loops)):
        for counter in loop.counters if loop else ():
            within = nest.levels[depth:]
            per_turn = math.prod(each.length or math.inf for each in within[1:2])
            is_nearer = (
                counter.done / counter.limit
                > share_done(within) + 1 / (level.length or 1) / per_turn
            )
            if not level.length or is_nearer:
                noun = counter.noun or "step"
                counted: Any = {
                    "turns": max(counter.done, 0),
                    "length": counter.limit,
                    "skipped": 0,
                }
                nest.levels[depth] = level._replace(key=level.key + "<", noun=noun, **counted)
                return nest.cut(depth + 1)
