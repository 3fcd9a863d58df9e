"""A supervisor of version 0.1 imports this late."""

from ecosched.tracker import pilot_watch  # noqa: F401  (it makes the next import possible)
from ecosched.tracker.progress.pilot import ENVIRONMENT

__all__ = ["ENVIRONMENT"]
