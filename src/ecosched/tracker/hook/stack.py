"""From a thread's stack to the nest of its running loops."""

from __future__ import annotations

import math
import re
from types import FrameType
from typing import Any

from . import inputs, libraries, sources, thresholds
from .calls import COMPREHENSION_FRAMES, Call, calls_of, is_occasional, mapped_over
from .following import Following
from .levels import INPUT, Framework, Level, Look, share_done
from .loops import Loop, facts_of, only_waits
from .sources import called_name, words_of

_WAITS_IN = re.compile(r"/(threading|subprocess|selectors|queue|connection|popen_\w+|parallel)\.py")
_TRAINERS = ("lightning", "pytorch_lightning", "transformers", "keras", "tf_keras")
_TAKES_TASKS = ("worker", "_worker", "_process_worker")
_RESUMED_NOUNS = ("epoch", "step", "iteration", "round", "episode")
_DEEPEST = 6
_MOST_REMEMBERED = 500
_LOOKS_TO_JUDGE, _MOST_CHANGES_A_LOOK = 8, 0.35


class _Nest:
    """The levels of one look, with what each was read from."""

    def __init__(self) -> None:
        self.levels: list[Level] = []
        self.loops: list[Loop | None] = []
        self.stand_ins: list[tuple[int, dict[str, Any]]] = []  # depths, and their loops' memories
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
        self._following = Following()

    def look(self, frame: FrameType, framework: Framework | None, steps: int) -> Look | None:
        """None while a library loads, which is no part of any turn, or if the stack is torn."""
        calls, nest, source = calls_of(frame), _Nest(), Look().source
        if calls and (calls[-1].filename.startswith("<frozen importlib") or calls[0].has_yielded):
            return None
        caller: Call | None = None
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
        _count_by_watching(nest, steps)
        _apply_limits(nest)
        _weigh_turns(nest)
        _doubt_later_turns(nest, calls)
        for depth, memory in nest.stand_ins:
            memory["stand-in"] = next(iter(nest.levels[depth:]), None)
        is_worker = any(not call.is_users and call.name in _TAKES_TASKS for call in calls)
        look = Look(
            nest.levels, source, waiting=_is_waiting(Call(frame, None)), is_worker=is_worker
        )
        loops = [loop.node if loop else None for loop in nest.loops]
        is_idle = not (nest.levels or look.waiting)
        return look if is_idle else self._following.add_to(look, calls, loops, bool(steps))

    def _memory(self, nest: _Nest, key: str) -> dict[str, Any]:
        """It lasts while the loops around this one stay in their turns."""
        path = (*(level.key for level in nest.levels), key)
        turns = [level.turns for level in nest.levels]
        if len(self._memories) > _MOST_REMEMBERED:
            self._memories = {kept: m for kept, m in self._memories.items() if len(kept) < 3}
        if path not in self._memories or self._memories[path][0] != turns:
            self._memories[path] = turns, {}
        return self._memories[path][1]

    def _read(self, call: Call, caller: Call | None, nest: _Nest) -> None:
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
            memory = self._memory(nest, f"{key} {call.name}")
            memory["is_first"] = call.name in COMPREHENSION_FRAMES and position == 0
            loop = Loop(node, call.scope, call.line, memory)
            level = loop.level(key, claimed)
            claimed += [counter.test for counter in loop.counters]
            is_fetching = call.is_in_header(node) and call.is_fetching
            if loop.phase and nest.levels:
                nest.route += loop.phase
                continue
            level = level._replace(uneven="size") if loop.phase else level  # of a data set's parts
            # Where the work is in making the items, the generator's or the pool's count stands in.
            memory["fetches"] = memory.get("fetches", 0) + (1 if is_fetching else -1)
            if memory["fetches"] >= 0 and not (level.length and level.turns is not None):
                if is_fetching and _fetches_with_count(call):
                    nest.stand_ins.append((len(nest.levels), memory))
                    nest.route = key + "="
                    return
                level = memory.get("stand-in") or level
            if nest.levels or level.noun not in _RESUMED_NOUNS or level.turns is None:
                level = level._replace(skipped=0)
            elif level.length:
                turns, length = level.turns + level.skipped, level.length + level.skipped
                level = level._replace(turns=turns, length=length)
            gathers = call.is_users and only_waits(call.trail[-1])
            nest.add(level._replace(gathers=gathers or is_fetching), loop)
            nest.is_complete = nest.is_complete or is_fetching or loop.in_bytes
            # A test of a name or a seed only skips the runs that are done already.
            is_counter = bool(loop.counts()) and level.noun not in ("seed", "fold", "trial")
            nest.occasional = is_occasional(call.filename, call.line, node, is_counter)
        if not nest.route.endswith("="):
            nest.route += f"{call.site}>" if call.is_users and call.callee else ""
        if call.is_users and call.callee and call.callee.is_users and call.trail[1:]:
            mapping = mapped_over(call.trail[-1], call.callee.name)
            if mapping:
                is_map = called_name(mapping) == "map" and len(mapping.args) == 2
                _read_map(call, mapping.args[1] if is_map else mapping, nest)

    def _read_library(
        self, count: libraries.Count, call: Call, caller: Call | None, nest: _Nest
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


def _is_waiting(last: Call) -> bool:
    if last.is_polling:
        return True
    if not last.is_users:
        return bool(_WAITS_IN.search(last.filename))
    words = words_of(*sources.header_of(last.trail[-1])) if last.trail[1:] else ""
    return bool(re.search(r"\b(system|wait|waitpid)\b", words))


def _count_by_watching(nest: _Nest, steps: int) -> None:
    """Where no variable tells a loop's turn, count its passes over a loader, or its changes."""
    for depth, (level, loop) in enumerate(zip(nest.levels, nest.loops)):
        if level.turns is not None or not loop:
            continue
        inner = [*nest.levels, Level("", length=1)][depth + 1]
        inner_loop, item = [*nest.loops, None][depth + 1], loop.item_ids()
        turns: float | None
        if inner_loop and inner_loop.serial is not None and not item:
            first = loop.memory.setdefault(inner.key, inner_loop.serial * (depth > 0))
            turns = loop.memory["turns"] = max(
                loop.memory.get("turns", 0), inner_loop.serial - first
            )
        else:
            turns = _changes_seen(loop.memory, item, inner)
            is_all = depth == 0 and not item and (turns is None or not inner.key)
            turns = steps // inner.length if is_all and steps and inner.length else turns
        nest.levels[depth] = level._replace(turns=turns)


def _changes_seen(memory: dict[str, Any], item: tuple[int, ...], inner: Level) -> int | None:
    """Of its item, or else restarts of the loop inside. None if they are too quick to count."""
    went_back = (inner.turns or 0) < memory.get("inner" + inner.key, 0)
    changed = item != memory.get("item", item) if item else went_back
    memory["inner" + inner.key], memory["item"] = inner.turns or 0, item
    looks = memory["looks"] = memory.get("looks", 0) + 1
    turns: int = memory.get("turns", 0) + changed
    memory["turns"] = turns
    if turns > _MOST_CHANGES_A_LOOK * max(looks, _LOOKS_TO_JUDGE):
        memory["is_too_quick"] = True
    return None if "is_too_quick" in memory else turns


def _key_for(nest: _Nest, name: str) -> str:
    return nest.route[:-1] if nest.route.endswith("=") else nest.route + name


def _fetches_with_count(call: Call) -> bool:
    callee = call.callee
    while callee and callee.name != "fetch_batch":
        if libraries.count_for(callee.filename, callee.name) or callee.loops():
            return True
        callee = callee.callee
    return False


def _read_map(call: Call, items: Any, nest: _Nest) -> None:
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
            one_step = 1 / math.prod(each.length or math.inf for each in within[:2])
            if not level.length or counter.done / counter.limit > share_done(within) + one_step:
                counted = level._replace(
                    turns=max(counter.done, 0), length=counter.limit, skipped=0
                )
                nest.levels[depth] = counted._replace(
                    key=level.key + "<", noun=counter.noun or "step"
                )
                return nest.cut(depth + 1)


def _weigh_turns(nest: _Nest) -> None:
    """Where a loop's item sets the length of the loop inside it, its turns are unequal."""
    for depth, (level, loop) in enumerate(zip(nest.levels, nest.loops)):
        if not loop or level.turns is None or level.key.endswith("<"):
            continue
        inner = nest.levels[depth + 1 :]
        if weighed := loop.inner_turns(level.turns - level.skipped):
            node, before, whole = weighed
            inner_loop = [*nest.loops, None][depth + 1]
            before += (inner[0].turns or 0) if inner_loop and inner_loop.node is node else 0
            merged = level._replace(turns=before, length=whole, skipped=0, uneven="")
            nest.levels[depth] = merged._replace(noun=facts_of(node).noun)
            return nest.cut(depth + 1)
        if inner and not level.uneven and loop.sizes(level.turns) & {x.length for x in inner}:
            nest.levels[depth] = level._replace(uneven="length")


def _doubt_later_turns(nest: _Nest, calls: list[Call]) -> None:
    """Note where the turns to come may cost more than those that can be timed."""
    loops = [(level, loop) for level, loop in zip(nest.levels, nest.loops) if loop]
    for position, (level, loop) in enumerate(loops):
        depth, inner = nest.loops.index(loop), [each for _, each in loops[position + 1 :]]
        if nest.levels[depth + 1 :] and not (level.uneven or INPUT in loop.memory):
            holder = next(
                n for n, call in enumerate(calls) if call.is_read and call.scope is loop.scope
            )
            if inputs.decides_work(level, loop, calls[holder:], inner):
                loop.memory[INPUT] = True
        uneven = INPUT if INPUT in loop.memory else thresholds.unseen_interlude(level, loop)
        level = level._replace(uneven=level.uneven or uneven)
        if not position:
            grows = thresholds.nearest(calls, loops, loop.memory.setdefault("thresholds", {}))
            level = level._replace(grows=grows)
        nest.levels[depth] = level
