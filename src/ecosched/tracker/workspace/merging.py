"""Making a project what its job would have left, from the changes to a working copy.

- Each entry of the copy has a record: how it stood, and how its original must still stand for
  us to change it. Whatever differs from its record is the job's doing.
- Nothing that someone else changed meanwhile is overwritten or deleted. Added lines are added
  to it, and otherwise the job's version is set aside.
- The copy holds every file until its changes are in place, so a merge can be cut short and
  repeated. It can also run while other jobs work in the copy.
- A *portal* is a link that stands for an original. The job may have moved it to where we cannot
  see, so what is behind one is renamed but never deleted.
"""

import errno
import filecmp
import os
import shutil
import stat
import zlib
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ecosched.system.atomic import remove_tree
from ecosched.tracker.workspace import kinds, mirror, paths
from ecosched.tracker.workspace.snapshot import LARGEST_FILE_BYTES

PORTAL = "/."  # begins a portal's target. No job spells a path so, and `cp -a` keeps it
_MOST_NAMED = 10
_LOGS = (".csv", ".tsv", ".log", ".jsonl", ".txt")

Mark = list[str | int]
"""A kind, and what tells one state from another. A shorter mark asks for less."""


class Record(NamedTuple):
    copy: Mark
    original: Mark
    checksum: int | None = None  # of a file that is a copy, by which an appended one is known


def mark(path: str) -> Mark:
    try:
        status = os.lstat(path)
        if stat.S_ISLNK(status.st_mode):
            return ["link", os.readlink(path)]
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
            raise
        return []
    if stat.S_ISDIR(status.st_mode):
        return ["folder", stat.S_IMODE(status.st_mode)]
    kind = "file" if stat.S_ISREG(status.st_mode) else "special"
    return [kind, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def matches(found: Mark, wanted: Mark) -> bool:
    if wanted[:1] == ["content"]:
        return found[:1] == ["file"] and found[2:4] == wanted[1:]
    return bool(wanted) and found[: len(wanted)] == wanted


def of_hard_link(copy: str) -> Record:
    """Whatever is done to one name is done to the other, so only a replacement is news."""
    found = mark(copy)
    return Record(found[:4], found[:2])


def of_copy(copy: str, original: mirror.Signature | None) -> Record:
    found = mark(copy)
    small = int(found[2]) <= LARGEST_FILE_BYTES
    checksum = zlib.crc32(Path(copy).read_bytes()) if small else None
    return Record(found, ["content", *original] if original else [], checksum)


def of_portal(path: str) -> Record:
    found = mark(path)
    return Record(["link", PORTAL + path], found[: 1 if found[:1] == ["folder"] else 2])


def _portal_to(found: Mark) -> str | None:
    is_portal = found[:1] == ["link"] and str(found[1]).startswith(PORTAL + "/")
    return str(found[1]).removeprefix(PORTAL) if is_portal else None


def _kind(found: Mark) -> Mark:
    return ["portal"] if _portal_to(found) else found[:1]


def _beside(path: str, what: str) -> str:
    name = f"{kinds.COPY_PREFIX}{what}-{zlib.crc32(os.fsencode(path)):x}"
    return os.path.join(os.path.dirname(path), name)


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:
        mirror.copy_file(source, target)


def _is_in_use(path: str, found: dict[str, Mark]) -> bool:
    """A reader that met a database's journal without its lock would undo the transaction."""
    sides = ("-wal", "-shm", "-journal")
    return kinds.is_database(path) and (
        path.endswith(sides) or any(path + s in found for s in sides)
    )


def _is_replaced(path: str, found: dict[str, Mark]) -> bool:
    """By something else, in its place or in that of a folder above it."""
    above = map(str, Path(path).parents)
    return path in found or any(found.get(folder, ["folder"])[0] != "folder" for folder in above)


class Merger:
    """One pass. It brings `records` up to date, and calls `save` where a repeat would do harm."""

    def __init__(
        self, root: str, records: dict[str, Record], kept: str, save: Callable[[], None]
    ) -> None:
        self._root, self._records, self._kept, self._save = root, records, kept, save
        self._set_aside: list[str] = []
        self._spared: list[str] = []
        self._moving: dict[str, str] = {}  # by its new path, an original that the job renamed
        self._modes: list[tuple[str, int]] = []
        self._notes: list[str] = []
        self._is_last = True
        self.changed: list[str] = []
        self.is_complete = True  # nothing is left that only the copy has

    def merge(self, is_last: bool, may_delete: Collection[str] | None = None) -> list[str]:
        """With `may_delete`, other deletions wait for a later pass. Returns warnings."""
        records, found = self._records, dict(self._scan(""))
        self._is_last = is_last
        changed = sorted(path for path in found if self._is_changed(path, found[path]))
        changed = [path for path in changed if is_last or not _is_in_use(path, found)]
        altered = set(changed)
        gone = [path for path in records if path not in found or path in altered]
        if may_delete is not None:
            gone = [path for path in gone if path in may_delete or _is_replaced(path, found)]
        self._lift_renamed(changed, found)
        for path in sorted(gone, reverse=True):
            # Looked at again, since another job may just have put it back.
            is_reachable = found.get(os.path.dirname(path), [])[:1] == ["folder"]
            now = mark(self._root + path) if is_reachable else found.get(path, [])
            if _kind(now) != _kind(records[path].copy):
                self._remove(path, replaced=bool(now))
        for path in changed:
            self._place(path, found[path])
        for path, mode in reversed(self._modes):  # last, since a folder may now be read-only
            with suppress(OSError):
                os.chmod(path, mode)
        return self._warnings()

    def _scan(self, folder: str) -> Iterator[tuple[str, Mark]]:
        if not os.access(self._root + folder, os.R_OK | os.X_OK):
            with suppress(FileNotFoundError):
                os.chmod(self._root + folder, 0o700)
        with suppress(FileNotFoundError, NotADirectoryError):  # another job's doing, just now
            for name in os.listdir(self._root + folder):
                if found := mark(self._root + (path := f"{folder}/{name}")):
                    yield path, found
                    if found[0] == "folder":
                        yield from self._scan(path)

    def _is_changed(self, path: str, found: Mark) -> bool:
        if not (record := self._records.get(path)):
            return True
        was = record.copy
        # After a power cut, a copy that had not reached the disk is empty, with its old time.
        torn = found[0] == "file" and found[:2] == was[:2] and found[2:4] == [0, was[3]] != was[2:4]
        return not (torn or matches(found, was))

    def _is_untouched(self, path: str) -> bool:
        found, record = mark(path), self._records.get(path)
        return not found or bool(record and matches(found, record.original))

    def _lift_renamed(self, changed: list[str], found: dict[str, Mark]) -> None:
        """Out of the way first, so that two can swap names."""
        for path in changed:
            source = _portal_to(found[path])
            if source and source in self._records and _portal_to(found.get(source, [])) != source:
                aside = _beside(source, "moving")
                with suppress(OSError):
                    if not os.path.lexists(aside):  # else an earlier pass got this far
                        os.rename(source, aside)
                    self._moving[path] = source
                    self._records[source] = Record(["moved"], [])

    def _remove(self, path: str, replaced: bool) -> None:
        record, found = self._records[path], mark(path)
        try:
            if not found or record.copy == ["moved"]:
                pass
            elif _portal_to(record.copy):
                if replaced and found[0] != "folder" and self._is_untouched(path):
                    self._keep_original(path)
                else:
                    self._spared.append(path)
            elif found[0] == "folder" and record.copy[0] == "folder":
                if os.path.basename(path) == "__pycache__":
                    remove_tree(path)
                else:
                    os.rmdir(path)
            elif self._is_untouched(path) or kinds.is_bytecode(path):
                os.unlink(path)
            else:
                self._spared.append(path)
        except OSError as error:
            if error.errno != errno.ENOTEMPTY:
                self._spared.append(path)
        if not os.path.lexists(path):
            self.changed.append(path)
        del self._records[path]

    def _keep_original(self, path: str) -> None:
        os.makedirs(os.path.dirname(kept := f"{self._kept}{path}.before"), exist_ok=True)
        shutil.move(path, kept)
        self._notes.append(f"The job replaced {path}. The earlier version is {kept}")

    def _place(self, path: str, found: Mark) -> None:
        copy, record = self._root + path, self._records.get(path)
        try:
            if kinds.is_bytecode(path) and found[0] == "file":
                return self._place_bytecode(path, found)
            if path in self._moving:
                return self._finish_renaming(path, self._moving[path])
            if found[0] == "folder":
                if not (is_ours := record and record.original == mark(path)[:1] == ["folder"]):
                    is_ours = not os.path.isdir(path)
                    os.makedirs(path, exist_ok=True)
                self._modes += [(path, int(found[1]))] if is_ours else []
                self.changed.append(path)
                self._records[path] = Record(found, ["folder"])
                return None
            if found[0] == "file" and mark(path)[:2] == found[:2] and os.path.samefile(copy, path):
                self._records[path] = of_hard_link(copy)
            elif not self._append(path, found):
                if not (self._is_untouched(path) or self._is_same(path, found)):
                    return self._keep(path, found)
                self._replace(path, found)
            self.changed.append(path)
        except OSError:
            if self._records.get(path) == record and mark(copy):
                self._keep(path, found)
        return None

    def _place_bytecode(self, path: str, found: Mark) -> None:
        """Only beside the source that it was made from, since Python's own check is coarse."""
        folder, name = os.path.split(path)
        source = os.path.join(os.path.dirname(folder), name.partition(".")[0] + ".py")
        with suppress(OSError):
            if filecmp.cmp(source, self._root + source, shallow=False):
                self._replace(path, found)
        self._records[path] = Record(mark(self._root + path), [])

    def _finish_renaming(self, path: str, source: str) -> None:
        aside = _beside(source, "moving")
        place = path
        if not self._is_untouched(path) or not os.path.isdir(os.path.dirname(path)):
            place = aside if os.path.lexists(source) else source
            self._notes.append(f"The job renamed {source} to {path}, which is taken. See {place}")
        elif _portal_to(self._records.get(path, Record([], [])).copy) and os.path.isfile(path):
            self._keep_original(path)
        shutil.move(aside, place)
        os.unlink(self._root + path)
        os.symlink(PORTAL + place, self._root + path)
        self._records[path] = of_portal(place)
        self.changed.append(path)
        with suppress(OSError):  # its old folder could not go while it was there
            if not mark(self._root + os.path.dirname(source)):
                os.rmdir(os.path.dirname(source))

    def _append(self, path: str, found: Mark) -> bool:
        """In place, as the job did, so that others who write there lose nothing."""
        copy, record = self._root + path, self._records.get(path)
        if not record or record.checksum is None or found[:2] != record.copy[:2]:
            return False
        before, after = int(record.copy[2]), int(found[2])
        if (
            kinds.is_database(path)
            or after <= before
            or mark(path)[:1] != ["file"]
            or os.stat(copy).st_nlink > 1
        ):
            return False
        with open(copy, "rb") as file:
            if zlib.crc32(start := file.read(before)) != record.checksum:
                return False
            untouched = self._is_untouched(path)
            is_lines = start.endswith(b"\n") if start else path.endswith(_LOGS)
            if not untouched and not (is_lines and b"\0" not in start):
                return False
            if untouched and (after - before > LARGEST_FILE_BYTES or os.stat(path).st_nlink > 1):
                return False  # linking it is quicker, or its twin has gone another way
            added = file.read(after - before)
        with open(path, "ab") as file:
            file.write(self._as_outside(added))
        if untouched:
            with suppress(OSError):
                shutil.copystat(copy, path)
        original = ["content", *mark(path)[2:4]] if untouched else record.original
        self._records[path] = Record(found, original, zlib.crc32(added, record.checksum))
        self._save()
        return True

    def _as_outside(self, content: bytes) -> bytes:
        return content if b"\0" in content else content.replace(os.fsencode(self._root), b"")

    def _target(self, found: Mark) -> str:
        target = str(found[1])
        if paths.is_within(target, self._root):
            return target.removeprefix(self._root) or "/"
        return _portal_to(found) or target

    def _is_same(self, path: str, found: Mark) -> bool:
        if found[0] == "link":
            return mark(path) == ["link", self._target(found)]
        both_files = found[0] == "file" and mark(path)[:1] == ["file"]
        return both_files and filecmp.cmp(self._root + path, path, shallow=False)

    def _reproduce(self, path: str, found: Mark, target: str) -> None:
        os.makedirs(os.path.dirname(target), exist_ok=True)
        aside = _beside(target, "new")
        try:
            with suppress(FileNotFoundError):
                os.unlink(aside)
            if (source := _portal_to(found)) and os.path.isfile(source):
                mirror.copy_file(source, aside)  # the job copied the portal, meaning its file
            elif found[0] == "link":
                os.symlink(self._target(found), aside)
            elif found[0] == "file" and kinds.is_database(path) and not self._is_last:
                mirror.copy_file(self._root + path, aside)
            elif found[0] == "file":
                _link_or_copy(self._root + path, aside)
            else:
                os.mknod(aside, os.lstat(self._root + path).st_mode)
            os.replace(aside, target)
        finally:
            with suppress(OSError):
                os.unlink(aside)

    def _replace(self, path: str, found: Mark) -> None:
        copy = self._root + path
        self._reproduce(path, found, path)
        if found[0] != "file":
            self._records[path] = Record(found, mark(path)[:2])
        elif os.path.samefile(copy, path):
            self._records[path] = of_hard_link(copy)
        else:
            self._records[path] = Record(found, ["content", *mark(path)[2:4]])

    def _keep(self, path: str, found: Mark) -> None:
        if kinds.is_bytecode(path):
            return
        try:
            if found[0] == "folder":
                os.makedirs(self._kept + path, exist_ok=True)
            else:
                self._reproduce(path, found, self._kept + path)
        except OSError:
            self.is_complete = False
            return
        earlier = self._records.get(path)
        self._records[path] = Record(found[:4], earlier.original if earlier else [])
        self._set_aside.append(path)

    def correct_paths(self, written: list[str]) -> None:
        """Once no job is left: a path that one wrote down must not lead into the copy."""
        for path in written:
            with suppress(OSError):
                if (found := mark(path))[:1] != ["file"] or int(found[2]) > LARGEST_FILE_BYTES:
                    continue
                with open(path, "rb") as file:
                    content = file.read(4096)
                    content += b"" if b"\0" in content else file.read()
                if (corrected := self._as_outside(content)) != content:
                    with open(path, "r+b") as file:
                        file.write(corrected)
                        file.truncate()

    def _warnings(self) -> list[str]:
        aside, spared = self._set_aside, paths.listed(self._spared)
        return [
            *self._notes,
            *[f"The job removed what has changed since or was only linked, so it stays: {spared}."]
            * bool(spared),
            *(
                f"{path} changed after the snapshot or cannot be written, so it was left alone. "
                f"The job's version is {self._kept}{path}"
                for path in aside[:_MOST_NAMED]
            ),
            *[f"See {self._kept} for {len(aside) - _MOST_NAMED} more of the job's files."]
            * bool(aside[_MOST_NAMED:]),
            *[f"Some of the job's files could not be put in place, and stay under {self._root}"]
            * (not self.is_complete),
        ]
