"""No test reaches any address but loopback: an audit hook here, a preloaded library in children."""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

PROXIES = {}  # taken out of the environment, since a proxy on loopback leads anywhere
_LIBRARY = "loopback_guard.so"
_LOCAL = {None, "", "localhost", "127.0.0.1", "::1", "0.0.0.0", "::"}
_LOOK_UPS = ("socket.getaddrinfo", "socket.gethostbyname", "socket.gethostbyaddr")


def _audit(event, arguments):
    if event in _LOOK_UPS:
        host = arguments[0]
    elif event in ("socket.connect", "socket.sendto", "socket.sendmsg"):
        internet = arguments[0].family in (socket.AF_INET, socket.AF_INET6)
        host = arguments[1][0] if internet and arguments[1] else None
    else:
        return
    if (host.decode() if isinstance(host, bytes) else host) not in _LOCAL:
        raise PermissionError(f"tests may reach only loopback, not {host}")


def environment():
    """What a child needs to be guarded. Empty where the library cannot be built."""
    preloaded = os.environ.get("LD_PRELOAD", "")
    return {"LD_PRELOAD": preloaded} if _LIBRARY in preloaded else {}


def install(config):
    sys.addaudithook(_audit)
    if environment():  # a worker of a parallel run
        return
    if sys.platform != "linux" or not shutil.which("cc"):
        if os.environ.get("CI"):
            raise pytest.UsageError("guarding the tests' subprocesses needs Linux and a C compiler")
        return
    folder = tempfile.mkdtemp(prefix="ecosched-guard-")
    os.chmod(folder, 0o755)  # some tests run as other users
    config.add_cleanup(lambda: shutil.rmtree(folder))
    library, source = Path(folder, _LIBRARY), Path(__file__).with_suffix(".c")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source, "-ldl"], check=True)
    os.environ["LD_PRELOAD"] = f"{library} {os.environ.get('LD_PRELOAD', '')}".strip()
