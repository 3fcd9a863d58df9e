"""Requests that no command should wait for are left to a detached process.

Its keys and proxies reach it in a private file, which it removes: a command line is public.
"""

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from ecosched.data.services.service import Access
from ecosched.system import atomic, locks


def for_services(environment: Mapping[str, str]) -> dict[str, str]:
    return {
        name: value
        for name, value in environment.items()
        if name.startswith(("ECOSCHED_", "WATTTIME_"))
        or name.upper().endswith(("_PROXY", "_CA_BUNDLE"))
    }


def send(
    folder: Path,
    access: Access,
    settings: Iterable[str],
    service: str,
    area: str,
    span: tuple[float, float] | None = None,
) -> None:
    """Unless the same errand is under way. Never waits, and never fails."""
    from ecosched.system import workers

    name = f"{service}.{area.replace('/', '-')}.{'history' if span else 'recent'}"
    environment = for_services(access.environment)
    environment |= {f"ECOSCHED_{key.upper()}": access.setting(key) for key in settings}
    with suppress(OSError):
        if (lock := locks.try_lock(atomic.make_private_dir(folder) / f"{name}.lock")) is None:
            return
        order = folder / f"{name}.order"
        try:
            atomic.write_json(order, [environment, service, area, span], durable=False)
        except OSError:
            return os.close(lock)
        workers.spawn("data.errand", [str(order)], log=folder / "errands.log", lock=lock)
