"""What a run uses, as joules over time. Nothing here knows of carbon or of the queue."""

from ecosched.tracker.estimate import estimate_run
from ecosched.tracker.hardware import find_cpu

__all__ = ["estimate_run", "find_cpu"]
