"""The work that a running frame has still to do, by reading on in its source."""

from __future__ import annotations

import ast
import builtins
import re
import sys
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple, Sequence

from . import sources, values
from .iterables import Iterables
from .loops import WAITS
from .sources import called_name, words_of
from .values import Function, Scope

_HEAVY_CALL = re.compile(
    r"_?(fit|(pre|re)?train|learn|fine_?tune|optimi[sz]e|minimi[sz]e|solve|simulate|run|tune|"
    r"integrate|cross_val|grid_search)(?!_test_split|_loader|_dataloader|ing|_name)(_\w+)?|"
    r"system|call|check_call|check_output|Popen|spawn|Parallel|starmap|imap\w*|submit|odeint|"
    r"differential_evolution|cv|main|exec[lv]p?e?"
)
_TRAINING_CALL = re.compile(r"_?(fit|train|learn|optimi[sz]e)(?!ing|_loader|_dataloader)(_\w+)?")
_TRAINS = re.compile(
    r"\b(backward|zero_grad|\w*grad(?<!no_grad)|partial_fit|train_\w*step)\b|epoch"
)
_SIDE_WORK = re.compile(
    r"eval|test|val(id|_|\b)|predict|score|accura|no_grad|inference_mode|plot|plt|save|export|"
    r"write|dump|report|summar|visuali|sample|generate|held|metric|param|histogram",
    re.I,
)
_CHEAP_CALL = re.compile(
    r"print|format|write\w*|append|extend|add|join|save\w*|dump\w*|log\w*|info|debug|warn\w*|"
    r"str|int|float|len|round|sum|min|max|abs|sorted|zip|enumerate|range|list|dict|tuple|set|"
    r"items?|keys|values|get|tolist|cpu|numpy|detach|numel|mean|std|open|close|flush|remove|"
    r"unlink|rmtree|plot|set_\w+|strip|split|\w*parameters|state_dict|isinstance|\w+with|"
    r"repr|replace|array|asarray|clone|copy|argmax|result|terminate|add_\w+|"
)
_HARMLESS_CALL = re.compile(
    r"plot|show|save|export|write|dump|report|score|^to_|finish|upload|destroy|clean|stop|shut"
)
_QUICK = [
    "numpy",
    "pandas",
    "matplotlib",
    "seaborn",
    "json",
    "pickle",
    "csv",
    "os",
    "pathlib",
    "time",
    "math",
    "statistics",
]
_RUN_ALONGSIDE = ("Thread", "Process", "Popen", "Future", "Queue")
LONG_SLEEP_S = 10
_MANY_PLAIN_TURNS = 5_000_000
_MOST_STATEMENTS = 3000


class Work(NamedTuple):
    where: str
    kind: str  # loop, sleep, call, unknown for any other call, or same for a loop that is running
    amount: float | None = None  # a loop's innermost turns; seconds; turns of the same loop
    trains: bool = False
    is_side_work: bool = False  # it evaluates, saves or plots
    loop: Any = None  # which one is the same


class Reader:
    """Reads statements as if running them. `running` are the loops on the stack, and lengths."""

    def __init__(self, running: dict[Any, float | None], current_call: str) -> None:
        self._running, self._current_call = running, current_call
        self._left = _MOST_STATEMENTS
        self._quick: set[str] = set()  # names for what a quick call returned

    def block(self, block: Sequence[Any], scope: Scope, context: str = "") -> list[Work]:
        found: list[Work] = []
        for node in block:
            self._left -= 1
            if self._left < 0 or isinstance(node, ast.Raise):
                break
            found += self._statement(node, scope, context)
            if isinstance(node, (ast.Return, ast.Break, ast.Continue)):
                break
        return found

    def _statement(self, node: Any, scope: Scope, context: str) -> list[Work]:
        if isinstance(node, sources.FUNCTIONS):
            scope.bound[node.name] = Function(node, scope.filename, scope.layers[-1])
            return []
        if isinstance(node, ast.ClassDef):
            return []
        header = sources.header_of(node)
        found = [work for part in header for work in self.expression(part, scope, context)]
        if isinstance(node, sources.LOOPS):
            return found + self._loop(node, node.body, scope, context)
        truth = scope.truth(node.test) if isinstance(node, ast.If) else None
        blocks = sources.blocks_of(node)[: 3 if hasattr(node, "handlers") else None]
        if isinstance(node, (ast.Assign, ast.With)) and not found:
            self._quick |= sources.stored_in(*header)
        elif isinstance(node, (ast.Import, ast.ImportFrom)):
            homes = {
                (a.asname or a.name): getattr(node, "module", a.name) or "" for a in node.names
            }
            self._quick |= {name for name, home in homes.items() if home.split(".")[0] in _QUICK}
        scope.assign(node)
        for block in blocks if truth is None else [blocks[not truth]]:
            inside = self.block(block, scope, f"{context} {words_of(*header)}")
            undecided = isinstance(node, ast.If) and truth is None
            found += [
                w._replace(amount=None) if undecided and w.kind != "loop" else w for w in inside
            ]
        return found

    def _loop(self, node: Any, body: list[Any], scope: Scope, context: str) -> list[Work]:
        is_for = hasattr(node, "iter")
        reading = Iterables(scope).read(node.iter) if is_for else None
        turns = reading.length if reading and not reading.in_bytes else None
        header = [node.target, node.iter] if is_for else [node.test]
        where = sources.place_of(scope.filename, header[0].lineno)
        context = f"{context} {words_of(*header)}"
        scope.bound.update(dict.fromkeys(sources.stored_in(*header, *body), values.Unknown))
        self._quick -= sources.stored_in(*header)
        inside = [work for work in self.block(body, scope, context) if work.kind != "unknown"]
        same = [work for work in inside if work.kind == "same"]
        if node in self._running:
            if turns is None and node is not next(iter(self._running)):
                turns = self._running[node]
            inside = same or [Work(where, "same", 1, False, bool(_SIDE_WORK.search(context)), node)]
        elif same:  # with it go its validation and the like
            inside = same
        elif not any(work.kind == "loop" for work in inside):
            calls = (part for each in body for part in ast.walk(each) if type(part) is ast.Call)
            names = {called_name(call) for call in calls}
            is_cheap = all(_CHEAP_CALL.fullmatch(name) or name == "sleep" for name in names)
            if not (is_cheap and is_for and (turns or 0) < _MANY_PLAIN_TURNS):
                inside.append(Work(where, "loop", 1, False, bool(_SIDE_WORK.search(context))))
        trains = bool(_TRAINS.search(words_of(*header, *body)))
        return [
            work._replace(
                where=where,
                amount=turns * work.amount if turns is not None and work.amount else None,
                trains=work.trains or (trains and not work.is_side_work),
            )
            for work in inside
            if turns != 0
        ]

    def expression(self, node: Any, scope: Scope, context: str = "") -> list[Work]:
        if isinstance(node, ast.Lambda):
            return []
        if isinstance(node, sources.COMPREHENSIONS):
            first, *others = node.generators
            item = node.value if isinstance(node, ast.DictComp) else node.elt
            rest = ast.ListComp(item, others) if others else item
            return self._loop(first, [ast.Expr(rest)], scope.inner(), context)
        parts = ast.iter_child_nodes(node)
        found = [work for part in parts for work in self.expression(part, scope, context)]
        return found + self.call(node, scope, context) if isinstance(node, ast.Call) else found

    def call(self, node: Any, scope: Scope, context: str = "") -> list[Work]:
        name, where = called_name(node), sources.place_of(scope.filename, node.lineno)
        if not sources.is_users(scope.filename):
            return [Work(where, "call")] if _TRAINING_CALL.fullmatch(name) else []
        if name == "sleep" and node.args:
            return [Work(where, "sleep", scope.number(node.args[0]))]
        with suppress(Exception):
            called = users_function(node, scope)
            inside = Scope.of_call(called, node, scope)
            work = self.block(called.node.body, inside, f"{context} {words_of(node)}")
            return [each._replace(where=where) for each in work]
        owner = getattr(node.func, "value", None)
        if name == "train" and owner and _is_a_mode(node, scope.get(owner), words_of(owner)):
            return []
        is_pool = name == "map" and owner and re.search("pool|exec|^(p|ex)$", words_of(owner), re.I)
        hands_over = any(self._is_heavy_function(each, scope) for each in node.args)
        if _HEAVY_CALL.fullmatch(name) or is_pool or hands_over or name == self._current_call:
            return [Work(where, "call", is_side_work=bool(_SIDE_WORK.search(name)))]
        waits = name in WAITS and type(scope.get(owner)).__name__ in _RUN_ALONGSIDE
        if not waits and (_CHEAP_CALL.fullmatch(name) or self._is_quick(node, scope)):
            return []
        return [Work(where, "unknown", is_side_work=bool(_HARMLESS_CALL.search(name)))]

    def _is_quick(self, node: Any, scope: Scope) -> bool:
        """It belongs to the standard library or one for tables and charts, or came from one."""
        while hasattr(node, "func") or (
            hasattr(node, "value") and not isinstance(node, ast.Constant)
        ):
            node = getattr(node, "func", None) or node.value
        if not isinstance(node, ast.Name) or node.id in self._quick or hasattr(builtins, node.id):
            return True
        value = scope.get(node)
        own = values.own_attributes(value)
        is_code = type(value).__name__ in ("function", "builtin_function_or_method", "type")
        home = own.get("__name__") if type(value) is type(ast) else type(value).__module__
        home = str(value.__module__ if is_code else home).partition(".")[0]
        file = getattr(sys.modules.get(home), "__file__", None)
        return value is not None and (home in _QUICK or not file or sources.is_standard(file))

    def _is_heavy_function(self, node: Any, scope: Scope) -> bool:
        if not isinstance(node, ast.Name) or type(scope.get(node)).__name__.lower() != "function":
            return False
        call = ast.copy_location(ast.Call(node, [ast.Starred(node)], []), node)
        return any(work.kind != "unknown" for work in self.call(call, scope))


def has_work(block: Sequence[Any], scope: Scope) -> bool:
    """Beyond evaluating, saving and the like."""
    work = Reader({}, "").block(block, scope.inner())
    is_slow = sum(each.amount or 0 for each in work if each.kind == "sleep") > LONG_SLEEP_S
    return is_slow or any(w.kind in ("loop", "call") and not w.is_side_work for w in work)


def _is_a_mode(call: Any, owner: Any, words: str) -> bool:
    """`model.train()` only switches dropout on."""
    is_model = values.is_named(owner, "Module") or re.search("model|net|module", words, re.I)
    return bool(is_model) and not call.keywords and all(type(a) is ast.Constant for a in call.args)


def users_function(call: Any, scope: Scope) -> Function:
    value = scope.get(call.func)
    if values.is_a(value, type):
        value = values.attribute(value, "__init__")
    if value is not None:
        called = values.as_function(value)
        if not sources.is_users(called.filename):
            raise values.Unknown
        return called
    # A method of an object that is yet to be made.
    owner = scope.get(call.func.value)
    [method] = _methods(scope.filename)[call.func.attr] if owner is None else []
    return Function(method, scope.filename, scope.layers[-1], (values.Unknown,))


@lru_cache(maxsize=None)
def _methods(filename: str) -> dict[str, list[Any]]:
    found: dict[str, list[Any]] = {}
    for node in sources.statements(sources.tree_of(filename).body):
        for method in node.body if isinstance(node, ast.ClassDef) else ():
            found.setdefault(getattr(method, "name", ""), []).append(method)
    return found
