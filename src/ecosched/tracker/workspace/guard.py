"""What happens before each of a pilot's writes: it is noted, prepared for, or refused."""

import errno
import os
from collections import deque
from collections.abc import Sequence

from ecosched.system.atomic import remove_tree
from ecosched.tracker.workspace import caches, kinds, mirror, paths, writes
from ecosched.tracker.workspace.room import Room
from ecosched.tracker.workspace.writes import Write

_MOST_LINKS = 40


class Guard:
    def __init__(
        self,
        room: Room,
        own: Sequence[str],
        kept: Sequence[str],
        protected: Sequence[str],
        in_copy: bool,
        confined: bool,
    ) -> None:
        """`own` are the pilot's folders, its scratch first, and `kept` the download caches."""
        self._room, self._own, self._kept, self._protected = room, own, kept, protected
        self._in_copy, self._confined = in_copy, confined
        self.made: set[str] = set()  # outside its view
        self.refused: set[str] = set()

    def judge(self, write: Write) -> int | None:
        if write.action == "enter" and not (self._confined and os.path.isdir(write.path)):
            return None
        path = self._resolve(write)
        if write.action == "enter" or paths.is_kernel_path(path):
            return None
        exists, own = os.path.lexists(path), _holder(path, self._own)
        in_memory = paths.is_within(path, caches.SHARED_MEMORY) and not own
        protected = [p for p in self._protected if paths.is_within(path, p)]
        cache = None if own or protected else _holder(path, self._kept)
        if self._in_copy and not (own or cache):
            is_its_own = not protected and in_memory and (not exists or path in self.made)
            if not is_its_own and (self._confined or in_memory):
                return self._refuse(write, path, exists)
        if (cache or (in_memory and self._in_copy)) and write.creates and not exists:
            self.made.add(path)
        if in_memory or write.action in ("remove", "label"):
            return None
        # An overlay copies a file whole before the first write to it.
        is_copied = not (self._in_copy or cache or write.flags & os.O_TRUNC)
        is_copied = is_copied and write.action == "open" and os.path.isfile(path)
        disk = cache or own or self._own[0]
        if not self._room.allows(disk, os.path.getsize(path) if is_copied else 0):
            return errno.ENOSPC
        self._room.bound(write.thread_id, disk)
        return None

    def _refuse(self, write: Write, path: str, exists: bool) -> int | None:
        if write.action == "label":  # Landlock would allow it
            return 0 if exists else None
        if not exists and (write.action == "remove" or not os.path.isdir(os.path.dirname(path))):
            return None  # it fails anyway, and as the job expects
        if exists and write.action == "make" and os.path.isdir(path):
            return None
        if exists and write.action == "open" and not os.path.isfile(path):
            return None
        self.refused.add(path)
        return errno.EACCES

    def _resolve(self, write: Write) -> str:
        """As the kernel will. Links that would lead the write out of the copy become copies."""
        path, names, links = "/", deque(filter(None, write.path.split("/"))), 0
        while names:
            step = os.path.normpath(os.path.join(path, names.popleft()))
            if (names or write.follows) and links < _MOST_LINKS and os.path.islink(step):
                if self._confined and self._leads_out(step):
                    self._make_own(step, bool(not names and write.flags & os.O_TRUNC))
                if os.path.islink(step):
                    links, target = links + 1, os.readlink(step)
                    names.extendleft(reversed(list(filter(None, target.split("/")))))
                    step = "/" if target.startswith("/") else path
            path = step
        return path

    def _leads_out(self, link: str) -> bool:
        target = os.readlink(link)
        if not (_holder(link, self._own) and os.path.isabs(target)) or _holder(target, self._own):
            return False
        target = os.path.realpath(target)
        is_cache = _holder(target, self._kept) and not paths.within_any(target, self._protected)
        return not (is_cache or paths.is_kernel_path(target))

    def _make_own(self, link: str, emptied: bool) -> None:
        original = os.path.realpath(link)
        aside = os.path.join(os.path.dirname(link), kinds.COPY_PREFIX)
        if os.path.isdir(original):
            if len(inside := paths.children(original)) > mirror.MOST_ENTRIES:
                return
            os.mkdir(aside)
            try:
                for path in inside:
                    reproduce = mirror.copy_file if mirror.must_be_copied(path) else os.symlink
                    reproduce(path, os.path.join(aside, os.path.basename(path)))
                writes.exchange(aside, link)
                os.unlink(aside)
            finally:
                remove_tree(aside)
        elif os.path.isfile(original) and os.access(original, os.W_OK):
            if emptied:
                open(aside, "wb").close()
            elif self._room.allows(self._own[0], os.path.getsize(original)):
                mirror.copy_file(original, aside)
            os.replace(aside, link)
        elif not os.path.lexists(original):
            os.unlink(link)


def _holder(path: str, folders: Sequence[str]) -> str | None:
    return next((folder for folder in folders if paths.is_within(path, folder)), None)
