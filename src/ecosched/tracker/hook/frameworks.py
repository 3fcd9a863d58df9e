"""Attaching to each training library. `sitecustomize` calls these as their modules load."""

from __future__ import annotations

import functools
import math
import os
import sys
from typing import Any, Callable

from . import passes
from .levels import Framework, Level, stops_early
from .reporter import reporter

_OTHER_OPTIMIZER_STEPS = 50  # in a row, before the first optimizer is taken to have retired
_ATTACHED = "_ecosched_attached"


class _Training:
    """What the libraries have shown so far."""

    def __init__(self) -> None:
        self.in_framework = False  # which then counts the steps
        self.first_epoch: float | None = None
        self.optimizer = 0
        self.other_steps = 0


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


def pytorch(torch: Any) -> None:
    homes: Any = (getattr(torch, "compiler", None), torch._utils)  # it moved in 2.3; 2.0 has none
    is_compiling = next((h.is_compiling for h in homes if hasattr(h, "is_compiling")), bool)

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
        reporter.step()

    sys.modules["torch.optim.optimizer"].register_optimizer_step_post_hook(after_step)
    passes.watch_loaders(sys.modules["torch.utils.data.dataloader"])
    reporter.announce()


def _begin_epoch(*_: Any, **__: Any) -> None:
    _now.in_framework, reporter.due_at = True, 0.0


def _end(*_: Any, **__: Any) -> None:
    _now.in_framework, _now.first_epoch, reporter.framework = False, None, None


def _finite(value: Any) -> float | None:
    return float(value) if value and 0 < value < math.inf else None


def _in_epochs(epoch: int, batch: int, epochs: Any, batches: Any, capped: bool) -> list[Level]:
    if _now.first_epoch is None:
        _now.first_epoch = epoch
    return [
        Level("epochs", "", "epoch", epoch, _finite(epochs), _now.first_epoch, capped),
        Level("steps", "", "step", batch, _finite(batches)),
    ]


def lightning(module: Any) -> None:
    def locate(trainer: Any, batch: int) -> Framework:
        epochs, batches = _finite(trainer.max_epochs), _finite(trainer.num_training_batches)
        steps = _finite(trainer.max_steps)
        timed = any(type(each).__name__ == "Timer" for each in trainer.callbacks)
        capped = timed or stops_early(trainer.callbacks)
        if steps and batches:
            per_epoch = math.ceil(batches / trainer.accumulate_grad_batches)
            epochs = min(epochs or math.inf, steps / per_epoch)
        levels = _in_epochs(trainer.current_epoch, batch, epochs, batches, capped)
        if steps and not batches:
            levels = [Level("steps", "", "step", trainer.global_step, steps, capped=capped)]
        return Framework("Lightning", ("lightning", "pytorch_lightning"), levels)

    def on_hook(trainer: Any, name: str, *args: Any, **_: Any) -> None:
        if name == "on_train_batch_end":
            reporter.step(lambda: locate(trainer, args[2] + 1))
        elif name == "on_train_epoch_start":
            _begin_epoch()
        elif name in ("on_train_end", "on_exception"):
            _end()

    _after(module, "_call_callback_hooks", on_hook)


def trainer(module: Any) -> None:
    def locate(state: Any, capped: bool) -> Framework:
        done, total = state.global_step, state.max_steps
        levels = [Level("steps", "", "step", done, total, capped=capped)]
        if state.epoch and 1 < state.num_train_epochs <= total:
            per_epoch = max(round(done / state.epoch), 1)
            epoch, batch = divmod(done - 1, per_epoch)
            levels = _in_epochs(epoch, batch + 1, total / per_epoch, per_epoch, capped)
        return Framework("the Hugging Face Trainer", ("transformers",), levels)

    def on_step(handler: Any, arguments: Any, state: Any, *_: Any, **__: Any) -> None:
        reporter.step(lambda: locate(state, stops_early(handler.callbacks)))

    handler = module.CallbackHandler
    _after(handler, "on_epoch_begin", _begin_epoch)
    _after(handler, "on_step_end", on_step)
    _after(handler, "on_train_end", _end)


def mlflow(module: Any) -> None:
    from . import mlflow_pilot, mlflow_runs

    (mlflow_pilot.divert if "ECOSCHED_PILOT" in os.environ else mlflow_runs.attach)(reporter.folder)


def keras(module: Any) -> None:
    present = [0]

    def on_epoch(callbacks: Any, epoch: int, *_: Any, **__: Any) -> None:
        present[0] = epoch
        _begin_epoch()

    def locate(callbacks: Any, batch: int) -> Framework:
        totals = callbacks.params["epochs"], callbacks.params["steps"]
        levels = _in_epochs(present[0], batch, *totals, stops_early(callbacks.callbacks))
        return Framework("Keras", ("keras", "tf_keras"), levels)

    def on_batch(callbacks: Any, batch: int, *_: Any, **__: Any) -> None:
        reporter.step(lambda: locate(callbacks, batch + 1))

    _after(module.CallbackList, "on_epoch_begin", on_epoch)
    _after(module.CallbackList, "on_train_batch_end", on_batch)
    _after(module.CallbackList, "on_train_end", _end)
    reporter.announce()


def tqdm(module: Any) -> None:
    passes.watch_bars(module.tqdm)
