"""From option text to checked values. An option beats the environment, which beats the config."""

import os
import re
import signal
from dataclasses import dataclass

from ecosched.cli.grid_options import GridOptions
from ecosched.config import PARSERS, Config
from ecosched.errors import InputError
from ecosched.formats import numbers, times
from ecosched.formats.numbers import parse_number
from ecosched.scheduler.jobs.records import Checkpoint

_SIZE = re.compile(r"(\d+\.?\d*|\.\d+) ?([kmgt])(i?)b?")
_VARIABLE = re.compile(r"([A-Za-z_]\w*)(=.*)?", re.ASCII | re.DOTALL)
_CHECKPOINT_SIGNALS = ("USR1", "USR2", "TERM", "INT", "HUP", "QUIT")
_CHECKPOINT_GRACE_S = 300.0


def when(text: str | None, option: str, now: float) -> float | None:
    return None if text is None else times.parse_when(text, option, now, times.local_zone())


def span_s(text: str | None, option: str) -> float | None:
    return None if text is None else times.parse_duration(text, option)


def setting(text: str | None, key: str, config: Config) -> float:
    option = "--" + key.replace("_", "-")
    return float(getattr(config, key) if text is None else PARSERS[key](text, option))


def watts(text: str | None) -> float | None:
    return None if text is None else parse_number(text.rstrip("wW "), "--power", 0.001, 1e10)


def grams(text: str | None) -> float | None:
    return None if text is None else numbers.parse_grams(text, "--max-co2")


def kwh(text: str | None) -> float | None:
    return None if text is None else numbers.parse_kwh(text, "--max-energy")


def gigabytes(text: str | None) -> float | None:
    if text is None:
        return None
    size = _SIZE.fullmatch(text.strip().lower())
    if not size or not float(size[1]):
        raise InputError(
            f"--memory: {text!r} cannot be used.",
            "Give a number above 0 with a unit, such as 512MB, 16GB or 16GiB.",
        )
    unit_bytes: int = (1024 if size[3] else 1000) ** ("kmgt".index(size[2]) + 1)
    return float(size[1]) * unit_bytes / 1e9


def variables(texts: tuple[str, ...]) -> dict[str, str]:
    values = {}
    for text in texts:
        if not (match := _VARIABLE.fullmatch(text)):
            raise InputError("--env: that is not a variable's name.", "Give NAME or NAME=VALUE.")
        if not match[2] and match[1] not in os.environ:
            raise InputError(f"--env: {match[1]} is not set.", "Export it, or give NAME=VALUE.")
        values[match[1]] = match[2][1:] if match[2] else os.environ[match[1]]
    return values


@dataclass(frozen=True)
class JobOptions:
    """As typed, for `submit`, `estimate` and `run`."""

    command: tuple[str, ...]
    as_json: bool
    grid: GridOptions
    name: str | None
    cpus: int | None
    gpus: int | None
    pue: str | None
    project: str | None = None
    deadline: str | None = None
    not_before: str | None = None
    now: bool = False
    min_saving: str | None = None
    epochs: int | None = None
    steps: int | None = None
    duration: str | None = None
    power: str | None = None
    pilot_time: str | None = None
    pilot: bool = False
    progress: str | None = None
    no_hook: bool = False
    max_co2: str | None = None
    max_energy: str | None = None
    flops: str | None = None
    tflops: str | None = None
    memory: str | None = None
    after: tuple[int, ...] = ()
    pausable: bool = False
    checkpoint_signal: str | None = None
    checkpoint_grace: str | None = None
    restart_cost: str | None = None
    cron: str | None = None
    snapshot: bool = False
    site: tuple[str, ...] = ()
    env: tuple[str, ...] = ()
    nodes: int | None = None
    slurm_options: tuple[str, ...] = ()
    pilot_each: bool = False
    wait: bool = False
    detach: bool = False


def flops(options: JobOptions) -> tuple[float, float] | None:
    """The work and each device's speed, for an estimate with nothing to run."""
    if options.flops is None and options.tflops is None:
        return None
    if not (options.flops and options.tflops and options.power):
        raise InputError(
            "--flops, --tflops and --power go together.",
            "Give all three: the operations in all, and each device's TFLOPS and watts.",
        )
    if options.command or options.duration:
        raise InputError(
            "--flops gives the duration, so it cannot go with a script or --duration.",
            "Leave one of them out.",
        )
    return (
        parse_number(options.flops, "--flops", 1, 1e40),
        parse_number(options.tflops, "--tflops", 1e-9, 1e12),
    )


def checkpoint(options: JobOptions) -> Checkpoint | None:
    text = options.checkpoint_signal
    grace_s = span_s(options.checkpoint_grace, "--checkpoint-grace")
    restart_s = span_s(options.restart_cost, "--restart-cost")
    if text is None:
        if grace_s or restart_s:
            raise InputError(
                "--checkpoint-grace and --restart-cost need --checkpoint-signal.",
                "Name the signal on which the job saves and exits, such as USR1.",
            )
        return None
    for name in _CHECKPOINT_SIGNALS:
        number = signal.Signals[f"SIG{name}"].value
        if text.strip().upper().removeprefix("SIG") in (name, str(number)):
            return Checkpoint(number, grace_s or _CHECKPOINT_GRACE_S, restart_s)
    raise InputError(
        f"--checkpoint-signal: {text!r} cannot be used.",
        f"Give one of {', '.join(_CHECKPOINT_SIGNALS)}.",
    )
