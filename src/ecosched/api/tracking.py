"""`ecosched.track()`: measuring a block of the user's own program.

A separate process does the metering and storing, so the program imports nothing heavy, is not
charged for the work, and leaves a record even if it is killed.
"""

import atexit
import functools
import inspect
import itertools
import json
import os
import subprocess
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import TracebackType
from typing import Any, Self, TypeVar, overload

from ecosched.api.figures import Actual, Figures, Predicted
from ecosched.errors import EcoschedError, InputError, OverBudget, check_system
from ecosched.formats.units import counted
from ecosched.system import workers
from ecosched.tracker.hook import mlflow_runs

_Function = TypeVar("_Function", bound=Callable[..., Any])
_NOTHING = Figures(0.0, 0.0, 0.0)
# No child of the program, which may wait until it has none left, and is charged for those it has.
_AS_ORPHAN = 'exec 3<&0; "$@" <&3 3<&- &'


class Link:
    """The line to the meter's process: one JSON line out, one back."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._asked = 0
        self._process = subprocess.Popen(
            ["/bin/sh", "-c", _AS_ORPHAN, "sh", *workers.command("api.meter"), str(os.getpid())],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=workers.own_environment(),
            start_new_session=True,  # Ctrl-C is the program's to handle
        )
        self._process.wait()

    def ask(self, verb: str, **arguments: Any) -> dict[str, Any]:
        requests, replies = self._process.stdin, self._process.stdout
        assert requests
        assert replies
        with self._lock:
            self._asked += 1
            reply: dict[str, Any] = {}
            try:
                request = {"number": self._asked, "verb": verb, "arguments": arguments}
                os.write(requests.fileno(), json.dumps(request).encode() + b"\n")
                while reply.get("number") != self._asked:  # Ctrl-C may have left one unread
                    reply = json.loads(replies.readline())
            except (OSError, ValueError):
                raise EcoschedError("The process that meters this block has ended.") from None
        if error := reply.get("error"):
            raise (InputError if reply["is_input"] else EcoschedError)(*error)
        return reply

    def close(self) -> None:
        with suppress(OSError):  # an empty line, since a fork may keep the pipe open
            self._process.communicate(b"\n")


class TrackedRun:
    """Made by `track`. After the block it keeps its figures, until it is entered again."""

    def __init__(self, settings: dict[str, Any], quiet: bool) -> None:
        self._settings, self._quiet = settings, quiet
        self._link: Link | None = None
        self._pid: int | None = None
        self._mlflow: mlflow_runs.Block | None = None
        self._reset()

    def _reset(self) -> None:
        self.id: int | None = None  # for `ecosched report`; None where nothing is stored
        self.predicted: Predicted | None = None
        self.per_epoch: list[Figures] = []
        self._actual: Actual | None = None
        self._epoch_began = _NOTHING

    @property
    def actual(self) -> Actual | None:
        """So far, while the block runs."""
        self._ask("read")
        return self._actual

    def start(self) -> Self:
        """For notebooks, where a `with` block cannot span cells."""
        if self._pid:
            raise InputError("This run is already being tracked.", "Call stop() first.")
        self._reset()
        link = Link()
        try:
            reply = link.ask("start", command=sys.argv[:200], **self._settings)
        except BaseException:
            link.close()
            raise
        self._link, self._pid, self.id = link, os.getpid(), reply["id"]
        self._mlflow = mlflow_runs.Block(reply["mlflow"]) if reply["mlflow"] else None
        atexit.register(self._stop_at_exit)
        for warning in reply["warnings"]:
            warnings.warn(warning, stacklevel=2)
        return self

    def stop(self, error: BaseException | None = None) -> None:
        """`error` is what ended the block, if something did."""
        if self._pid != os.getpid():  # stopped already, or a forked copy
            return
        atexit.unregister(self._stop_at_exit)
        if self._mlflow:
            self._mlflow.close()
        if isinstance(error, SystemExit) and not error.code:
            error = None
        ending = "cancelled" if isinstance(error, KeyboardInterrupt) else "exited"
        reply = self._ask(
            "stop",
            ending="over_budget" if isinstance(error, OverBudget) else ending,
            failure=type(error).__name__ if error else None,
        )
        if self._link:
            self._link.close()
        self._link = self._pid = None
        if reply and self._actual:
            methods = ", ".join(f"{n.upper()} {how}" for n, how in self._actual.methods.items())
            where = f" `ecosched report {self.id}` has more." if self.id else ""
            self._say(f"used {self._actual} ({methods}).{where}")

    def _stop_at_exit(self) -> None:
        interactive = hasattr(sys, "ps1") or "IPython" in sys.modules
        self.stop(None if interactive else getattr(sys, "last_value", None))

    def epochs(self) -> Iterator[int]:
        """0, 1, ... up to `epochs`, each one measured. Without `epochs` it has no end."""
        total = self._settings["epochs"]
        for epoch in range(total) if total else itertools.count():
            self.epoch_start()
            yield epoch
            self.epoch_end()

    def epoch_start(self) -> None:
        self._check_started()
        self._epoch_began = self.actual or _NOTHING

    def epoch_end(self) -> Figures | None:
        """The figures of the epoch. Raises OverBudget where a budget says so."""
        self._check_started()
        reply = self._ask("end_epoch")
        if not (reply and self._actual):
            return None
        self.per_epoch.append(self._actual.since(self._epoch_began))
        self._epoch_began = self._actual
        if predicted := reply["predicted"]:
            predicted.append(reply["co2_range_g"])
            predicted[3:] = (ends and tuple(ends) for ends in predicted[3:])  # JSON made lists
            self.predicted = Predicted(*predicted)
            if reply["settled"]:
                total = counted(self._settings["epochs"], "epoch")
                self._say(f"predicted {self.predicted} for {total}.")
        if reply["over_budget"]:
            raise OverBudget(reply["over_budget"], "Raise the budget, or shorten the training.")
        return self.per_epoch[-1]

    def _check_started(self) -> None:
        if not self._pid:
            raise InputError("This run has not started.", "Use `with`, or call start().")

    def _ask(self, verb: str, **arguments: Any) -> dict[str, Any] | None:
        if not self._link or self._pid != os.getpid():
            return None
        try:
            reply = self._link.ask(verb, **arguments)
        except EcoschedError as error:  # the training matters more than its record
            self._link.close()
            self._link = self._actual = None
            self._say(f"tracking has stopped. {error.cause}", always=True)
            return None
        self._actual = Actual(*reply["actual"])
        return reply

    def _say(self, text: str, always: bool = False) -> None:
        if always or not self._quiet:
            print(f"ecosched: {text}", file=sys.stderr)

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.stop(error)

    def __call__(self, function: _Function) -> _Function:
        """As a decorator: each call is one run, and calls made within it are part of it."""
        if inspect.isgeneratorfunction(function) or inspect.iscoroutinefunction(function):
            raise InputError(
                f"{function.__name__} returns before it does its work, which would go unmeasured.",
                "Use `with ecosched.track():` inside it.",
            )
        self._settings["name"] = self._settings["name"] or getattr(function, "__name__", None)

        @functools.wraps(function)
        def tracked(*args: Any, **kwargs: Any) -> Any:
            if self._pid:
                return function(*args, **kwargs)
            with self:
                return function(*args, **kwargs)

        return tracked  # type: ignore[return-value]


@overload
def track(name: _Function, /) -> _Function: ...
@overload
def track(
    name: str | None = None,
    epochs: int | None = None,
    *,
    region: str | None = None,
    intensity: str | float | os.PathLike[str] | None = None,
    pue: float | None = None,
    max_co2: str | None = None,
    max_energy: str | None = None,
    quiet: bool = False,
) -> TrackedRun: ...
def track(
    name: Any = None,
    epochs: int | None = None,
    *,
    region: str | None = None,
    intensity: str | float | os.PathLike[str] | None = None,
    pue: float | None = None,
    max_co2: str | None = None,
    max_energy: str | None = None,
    quiet: bool = False,
) -> Any:
    """Measure this process and its children, as a context manager or a decorator.

    With `epochs`, the whole run is predicted from the first ones. The other arguments are the
    command line's options of the same names.
    """
    check_system()
    if callable(name):
        return track()(name)
    if epochs is not None and not (hasattr(epochs, "__index__") and epochs >= 1):
        raise InputError(f"epochs={epochs!r} cannot be used.", "Give a whole number, 1 or more.")
    texts = {"name": name, "region": region, "intensity": intensity, "pue": pue}
    texts |= {"max_co2": max_co2, "max_energy": max_energy}
    settings = {key: None if value is None else str(value) for key, value in texts.items()}
    return TrackedRun({**settings, "epochs": epochs and int(epochs)}, quiet)
