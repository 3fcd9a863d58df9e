"""What the hook reports: the nest of running loops. The supervisor shares this module."""

from __future__ import annotations

import re
from typing import Any, NamedTuple, Sequence

_SIZE = re.compile(
    r"size|width|hidden|depth|layers|dim|units|estimators|epochs|iter|steps|components|"
    r"frac|subset|(?<!min_)samples|clusters|resolution|length|rounds|^(n|bs|e)$|^(n|num)_",
    re.I,
)
_KIND_OF_WORK = re.compile(r"model|arch|backbone|data_?set|stage|task|method|algo|conf|cfg", re.I)
_PROGRAM = re.compile(r"\S+\.(?:py|sh|ipynb)\b|-m \S+")
_OPTION = re.compile(r"(--[\w.-]+|[\w.]+(?==))[ =]([^\s-]\S*)")
UNEVEN_RATIO = 2
LONGEST_SWEEP = 200
INPUT = "input"  # makes turns uneven only for all that is known, so watching some can settle it


class Level(NamedTuple):
    """One running loop."""

    key: str  # the loop, and the calls that led to it from the loop around it
    where: str = ""  # for people
    noun: str = ""  # what one turn is, if the loop says
    turns: float | None = None  # those finished
    length: float | None = None
    skipped: float = 0  # turns that a checkpoint had done already; they are in both of the above
    capped: bool = False  # it may stop early
    uneven: str = ""  # a setting that makes its turns differ in cost
    besides: str = ""  # where other work follows within the present turn
    occasional: bool = False  # it runs only in some turns of the loop around it
    gathers: bool = False  # it waits for workers, each of which does one turn at a time
    grows: tuple[str, float] | None = None  # where later turns do more; the share of the way there


class Look(NamedTuple):
    levels: Sequence[Level] = ()  # the outermost first
    source: str = "its loops"
    more: float = 0  # turns of the outermost loop that later calls of the same code will make
    later_s: float = 0  # of sleep that follows
    follows: str = ""  # where work follows that cannot be counted
    waiting: bool = False  # for other processes or threads
    is_worker: bool = False  # of a pool, so its loops are those of one task among many


class Framework(NamedTuple):
    """A trainer that reports for itself, and knows better."""

    source: str
    packages: tuple[str, ...]
    levels: Sequence[Level]


def share_done(levels: Sequence[Level]) -> float:
    """Of the outermost loop, as far inwards as the loops are counted."""
    share, turns = 0.0, 1.0
    for level in levels:
        if level.turns is None or not level.length or level.occasional:
            break
        turns *= level.length
        share += level.turns / turns
    return share


def stops_early(callbacks: Any) -> bool:
    names = (type(each).__name__ for each in callbacks) if type(callbacks) in (list, set) else ()
    return any(re.search("EarlyStop|StopTraining|PruningCallback", name) for name in names)


def is_uneven(name: str, values: Sequence[Any]) -> bool:
    """Whether a sweep of this setting over these values is likely to change the cost of a run."""
    numbers = [value for value in values if type(value) in (int, float)]
    if numbers:
        spread = len(numbers) < len(values) or max(numbers) >= UNEVEN_RATIO * min(numbers)
        is_index = name in ("n", "e") and numbers == list(
            range(int(numbers[0]), int(numbers[-1]) + 1)[:999]
        )
        is_size = _SIZE.search(name) or ("seed" not in name.lower() and _look_like_sizes(values))
        return bool(is_size and spread and len(values) > 1 and not is_index)
    plain = [value for value in values if type(value) in (str, tuple, list)]
    if len(plain) < len(values):
        return False
    is_named = _SIZE.search(name) or _KIND_OF_WORK.search(name)
    return bool(is_named and len({*map(_outline, plain)}) > 1) or _commands_differ(plain)


def _look_like_sizes(values: Sequence[Any]) -> bool:
    """As 8, 16, 32 and 100, 1000, 5000 do, whatever they are called."""
    if not all(type(x) is int and x > 1 and not (x % 10 and x & (x - 1)) for x in values):
        return False
    ordered = sorted(set(values))
    return len({later - earlier for earlier, later in zip(ordered, ordered[1:])}) > 1


def _commands_differ(commands: Sequence[Any]) -> bool:
    """In their program, or in an option that changes their cost."""
    parts = ([x] if type(x) is str else x for x in commands)
    texts = [" ".join(str(x) for x in each if type(x) in (str, int, float)) for each in parts]
    options = [dict(_OPTION.findall(text)) for text in texts]
    for name in {name for given in options for name in given}:
        words = [given.get(name, "") for given in options]
        settings = [int(word) if word.isdecimal() else word for word in words]
        if is_uneven(name.lstrip("-"), settings):
            return True
    return len({programs_in(text) for text in texts}) > 1


def programs_in(command: str) -> tuple[str, ...]:
    return tuple(_PROGRAM.findall(command))


def _outline(value: Any) -> Any:
    return value if type(value) is str else tuple(x for x in value if type(x) is int)
