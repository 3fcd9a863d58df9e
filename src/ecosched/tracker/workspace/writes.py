"""Hearing of each change that a pilot is about to make to a path, through seccomp. Linux 5.5.

Nothing else tells an ordinary user which process made a file. Reading and writing files that are
open cost nothing. This is no defence against a program that means harm.
"""

import ctypes
import fcntl
import os
import re
import select
import socket
import struct
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Literal, NamedTuple

from ecosched.tracker.workspace import landlock

Action = Literal["open", "make", "remove", "label", "enter"]
"""A label is a mode, an owner or a time. Names in an entered folder bypass the way to it."""


class Write(NamedTuple):
    thread_id: int
    action: Action
    path: str  # absolute, but not resolved
    follows: bool  # a link at its end
    flags: int  # of an `open`

    @property
    def creates(self) -> bool:
        """Its path, if that is absent. `creat` has no flags."""
        may_create = self.flags & os.O_CREAT or not self.flags
        return self.action == "make" or (self.action == "open" and bool(may_create))


Judge = Callable[[Write], int | None]
"""None lets it happen. Otherwise it is skipped, and fails with that errno unless it is zero."""


class _Call(NamedTuple):
    numbers: tuple[int | None, int | None]  # on x86-64, and on ARM64
    paths: tuple[tuple[Action, int], ...]  # with the argument that holds each
    at: bool = False  # the argument before a path is its folder's descriptor
    flags: int | None = None  # the argument that holds them


_CALLS = (
    _Call((257, 56), (("open", 1),), True, 2),  # openat
    _Call((2, None), (("open", 0),), False, 1),  # open
    _Call((85, None), (("open", 0),)),  # creat
    _Call((76, 45), (("open", 0),)),  # truncate
    _Call((80, 49), (("enter", 0),)),  # chdir
    _Call((83, None), (("make", 0),)),  # mkdir
    _Call((258, 34), (("make", 1),), True),  # mkdirat
    _Call((133, None), (("make", 0),)),  # mknod
    _Call((259, 33), (("make", 1),), True),  # mknodat
    _Call((86, None), (("make", 1),)),  # link
    _Call((265, 37), (("make", 3),), True),  # linkat
    _Call((88, None), (("make", 1),)),  # symlink
    _Call((266, 36), (("make", 2),), True),  # symlinkat
    _Call((82, None), (("remove", 0), ("make", 1))),  # rename
    _Call((264, 38), (("remove", 1), ("make", 3)), True),  # renameat
    _Call((316, 276), (("remove", 1), ("make", 3)), True),  # renameat2
    _Call((84, None), (("remove", 0),)),  # rmdir
    _Call((87, None), (("remove", 0),)),  # unlink
    _Call((263, 35), (("remove", 1),), True),  # unlinkat
    _Call((90, None), (("label", 0),)),  # chmod
    _Call((268, 53), (("label", 1),), True),  # fchmodat
    _Call((452, 452), (("label", 1),), True, 3),  # fchmodat2
    _Call((92, None), (("label", 0),)),  # chown
    _Call((260, 54), (("label", 1),), True, 4),  # fchownat
    _Call((280, 88), (("label", 1),), True, 3),  # utimensat
)
# Its column above, its name in a filter, and the numbers of seccomp and renameat2.
_MACHINES = {"x86_64": (0, 0xC000003E, 317, 316), "aarch64": (1, 0xC00000B7, 277, 276)}
_MACHINE = _MACHINES.get(os.uname().machine) if sys.platform == "linux" else None

_LOAD, _IF_EQUAL, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x45, 0x06
_ALLOW, _NOTIFY = 0x7FFF0000, 0x7FC00000
_SET_FILTER, _NEW_LISTENER, _WAIT_KILLABLE = 1, 1 << 3, 1 << 5
_RECEIVE, _SEND, _CONTINUE = 0xC0502100, 0xC0182101, 1
_NOTICE = struct.Struct("=QIIiIQ6Q")
_O_PATH = 0o10000000  # by which `cp` and `mv` hold their target folder
_WRITING = _O_PATH | os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_AT_FDCWD, _AT_SYMLINK_NOFOLLOW, _RENAME_EXCHANGE = -100, 0x100, 2
_PAGE_BYTES = 4096


def _filter(column: int, architecture: int) -> bytes:
    allow, notify = (_RETURN, 0, 0, _ALLOW), (_RETURN, 0, 0, _NOTIFY)
    steps = [(_LOAD, 0, 0, 4), (_IF_EQUAL, 1, 0, architecture), allow, (_LOAD, 0, 0, 0)]
    for call in _CALLS:
        then = [notify]
        if call.flags is not None and call.paths[0][0] == "open":
            load_flags = (_LOAD, 0, 0, 16 + 8 * call.flags)
            then = [load_flags, (_IF_ANY_BIT, 0, 1, _WRITING), notify, allow]
        if (number := call.numbers[column]) is not None:
            steps += [(_IF_EQUAL, 0, len(then), number), *then]
    return b"".join(struct.pack("=HBBI", *step) for step in (*steps, allow))


def exchange(one: str, other: str) -> None:
    """Swap two names at a stroke, so that a reader never misses either."""
    assert _MACHINE
    names = (_AT_FDCWD, os.fsencode(one), _AT_FDCWD, os.fsencode(other))
    landlock.system_call(_MACHINE[3], *names, _RENAME_EXCHANGE)


class Listener:
    """Make it before the fork, and call `enter` in the child. `judge` runs in a thread."""

    def __init__(self, judge: Judge) -> None:
        self._judge = judge
        self.heard = False
        self._ours, self._theirs = socket.socketpair()
        self._calls = {call.numbers[_MACHINE[0]]: call for call in _CALLS} if _MACHINE else {}
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def enter(self) -> bool:
        """False where that cannot be had."""
        if not _MACHINE or [*map(int, re.findall(r"\d+", os.uname().release)[:2])] < [5, 5]:
            return False
        steps = ctypes.create_string_buffer(code := _filter(*_MACHINE[:2]))
        program = struct.pack("HP", len(code) // 8, ctypes.addressof(steps))
        for flags in (_NEW_LISTENER | _WAIT_KILLABLE, _NEW_LISTENER):
            with suppress(OSError):
                listener = landlock.restricting_call(_MACHINE[2], _SET_FILTER, flags, program)
                socket.send_fds(self._theirs, [b"."], [listener])
                os.close(listener)
                return True
        return False

    def close(self) -> None:
        self._theirs.close()
        self._thread.join()
        self._ours.close()

    def _serve(self) -> None:
        for listener in socket.recv_fds(self._ours, 1, 1)[1]:
            self.heard, waiting = True, select.poll()
            waiting.register(listener, select.POLLIN)
            waiting.register(self._ours, select.POLLIN)
            while waiting.poll() == [(listener, select.POLLIN)]:
                with suppress(OSError):  # the caller has been killed
                    self._answer(listener)
            os.close(listener)

    def _answer(self, listener: int) -> None:
        fcntl.ioctl(listener, _RECEIVE, notice := bytearray(_NOTICE.size))
        key, thread_id, _, number, _, _, *arguments = _NOTICE.unpack(notice)
        verdict = None
        with suppress(Exception):  # an unanswered call would hang the pilot
            verdicts = map(self._judge, _writes(thread_id, self._calls[number], arguments))
            verdict = next((each for each in verdicts if each is not None), None)
        answer = (key, 0, -(verdict or 0), _CONTINUE if verdict is None else 0)
        fcntl.ioctl(listener, _SEND, struct.pack("=QqiI", *answer))


def _writes(thread_id: int, call: _Call, arguments: list[int]) -> Iterator[Write]:
    flags = 0 if call.flags is None else arguments[call.flags]
    for action, index in call.paths:
        path = _text_at(thread_id, arguments[index]) if arguments[index] else ""
        if not path.startswith("/"):
            folder = ctypes.c_int(arguments[index - 1]).value if call.at else _AT_FDCWD
            link = "cwd" if folder == _AT_FDCWD else f"fd/{folder}"
            base = os.readlink(f"/proc/{thread_id}/{link}")
            path = f"{base}/{path}" if path else base
        if action == "open" and flags & _O_PATH:
            action = "enter"
        no_follow = _AT_SYMLINK_NOFOLLOW if action == "label" else os.O_NOFOLLOW | os.O_EXCL
        follows = action not in ("make", "remove") and not flags & no_follow
        if path.startswith("/") and not path.startswith(("/proc/", "/dev/std", "/dev/fd/")):
            yield Write(thread_id, action, path, follows, flags if action == "open" else 0)


def _text_at(thread_id: int, address: int) -> str:
    memory = os.open(f"/proc/{thread_id}/mem", os.O_RDONLY)
    try:
        return os.fsdecode(os.pread(memory, _PAGE_BYTES, address).partition(b"\0")[0])
    finally:
        os.close(memory)
