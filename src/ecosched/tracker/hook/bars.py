"""Disabled tqdm bars, reported as the lines that they would have printed."""

from __future__ import annotations

import functools
import os
import time
import weakref
from contextlib import suppress
from typing import Any, Iterator

from .reporter import Reporter

_CURSOR_UP = "\x1b[A"  # ends a bar that is drawn beneath another


class _Bar:
    def __init__(self, label: str, unit: str, total: float, done: float) -> None:
        self.label, self.unit, self.total, self.done = label, unit, total, done

    def line(self) -> str:
        return f"{self.label}: 0%| | {self.done:.0f}/{self.total:.0f} [{self.unit}/s]"


class _OpenBars:
    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter
        self._bars: list[weakref.ref[_Bar]] = []
        self._due_at = 0.0

    def add(self, bar: _Bar) -> None:
        self._bars = [ref for ref in self._bars if (b := ref()) and b.done < b.total][:2]
        self._bars.append(weakref.ref(bar))
        self.advance(bar, 0)

    def advance(self, bar: _Bar, amount: float) -> None:
        bar.done += amount
        now = time.monotonic()
        if now < self._due_at:
            return
        self._due_at = now + self._reporter.gap_s(now)
        with suppress(Exception):
            shown = [b for ref in self._bars if (b := ref()) and (b.done < b.total or b is bar)]
            lines = [b.line() + _CURSOR_UP * depth for depth, b in enumerate(shown[:2])]
            self._reporter.write({"time": time.time(), "text": "\n".join(lines) + "\n"})


def attach(tqdm: Any, reporter: Reporter) -> None:
    if os.environ.get("LOCAL_RANK", "0") != "0":
        return
    create, iterate, update = tqdm.__init__, tqdm.__iter__, tqdm.update
    bars = _OpenBars(reporter)

    @functools.wraps(create)
    def create_and_note(self: Any, *args: Any, **kwargs: Any) -> None:
        create(self, *args, **kwargs)
        with suppress(Exception):
            if self.disable and self.total:
                label = str((args[1] if args[1:] else kwargs.get("desc")) or "")
                self._ecosched_bar = _Bar(label, kwargs.get("unit", "it"), self.total, self.n)
                bars.add(self._ecosched_bar)

    def counted(iterator: Iterator[Any], bar: _Bar) -> Iterator[Any]:
        for item in iterator:
            yield item
            bars.advance(bar, 1)

    @functools.wraps(iterate)
    def iterate_and_count(self: Any) -> Any:
        bar = vars(self).get("_ecosched_bar")
        return counted(iterate(self), bar) if bar else iterate(self)

    @functools.wraps(update)
    def update_and_count(self: Any, n: Any = 1) -> Any:
        bar = vars(self).get("_ecosched_bar")
        if bar and isinstance(n, (int, float)):
            bars.advance(bar, n)
        return update(self, n)

    tqdm.__init__, tqdm.__iter__, tqdm.update = create_and_note, iterate_and_count, update_and_count
