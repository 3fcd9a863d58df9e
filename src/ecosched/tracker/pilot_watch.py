"""A supervisor of version 0.1 imports this late, with its own modules loaded."""

import sys

if not hasattr(sys.modules.get("ecosched.tracker.progress", sys), "__path__"):
    sys.modules.pop("ecosched.tracker.progress", None)  # its module is our package

from ecosched.tracker.run.watch import PilotWatch

__all__ = ["PilotWatch"]
