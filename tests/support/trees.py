"""Comparing what jobs leave, and being someone without privileges."""

import os
import stat
import subprocess
import zlib
from pathlib import Path

from support.user import skip_outside_ci

# A real user namespace in which we are not root, and one that may not nest another.
AS_ORDINARY_USER = ["unshare", "--user", "--map-user=1000", "--map-group=1000"]
NAMESPACES_FORBIDDEN = [
    *("unshare", "--user", "--map-root-user", "sh", "-c"),
    'for n in user mnt; do echo 0 > /proc/sys/user/max_${n}_namespaces || exit; done; exec "$@"',
    "sh",
]


def become(user, who):
    wrapper = {"self": [], "ordinary": AS_ORDINARY_USER, "forbidden": NAMESPACES_FORBIDDEN}[who]
    probe = wrapper or ["unshare", "--user", "--map-root-user", "--mount"]
    try:
        subprocess.run([*probe, "true"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        skip_outside_ci("this machine allows no user namespaces")
    user.program = [*wrapper, *user.program]


def _content(path, size_bytes):
    """Large files here are zeros but for their ends."""
    with open(path, "rb") as file:
        start = file.read(10_000)
        file.seek(max(size_bytes - 10_000, len(start)))
        return start if size_bytes < 200 else [size_bytes, zlib.crc32(start + file.read())]


def tree(folder):
    """Each name's kind, mode and content, and the first name that is the same file."""
    found, first_names = {}, {}
    for path in sorted(Path(folder).rglob("*")):
        status, name = path.lstat(), str(path.relative_to(folder))
        found[name] = [stat.filemode(status.st_mode)]
        if path.is_symlink():
            found[name].append(os.readlink(path))
        elif path.is_file():
            found[name].append(_content(path, status.st_size))
            found[name].append(first_names.setdefault(status.st_ino, name))
    return found
