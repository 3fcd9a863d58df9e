"""Bringing the cache up to date for one service and area. The only way to the network.

- One process at a time visits a service, under its lock. The others wait for what it brings.
- A visit ends within its budget whatever the service does, and never raises for the service.
- A failure is cached too, so the next command does not wait for the same time-out.
- A slow service is asked only by a detached process, and the caller goes on with the cache.
"""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from ecosched.config import SECRETS
from ecosched.data import cache
from ecosched.data.cache import Failure, Record
from ecosched.data.series import Span
from ecosched.data.services import errands
from ecosched.data.services.client import Busy, Client, RequestLog, ServiceError
from ecosched.data.services.service import Access, Harvest, Service
from ecosched.data.slots import Origin, Slot
from ecosched.formats.units import DAY_S, HOUR_S, MINUTE_S
from ecosched.system import atomic, locks

_KEPT_S = 30 * DAY_S
_REST_S = 2 * MINUTE_S
_REST_AFTER_REFUSAL_S = 30 * MINUTE_S
_ASK_AGAIN_S = 2 * MINUTE_S
_SPANS_KEPT = 20
_UNREADABLE = "sent a reply that cannot be read"
MALFORMED = (AttributeError, LookupError, OverflowError, TypeError, ValueError)


@dataclass(frozen=True)
class Feed:
    service: type[Service]
    area: str
    folder: Path
    access: Access

    def record(self) -> Record:
        return cache.read(cache.path_of(self.folder, self.service.name, self.area))

    @property
    def missing_credentials(self) -> list[str]:
        return [key for key in self.service.credentials if not self.access.setting(key)]

    def is_fresh(self, now: float) -> bool:
        fetched_at = self.record().fetched_at
        return fetched_at is not None and abs(now - fetched_at) < self.service.fresh_s

    def asked_at(self, start: float, end: float) -> float:
        """When the service last answered about the whole of a past span; 0 if it never has."""
        return max((at for a, b, at in self.record().asked if a <= start and end <= b), default=0)

    def refresh(self, now: float, budget_s: float) -> str | None:
        """Fetch the forecast and recent history, if stale. Returns what went wrong, if anything."""
        return self._ask(None, now, budget_s)

    def observe(self, start: float, end: float, now: float, budget_s: float) -> str | None:
        """Fetch what was observed in a past span. Returns what went wrong, if anything."""
        return self._ask((start, end), now, budget_s)

    def observe_in_background(self, start: float, end: float, now: float) -> None:
        self._ask((start, end), now, None)

    @property
    def _url(self) -> str:
        return self.access.setting(self.service.url_setting()) or self.service.default_url

    @property
    def _settings(self) -> tuple[str, ...]:
        return self.service.url_setting(), *self.service.credentials

    def _is_answered(self, span: Span | None, now: float) -> bool:
        again_s = self.service.fresh_s if self.service.is_slow else _ASK_AGAIN_S
        return abs(now - self.asked_at(*span)) < again_s if span else self.is_fresh(now)

    def _recent_failure(self, span: Span | None, now: float) -> str | None:
        failure = self.record().failures.get(_kind(span))
        resting = is_resting(failure, self.access.fingerprint(self._settings), now)
        return failure.text if failure and resting else None

    def _ask(self, span: Span | None, now: float, budget_s: float | None) -> str | None:
        if self._is_answered(span, now):
            return None
        if self.access.offline:
            return "was not asked, since you are offline"
        if missing := self.missing_credentials:
            return f"was not asked, since {missing[0]} is not set"
        if failure := self._recent_failure(span, now):
            return failure
        if budget_s is None or (self.service.is_slow and not self.access.in_background):
            name = self.service.name
            errands.send(self.folder, self.access, self._settings, name, self.area, span)
            return "is slow, so it is being asked in the background"
        if budget_s <= 0:
            return "was not asked, for lack of time"
        give_up_at = time.monotonic() + budget_s
        try:
            with self._turn(give_up_at):
                if self._is_answered(span, now) or (failure := self._recent_failure(span, now)):
                    return failure
                harvest, error = self._visit(span, now, give_up_at - time.monotonic())
                self._store(harvest, error, span, now)
                return str(error) if error else None
        except Busy as busy:
            return str(busy)
        except OSError as trouble:
            return f"was not used, since the cache cannot be written ({trouble.strerror})"

    @contextmanager
    def _turn(self, give_up_at: float) -> Iterator[None]:
        path = atomic.make_private_dir(self.folder) / f"{self.service.name}.lock"
        while (lock := locks.try_lock(path)) is None:
            if time.monotonic() >= give_up_at:
                raise Busy("did not answer in time")
            time.sleep(0.02)
        try:
            yield
        finally:
            os.close(lock)

    def _history_since(self, now: float) -> float:
        observed, oldest = self.record().observed, now - self.service.first_history_s
        if not observed or observed[0].start > oldest + DAY_S:
            return oldest
        return max(min(observed[-1].end, now) - self.service.revised_within_s - HOUR_S, oldest)

    def _visit(
        self, span: Span | None, now: float, budget_s: float
    ) -> tuple[Harvest, ServiceError | None]:
        ledger = RequestLog(self.folder / f"{self.service.name}.limits")
        secrets = [self.access.setting(key).strip() for key in SECRETS]
        client = Client(self._url, ledger, self.access.environment, secrets, budget_s)
        visit = self.service(client, self.access, self.area, now)
        try:
            if span:
                visit.fetch_history(*span)
            else:
                visit.fetch_recent(self._history_since(now))
        except ServiceError as error:
            return visit.harvest, error
        except MALFORMED:
            return visit.harvest, ServiceError(_UNREADABLE)
        empty = not (span or visit.harvest.slots.get(self.area))
        return visit.harvest, ServiceError("sent no figures") if empty else None

    def _store(
        self, harvest: Harvest, error: ServiceError | None, span: Span | None, now: float
    ) -> None:
        for area in {self.area, *harvest.slots}:
            path = cache.path_of(self.folder, self.service.name, area)
            new = harvest.slots.get(area, [])
            record = cache.read(path).with_slots(new, now)
            failures = {kind: f for kind, f in record.failures.items() if kind != _kind(span)}
            if error and not isinstance(error, Busy):
                fingerprint = self.access.fingerprint(self._settings)
                failures[_kind(span)] = failure_of(error, fingerprint, now)
            if span and not error:
                record = replace(record, asked=[*record.asked[-_SPANS_KEPT:], [*span, now]])
            elif new and not span:
                record = _refreshed(record, harvest, new, now)
            cache.write(path, replace(record, failures=failures))


def failure_of(error: Exception, fingerprint: str, now: float) -> Failure:
    known = error if isinstance(error, ServiceError) else ServiceError(_UNREADABLE)
    rest_s = _REST_AFTER_REFUSAL_S if known.refused else _REST_S
    return Failure(str(known), now + rest_s, fingerprint)


def is_resting(failure: Failure | None, fingerprint: str, now: float) -> bool:
    if not failure or failure.access != fingerprint:
        return False
    return 0 < failure.resting_until - now < 2 * _REST_AFTER_REFUSAL_S


def _kind(span: Span | None) -> str:
    """A plan may refuse history and still give forecasts, so each fails apart."""
    return "history" if span else "recent"


def _refreshed(record: Record, harvest: Harvest, new: list[Slot], now: float) -> Record:
    forecast = any(slot.origin == Origin.FORECAST for slot in new)
    return replace(
        record,
        slots=[slot for slot in record.slots if slot.end > now - _KEPT_S],
        fetched_at=now,
        issued_at=min(harvest.issued_at or now, now) if forecast else record.issued_at,
        remarks=list(dict.fromkeys(harvest.remarks)),
    )
