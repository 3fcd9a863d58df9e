"""Files in a folder that every user may write to. No link is followed, and nothing waits."""

import fcntl
import os
import stat
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ecosched.errors import InputError

_LARGEST_BYTES = 200_000
_OPEN = os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY
_FOR_ALL = stat.S_ISVTX | 0o777
_LOCK_TRIES = 100


class Found(NamedTuple):
    uid: int
    age_s: float
    is_locked: bool
    content: bytes


def make(folder: Path) -> None:
    """Or check that the one there lets everyone add files, and nobody remove another's."""
    try:
        with suppress(FileExistsError):
            folder.mkdir()
        status = folder.lstat()
        if stat.S_ISDIR(status.st_mode) and status.st_uid == os.getuid() and _is_empty(folder):
            folder.chmod(_FOR_ALL)
    except OSError as error:
        cause = f"Cannot make the shared folder {folder}: {error.strerror}."
        raise InputError(cause, "Set ECOSCHED_SHARED to another, the same for all.") from None
    mode = folder.lstat().st_mode
    if not stat.S_ISDIR(mode) or mode & _FOR_ALL != _FOR_ALL:
        raise InputError(
            f"{folder} is not a folder that all users can write to safely.",
            "It must be a real folder, not a link, with mode 1777. Ask its owner to fix that, or "
            "set ECOSCHED_SHARED to another, the same for all.",
        )


def _is_empty(folder: Path) -> bool:
    return not any(folder.iterdir())


def names(folder: Path) -> list[str]:
    try:
        descriptor = os.open(folder, os.O_DIRECTORY | _OPEN)
    except OSError:
        return []
    try:
        return os.listdir(descriptor)
    finally:
        os.close(descriptor)


def read(path: Path) -> Found | None:
    """None if it has gone, or is not a plain file that may be read."""
    with suppress(OSError), open(path, "rb", opener=lambda p, f: os.open(p, f | _OPEN)) as file:
        if stat.S_ISREG((status := os.fstat(file.fileno())).st_mode):
            age_s, content = abs(time.time() - status.st_mtime), file.read(_LARGEST_BYTES)
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return Found(status.st_uid, age_s, True, content)
            return Found(status.st_uid, age_s, False, content)
    return None


def write(path: Path, content: bytes) -> None:
    """Whole or not at all, and readable by all whatever the umask."""
    aside = path.with_name(f".{os.urandom(8).hex()}")
    try:
        with open(aside, "xb") as file:
            os.fchmod(file.fileno(), 0o644)
            file.write(content)
        aside.replace(path)
    finally:
        aside.unlink(missing_ok=True)


def lock(path: Path) -> int:
    """A descriptor for appending, which holds a lock on our own file until it is closed."""
    descriptor = os.open(path, os.O_RDWR | os.O_APPEND | _OPEN)
    if os.fstat(descriptor).st_uid != os.getuid():
        os.close(descriptor)
        raise PermissionError(path)
    for _ in range(_LOCK_TRIES):  # a reader has it for an instant; one who keeps it holds it for us
        with suppress(BlockingIOError):
            fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
            break
        time.sleep(0.01)
    return descriptor
