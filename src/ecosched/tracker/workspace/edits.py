"""Whether the code or settings of a job with no snapshot have changed since it was submitted."""

import hashlib
import json
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from itertools import chain, islice
from pathlib import Path

from ecosched.system import atomic
from ecosched.tracker.launch import Launch
from ecosched.tracker.workspace import kinds, mirror, paths

_MOST_ENTRIES = 50_000
_LARGEST_FOLDER_ENTRIES = 5000  # one with more holds data
_LARGEST_BYTES = 2_000_000
_MOST_FILES, _MOST_READ_BYTES = 5000, 20_000_000
_SEARCH_S = 1.0
_SKIPPED = ("__pycache__", "node_modules", "site-packages")


def digest(path: str) -> str | None:
    try:
        with open(path, "rb") as file:
            return hashlib.sha256(file.read(_LARGEST_BYTES)).hexdigest()[:16]
    except OSError:
        return None


def _stamp(path: str) -> list[int]:
    """While it is the same, the file need not be read."""
    with suppress(OSError):
        return [(status := os.stat(path)).st_ino, status.st_size, status.st_ctime_ns]
    return []


def _files(tops: list[str], state_folder: str) -> Iterator[str]:
    """Breadth first, so that data cannot hide the code beside it."""
    pending, seen, left = list(tops), set(), _MOST_ENTRIES
    devices, give_up_at = set(), time.monotonic() + _SEARCH_S
    for folder in pending:
        if left < 0 or time.monotonic() > give_up_at:
            return
        with suppress(OSError):
            real, device = os.path.realpath(folder), os.stat(folder).st_dev
            devices |= {device} if folder in tops else set()
            is_foreign = device not in devices or paths.is_kernel_path(real) or real == state_folder
            if real in seen or is_foreign or (folder not in tops and mirror.is_environment(real)):
                continue
            seen.add(real)
            with os.scandir(folder) as listing:
                most = left if folder in tops else _LARGEST_FOLDER_ENTRIES
                for entry in islice(listing, most):
                    left -= 1
                    if os.path.isfile(entry):
                        yield entry.path
                    elif not (entry.name.startswith(".") or entry.name in _SKIPPED):
                        pending.append(entry.path)


def record(launch: Launch, state_folder: str, file: Path) -> None:
    tops = [os.path.realpath(launch.directory), os.path.dirname(launch.script or "")]
    search = filter(None, launch.environment.get("PYTHONPATH", "").split(os.pathsep))
    tops += [paths.real_path(entry, launch.directory, launch) for entry in search]
    tops += [top for top in paths.editable_paths(launch) if not paths.is_within(__file__, top)]
    tops = [top for top in tops if top and "site-packages" not in top]
    named = [path for path in paths.argument_paths(launch) if os.path.isfile(path)]
    found = chain(named, _files(tops, os.path.realpath(state_folder)))
    watched = [*filter(None, [launch.script]), *(path for path in named if path.endswith(".json"))]
    watched += islice((p for p in found if kinds.is_settings(p) or kinds.is_code(p)), _MOST_FILES)
    stamps, read_bytes = {}, 0
    for path in dict.fromkeys(watched):
        stamp = _stamp(path)
        read_bytes += min(sum(stamp[1:2]), _LARGEST_BYTES)
        # Without a digest, a file that was only touched counts as edited.
        stamps[path] = [stamp, digest(path) if read_bytes < _MOST_READ_BYTES else "unread"]
    atomic.write_json(file, stamps, durable=False)


@lru_cache(maxsize=64)
def _edited(stored: bytes, second: int) -> list[str]:
    """By content, since the jobs in a long queue mostly have the same."""
    files = json.loads(stored).items()
    return [path for path, (stamp, was) in files if _stamp(path) != stamp and digest(path) != was]


def warnings(file: Path, directory: str, digests: Mapping[str, str], listing: bool) -> list[str]:
    """`digests` are all that version 0.1 kept. For a `listing`, the answer may be a second old."""
    try:
        edited = _edited(file.read_bytes(), int(time.time()) if listing else time.time_ns())
    except (OSError, ValueError):
        edited = [path for path, was in digests.items() if digest(path) != was]
    if not edited:
        return []
    names = paths.listed(os.path.relpath(path, os.path.realpath(directory)) for path in edited)
    return [
        f"Edited after submission: {names}. A job runs its files as they are when it starts, "
        "unless submitted with --snapshot."
    ]
