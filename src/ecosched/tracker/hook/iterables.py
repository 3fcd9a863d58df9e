"""How long a `for` loop's iterable is, and which item of it the loop has reached."""

from __future__ import annotations

import ast
import math
import operator
import os
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

from . import sources, values
from .levels import LONGEST_SWEEP, is_uneven
from .sources import called_name, last_name
from .values import Scope, is_a, is_named, own_attributes

_SAME_ORDER = ("tqdm", "track", "iter", "list", "tuple", "progress_bar", "progressbar", "atqdm")
_OTHER_ORDER = ("sorted", "reversed", "as_completed", "permutation", "randperm", "array", "set")
_MAPS = ("map", "imap", "imap_unordered", "starmap", "process_map", "thread_map")
_ENDLESS = ("count", "cycle", "repeat")
_MOST_SEARCHED = 2_000_000


class Reading(NamedTuple):
    length: float | None = None
    turns: float | None = None  # those finished
    uneven: str = ""
    phase: str = ""  # as in `for phase in ("train", "val")`, which repeats nothing
    in_bytes: bool = False  # of a file


class Iterables:
    """`spoilt` are names that the loop's body binds again, so they tell nothing of its turn."""

    def __init__(self, scope: Scope, spoilt: frozenset[str] = frozenset()) -> None:
        self._scope, self._spoilt = scope, spoilt
        self._resolved: set[str] = set()

    def read(self, node: Any, target: Any = None) -> Reading:
        try:
            return self._read(node, target)
        except Exception:
            return Reading()

    def _item(self, target: Any) -> Any:
        is_own = isinstance(target, ast.Name) and target.id not in self._spoilt
        return self._scope.get(target) if is_own else None

    def _read(self, node: Any, target: Any) -> Reading:
        if isinstance(node, sources.COMPREHENSIONS):
            loops = node.generators
            parts = [self.read(loop.iter) for loop in loops]
            uneven = [_uneven(loop.target, self._scope.get(loop.iter)) for loop in loops]
            whole = _product([Reading(uneven=name, length=1) for name in uneven] + parts)
            return Reading() if any(loop.ifs for loop in loops) else whole._replace(turns=None)
        value = self._scope.get(node)
        if value is not None and (reading := self._of_value(value, target)).length is not None:
            return reading
        if isinstance(node, ast.Call):
            return self._of_call(node, target)
        # An iterator cannot be asked, but the expression that made it can.
        name = ast.dump(node)
        if name not in self._resolved and (made_by := _origin(self._scope.function, node)):
            self._resolved.add(name)
            return self.read(made_by, target)
        return Reading()

    def _of_call(self, node: Any, target: Any) -> Reading:
        name, given, scope = called_name(node), node.args, self._scope
        parts = list(getattr(target, "elts", ()))
        owner = scope.get(getattr(node.func, "value", None))
        options = {keyword.arg: keyword.value for keyword in node.keywords}
        if name in ("enumerate", "tenumerate"):
            counter, item = parts if len(parts) == 2 else (None, None)
            inner, count = self.read(given[0], item), values.number(self._item(counter))
            first = scope.number(given[1] if given[1:] else options.get("start")) or 0
            return inner if count is None or inner.in_bytes else inner._replace(turns=count - first)
        if name in ("zip", "product") and not any(type(each) is ast.Starred for each in given):
            parts = parts if len(parts) == len(given) else [None] * len(given)
            readings = [self.read(each, part) for each, part in zip(given, parts)]
            if name == "product":
                return _product(readings * (scope.number(options.get("repeat")) or 1))
            lengths = [each.length for each in readings if each.length and not each.in_bytes]
            turns = (each.turns for each in readings if each.turns is not None)
            uneven = max(each.uneven for each in readings)
            return Reading(min(lengths, default=None), next(turns, None), uneven)
        if name == "count":
            first, step = [*map(scope.number, given), *[0, 1][len(given) :]][:2]
            first = scope.number(options.get("start")) or first
            return Reading(turns=(values.number(self._item(target)) - first) // step)
        if name == "islice" and len(given) == 2:
            inner, most = self.read(given[0], target), scope.number(given[1])
            if inner.in_bytes:
                return Reading(most)
            return inner._replace(length=min(filter(None, [inner.length, most]), default=None))
        if name in ("arange", "linspace"):
            return self._of_spacing(name, [*map(scope.number, given)], options, target)
        if name == "combinations":
            return Reading(math.comb(int(self.read(given[0]).length or 0), scope.number(given[1])))
        if name in ("items", "keys", "values") and is_a(owner, dict):
            items = list(dict.values(owner) if name == "values" else dict.keys(owner))
            reading = self._of_value(items, parts[0] if name == "items" and parts else target)
            swept = _uneven(parts[1], list(dict.values(owner))) if len(parts) == 2 else ""
            return reading._replace(uneven=reading.uneven or swept)
        if name in ("iterrows", "itertuples"):
            row: Any = self._item(target) if name == "itertuples" else None
            label = next(iter(row)) if is_a(row, tuple) else self._item(*parts[:1] or [0])
            is_plain = is_named(owner.index, "RangeIndex") and label is not None
            return Reading(
                values.length_of(owner), owner.index.get_loc(label) if is_plain else None
            )
        if name == "split" and (folds := self._folds(node.func.value)):
            return Reading(folds)
        if name in _MAPS:
            return self.read(given[1])._replace(turns=None)
        if name in _OTHER_ORDER:
            count = scope.number(given[0])
            return Reading(count) if count else self.read(given[0])._replace(turns=None)
        if name in _SAME_ORDER or name in ("reader", "DictReader"):
            inner, total = self.read(given[0], target), scope.number(options.get("total"))
            return inner if inner.length and not inner.in_bytes else _or_total(inner, total)
        if name == "DataLoader":
            size = scope.number(given[1] if given[1:] else options.get("batch_size")) or 1
            return Reading(math.ceil(values.length_of(scope.get(given[0])) / size))
        called = values.as_function(scope.get(node.func))
        inside = Scope.of_call(called, node, scope)
        return Reading(_yields(called.node.body, inside))

    def _of_spacing(self, name: str, given: list[Any], options: Any, target: Any) -> Reading:
        if name == "linspace":
            length = given[2] if given[2:] else self._scope.number(options.get("num")) or 50
            first, step = given[0], (given[1] - given[0]) / max(length - 1, 1)
        else:
            first, end, step = (0, *given, 1) if len(given) == 1 else (*given, 1)[:3]
            length = math.ceil((end - first) / step)
        item = values.number(self._item(target))
        return Reading(length, None if item is None else round((item - first) / step))

    def _folds(self, splitter: Any) -> float | None:
        """Of scikit-learn's cross-validators, whose `split` is a generator."""
        if isinstance(splitter, ast.Call):
            given: Any = {k.arg: self._scope.get(k.value) for k in splitter.keywords}
            if splitter.args or ("Fold" in called_name(splitter) and "n_splits" not in given):
                given["n_splits"] = self._scope.number(splitter.args[0]) if splitter.args else 5
        else:
            given = own_attributes(self._scope.get(splitter))
            given = {**given, **given.get("cvargs", {})}
        folds = values.number(given.get("n_splits"))
        return int(folds * given.get("n_repeats", 1)) if folds else None

    def _of_value(self, value: Any, target: Any) -> Reading:
        if is_named(value, "tqdm"):
            own = own_attributes(value)
            return _or_total(self._of_value(own.get("iterable"), target), own.get("total"))
        if type(value).__name__ in ("TextIOWrapper", "BufferedReader"):
            raw = getattr(value, "buffer", value).raw.fileno()
            return Reading(os.fstat(raw).st_size, os.lseek(raw, 0, os.SEEK_CUR), in_bytes=True)
        if is_named(value, "ParameterGrid"):
            grids = own_attributes(value)["param_grid"]
            sizes = (name for grid in grids for name in grid if is_uneven(name, list(grid[name])))
            return Reading(len(value), uneven=next(sizes, ""))
        with suppress(Exception):
            length, item = values.length_of(value), self._item(target)
            if type(value) is range:
                index = values.number(item)
                known = type(index) is int and index in value
                return Reading(
                    length, value.index(index) if known else None, _uneven(target, value)
                )
            phases = type(value) in (list, tuple, dict) and length < 4 and values.is_uniform(value)
            if phases and any(str(each).lower() in ("train", "training") for each in value):
                return Reading(length, phase=str(item))
            return Reading(length, self._index(value, target), _uneven(target, value))
        return Reading()

    def _index(self, items: Any, target: Any) -> int | None:
        item = self._item(target)
        if type(items).__name__ == "ndarray":
            if type(item) is type(items):  # a row is a view
                offset = item.__array_interface__["data"][0] - items.__array_interface__["data"][0]
                row = offset // items.strides[0]
                return int(row) if 0 <= row < len(items) else None
            is_scalar = items.dtype.kind != "O" and values.package_of(item) == "numpy"
            places = (items == item).nonzero()[0] if is_scalar else []
            return int(places[0]) if len(places) == 1 else None
        items = _iterated(items)
        if type(items) not in values.CONTAINERS or len(items) > _MOST_SEARCHED:
            return None
        items = items if type(items) in (list, tuple) else list(items)
        # Where each item is unpacked, any part that is unique will do.
        for column, part in enumerate(getattr(target, "elts", ())):
            is_plain = {*map(type, items)} <= {tuple, list}
            index = (
                self._index([*map(operator.itemgetter(column), items)], part) if is_plain else None
            )
            if index is not None:
                return index
        if item is None:
            return None
        if not (values.is_uniform([item]) and values.is_uniform(items)):
            items, item = [*map(id, items)], id(item)
        return int(items.index(item)) if items.count(item) == 1 else None


def _iterated(owner: Any) -> Any:
    """The container behind an object whose `__iter__` only passes it on."""
    with suppress(Exception):
        return Scope.of_call(values.attribute(owner, "__iter__")).result()
    return owner


def _is_setting(name: str) -> bool:
    """Over a range, `n` or `epochs` is only a counter."""
    return any(word in name for word in ("depth", "width", "layers", "size", "clusters", "compon"))


def _or_total(reading: Reading, total: Any) -> Reading:
    if not values.number(total) or (reading.length and not reading.in_bytes):
        return reading
    return Reading(total, None if reading.in_bytes else reading.turns)


def _product(parts: list[Reading]) -> Reading:
    length: Any = 1
    turns: Any = 0
    for part in parts:
        if not part.length or part.in_bytes:
            return Reading()
        length *= part.length
        turns = None if None in (turns, part.turns) else turns * part.length + part.turns
    return Reading(length, turns, max(part.uneven for part in parts))


def _uneven(target: Any, items: Any) -> str:
    """The setting by which a sweep's runs differ in cost, if there is one."""
    if type(items) not in (list, tuple, range, dict) or not 1 < len(items) <= LONGEST_SWEEP:
        return ""
    name, kinds = last_name(target), {*map(type, items)}
    if type(items) is range and not _is_setting(name):
        return ""
    if kinds == {dict}:
        swept = (key for key in items[0] if is_uneven(str(key), [x.get(key) for x in items]))
        return next(swept, "")
    if kinds <= {tuple, list} and (parts := getattr(target, "elts", ())):
        return max(_uneven(part, list(column)) for part, column in zip(parts, zip(*items)))
    is_code = all(kind.__name__ in ("function", "type", "ABCMeta") for kind in kinds)
    if is_code or (len(kinds) > 1 and not values.is_uniform(items)):  # such as estimators
        return name or "kind"
    return (name or "size") if is_uneven(name, list(items)) else ""


def uneven_settings(settings: Any) -> str:
    return _uneven(None, settings)


@lru_cache(maxsize=1024)
def _origin(function: Any, variable: Any) -> Any:
    """The expression that was last assigned to a variable before its use."""
    name, found = last_name(variable), None
    for node in sources.statements(function.body) if function and name else ():
        if node.lineno >= variable.lineno:
            break
        if isinstance(node, ast.Assign) and last_name(node.targets[0]) == name:
            wraps_itself = name in sources.words_of(node.value).split()
            found = found if wraps_itself and found else node.value
        for item in getattr(node, "items", ()):
            found = item.context_expr if last_name(item.optional_vars) == name else found
    return found


def _yields(block: list[Any], scope: Scope) -> float | None:
    """How many items a generator gives."""
    count = 0.0
    for node in block:
        if not any(isinstance(part, (ast.Yield, ast.YieldFrom)) for part in ast.walk(node)):
            scope.assign(node)
        elif isinstance(node, sources.FORS):
            turns = Iterables(scope).read(node.iter)
            scope.assign(node)
            each = _yields(node.body, scope)
            if not (turns.length and each) or turns.in_bytes:
                return None
            count += turns.length * each
        elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Yield):
            count += 1
        else:
            return None
    return count or None


def is_endless(node: Any) -> bool:
    """Or at any rate not as long as the loader that it takes from."""
    return any(called_name(part) in (*_ENDLESS, "chain", "islice") for part in ast.walk(node))
