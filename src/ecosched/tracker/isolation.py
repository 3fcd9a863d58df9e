"""A supervisor of version 0.1 imports these late."""

from ecosched.system.atomic import remove_tree
from ecosched.tracker.workspace.isolation import Isolation

__all__ = ["Isolation", "remove_tree"]
