"""A supervisor of version 0.1 imports this late."""

from ecosched.tracker.workspace.old_snapshot import bring_back

__all__ = ["bring_back"]
