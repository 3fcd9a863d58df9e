"""From option text to checked values. An option beats the environment, which beats the config."""

from dataclasses import dataclass

from ecosched import quantities, times
from ecosched.cli.grid_options import GridOptions
from ecosched.config import PARSERS, Config, parse_number
from ecosched.errors import InputError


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
    return None if text is None else quantities.parse_grams(text, "--max-co2")


def kwh(text: str | None) -> float | None:
    return None if text is None else quantities.parse_kwh(text, "--max-energy")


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
    snapshot: bool = False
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
