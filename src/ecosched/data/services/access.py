"""How one user reaches the services: addresses, keys and proxies."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from ecosched.config import Config, parse_url

# The names that WattTime's own client reads.
_OTHER_VARIABLES = {"watttime_user": "WATTTIME_USER", "watttime_password": "WATTTIME_PASSWORD"}


def forbids_network(environment: Mapping[str, str]) -> bool:
    return environment.get("ECOSCHED_OFFLINE", "").strip().lower() not in ("", "0", "false", "no")


@dataclass(frozen=True)
class Access:
    """The environment beats the config. For a queued job it is the submitter's environment."""

    config: Config
    environment: Mapping[str, str] = field(repr=False)

    @property
    def offline(self) -> bool:
        return self.config.offline or forbids_network(self.environment)

    def from_environment(self, key: str) -> str | None:
        variable = f"ECOSCHED_{key.upper()}"
        names = (variable, _OTHER_VARIABLES.get(key, variable))
        text = next(filter(None, map(self.environment.get, names)), None)
        return parse_url(text, variable) if text and key.endswith("_url") else text

    def setting(self, key: str) -> str:
        return self.from_environment(key) or getattr(self.config, key) or ""
