"""One running loop: how long it is, how far it has come, and whether it may stop early."""

from __future__ import annotations

import ast
import operator
import re
from functools import lru_cache
from typing import Any, Iterator, NamedTuple

from . import passes, sources, values
from .iterables import Iterables, Reading, is_endless
from .levels import Level, stops_early
from .sources import called_name, last_name, words_of
from .values import Scope

_NOUNS = {
    "epoch": r"(?<!per_)epoch|^ep?\b",
    "trial": "trial",
    "fold": "fold|split",
    "seed": "seed",
    "episode": "episode",
    "round": r"round\b|rounds|boost",
    "tree": r"tree|n_estimators",
    "generation": r"generation|^gen\b",
    "file": r"(?<!pro)file|path|glob\b|listdir",
    "iteration": r"max_?iter|n_iter|iterations",
    "step": "step|batch|iter|loader",
}
_COUNTS = re.compile(r"step|iter|update|epoch|episode|frame|time|count|\blen\b|\b(t|ep|it)\b", re.I)
MEASURES = re.compile(
    r"reward|score|loss|acc(?!ept)|err|bad|patien|wait|fail|since|best|no_|stale|streak|tol|"
    r"retr|attempt|tries",
    re.I,
)
_CLOCK = re.compile(r"\b(time|monotonic|perf_counter)\b")
_ACCIDENT = re.compile(r"nan|finite|\bisinf|interrupt|signal|preempt|kill|shutdown|abort", re.I)
_CONVERGES = re.compile(r"tol|converge|improve|patience|early|timeout", re.I)
_WEIGHED_TURNS = 200
WAITS = ("join", "result", "get", "wait", "communicate")
_ENDS_PROCESS = ("exit", "quit", "SystemExit", "exit sys", "_exit os")  # as `words_of` gives them


class Exit(NamedTuple):
    tests: tuple[Any, ...]  # all hold when it is taken; empty in an `except`
    is_own: bool  # or else it leaves only a loop inside this one


class Counter(NamedTuple):
    done: float
    limit: float
    test: Any
    per_turn: bool  # it counts this loop's turns, not work inside them
    noun: str


class Facts:
    """What can be told of a loop before it runs."""

    def __init__(self, node: Any) -> None:
        body = getattr(node, "body", [])
        self.target = getattr(node, "target", None)
        header = [node.test] if self.target is None else [self.target, node.iter]
        self.spoilt = sources.stored_in(*body)
        self.exits = list(_exits(body, (), True))
        self.noun = noun_in(words_of(header[0])) or noun_in(words_of(*header))
        self.is_endless = is_endless(header[-1])
        # As in `for model in (Ridge(), RandomForest())`.
        displays = (
            n for n in ast.walk(header[-1]) if isinstance(n, (ast.List, ast.Tuple, ast.Dict))
        )
        made = {called_name(part) for each in displays for part in ast.walk(each)}
        self.kinds_of_item = "kind" if sum(name[:1].isupper() for name in made) > 1 else ""
        own = sources.stored_in(self.target) if self.target else frozenset()
        nested_fors = (each for each in body if isinstance(each, ast.For))
        sized = (each for each in nested_fors if own.intersection(words_of(each.iter).split()))
        # A loop inside whose length may go by this one's item.
        self.dependent: Any = next(sized, None)
        inside = list(sources.statements(body))
        inner_loops = [each.body for each in inside if isinstance(each, sources.LOOPS)]
        nested = {each for block in inner_loops for each in sources.statements(block)}
        self.additions: dict[str, list[Any]] = {}
        self.reset = set(sources.stored_in(*(n.target for n in inside if type(n) is ast.For)))
        for each in inside:
            if name := _added_to(each):
                self.additions.setdefault(name, []).append(each)
            elif isinstance(each, (ast.Assign, ast.AugAssign)):
                for target in getattr(each, "targets", None) or [vars(each)["target"]]:
                    self.reset |= {last_name(target), *sources.stored_in(target)}
        self.once_a_turn = {
            name: added[0]
            for name, added in self.additions.items()
            if len(added) == 1 and added[0] not in nested and _adds_one(added[0])
        }
        calls = [vars(each)["value"] for each in inside if isinstance(each, ast.Expr)]
        methods = [call for call in calls if isinstance(getattr(call, "func", 0), ast.Attribute)]
        self.bars = [call.func.value for call in methods if call.func.attr == "update"]
        # A list that grows by one a turn counts the turns, like a variable that does.
        direct = [each.value for each in body if isinstance(each, ast.Expr)]
        self.lists = [c.func.value for c in methods if c.func.attr == "append" and c in direct]
        grown = (c.func.value for c in methods if c.func.attr in ("append", "extend"))
        self.feeds_itself = isinstance(header[-1], ast.Name) and header[-1].id in map(
            last_name, grown
        )
        self.tallies = [
            each.target
            for each in body
            if each in self.once_a_turn.values()
            if isinstance(each, ast.AugAssign)
        ]


facts_of = lru_cache(maxsize=None)(Facts)


def noun_in(words: str) -> str:
    return next((noun for noun, signs in _NOUNS.items() if re.search(signs, words, re.I)), "")


def _added_to(node: Any) -> str:
    if isinstance(node, ast.AugAssign) and isinstance(node.op, ast.Add):
        return last_name(node.target)
    if isinstance(node, ast.Assign) and isinstance(node.value, ast.BinOp):
        name = last_name(node.targets[0])
        return name if type(node.value.op) is ast.Add and last_name(node.value.left) == name else ""
    return ""


def _adds_one(node: Any) -> bool:
    return getattr(getattr(node.value, "right", node.value), "value", None) == 1


def _exits(block: list[Any], tests: tuple[Any, ...], is_own: bool) -> Iterator[Exit]:
    for node in block:
        prunes = isinstance(node, ast.Raise) and re.search("Prun|Stop", words_of(node))
        if isinstance(node, ast.Break):
            yield Exit(tests, is_own)
        elif isinstance(node, ast.Return) or prunes or _ends_well(node):
            yield Exit(tests, True)
        elif isinstance(node, ast.If):
            yield from _exits(node.body, (*tests, node.test), is_own)
            yield from _exits(node.orelse, (*tests, ast.UnaryOp(ast.Not(), node.test)), is_own)
        elif not isinstance(node, sources.FUNCTIONS):
            accidents = [h.body for h in getattr(node, "handlers", ()) if not _is_stop(h.type)]
            for inner in sources.blocks_of(node):
                if inner not in accidents:
                    yield from _exits(inner, tests, is_own and not isinstance(node, sources.LOOPS))


def _ends_well(statement: Any) -> bool:
    """As `sys.exit(0)` does. An exit with an error is an accident, and caps nothing."""
    is_bare = isinstance(statement, ast.Expr)
    call = statement.value if is_bare else getattr(statement, "exc", None)
    if not call or words_of(getattr(call, "func", call)) not in _ENDS_PROCESS:
        return False
    return all(getattr(status, "value", 1) in (0, None) for status in getattr(call, "args", ()))


def _is_stop(caught: Any) -> bool:
    return bool(caught and re.search("Early|Prun", words_of(caught)))


def comparisons(test: Any, operators: tuple[type, ...]) -> list[Any]:
    if isinstance(test, ast.BoolOp):
        return [found for part in test.values for found in comparisons(part, operators)]
    is_one = isinstance(test, ast.Compare) and len(test.ops) == 1
    return [test] if is_one and isinstance(test.ops[0], operators) else []


class Loop:
    """A loop at the moment of one look. `memory` lasts as long as this run of the loop."""

    def __init__(self, node: Any, scope: Scope, line: int, memory: dict[str, Any]) -> None:
        self.node, self.facts, self.memory = node, facts_of(node), memory
        self.scope, self._line = scope, line
        self.counters: list[Counter] = []
        self.phase, self.in_bytes, self.serial = "", False, None

    def level(self, key: str, claimed: list[Any]) -> Level:
        """`claimed` are the tests of counters that a loop around this one goes by."""
        facts, node = self.facts, self.node
        is_for = facts.target is not None
        reading = self._of_iterable() if is_for else Reading()
        reading = reading._replace(length=None) if facts.feeds_itself else reading
        self.phase, self.in_bytes = reading.phase, reading.in_bytes
        turns, length, noun = reading.turns, reading.length, facts.noun
        self.counters = [each for each in self._counters() if each.test not in claimed]
        explained = [*claimed, *(counter.test for counter in self.counters)]
        for counter in list(self.counters):
            is_own = last_name(getattr(counter.test, "left", None)) in self.own_names()
            if counter.per_turn and (is_own or not length):
                self.counters.remove(counter)
                length = min(length or counter.limit, counter.limit)
                turns, noun = counter.done if turns is None else turns, noun or counter.noun
        if turns is None:
            turns = self._tally(length)
        skipped = self._skipped() if turns is not None else 0
        return Level(
            key,
            sources.place_of(self.scope.filename, node.lineno if not is_for else node.iter.lineno),
            "byte" if reading.in_bytes else noun,
            None if turns is None else max(turns, 0),
            length,
            skipped,
            self._may_stop_early(explained),
            reading.uneven or facts.kinds_of_item,
        )

    def own_names(self) -> frozenset[str]:
        return sources.stored_in(self.facts.target) if self.facts.target else frozenset()

    def counts(self) -> frozenset[str]:
        """Those of its own names that hold whole numbers."""
        return frozenset(x for x in self.own_names() if type(self.scope.get(ast.Name(x))) is int)

    def _of_iterable(self) -> Reading:
        node, scope, memory = self.node, self.scope, self.memory
        reading = Iterables(scope, self.facts.spoilt).read(node.iter, node.target)
        lines = range(getattr(node, "lineno", node.iter.lineno - 2), node.iter.end_lineno + 1)
        begun = (passes.by_line.get((scope.filename, line)) for line in lines)
        current = next(filter(None, begun), None)
        is_range = called_name(node.iter) == "range"
        if current and not (self.facts.is_endless or is_range or reading.in_bytes):
            self.serial = current.serial  # type: ignore[assignment]
            length = reading.length or (current.length if current.direct else None)
            fits = reading.turns is None and (current.direct or length == current.length)
            reading = reading._replace(
                length=length, turns=current.turns if fits else reading.turns
            )
        iterator = scope.layers[1].get(".0") if self.memory.get("is_first") else None
        if type(iterator).__name__ in ("list_iterator", "range_iterator", "tuple_iterator"):
            left = operator.length_hint(iterator)
            memory["longest"] = max(memory.get("longest", 0), reading.length or left + 1)
            return reading._replace(length=memory["longest"], turns=memory["longest"] - left - 1)
        if is_range and (now := scope.get(node.iter)) is not None:
            # Its start may be a counter that has moved on since, or its end a list that shrinks.
            first, item = memory.setdefault("range", now), scope.number(node.target)
            if first != now and first.stop != now.stop and item not in first:
                first = memory["range"] = now
            if first != now and reading.turns is not None and item in first:
                return reading._replace(length=len(first), turns=first.index(item))
        return reading

    def _skipped(self) -> int:
        """Of `range(start, epochs)`, where a checkpoint set `start`."""
        counted, given = (
            self.memory.get("range"),
            getattr(getattr(self.node, "iter", 0), "args", []),
        )
        if not counted or counted.step != 1 or not given[1:] or type(given[0]) is ast.Constant:
            return 0
        from_one = _adds_one(ast.Expr(given[1])) or counted.stop % 10 == 1
        return int(max(counted.start - from_one, 0))

    def _tally(self, length: float | None) -> float | None:
        """A variable or a list that gains one each turn."""
        scope = self.scope
        found = [scope.number(name) for name in self.facts.tallies]
        found += [len(items) for items in map(scope.get, self.facts.lists) if type(items) is list]
        for inner in getattr(self.node, "body", ()):  # or one each turn of a loop inside
            if isinstance(inner, ast.For) and (each := Iterables(scope).read(inner.iter).length):
                counts = map(scope.number, facts_of(inner).tallies)
                is_kept = not self.facts.reset.intersection(map(last_name, facts_of(inner).tallies))
                found += [count // each for count in counts if count is not None and is_kept]
        count = next((count for count in found if count is not None), None)
        return count % length if count and length and count > length else count

    def _counters(self) -> Iterator[Counter]:
        scope, facts = self.scope, self.facts
        tests = comparisons(getattr(self.node, "test", None), (ast.Lt, ast.LtE, ast.Gt))
        for test in tests:
            if not isinstance(test.ops[0], ast.Gt):
                yield from self._counter(test, isinstance(test.ops[0], ast.LtE))
            elif scope.number(test.comparators[0]) == 0 and not MEASURES.search(words_of(test)):
                yield from self._countdown(test)
        if not tests and facts.target is None:
            yield from self._emptying(self.node.test)
        for way_out in facts.exits:
            if False not in map(scope.truth, way_out.tests):
                for part in way_out.tests:
                    for test in comparisons(part, (ast.Gt, ast.GtE, ast.Eq)):
                        yield from self._counter(test, False)
        for name in facts.bars:
            bar = scope.get(name)
            if values.is_named(bar, "tqdm") and last_name(name) not in facts.spoilt:
                own = values.own_attributes(bar)
                if values.number(own.get("total")) and own.get("iterable") is None:
                    done = own["n"] + own.get("_ecosched_n", 0)
                    yield Counter(done, own["total"], _BarTest.of(name), False, "step")

    def _counter(self, test: Any, counts_from_one: bool) -> Iterator[Counter]:
        facts, words = self.facts, words_of(test.left)
        is_shifted = isinstance(test.left, ast.BinOp) and _adds_one(ast.Expr(test.left))
        name = last_name(test.left.left if is_shifted else test.left)
        is_own = name in self.own_names()
        if MEASURES.search(words_of(test)) or (name in facts.reset and not is_own):
            return
        is_clock = not name and bool(_CLOCK.search(words))
        is_length = called_name(test.left) == "len"
        grows = name in facts.additions or is_own or (name and _COUNTS.search(name))
        done, limit = self.scope.number(test.left), self.scope.number(test.comparators[0])
        if not (grows or is_clock or is_length) or done is None or not limit or limit < 0:
            return
        if is_clock:
            origin = self.memory.setdefault("origin", done if done > limit / 2 else 0)
            yield Counter(done - origin, limit - origin, test, False, "second")
        elif is_own:
            is_index = done == int(done) and (_COUNTS.search(name) or re.search("^.$|id", name))
            if is_index and done <= limit:
                yield Counter(done, limit, test, True, noun_in(words))
        elif done <= limit * 1.5 + 1:
            added = facts.once_a_turn.get(name)
            ahead = counts_from_one + bool(added and added.lineno < self._line)
            yield Counter(done - ahead, limit, test, bool(added), noun_in(words))

    def _countdown(self, test: Any) -> Iterator[Counter]:
        left = self.scope.number(test.left)
        falls = any(
            isinstance(node, ast.AugAssign) and isinstance(node.op, ast.Sub)
            for node in sources.statements(self.node.body)
            if last_name(getattr(node, "target", None)) == last_name(test.left) != ""
        )
        if left and falls and last_name(test.left) not in self.facts.additions:
            most = self.memory["most"] = max(self.memory.get("most", 0), left)
            yield Counter(most - left, most, test, False, noun_in(words_of(test.left)))

    def _emptying(self, test: Any) -> Iterator[Counter]:
        """Of `while todo`, where the loop only takes from the list."""
        items = self.scope.get(test)
        grows = re.search(r"\b(append\w*|extend|add|insert|heappush)\b", words_of(self.node))
        is_replaced = last_name(test) in self.facts.spoilt
        if type(items).__name__ in ("list", "deque", "set") and not (grows or is_replaced):
            left = values.length_of(items)
            most = self.memory["most"] = max(self.memory.get("most", 1), left)
            yield Counter(most - left, most, test, False, "")

    def _may_stop_early(self, explained: list[Any]) -> bool:
        scope, is_users = self.scope, sources.is_users(self.scope.filename)
        test = getattr(self.node, "test", None)
        further = test.values if isinstance(test, ast.BoolOp) else []
        ways = [(part,) for part in further if part not in explained]
        ways += [way.tests for way in self.facts.exits if way.is_own]
        for tests in ways:
            words = words_of(*tests)
            if any(part in explained for test in tests for part in ast.walk(test)):
                continue
            settings = [t for t in tests if not self._changes(t, is_users)]
            if _ACCIDENT.search(words) or False in map(scope.truth, settings):
                continue
            if (
                is_users
                or _CONVERGES.search(words)
                or stops_early(scope.layers[1].get("callbacks"))
            ):
                return True
        return False

    def _changes(self, test: Any, is_users: bool) -> bool:
        if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And):
            return all(self._changes(part, is_users) for part in test.values)
        words = words_of(test)
        is_flag = is_users and isinstance(test, ast.Attribute) and "args" not in words
        return is_flag or bool(self.facts.spoilt.intersection(words.split()))

    def sizes(self, turns: float) -> set[Any]:
        """The numbers in the present item that are far from their like in other items."""
        items: Any = self.scope.get(self.node.iter) if self.facts.target else None
        if type(items) not in (list, tuple) or not turns < len(items) <= _WEIGHED_TURNS:
            return set()
        settings = (values.own_attributes(x) or x for x in items)
        rows = [list(x.values()) if type(x) is dict else x for x in settings]
        columns = zip(*(row if type(row) in (list, tuple) else [row] for row in rows))
        wide = (c for c in columns if all(map(values.number, c)) and max(c) >= 2 * min(c))
        return {column[int(turns)] for column in wide}

    def inner_turns(self, turns: float) -> tuple[Any, float, float] | None:
        """A loop inside whose length changes: it, its turns before this turn, and in all."""
        if self.facts.dependent and "weights" not in self.memory:
            self.memory["weights"] = self._weights()
        if not (weights := self.memory.get("weights")):
            return None
        stride, lengths = weights
        whole, part = divmod(int(turns), stride)
        before = stride * sum(lengths[:whole]) + part * lengths[min(whole, len(lengths) - 1)]
        return self.facts.dependent, before, stride * sum(lengths)

    def _weights(self) -> tuple[int, list[float]] | None:
        """The inner loop's lengths, at every so many turns."""
        scope, source, target = self.scope.inner(), self.node.iter, self.node.target
        while called_name(source) in ("tqdm", "list"):
            source = source.args[0]
        items = scope.get(source)
        if called_name(source) == "enumerate" and hasattr(target, "elts"):
            items, target = range(int(Iterables(scope).read(source).length or 0)), target.elts[0]
        if type(items) not in (range, list, tuple) or not isinstance(target, ast.Name):
            return None
        stride, lengths = len(items) // _WEIGHED_TURNS + 1, []
        scope.bound.update(dict.fromkeys(self.own_names() | self.facts.spoilt, values.Unknown))
        for item in items[stride // 2 :: stride]:
            scope.bound[target.id] = item
            lengths.append(Iterables(scope).read(self.facts.dependent.iter).length)
        known = [length for length in lengths if length is not None]
        return (stride, known) if known == lengths and len(set(known)) > 1 else None

    def item_ids(self) -> tuple[int, ...]:
        """They change when a new turn begins."""
        names = sorted(self.own_names() - self.facts.spoilt)
        return tuple(id(self.scope.get(ast.Name(name))) for name in names)


class _BarTest(NamedTuple):
    """Stands for the test of a bar that is updated by hand, so that one loop alone claims it."""

    name: str

    @classmethod
    def of(cls, node: Any) -> _BarTest:
        return cls(last_name(node))


def only_waits(statement: Any) -> bool:
    return any(called_name(part) in WAITS for part in sources.parts_of(statement))
