"""Working out an expression from the job's source without running the job's code.

Properties, `__len__` and short functions are read like any other source, and never called.
"""

from __future__ import annotations

import ast
import math
import operator
import os
import sys
import time
from functools import lru_cache
from types import FrameType, FunctionType, GetSetDescriptorType, MemberDescriptorType
from typing import Any, NamedTuple

from . import sources
from .passes import LENGTH
from .sources import called_name

_OPERATORS: dict[type, Any] = {
    **{ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul},
    **{ast.Div: operator.truediv, ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod},
    ast.Pow: lambda base, power: round(math.pow(base, power)) if power > 0 else base**power,
}
_ARITHMETIC: dict[str, Any] = {
    **{"int": int, "float": float, "min": min, "max": max, "round": round, "abs": abs},
    **{"range": range, "trange": range, "prange": range, "ceil": math.ceil, "floor": math.floor},
}
_CLOCKS = (time.time, time.monotonic, time.perf_counter)
_PLAIN = (int, float, str, bool, type(None))
CONTAINERS = (list, tuple, dict, range, set, frozenset, str, bytes)
_ARRAY_LIBRARIES = ("numpy", "pandas", "jaxlib", "datasets", "collections")
_MOST_CALLS_DEEP = 5


class Unknown(Exception):
    pass


class Function(NamedTuple):
    """A function whose source we have, and the object that it is a method of."""

    node: Any
    filename: str
    globals: dict[str, Any]
    owner: tuple[Any, ...] = ()


def is_a(value: Any, kinds: Any) -> bool:
    """`isinstance` would ask a proxy for its `__class__`."""
    return issubclass(type(value), kinds)


def is_named(value: Any, name: str) -> bool:
    return any(kind.__name__ == name for kind in type(value).__mro__)


def package_of(value: Any) -> str:
    return str(type(value).__module__).partition(".")[0]


def number(value: Any) -> Any:
    """As a plain finite number, or None. Arithmetic on tensors would be real work."""
    if package_of(value) == "numpy" and is_named(value, "number"):
        value = value.item()
    return value if type(value) in (int, float) and math.isfinite(value) else None


def own_attributes(owner: Any) -> dict[str, Any]:
    if type(_of_class(type(owner), "__dict__")) not in (GetSetDescriptorType, MemberDescriptorType):
        return {}
    return object.__getattribute__(owner, "__dict__")  # type: ignore[no-any-return]


def _of_class(kind: type, name: str) -> Any:
    return next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), Unknown)


def as_function(value: Any, *owner: Any) -> Function:
    while "__wrapped__" in (own := own_attributes(value)):
        value = own["__wrapped__"]
    if type(value) is Function:
        return value
    filename = value.__code__.co_filename if type(value) is FunctionType else ""
    if not filename or not (node := sources.definition_of(value.__code__, filename)):
        raise Unknown
    return Function(node, filename, value.__globals__, owner)


def attribute(owner: Any, name: str, depth: int = 0) -> Any:
    own = own_attributes(owner)
    found = _of_class(owner if is_a(owner, type) else type(owner), name)
    if type(found) is property:
        return Scope.of_call(as_function(found.fget, owner), depth=depth).result()
    if name in own:
        return own[name]
    if type(found) is MemberDescriptorType or type(found).__name__ == "_tuplegetter":
        return found.__get__(owner)
    if type(found) is GetSetDescriptorType and name in ("shape", "size", "start", "stop"):
        return found.__get__(owner)
    if type(found) is FunctionType:
        return as_function(found, owner)
    if found is not Unknown and _of_class(type(found), "__get__") is Unknown:
        return found
    if name == "shape" and package_of(owner) in _ARRAY_LIBRARIES:
        return owner.shape
    return _setting(owner, name)


def _setting(owner: Any, name: Any) -> Any:
    """Settings objects (Hydra's, absl's and the like) keep a dict, at times of boxed values."""
    for store in (owner, *own_attributes(owner).values()):
        if is_a(store, dict) and dict.__contains__(store, name):
            value = dict.__getitem__(store, name)
            box = own_attributes(value) if package_of(value) in ("omegaconf", "absl") else {}
            return box.get("_val", box.get("_value", value))
    raise Unknown


def length_of(value: Any, depth: int = 0) -> int:
    own = own_attributes(value)
    if LENGTH in own:
        return own[LENGTH]  # type: ignore[no-any-return]
    if is_named(value, "Tensor"):
        return int(attribute(value, "shape")[0])
    method = _of_class(type(value), "__len__")
    if type(method).__name__ == "wrapper_descriptor" or package_of(value) in _ARRAY_LIBRARIES:
        return len(value)
    if is_named(value, "DataLoader"):
        return math.ceil(length_of(own["dataset"], depth + 1) / (own["batch_size"] or 1))
    return int(number(Scope.of_call(as_function(method, value), depth=depth).result()))


@lru_cache(maxsize=32)
def _files(how: str, where: Any, *pattern: str, recursive: bool = False) -> list[Any]:
    """Listed once, since the job may add to the folder."""
    if how == "listdir":
        return os.listdir(where)
    if type(where) is str:
        return list(sys.modules["glob"].glob(where, recursive=recursive))
    return list(getattr(where, how)(*pattern))


@lru_cache(maxsize=1024)
def _keeps_locals(function: Any) -> bool:
    """It holds on to `locals()`: the very dict that reading its variables would refill."""
    nodes = list(ast.walk(function))
    copied: list[Any] = [n.value for n in nodes if isinstance(n, (ast.Attribute, ast.keyword))]
    copied += [n.right for n in nodes if isinstance(n, ast.BinOp)]
    copied += [arg for n in nodes if called_name(n) == "dict" for arg in getattr(n, "args", ())]
    # What it asks for in a loop, it refills each turn itself.
    copied += [part for n in nodes if isinstance(n, sources.LOOPS) for part in ast.walk(n)]
    asks = (n for n in nodes if called_name(n) in ("locals", "vars") and not vars(n)["args"])
    return any(ask not in copied for ask in asks)


def _variables(frame: FrameType, callee: FrameType | None) -> dict[str, Any]:
    code = frame.f_code
    if not code.co_flags & 1 or sys.version_info >= (3, 13):  # not a function, or a live view
        return frame.f_locals
    if "locals" in code.co_names or "vars" in code.co_names:
        function = sources.definition_of(code, code.co_filename)
        if not function or _keeps_locals(function):
            return {}
    snapshot = frame.f_locals
    variables = dict(snapshot)
    # The frame would keep this step's tensors alive through it. But a tracer writes it back.
    traced = frame.f_trace or (callee and "event" in callee.f_code.co_varnames)
    if not traced and sys.getrefcount(snapshot) <= 3:
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            snapshot.pop(name, None)
    return variables


class Scope:
    """The variables of a running frame, or of a call that is only imagined."""

    def __init__(self, filename: str, *layers: dict[str, Any], depth: int = 0) -> None:
        self.filename, self.depth = filename, depth
        self.bound: dict[str, Any] = {}
        self.layers = [self.bound, *layers]
        self.function: Any = None

    @classmethod
    def of_frame(cls, frame: FrameType, callee: FrameType | None = None) -> Scope:
        code = frame.f_code
        scope = cls(code.co_filename, _variables(frame, callee), frame.f_globals)
        if code.co_name.startswith("<") and code.co_name != "<module>" and frame.f_back:
            scope.layers.insert(2, _variables(frame.f_back, frame))  # a comprehension's iterable
        return scope

    @classmethod
    def of_call(
        cls, called: Function, call: Any = None, caller: Scope | None = None, depth: int = 0
    ) -> Scope:
        depth = (caller.depth if caller else depth) + 1
        if depth > _MOST_CALLS_DEEP:
            raise Unknown
        scope, takes = cls(called.filename, called.globals, depth=depth), called.node.args
        scope.function = called.node
        names = [each.arg for each in (*takes.posonlyargs, *takes.args)]
        defaults = [*zip(names[::-1], takes.defaults[::-1])]
        defaults += zip((each.arg for each in takes.kwonlyargs), takes.kw_defaults)
        given = [*zip(names[len(called.owner) :], call.args)] if call else []
        given += [(keyword.arg, keyword.value) for keyword in call.keywords] if call else []
        spread = any(name is None or isinstance(node, ast.Starred) for name, node in given)
        scope.bound.update({name: scope.get(node, Unknown) for name, node in defaults if node})
        for name in names + [each.arg for each in takes.kwonlyargs]:
            scope.bound[name] = Unknown if spread else scope.bound.get(name, Unknown)
        scope.bound.update(zip(names, called.owner))
        scope.bound.update({name: caller.get(node, Unknown) for name, node in given if caller})
        return scope

    def inner(self) -> Scope:
        """In which names can be bound without changing this one."""
        scope = Scope(self.filename, *self.layers, depth=self.depth)
        scope.function = self.function
        return scope

    def get(self, node: Any, otherwise: Any = None) -> Any:
        """The value, where it can be had safely."""
        try:
            return self._value(node)
        except Exception:
            return otherwise

    def number(self, node: Any) -> Any:
        return number(self.get(node))

    def truth(self, test: Any) -> bool | None:
        """Of a test of settings. None for one of figures, which change."""
        if isinstance(test, ast.BoolOp):
            parts, decides = [self.truth(part) for part in test.values], type(test.op) is ast.Or
            return decides if decides in parts else None if None in parts else not decides
        if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
            opposite = self.truth(test.operand)
            return None if opposite is None else not opposite
        if isinstance(test, ast.Compare):
            left, right = (self.get(side, Unknown) for side in (test.left, test.comparators[0]))
            how = type(test.ops[0])
            if how in (ast.Is, ast.IsNot) and left is not Unknown and right is None:
                return (left is None) == (how is ast.Is)
            if how in (ast.Eq, ast.NotEq) and type(left) is type(right) is str:
                return (left == right) == (how is ast.Eq)
            return None
        value = Unknown if isinstance(test, (ast.Call, ast.BinOp)) else self.get(test, Unknown)
        return bool(value) if type(value) in _PLAIN else None

    def assign(self, statement: Any) -> None:
        """Take note of what a statement binds, as if it had run."""
        targets = getattr(statement, "targets", [getattr(statement, "target", None)])
        plain = isinstance(statement, (ast.Assign, ast.AnnAssign)) and statement.value
        value = self.get(statement.value, Unknown) if plain else Unknown
        self.bound.update(dict.fromkeys(sources.stored_in(*sources.header_of(statement)), Unknown))
        for target in targets:
            if isinstance(target, ast.Name):
                self.bound[target.id] = value
            elif isinstance(target, ast.Attribute):  # as in `args.epochs = 200`
                self.bound[ast.dump(target.value) + target.attr] = value

    def result(self, block: Any = None) -> Any:
        """What a function returns, if it has only assignments and choices between settings."""
        block = list(block or self.function.body)
        while block:
            statement = block.pop(0)
            if isinstance(statement, ast.Return):
                return self._value(statement.value)
            if isinstance(statement, ast.If) and self.truth(statement.test) is not None:
                block[:0] = statement.body if self.truth(statement.test) else statement.orelse
            elif sources.blocks_of(statement):
                break
            self.assign(statement)
        raise Unknown

    def _lookup(self, name: str) -> Any:
        value = next((layer[name] for layer in self.layers if name in layer), Unknown)
        if value is Unknown:
            raise Unknown
        return value

    def _value(self, node: Any) -> Any:
        if isinstance(node, ast.Constant):
            return node.value
        if isinstance(node, ast.Name):
            return self._lookup(node.id)
        if isinstance(node, ast.Attribute):
            if self.bound and (name := ast.dump(node.value) + node.attr) in self.bound:
                return self._lookup(name)
            return attribute(self._value(node.value), node.attr, self.depth)
        if isinstance(node, ast.Subscript):
            return self._item(self._value(node.value), node.slice)
        if isinstance(node, (ast.List, ast.Tuple, ast.Set)):
            if not any(isinstance(element, ast.Starred) for element in node.elts):
                items = [self.get(element) for element in node.elts]
                return tuple(items) if isinstance(node, ast.Tuple) else items
        elif isinstance(node, ast.Dict):
            keys = [self._plain(key) for key in node.keys]
            return dict(zip(keys, map(self.get, node.values)))
        elif isinstance(node, ast.JoinedStr):
            parts = (
                part.value if type(part) is ast.FormattedValue else part for part in node.values
            )
            return "".join(str(self._plain(part)) for part in parts)
        elif isinstance(node, ast.BinOp):
            return _OPERATORS[type(node.op)](self._plain(node.left), self._plain(node.right))
        elif isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
            return -self.number(node.operand)
        elif isinstance(node, ast.IfExp) and (truth := self.truth(node.test)) is not None:
            return self._value(node.body if truth else node.orelse)
        elif isinstance(node, ast.BoolOp) and isinstance(node.op, ast.Or):
            return next(filter(None, map(self._plain, node.values)))
        elif isinstance(node, ast.Call):
            return self._call(node)
        raise Unknown

    def _plain(self, node: Any) -> Any:
        value = self._value(node)
        if type(value) in _PLAIN or package_of(value) == "pathlib":
            return value
        return number(value) + 0

    def _item(self, owner: Any, index: Any) -> Any:
        if isinstance(index, ast.Slice):
            if type(owner) not in CONTAINERS and package_of(owner) != "numpy":
                raise Unknown
            ends = (index.lower, index.upper, index.step)
            return owner[slice(*(end and self._plain(end) for end in ends))]
        key = self._plain(index.value if type(index).__name__ == "Index" else index)
        if owner is os.environ:
            return owner[key]
        for kind in (list, tuple):
            if is_a(owner, kind):
                return kind.__getitem__(owner, key)
        return _setting(owner, key)

    def _call(self, node: Any) -> Any:
        name, called = called_name(node), self.get(node.func)
        if type(called) in (Function, FunctionType):
            filename = called.filename if type(called) is Function else called.__code__.co_filename
            if sources.is_users(filename):
                return Scope.of_call(as_function(called), node, self).result()
        if any(called is clock for clock in _CLOCKS):
            return called()
        owner = self.get(getattr(node.func, "value", None))
        if name == "len":
            return length_of(self._value(node.args[0]), self.depth + 1)
        if name == "iter" and self.function and self.function.name == "__iter__":
            return self._value(node.args[0])
        if name == "qsize" and type(owner).__module__ == "_queue":
            return owner.qsize()
        if name == "size" and is_named(owner, "Tensor"):
            return attribute(owner, "shape")[self._plain(node.args[0])]
        if name in ("list", "tuple", "sorted") and not node.keywords:
            items = self._value(node.args[0])
            if type(items) is range or (type(items) in (list, tuple) and name != "sorted"):
                return items
            return sorted(items) if is_uniform(items) and name == "sorted" else [*dict.keys(items)]
        given = [self._plain(argument) for argument in node.args]
        if name in _ARITHMETIC:
            return _ARITHMETIC[name](*given)
        if name == "getenv" or (name == "get" and owner is os.environ):
            return os.environ.get(*given)
        if name == "get" and is_a(owner, dict):
            return dict.get(owner, *given)
        if name == "Path":
            return sys.modules["pathlib"].Path(*given)
        if name == "join" and owner is os.path:
            return os.path.join(*given)
        if name in ("listdir", "glob", "rglob", "iterdir"):
            given = [owner, *given] if package_of(owner) == "pathlib" else given
            return _files(name, *given, recursive=bool(node.keywords))
        raise Unknown


def is_uniform(items: Any) -> bool:
    """All are numbers, texts or paths, which compare without the job's code."""
    if type(items) not in CONTAINERS:
        return False
    return all(kind in _PLAIN or kind.__module__[:7] == "pathlib" for kind in {*map(type, items)})
