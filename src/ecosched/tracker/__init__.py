"""What a run uses, as joules over time. Nothing here knows of carbon or of the queue."""

from importlib import import_module

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ecosched.tracker.meters.hardware import find_cpu
    from ecosched.tracker.progress.estimate import estimate_run

__all__ = ["estimate_run", "find_cpu"]


def __getattr__(name: str) -> object:
    if home := {"estimate_run": "progress.estimate", "find_cpu": "meters.hardware"}.get(name):
        return getattr(import_module(f"{__name__}.{home}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
