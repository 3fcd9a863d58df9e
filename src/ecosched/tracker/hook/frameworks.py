"""Attaching to each training library. `sitecustomize` calls these as their modules load."""

from __future__ import annotations

import functools
import math
import sys
from contextlib import suppress
from typing import Any, Callable

from . import bars, loops
from .positions import Batches, Position, of_plain_loop, repeated
from .reporter import Reporter
from .values import length_of

_OTHER_OPTIMIZER_STEPS = 50  # in a row, before the first optimizer is taken to have retired
_ATTACHED = "_ecosched_attached"

reporter = Reporter()


class _Pass:
    """One pass over a DataLoader."""

    __slots__ = ("length", "taken")

    def __init__(self, length: int | None) -> None:
        self.length, self.taken = length, 0


class _Training:
    """What the libraries have shown so far."""

    def __init__(self) -> None:
        self.in_framework = False  # which then reports for itself, and knows better
        self.optimizer = 0
        self.other_steps = 0
        self.fetched: _Pass | None = None
        self.trained: _Pass | None = None
        self.passes = 0


_now = _Training()


def _after(owner: Any, name: str, observe: Callable[..., None]) -> None:
    """Call `observe` with a function's arguments, each time that it has returned."""
    original = getattr(owner, name)
    if hasattr(original, _ATTACHED):
        return

    @functools.wraps(original)
    def observed(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        try:
            observe(*args, **kwargs)
        except Exception:  # `suppress` would double the cost of a step
            return result
        return result

    setattr(observed, _ATTACHED, True)
    setattr(owner, name, observed)


def _locate_plain_loop() -> Position:
    fed = _now.trained
    batches = Batches(_now.passes, fed.taken, fed.length) if fed else None
    return of_plain_loop(loops.enclosing(sys._getframe()), batches, reporter.steps)


def pytorch(torch: Any) -> None:
    homes: Any = (getattr(torch, "compiler", None), torch._utils)  # it moved in 2.3; 2.0 has none
    is_compiling = next((h.is_compiling for h in homes if hasattr(h, "is_compiling")), bool)
    _watch_optimizers(sys.modules["torch.optim.optimizer"], is_compiling)
    _watch_loaders(sys.modules["torch.utils.data.dataloader"])


def _watch_optimizers(module: Any, is_compiling: Callable[[], bool]) -> None:
    def after_step(optimizer: Any, args: Any, kwargs: Any) -> None:
        if is_compiling() or _now.in_framework:
            return
        # A GAN steps two optimizers a batch; only one of them counts.
        if id(optimizer) != _now.optimizer:
            _now.other_steps += 1
            if _now.optimizer and _now.other_steps < _OTHER_OPTIMIZER_STEPS:
                return
            _now.optimizer = id(optimizer)
        _now.other_steps = 0
        if _now.fetched is not _now.trained:
            _now.trained = _now.fetched
            _now.passes += 1
            reporter.new_epoch()
        reporter.step(_locate_plain_loop)

    module.register_optimizer_step_post_hook(after_step)
    reporter.announce()


def _watch_loaders(module: Any) -> None:
    start, fetch = module.DataLoader.__iter__, module._BaseDataLoaderIter.__next__

    @functools.wraps(start)
    def start_pass(loader: Any) -> Any:
        iterator = start(loader)
        with suppress(Exception):
            iterator._ecosched_pass = _Pass(length_of(loader))
        return iterator

    @functools.wraps(fetch)
    def fetch_batch(iterator: Any) -> Any:
        batch = fetch(iterator)
        current = _now.fetched = getattr(iterator, "_ecosched_pass", None)
        if current:
            current.taken += 1
        return batch

    module.DataLoader.__iter__, module._BaseDataLoaderIter.__next__ = start_pass, fetch_batch


def _begin(*_: Any, **__: Any) -> None:
    _now.in_framework = True


def _end(*_: Any, **__: Any) -> None:
    _now.in_framework = False


def _finite(value: Any) -> float | None:
    return float(value) if value and 0 < value < math.inf else None


def _in_epochs(
    source: str, packages: tuple[str, ...], epoch: int, batch: int, epochs: Any, batches: Any
) -> Position:
    per_epoch = _finite(batches)
    done = epoch + (min(batch / per_epoch, 1.0) if per_epoch else 0.0)
    position = Position(source, "epoch", done, _finite(epochs), source, per_epoch)
    return repeated(position, loops.enclosing(sys._getframe(), packages))


def lightning(module: Any) -> None:
    packages = ("lightning", "pytorch_lightning")

    def locate(trainer: Any, batch: int) -> Position:
        epochs, batches = _finite(trainer.max_epochs), _finite(trainer.num_training_batches)
        if steps := _finite(trainer.max_steps):
            if not batches:
                return Position("steps", "step", trainer.global_step, steps, "Lightning")
            per_epoch = math.ceil(batches / trainer.accumulate_grad_batches)
            epochs = min(epochs or math.inf, steps / per_epoch)
        return _in_epochs("Lightning", packages, trainer.current_epoch, batch, epochs, batches)

    def on_hook(trainer: Any, name: str, *args: Any, **_: Any) -> None:
        if name == "on_train_batch_end":
            reporter.step(lambda: locate(trainer, args[2] + 1))
        elif name == "on_train_epoch_start":
            _begin()
            reporter.new_epoch()
        elif name in ("on_train_end", "on_exception"):
            _end()

    _after(module, "_call_callback_hooks", on_hook)


def trainer(module: Any) -> None:
    source, packages = "the Hugging Face Trainer", ("transformers",)

    def locate(state: Any) -> Position:
        position = Position(source, "step", state.global_step, state.max_steps, source)
        if state.epoch and 1 < state.num_train_epochs <= state.max_steps:
            per_epoch = max(round(state.global_step / state.epoch), 1)
            done, total = state.global_step / per_epoch, state.max_steps / per_epoch
            position = Position(source, "epoch", done, total, source, per_epoch)
        return repeated(position, loops.enclosing(sys._getframe(), packages))

    def on_step(handler: Any, arguments: Any, state: Any, *_: Any, **__: Any) -> None:
        reporter.step(lambda: locate(state))

    handler = module.CallbackHandler
    _after(handler, "on_train_begin", _begin)
    _after(handler, "on_epoch_begin", lambda *_, **__: reporter.new_epoch())
    _after(handler, "on_step_end", on_step)
    _after(handler, "on_train_end", _end)


def keras(module: Any) -> None:
    present = [0]

    def on_epoch(callbacks: Any, epoch: int, *_: Any, **__: Any) -> None:
        present[0] = epoch
        _begin()
        reporter.new_epoch()

    def locate(settings: Any, batch: int) -> Position:
        totals = settings["epochs"], settings["steps"]
        return _in_epochs("Keras", ("keras", "tf_keras"), present[0], batch, *totals)

    def on_batch(callbacks: Any, batch: int, *_: Any, **__: Any) -> None:
        reporter.step(lambda: locate(callbacks.params, batch + 1))

    _after(module.CallbackList, "on_epoch_begin", on_epoch)
    _after(module.CallbackList, "on_train_batch_end", on_batch)
    _after(module.CallbackList, "on_train_end", _end)
    reporter.announce()


def tqdm(module: Any) -> None:
    bars.attach(module.tqdm, reporter)
