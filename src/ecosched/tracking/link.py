"""The tracked program's line to its meter process: one JSON line out, one back."""

import json
import os
import subprocess
import sys
import threading
from contextlib import suppress
from typing import Any

from ecosched import detached
from ecosched.errors import EcoschedError, InputError


def _libraries_first() -> str:
    """The program's import path, reordered so that its own click.py cannot shadow ours."""
    paths = [os.path.abspath(path) for path in sys.path]
    installed = tuple(os.path.join(prefix, "lib") for prefix in (sys.prefix, sys.base_prefix))
    return os.pathsep.join(sorted(paths, key=lambda path: not path.startswith(installed)))


class Link:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._asked = 0
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "ecosched.tracking.meter", str(os.getpid())],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=detached.own_environment() | {"PYTHONPATH": _libraries_first()},
            start_new_session=True,  # Ctrl-C is the program's to handle
        )

    def ask(self, verb: str, **arguments: Any) -> dict[str, Any]:
        requests, replies = self._process.stdin, self._process.stdout
        assert requests
        assert replies
        with self._lock:
            self._asked += 1
            reply: dict[str, Any] = {}
            try:
                request = {"number": self._asked, "verb": verb, "arguments": arguments}
                os.write(requests.fileno(), json.dumps(request).encode() + b"\n")
                while reply.get("number") != self._asked:  # Ctrl-C may have left one unread
                    reply = json.loads(replies.readline())
            except (OSError, ValueError):
                raise EcoschedError("The process that meters this block has ended.") from None
        if error := reply.get("error"):
            raise (InputError if reply["is_input"] else EcoschedError)(*error)
        return reply

    def close(self) -> None:
        with suppress(OSError):
            self._process.terminate()
            self._process.communicate()
