"""Where state and settings live."""

import os
import pwd
import time
from contextlib import suppress
from functools import cache
from pathlib import Path

from ecosched.system.atomic import private_opener


@cache
def user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:  # as in many containers
        return str(uid)


class Home:
    def __init__(self, state: Path, config: Path) -> None:
        self.state, self.config = state, config
        self.database = state / "queue.db"
        self.queue_lock = state / "tick.lock"  # the name that every version locks
        self.unstored = state / "unstored"  # jobs that have started and have no row yet
        self.daemon_lock = state / "daemon.lock"
        self.daemon_identity = state / "daemon.json"
        self.daemon_log = state / "daemon.log"
        self.service_lock = state / "service.lock"  # held by a daemon that a service started
        self.reboot_noticed = state / "reboot-noticed"
        self.membership = state / "share.json"  # there while `share` is on
        self.jobs = state / "jobs"
        self.sites = state / "sites"
        self.notifications = state / "notifications"
        self.grid = state / "grid"  # what the grid services have sent
        self.unsettled = self.grid / "unsettled"  # jobs that wait for observed figures
        self.upkeep_lock = self.grid / "upkeep.lock"
        self.upkeep_wanted = self.grid / "upkeep.wanted"  # the refresher leaves when this is gone

    @classmethod
    def find(cls, chosen: str | os.PathLike[str] | None = None) -> "Home":
        if chosen := chosen or os.environ.get("ECOSCHED_HOME"):
            state = Path(chosen).expanduser().resolve()
            return cls(state, state / "config.toml")
        import platformdirs

        return cls(
            platformdirs.user_state_path("ecosched").resolve(),
            platformdirs.user_config_path("ecosched") / "config.toml",
        )

    @property
    def arguments(self) -> list[str]:
        """For a worker."""
        return [str(self.state), str(self.config)]

    def log(self, text: str) -> None:
        line = f"{time.strftime('%Y-%m-%d %H:%M:%S')} {text.rstrip()}\n"
        with suppress(OSError), open(self.daemon_log, "ab", opener=private_opener) as file:
            file.write(line.encode(errors="backslashreplace"))
