"""The side thread that looks at the stack, and writes what it sees to `PID.looks`.

It holds no frame between looks, and spends at most a fixed share of the process's time.
"""

from __future__ import annotations

import _thread
import json
import os
import sys
import time
from contextlib import suppress
from typing import Any

from .levels import Level, Look
from .reporter import private, reporter
from .stack import StackReader

_GAP_S, _PILOT_GAP_S = 0.25, 0.05
_SHARE_OF_TIME, _PILOT_SHARE_OF_TIME = 0.002, 0.01
_LONGEST_GAP_S = 30.0
_REPORT_SHARE_OF_AGE, _TURN_SHARE_OF_AGE = 0.01, 0.0005
_MOST_THREADS = 16
# The job may put mocks in their place, and count the calls.
_open, _now, _monotonic = open, time.time, time.monotonic
_cpu_s = getattr(time, "thread_time", time.monotonic)


class Looker:
    def __init__(self, main_thread: int, began_s: float) -> None:
        self._main, self._began_s = main_thread, began_s
        self._is_pilot = "ECOSCHED_PILOT" in os.environ
        self._path = os.path.join(reporter.folder, f"{os.getpid()}.looks")
        self._readers: dict[int, StackReader] = {}
        self._written_s = 0.0
        self._outline: Any = None
        self._costs_s = [0.0, 0.0]

    def look(self) -> float:
        """Returns the time until the next."""
        cpu_s = _cpu_s()
        with suppress(Exception):
            self._report()
        # A look that parses a file says nothing of what the next ones cost.
        self._costs_s = [self._costs_s[1], _cpu_s() - cpu_s]
        if self._is_pilot:
            return min(max(_PILOT_GAP_S, min(self._costs_s) / _PILOT_SHARE_OF_TIME), 1.0)
        age_s = _monotonic() - self._began_s
        usual_s = min(max(age_s * _REPORT_SHARE_OF_AGE, _PILOT_GAP_S), _GAP_S)
        # However dear the looks, the first half of a process's life is seen.
        return max(usual_s, min(min(self._costs_s) / _SHARE_OF_TIME, age_s, _LONGEST_GAP_S))

    def _report(self) -> None:
        frames, at = sys._current_frames(), _now()
        del frames[_thread.get_ident()]
        look = self._read(self._main, frames.pop(self._main))
        levels = look.levels if look else ()
        others = list(frames.items())[:_MOST_THREADS] if look and look.waiting else []
        threads = [seen for thread in others if (seen := self._read(*thread)) and seen.levels]
        del frames, others
        now_s = _monotonic()
        age_s, gap_s = now_s - self._began_s, now_s - self._written_s
        # The end of an epoch is worth a line of its own.
        outline = [(x.key, x.turns) for x in levels if x.noun == "epoch" or x is levels[0]]
        share = _TURN_SHARE_OF_AGE if outline != self._outline else _REPORT_SHARE_OF_AGE
        if self._is_pilot or gap_s >= min(age_s * share, _LONGEST_GAP_S):
            self._written_s, self._outline = now_s, outline
            record: dict[str, Any] = {"time": at, "steps": reporter.steps, "ranks": reporter.ranks}
            record["looks"] = [as_record(each) for each in (look, *threads) if each]
            with _open(self._path, "a", opener=private) as file:
                file.write(json.dumps(record) + "\n")

    def _read(self, thread: int, frame: Any) -> Look | None:
        if thread not in self._readers and len(self._readers) > 4 * _MOST_THREADS:
            self._readers = {self._main: self._readers[self._main]}
        reader = self._readers.setdefault(thread, StackReader())
        return reader.look(frame, reporter.framework, reporter.steps)


def as_record(look: Look) -> dict[str, Any]:
    usual = Level._field_defaults
    levels = [
        {name: value for name, value in level._asdict().items() if value != usual.get(name)}
        for level in look.levels
    ]
    return {**look._asdict(), "levels": levels}
