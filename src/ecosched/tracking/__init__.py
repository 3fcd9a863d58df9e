"""Where version 0.1 kept `track`."""

from ecosched.api.tracking import TrackedRun, track

__all__ = ["TrackedRun", "track"]
