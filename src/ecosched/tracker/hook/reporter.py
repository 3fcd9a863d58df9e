"""What happens at each step: next to nothing, and now and then a report or a pause.

In the hook's folder:
- `PID.marks` appears once a process has loaded a training library, and gets a JSON line now
  and then.
- `hold` is the supervisor's: zero, or the step count at which ranks are to stop; a lone process
  stops at once. While it is not zero, each process keeps its own count in `PID.steps`.
"""

from __future__ import annotations

import json
import os
import sys
import time
from contextlib import suppress
from typing import Any, Callable

from .positions import Position

_LOOK_S = 0.05
_SHARE_OF_AGE = 0.01  # the gap between reports grows with the run
_LONGEST_GAP_S = 30.0
_TIMES_ITS_COST = 200
_HELD_POLL_S = 0.02


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


class Reporter:
    def __init__(self) -> None:
        self.steps = 0
        self.due_at = 0.0
        self._folder = os.environ["ECOSCHED_HOOK"]
        self._shortest_gap_s = _LOOK_S if "ECOSCHED_PILOT" in os.environ else 1.0
        self._hold = os.open(os.path.join(self._folder, "hold"), os.O_RDONLY)
        self._hold_inode = os.fstat(self._hold).st_ino
        self._first_at = self._reported_at = self._report_at = 0.0
        self._cost_s = 0.0
        self._pid = 0
        self._answered = False

    def announce(self) -> None:
        self._pid = os.getpid()
        self.write(None)

    def write(self, record: dict[str, Any] | None) -> None:
        path = os.path.join(self._folder, f"{os.getpid()}.marks")
        with suppress(OSError), open(path, "a", opener=_private) as file:
            file.write(json.dumps(record) + "\n" if record else "")

    def new_epoch(self) -> None:
        self._report_at = min(self._report_at, self._reported_at + self._shortest_gap_s)
        self.due_at = min(self.due_at, self._report_at)

    def gap_s(self, now: float) -> float:
        self._first_at = self._first_at or now
        by_age_s = min((now - self._first_at) * _SHARE_OF_AGE, _LONGEST_GAP_S)
        return max(self._shortest_gap_s, by_age_s, min(self._cost_s * _TIMES_ITS_COST, 1.0))

    def step(self, locate: Callable[[], Position | None]) -> None:
        self.steps += 1
        if time.monotonic() >= self.due_at:
            self._attend(locate)

    def _attend(self, locate: Callable[[], Position | None]) -> None:
        now = time.monotonic()
        self.due_at = now + _LOOK_S
        if self._pid != os.getpid():  # forked
            self.announce()
        if now >= self._report_at:
            with suppress(Exception):
                self._report(locate)
            # The first report parses source files, which says nothing of what later ones cost.
            self._cost_s = time.monotonic() - now if self._reported_at else 0.0
            self._reported_at, self._report_at = now, now + self.gap_s(now)
        with suppress(OSError, ValueError):
            self._obey_hold()

    def _report(self, locate: Callable[[], Position | None]) -> None:
        rank, ranks = distributed()
        if os.environ.get("LOCAL_RANK", str(rank)) == "0" and (position := locate()):
            self.write(
                {"time": time.time(), "steps": self.steps, "ranks": ranks, **position._asdict()}
            )

    def _hold_at(self) -> int:
        # A job may close every descriptor it does not know, and reuse the number.
        if os.fstat(self._hold).st_ino != self._hold_inode:
            self._hold = os.open(os.path.join(self._folder, "hold"), os.O_RDONLY)
        return int(os.pread(self._hold, 20, 0))

    def _obey_hold(self) -> None:
        if not self._hold_at():
            if self._answered:
                self._answered = False
                os.unlink(self._steps_file())
            return
        self.due_at, self._answered = 0.0, True
        if self._must_hold():
            self._answer(held=True)
            while self._must_hold():
                time.sleep(_HELD_POLL_S)
        self._answer(held=False)

    def _must_hold(self) -> bool:
        hold_at = self._hold_at()
        return hold_at > 0 and (self.steps >= hold_at or distributed()[1] == 1)

    def _steps_file(self) -> str:
        return os.path.join(self._folder, f"{os.getpid()}.steps")

    def _answer(self, held: bool) -> None:
        ranks = distributed()[1]
        ranks_here = int(os.environ.get("LOCAL_WORLD_SIZE", ranks)) if ranks > 1 else 0
        with open(self._steps_file() + ".new", "w", opener=_private) as file:
            json.dump({"steps": self.steps, "held": held, "ranks_here": ranks_here}, file)
        os.replace(self._steps_file() + ".new", self._steps_file())


def distributed() -> tuple[int, int]:
    """This process's rank, and how many there are."""
    module = sys.modules.get("torch.distributed")
    if module and module.is_available() and module.is_initialized():
        return module.get_rank(), module.get_world_size()
    return 0, 1
