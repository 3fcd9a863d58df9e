"""HTTP for every service: a hard deadline, few retries, the rate limit, and no key in any message.

`requests` times each read, not the whole exchange, and does not time name look-ups at all. So a
request runs in a thread that is abandoned at the deadline.
"""

import json
import math
import re
import threading
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any
from urllib.parse import urlsplit

from ecosched import __version__
from ecosched.formats import units
from ecosched.formats.units import DAY_S
from ecosched.system import atomic

LARGEST_REPLY_BYTES = 30_000_000
_ATTEMPTS = 3
_FIRST_PAUSE_S = 0.2
_LONGEST_QUOTE = 160
_BLOCKED = "blocked_until"


@dataclass(frozen=True)
class Limit:
    name: str  # requests with one name count together
    requests: int
    within_s: float


class RequestLog:
    """When requests were sent, on disk so that all processes share a rate limit.

    Its user holds the service's lock.
    """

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


_AFTER_429_S = 60.0  # where the reply does not say how long


class ServiceError(Exception):
    """Its text follows the service's name: "did not answer in time"."""

    def __init__(self, text: str, status: int | None = None) -> None:
        super().__init__(text)
        self.status = status

    @property
    def refused(self) -> bool:
        """The request itself was turned down, so asking again soon is no use."""
        return self.status is not None and 400 <= self.status < 500 and self.status != 429


class Busy(ServiceError):
    """Nothing was sent, because of a rate limit or another process's request."""


@dataclass(frozen=True)
class _Reply:
    status: int
    body: bytes
    retry_after: str | None


def _retry_after_s(text: str | None) -> float | None:
    try:
        wait_s = float(text or "")
    except ValueError:
        from email.utils import parsedate_to_datetime

        try:
            wait_s = parsedate_to_datetime(text or "").timestamp() - time.time()
        except (ValueError, OverflowError):
            return None
    return max(wait_s, 0.0) if math.isfinite(wait_s) else None


def _complaint(value: Any) -> str:
    """The words in any service's error body."""
    if isinstance(value, dict):
        parts = (
            _complaint(value.get(key)) for key in ("error", "message", "msg", "detail", "reason")
        )
        return ": ".join(filter(None, parts))
    return value if isinstance(value, str) and not value.lstrip().startswith("<") else ""


class Client:
    def __init__(
        self,
        base_url: str,
        ledger: RequestLog,
        environment: Mapping[str, str],
        secrets: Iterable[str],
        budget_s: float,
    ) -> None:
        self._base_url = base_url
        self._ledger = ledger
        self._environment = environment
        self._secrets = set(secrets)
        self._give_up_at = time.monotonic() + budget_s

    def hide(self, secret: str) -> None:
        self._secrets.add(secret)

    def quote(self, text: str) -> str:
        """A service's own words, made safe to show: it may have echoed a key."""
        for secret in sorted(filter(None, self._secrets), key=len, reverse=True):
            text = text.replace(secret, "***")
        text = re.sub(r"\s+", " ", text).strip().rstrip(".")
        return text if len(text) <= _LONGEST_QUOTE else text[:_LONGEST_QUOTE] + "..."

    def get(
        self,
        path: str,
        limit: Limit,
        query: Mapping[str, str] | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> Any:
        """The reply's JSON. An error in a reply with status 200 is still an error."""
        failure, pause_s = None, 0.0
        for attempt in range(_ATTEMPTS):
            wait_s = max(pause_s, self._ledger.wait_s(limit, time.time()))
            if wait_s >= self._left_s():
                break
            time.sleep(wait_s)
            self._ledger.count(limit, time.time())
            try:
                return self._read(self._send(path, query or {}, headers or {}))
            except ServiceError as error:
                failure, pause_s = error, _FIRST_PAUSE_S * 2**attempt
                if error.status is not None and error.status < 500 and error.status != 429:
                    break
        if failure:
            raise failure
        if not wait_s:
            raise ServiceError("did not answer in time")
        raise Busy(f"allows no more requests for {units.duration(wait_s)}")

    def _left_s(self) -> float:
        return self._give_up_at - time.monotonic()

    def _read(self, reply: _Reply) -> Any:
        wait_s = _retry_after_s(reply.retry_after)
        if reply.status == 429 or (reply.status >= 500 and wait_s):
            self._ledger.block(_AFTER_429_S if wait_s is None else wait_s, time.time())
        try:
            body, is_json = json.loads(reply.body), True
        except (ValueError, RecursionError):
            body, is_json = reply.body.decode(errors="replace"), False
        words = self.quote(_complaint(body))
        detail = f" ({words})" if words else ""
        if reply.status != 200:
            raise ServiceError(f"answered HTTP {reply.status}{detail}", reply.status)
        if not is_json:
            raise ServiceError("sent something other than JSON", reply.status)
        if isinstance(body, dict) and body.get("error"):
            raise ServiceError(f"sent an error{detail}", reply.status)
        return body

    def _send(self, path: str, query: Mapping[str, str], headers: Mapping[str, str]) -> _Reply:
        import requests

        outcome: SimpleQueue[_Reply | ServiceError] = SimpleQueue()

        def exchange() -> None:
            # The texts of these exceptions can hold headers, so none is passed on.
            try:
                outcome.put(self._exchange(path, query, headers))
            except ServiceError as error:
                outcome.put(error)
            except requests.Timeout:
                outcome.put(ServiceError("did not answer in time"))
            except requests.exceptions.SSLError:
                outcome.put(ServiceError("could not be reached securely (TLS)", 0))
            except (requests.exceptions.InvalidHeader, UnicodeError):
                outcome.put(ServiceError("cannot be sent that key: look for stray characters", 400))
            except Exception:
                outcome.put(ServiceError("could not be reached"))

        threading.Thread(target=exchange, daemon=True).start()
        try:
            result = outcome.get(timeout=max(self._left_s(), 0))
        except Empty:
            result = ServiceError("did not answer in time")
        if isinstance(result, ServiceError):
            raise result
        return result

    def _proxies(self) -> dict[str, str]:
        from requests.utils import should_bypass_proxies

        found = {
            name.lower().removesuffix("_proxy"): value
            for name, value in sorted(self._environment.items())  # lower case comes last, and wins
            if name.lower() in ("http_proxy", "https_proxy", "all_proxy", "no_proxy") and value
        }
        exceptions = found.pop("no", None)
        local = urlsplit(self._base_url).hostname in ("localhost", "127.0.0.1", "::1")
        if local or (exceptions and should_bypass_proxies(self._base_url, exceptions)):
            return {}
        return found

    def _exchange(self, path: str, query: Mapping[str, str], headers: Mapping[str, str]) -> _Reply:
        import requests

        bundles = map(self._environment.get, ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"))
        with requests.Session() as session:
            session.trust_env = False  # this process's environment may not be the submitter's
            response = session.get(
                self._base_url + path,
                params=dict(query),
                headers={"User-Agent": f"ecosched/{__version__}", **headers},
                timeout=max(self._left_s(), 0.01),
                proxies=self._proxies(),
                verify=next(filter(None, bundles), True),
                allow_redirects=False,  # a key must not follow one to another host
                stream=True,
            )
            body = bytearray()
            with response:
                for chunk in response.iter_content(1 << 16):
                    body += chunk
                    if len(body) > LARGEST_REPLY_BYTES:
                        raise ServiceError("sent far more than any real reply holds", 200)
                    if self._left_s() < 0:
                        raise ServiceError("did not answer in time")
        return _Reply(response.status_code, bytes(body), response.headers.get("Retry-After"))
