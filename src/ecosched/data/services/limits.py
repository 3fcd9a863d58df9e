"""A service's rate limit, kept on disk so that all commands and the daemon share it."""

from dataclasses import dataclass
from pathlib import Path

from ecosched import atomic
from ecosched.units import DAY_S

_BLOCKED = "blocked_until"


@dataclass(frozen=True)
class Limit:
    name: str  # requests with one name count together
    requests: int
    within_s: float


class Ledger:
    """When requests were sent. Its user holds the service's lock."""

    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            self._times = {k: [*map(float, v)] for k, v in atomic.read_json(path).items()}
        except (AttributeError, TypeError, ValueError):
            self._times = {}

    def _recent(self, limit: Limit, now: float) -> list[float]:
        return [at for at in self._times.get(limit.name, []) if 0 <= now - at < limit.within_s]

    def wait_s(self, limit: Limit, now: float) -> float:
        recent = self._recent(limit, now)
        free_at = recent[-limit.requests] + limit.within_s if len(recent) >= limit.requests else now
        blocked = (at for at in self._times.get(_BLOCKED, []) if at <= now + DAY_S)
        return max([now, free_at, *blocked]) - now

    def count(self, limit: Limit, now: float) -> None:
        self._save(limit.name, [*self._recent(limit, now), now])

    def block(self, wait_s: float, now: float) -> None:
        self._save(_BLOCKED, [now + min(wait_s, DAY_S)])

    def _save(self, name: str, times: list[float]) -> None:
        self._times[name] = times
        atomic.write_json(self._path, self._times, durable=False)
