"""Where state and settings live."""

import os
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Home:
    state: Path
    config: Path

    @classmethod
    def find(cls) -> "Home":
        if chosen := os.environ.get("ECOSCHED_HOME"):
            state = Path(chosen).expanduser().resolve()
            return cls(state, state / "config.toml")
        import platformdirs

        return cls(
            platformdirs.user_state_path("ecosched").resolve(),
            platformdirs.user_config_path("ecosched") / "config.toml",
        )

    @property
    def database(self) -> Path:
        return self.state / "queue.db"

    @property
    def tick_lock(self) -> Path:
        return self.state / "tick.lock"

    @property
    def daemon_lock(self) -> Path:
        return self.state / "daemon.lock"

    @property
    def daemon_identity(self) -> Path:
        return self.state / "daemon.json"

    @property
    def daemon_log(self) -> Path:
        return self.state / "daemon.log"

    @property
    def service_lock(self) -> Path:
        """Held by a daemon that a service started."""
        return self.state / "service.lock"

    @property
    def reboot_noticed(self) -> Path:
        return self.state / "reboot-noticed"

    @property
    def jobs(self) -> Path:
        return self.state / "jobs"

    @property
    def grid(self) -> Path:
        """What the grid services have sent, for all commands and the daemon."""
        return self.state / "grid"

    @property
    def unsettled(self) -> Path:
        """A file for each job whose report waits for the grid's observed figures."""
        return self.grid / "unsettled"

    @property
    def upkeep_lock(self) -> Path:
        return self.grid / "upkeep.lock"

    @property
    def upkeep_wanted(self) -> Path:
        """The grid's refresher leaves when this file is gone."""
        return self.grid / "upkeep.wanted"
