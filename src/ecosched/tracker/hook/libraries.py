"""The few totals that a library's own loops do not show: worker pools, and some trainers."""

from __future__ import annotations

import ast
from functools import lru_cache
from typing import Any, NamedTuple

from . import sources, values
from .iterables import Iterables, uneven_settings
from .levels import Level, is_uneven, stops_early
from .values import Scope


class Count(NamedTuple):
    """Expressions over a frame's variables. Without a total, the call's iterable is measured."""

    noun: str
    done: str
    total: str = ""
    gathers: bool = True
    is_all: bool = True  # nothing beneath it on the stack adds to it


_TIMESTEPS = Count("timestep", "self.num_timesteps", "self._total_timesteps", False)
_PREDICTED = Count("step", "self.batch_progress.current.completed", "self._max_batches[0]", False)
_JOBLIB = Count("task", "self.n_completed_tasks", "self.n_tasks", is_all=False)
_KERAS = Count("step", "begin_step", "epoch_iterator.num_batches", False)
_CHUNKS = "-(-len(self._value) // self._chunksize)"
# By the end of a file's path, and a function in it.
_COUNTS = {
    ("joblib/parallel.py", "__call__"): _JOBLIB,
    ("joblib/parallel.py", "_get_outputs"): _JOBLIB,
    ("joblib/parallel.py", "_get_sequential_output"): _JOBLIB,
    ("multiprocessing/pool.py", "get"): Count("chunk", f"{_CHUNKS} - self._number_left", _CHUNKS),
    ("multiprocessing/pool.py", "next"): Count("task", "self._index", "self._length"),
    ("multiprocessing/pool.py", "join"): Count("task", "-len(self._cache)", "0"),
    ("futures/_base.py", "as_completed"): Count(
        "task", "total_futures - len(pending)", "total_futures"
    ),
    ("futures/_base.py", "wait"): Count("task", "len(waiter.finished_futures)", "len(not_done)"),
    ("futures/_base.py", "result_iterator"): Count("task", "-len(fs) - 1", "0"),
    ("futures/process.py", "shutdown"): Count("task", "-len(self._pending_work_items)", "0"),
    ("futures/thread.py", "shutdown"): Count("task", "-self._work_queue.qsize()", "0"),
    ("/queue.py", "join"): Count("task", "-self.unfinished_tasks", "0"),
    ("loops/prediction_loop.py", "run"): _PREDICTED._replace(total="self.max_batches[0]"),
    ("loops/evaluation_loop.py", "run"): _PREDICTED,
    ("pandas/core/apply.py", "apply_series_generator"): Count("row", "i", "len(res_index)", False),
    ("_ivp/ivp.py", "solve_ivp"): Count("step", "abs(solver.t - t0)", "abs(tf - t0)", False),
    ("/trainer.py", "predict"): _KERAS,
    ("/trainer.py", "evaluate"): _KERAS,
}


@lru_cache(maxsize=4096)
def count_for(filename: str, function: str) -> Count | None:
    if function == "learn" and ("stable_baselines3" in filename or "sb3_contrib" in filename):
        return _TIMESTEPS
    found = (c for (end, name), c in _COUNTS.items() if name == function and filename.endswith(end))
    count = next(found, None)
    is_known = count is not _KERAS or "keras" in filename
    return count if is_known and not sources.is_users(filename) else None


@lru_cache(maxsize=None)
def _expression(text: str) -> Any:
    return sources.parse(text).body[0].value


def level_of(
    count: Count, scope: Scope, caller: tuple[Scope, Any] | None, memory: dict[str, Any], key: str
) -> Level | None:
    """`caller` is the scope and the statement that called into the library."""
    done = scope.number(_expression(count.done))
    total, noun, uneven = scope.number(_expression(count.total)), count.noun, ""
    if done is None:
        return None
    if count.total == "0":  # it only tells what is left
        total = memory["most"] = max(memory.get("most", 0), -done)
        done += total
    if caller and count.gathers:
        tasks = _tasks_in(*caller)
        total, uneven = total or tasks.length, tasks.uneven
        if "sklearn" in caller[0].filename:
            noun = "tree" if "_forest" in caller[0].filename else "fit"
            uneven = uneven_settings(caller[0].get(_expression("candidate_params")))
            kinds = caller[0].get(_expression("all_estimators"))
            uneven = uneven or ("estimator" if kinds else "") or _swept_by_curve(caller[0])
    capped = count is _TIMESTEPS and _has_stopper(scope.get(_expression("callback")))
    where = sources.place_of(caller[0].filename, caller[1].lineno) if caller else ""
    level = Level(key, where, noun, done, total or None, 0, capped, uneven, gathers=count.gathers)
    learns_from = count is _TIMESTEPS and scope.number(_expression("self.learning_starts"))
    return level._replace(grows=(where, done / learns_from)) if done < (learns_from or 0) else level


def _swept_by_curve(scope: Scope) -> str:
    """Of scikit-learn's learning and validation curves."""
    name, tried = (scope.get(_expression(each)) for each in ("param_name", "param_range"))
    if type(name) is str and type(tried).__name__ in ("list", "tuple", "range", "ndarray"):
        return name * is_uneven(name, [values.number(each) or each for each in tried])
    return "train_sizes" * (scope.get(_expression("train_sizes_abs")) is not None)


def _has_stopper(callback: Any) -> bool:
    own = values.own_attributes(callback)
    inner = [own.get("callback"), own.get("callback_on_new_best"), *own.get("callbacks", ())]
    inner += callback if type(callback) is list else []
    return stops_early([callback]) or any(map(_has_stopper, filter(_is_something, inner)))


def _is_something(value: Any) -> bool:
    return value is not None


def _tasks_in(scope: Scope, statement: Any) -> Any:
    """Of `parallel(delayed(f)(x) for x in xs)`, `parallel(tasks)` or `pool.imap(f, xs)`."""
    iterables = Iterables(scope)
    parts = sources.parts_of(statement)
    calls = [part for part in parts if isinstance(part, ast.Call) and part.args]
    given = [c.args[0] for c in calls if "parallel" in sources.words_of(c.func).lower()]
    given += [c for c in calls if sources.called_name(c) in ("map", "imap", "imap_unordered")]
    return iterables.read(given[0] if given else None)


def suggested_size(scope: Scope) -> str:
    """A setting that an Optuna trial has drawn, and that is likely to change its cost."""
    drawn = scope.get(_expression("trial._cached_frozen_trial._distributions")) or {}
    for name, spread in list(drawn.items()):
        own = values.own_attributes(spread)
        if is_uneven(name, list(own.get("choices", ())) or [own.get("low"), own.get("high")]):
            return str(name)
    return ""


def map_level(scope: Scope, items: Any, callee: Scope, argument: str, key: str) -> Level:
    """`map` has no frame, so what it passed tells its turn. No `items` means a pool's chunk."""
    callee.bound["items"] = scope.get(items or _expression("args[1]"))
    target = _expression(f"{argument}," if key.endswith("starmapstar") else argument or "_")
    reading = Iterables(callee).read(_expression("items"), target)
    return Level(
        key, "", "task", reading.turns, reading.length, uneven=reading.uneven * bool(items)
    )
