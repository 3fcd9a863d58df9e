"""What happens at each training step: next to nothing, and now and then a pause.

In the hook's folder:
- `PID.marks` appears once a process has loaded a training library, and gets a line at its
  first step.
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

_ATTEND_S = 0.05
_HELD_POLL_S = 0.02


def private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


class Reporter:
    def __init__(self) -> None:
        self.steps, self.ranks = 0, 1
        self.due_at = 0.0
        self.framework: Any = None  # where a trainer says that it is, while it trains
        self.folder = os.environ["ECOSCHED_HOOK"]
        self._hold = self._hold_inode = self._stepped_pid = 0
        self._answered = False

    def announce(self, text: str = "") -> None:
        path = os.path.join(self.folder, f"{os.getpid()}.marks")
        with suppress(OSError), open(path, "a", opener=private) as file:
            file.write(text)

    def step(self, locate: Callable[[], Any] | None = None) -> None:
        self.steps += 1
        if time.monotonic() >= self.due_at:
            self._attend(locate)

    def _attend(self, locate: Callable[[], Any] | None) -> None:
        self.due_at = time.monotonic() + _ATTEND_S
        if self._stepped_pid != os.getpid():
            self._stepped_pid, self.ranks = os.getpid(), _world_size()
            self.announce('has taken "steps"\n')
        if locate:
            with suppress(Exception):
                self.framework = locate()
        with suppress(OSError, ValueError):
            self._obey_hold()

    def _hold_at(self) -> int:
        # A job may close every descriptor it does not know, and reuse the number.
        if not self._hold or os.fstat(self._hold).st_ino != self._hold_inode:
            self._hold = os.open(os.path.join(self.folder, "hold"), os.O_RDONLY)
            self._hold_inode = os.fstat(self._hold).st_ino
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
        return hold_at > 0 and (self.steps >= hold_at or _world_size() == 1)

    def _steps_file(self) -> str:
        return os.path.join(self.folder, f"{os.getpid()}.steps")

    def _answer(self, held: bool) -> None:
        ranks = _world_size()
        ranks_here = int(os.environ.get("LOCAL_WORLD_SIZE", ranks)) if ranks > 1 else 0
        with open(self._steps_file() + ".new", "w", opener=private) as file:
            json.dump({"steps": self.steps, "held": held, "ranks_here": ranks_here}, file)
        os.replace(self._steps_file() + ".new", self._steps_file())


def _world_size() -> int:
    module = sys.modules.get("torch.distributed")
    if module and module.is_available() and module.is_initialized():
        return int(module.get_world_size())
    return 1


reporter = Reporter()
