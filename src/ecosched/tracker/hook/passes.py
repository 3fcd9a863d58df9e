"""Counting what is taken from a DataLoader or a tqdm bar, for the line that loops over it."""

from __future__ import annotations

import functools
import sys
import weakref
from contextlib import suppress
from typing import Any, Iterator

LENGTH = "_ecosched_length"
GENERATOR = 0x20
_MOST_LINES = 1000
_MERE_WRAPPERS = ("<genexpr>", "_counted")


class Pass:
    __slots__ = ("bar", "direct", "length", "serial", "taken")

    def __init__(self, length: int | None) -> None:
        self.length, self.taken, self.serial = length, 0, 0
        self.direct = True  # no generator of the user's stands between it and the loop
        self.bar: Any = None

    @property
    def turns(self) -> int:
        bar = self.bar and self.bar()
        return max(self.taken - 1, 0) if bar is None else int(bar.n)


by_line: dict[tuple[str, int], Pass] = {}


def _begin(length: int | None) -> Pass:
    current, frame = Pass(length), sys._getframe(2)
    while frame.f_back and (
        frame.f_code.co_flags & GENERATOR or frame.f_code.co_name == "__iter__"
    ):
        code = frame.f_code
        current.direct &= "-packages" in code.co_filename or code.co_name in _MERE_WRAPPERS
        frame = frame.f_back
    line = frame.f_code.co_filename, frame.f_lineno
    if len(by_line) < _MOST_LINES or line in by_line:
        current.serial = by_line[line].serial + 1 if line in by_line else 0
        by_line[line] = current
    return current


def _length(loader: Any) -> int | None:
    """The one call of the job's code, made in the job's own thread."""
    if LENGTH not in vars(loader):
        # Some samplers find their length by shuffling, which must not move the job's generators.
        random, numpy = sys.modules["random"], sys.modules.get("numpy.random")
        torch = sys.modules["torch"]
        states = [
            (random.setstate, random.getstate()),
            (torch.set_rng_state, torch.get_rng_state()),
        ]
        states += [(numpy.set_state, numpy.get_state())] if numpy else []
        vars(loader)[LENGTH] = None
        with suppress(Exception):
            vars(loader)[LENGTH] = len(loader)
        for restore, state in states:
            restore(state)
    return vars(loader)[LENGTH]  # type: ignore[no-any-return]


def watch_loaders(module: Any) -> None:
    start, fetch = module.DataLoader.__iter__, module._BaseDataLoaderIter.__next__

    @functools.wraps(start)
    def start_pass(loader: Any) -> Any:
        iterator = start(loader)
        with suppress(Exception):
            iterator._ecosched_pass = _begin(_length(loader))
        return iterator

    @functools.wraps(fetch)
    def fetch_batch(iterator: Any) -> Any:
        batch = fetch(iterator)
        if current := getattr(iterator, "_ecosched_pass", None):
            current.taken += 1
        return batch

    module.DataLoader.__iter__, module._BaseDataLoaderIter.__next__ = start_pass, fetch_batch


def _counted(iterator: Iterator[Any], current: Pass) -> Iterator[Any]:
    for item in iterator:
        current.taken += 1
        yield item


def watch_bars(tqdm: Any) -> None:
    """A bar that is shown counts for itself, in `n`. One that is disabled does not."""
    iterate, update = tqdm.__iter__, tqdm.update

    @functools.wraps(iterate)
    def iterate_and_count(self: Any) -> Any:
        with suppress(Exception):
            current = _begin(self.total)
            if self.disable:
                return _counted(iterate(self), current)
            current.bar = weakref.ref(self)
        return iterate(self)

    @functools.wraps(update)
    def update_and_count(self: Any, n: Any = 1) -> Any:
        if getattr(self, "disable", False) and type(n) in (int, float):
            self._ecosched_n = getattr(self, "_ecosched_n", 0) + n
        return update(self, n)

    tqdm.__iter__, tqdm.update = iterate_and_count, update_and_count
