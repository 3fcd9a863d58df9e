"""Working out an expression from the job's source without running the job's code."""

from __future__ import annotations

import ast
import math
import operator
import random
import sys
from types import FrameType
from typing import Any

_OPERATORS: dict[type, Any] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
}
_ARITHMETIC: dict[str, Any] = {
    **{"int": int, "min": min, "max": max, "round": round, "range": range, "trange": range},
    **{"ceil": math.ceil, "floor": math.floor},
}
_LENGTH = "_ecosched_length"


class Unknown(Exception):
    pass


def called_name(node: ast.AST) -> str:
    """`f` for `f(x)` and `a.f(x)`; empty for anything but a call."""
    function = getattr(node, "func", None)
    return str(getattr(function, "id", None) or getattr(function, "attr", ""))


def is_loader(value: Any) -> bool:
    module = sys.modules.get("torch.utils.data.dataloader")
    return module is not None and isinstance(value, module.DataLoader)


def length_of(value: Any) -> int | None:
    if isinstance(value, (range, list, tuple, dict)):
        return len(value)
    if is_loader(value) and _LENGTH in vars(value):
        return vars(value)[_LENGTH]  # type: ignore[no-any-return]
    # Some samplers find their length by shuffling, which must not move the job's generators.
    torch, numpy = sys.modules.get("torch"), sys.modules.get("numpy.random")
    restores: list[tuple[Any, Any]] = [(random.setstate, random.getstate())]
    restores += [(torch.set_rng_state, torch.get_rng_state())] if torch else []
    restores += [(numpy.set_state, numpy.get_state())] if numpy else []
    try:
        length = len(value)
    except Exception:
        length = None
    for restore, state in restores:
        restore(state)
    if is_loader(value):
        vars(value)[_LENGTH] = length
    return length


class Scope:
    """The variables of a running frame."""

    def __init__(self, frame: FrameType) -> None:
        self._globals = frame.f_globals
        self._locals: dict[str, Any] = {}
        code = frame.f_code
        if not code.co_flags & 1 or sys.version_info >= (3, 13):  # not a function, or a live view
            self._locals = frame.f_locals
        elif "locals" not in code.co_names:  # or else the job holds the dict that we would refill
            snapshot = frame.f_locals
            self._locals = dict(snapshot)
            if not sys.gettrace():
                snapshot.clear()  # the frame would keep this step's tensors alive through it

    def get(self, node: ast.AST) -> Any:
        """The value, or None where it cannot be had safely."""
        try:
            return self._value(node)
        except Exception:
            return None

    def whole_number(self, node: ast.AST) -> int | None:
        value = self.get(node)
        return int(value) if _is_number(value) and math.isfinite(value) else None

    def _number(self, node: ast.AST) -> Any:
        value = self._value(node)
        if not _is_number(value):  # arithmetic on tensors is real work
            raise Unknown
        return value

    def _value(self, node: ast.AST) -> Any:
        if isinstance(node, ast.Constant):
            return node.value
        if isinstance(node, ast.Name):
            return self._locals[node.id] if node.id in self._locals else self._globals[node.id]
        if isinstance(node, ast.Attribute):
            owner = self._value(node.value)
            if isinstance(getattr(type(owner), node.attr, None), property):
                raise Unknown
            return getattr(owner, node.attr)
        if isinstance(node, ast.Subscript):
            owner = self._value(node.value)
            index: Any = node.slice
            key = self._value(index.value if type(index).__name__ == "Index" else index)
            if isinstance(key, str) or isinstance(owner, (list, tuple, dict)):
                return owner[key]
        if isinstance(node, (ast.List, ast.Tuple)):
            if not any(isinstance(element, ast.Starred) for element in node.elts):
                return [self.get(element) for element in node.elts]
        elif isinstance(node, ast.BinOp):
            return _OPERATORS[type(node.op)](self._number(node.left), self._number(node.right))
        elif isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
            return -self._number(node.operand)
        elif isinstance(node, ast.Call):
            return self._call(node)
        raise Unknown

    def _call(self, node: ast.Call) -> Any:
        name = called_name(node)
        if name == "len":
            return length_of(self._value(node.args[0]))
        if name == "int" and isinstance(text := self._value(node.args[0]), str):
            return int(text)
        if name in _ARITHMETIC:
            return _ARITHMETIC[name](*map(self._number, node.args))
        if isinstance(node.func, ast.Attribute):
            owner = self._value(node.func.value)
            is_mapping = isinstance(owner, dict) or type(owner).__name__ in (
                "_Environ",
                "DictConfig",
            )
            if (name == "get" and is_mapping) or (name == "size" and hasattr(owner, "shape")):
                return getattr(owner, name)(*map(self._value, node.args))
        raise Unknown


def _is_number(value: Any) -> bool:
    is_scalar = type(value).__module__ == "numpy" and getattr(value, "shape", None) == ()
    return (isinstance(value, (int, float)) and not isinstance(value, bool)) or is_scalar
