"""A carbon-aware job scheduler."""

TYPE_CHECKING = False  # importing `typing` would slow every command
if TYPE_CHECKING:
    from ecosched import tracker
    from ecosched.api.tracking import track
    from ecosched.errors import OverBudget

__version__ = "0.1.0"
__all__ = ["OverBudget", "track", "tracker"]


def __getattr__(name: str) -> object:
    from importlib import import_module

    if name == "tracker":
        return import_module("ecosched.tracker")
    if home := {"track": "ecosched.api.tracking", "OverBudget": "ecosched.errors"}.get(name):
        return getattr(import_module(home), name)
    raise AttributeError(f"module 'ecosched' has no attribute {name!r}")
