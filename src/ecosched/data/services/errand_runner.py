"""The detached process that runs one errand, and leaves."""

import time
from contextlib import suppress
from pathlib import Path

from ecosched.config import Config
from ecosched.data.services import SERVICES, open_meteo
from ecosched.data.services.feed import Feed
from ecosched.data.services.service import Access
from ecosched.system import atomic

_BUDGET_S = 240.0


def main(order_file: str, lock: str) -> None:
    path = Path(order_file)
    with suppress(OSError):  # the state folder may have been removed meanwhile
        if not (order := atomic.read_json(path)):
            return
        path.unlink()
        environment, service, area, span = order
        access, now = Access(Config(), environment, in_background=True), time.time()
        if service == open_meteo.NAME:
            open_meteo.fetch(path.parent, area, access, now)
            return
        feed = Feed(SERVICES[service], area, path.parent, access)
        if span:
            feed.observe(span[0], span[1], now, _BUDGET_S)
        else:
            feed.refresh(now, _BUDGET_S)
