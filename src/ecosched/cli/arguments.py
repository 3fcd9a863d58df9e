"""From option text to checked values. An option beats the environment, which beats the config."""

from dataclasses import dataclass

from ecosched import times
from ecosched.cli.grid_options import GridOptions
from ecosched.config import PARSERS, Config, parse_number


def when(text: str | None, option: str, now: float) -> float | None:
    return None if text is None else times.parse_when(text, option, now, times.local_zone())


def span_s(text: str | None, option: str) -> float | None:
    return None if text is None else times.parse_duration(text, option)


def setting(text: str | None, key: str, config: Config) -> float:
    option = "--" + key.replace("_", "-")
    return float(getattr(config, key) if text is None else PARSERS[key](text, option))


def watts(text: str | None) -> float | None:
    return None if text is None else parse_number(text.rstrip("wW "), "--power", 0.001, 1e10)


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
    snapshot: bool = False
    wait: bool = False
    detach: bool = False
