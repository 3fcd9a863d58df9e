"""Where a job with a snapshot runs: its frozen files, and links to all the others.

- It lies on the project's file system, so that large files are hard links, results need no
  copying, and they fill the disk that they were meant for.
- Runs that have the same frozen files, and overlap, share one. So they see each other's files
  and locks, as they would in the project. Each carries all changes back when it ends, and new
  files meanwhile. The last one removes the copy.
- Its ledger is written once it is whole, and removed before it is. A copy that is not whole
  must never be read as the job's deletions.
"""

import errno
import hashlib
import json
import os
import shutil
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from ecosched.errors import EcoschedError
from ecosched.system import atomic, locks
from ecosched.tracker.launch import Launch
from ecosched.tracker.records import Predecessor, RunSpec
from ecosched.tracker.workspace import kinds, merging, mirror, old_snapshot, paths, snapshot
from ecosched.tracker.workspace.merging import PORTAL, Record
from ecosched.tracker.workspace.snapshot import Journal, Outlook, Snapshot

PILOTS_COPY = "frozen"  # in its run folder
_PUBLISH_EVERY_S = 30.0
_PUBLISH_SHARE_OF_TIME = 0.01


@dataclass
class _Ledger:
    root: str
    records: dict[str, Record]
    users: list[str]  # runs, as JOB_KEY/RUN
    writers: list[str]  # the keys of their snapshots
    written: list[str]


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def _on_one_mount(one: str, other: str) -> bool:
    """Renaming says so before it looks for the file, and bind mounts share a device number."""
    name = kinds.COPY_PREFIX + "none"
    try:
        os.rename(os.path.join(one, name), os.path.join(other, name))
    except OSError as error:
        return error.errno != errno.EXDEV and os.stat(one).st_dev == os.stat(other).st_dev
    return True


class _Layout:
    """Builds a copy, and the records of what it put there."""

    def __init__(self, taken: Snapshot, folder: str, outlook: Outlook, root: str) -> None:
        self._taken, self._folder, self._outlook, self._root = taken, folder, outlook, root
        self._state = os.path.realpath(Path(folder).parents[2])
        self._tops = [*taken.roots, *taken.nearby]
        self._frozen_inodes: dict[tuple[int, int], str] = {}
        self.records: dict[str, Record] = {}

    def build(self, hard_links: bool) -> None:
        taken, is_present = self._taken, self._outlook.is_present
        os.makedirs(self._root, 0o700)
        for path in sorted([*taken.roots, *taken.folders]):
            if path in taken.roots or not is_present(path):
                self._add_folder(path)
        for path, signature in taken.files.items():
            if not is_present(path) and self._add_folder(os.path.dirname(path)):
                self._add_frozen(path, signature)
        for path, target in taken.links.items():
            if not is_present(path) and self._add_folder(os.path.dirname(path)):
                self._add_link(path, target)
        named = (p for p in (*taken.files, *taken.live) if not paths.within_any(p, self._tops))
        pending, seen = [*named, *self._tops], set()
        while pending:
            if (path := pending.pop()) not in seen and not kinds.is_ours(path):
                seen.add(path)
                with suppress(FileNotFoundError):  # deleted just now
                    pending += self._add_present(path, hard_links)
        folders = [path for path, record in self.records.items() if record.copy == ["folder"]]
        for folder in ("/", *folders):
            if not paths.within_any(folder, self._tops):
                for path in paths.children(folder)[: mirror.MOST_SIBLINGS]:
                    if path not in self.records:
                        self._add_portal(path)
        for folder in sorted(folders, reverse=True):
            if paths.within_any(folder, self._tops):
                with suppress(OSError):  # new files take its group and its default ACL
                    os.chown(self._root + folder, -1, os.stat(folder).st_gid)
                with suppress(OSError):
                    shutil.copystat(folder, self._root + folder)
            self.records[folder] = Record(merging.mark(self._root + folder), ["folder"])
        for path, record in self.records.items():
            if record.checksum is not None:  # linking its twin has moved its time
                self.records[path] = record._replace(copy=merging.mark(self._root + path))

    def _add_folder(self, path: str) -> bool:
        """False if something else has its name."""
        if path != "/" and path not in self.records and self._add_folder(os.path.dirname(path)):
            os.mkdir(self._root + path)
            self.records[path] = Record(["folder"], [])
        return path == "/" or (path in self.records and self.records[path].copy == ["folder"])

    def _add_frozen(self, path: str, signature: mirror.Signature) -> None:
        copy, twin = self._root + path, None
        with suppress(OSError):
            status = os.lstat(path)
            if status.st_nlink > 1 and mirror.signature(path) == signature:
                twin = self._frozen_inodes.setdefault((status.st_dev, status.st_ino), copy)
        if twin and twin != copy:
            os.link(twin, copy)
        else:
            mirror.copy_file(self._folder + path, copy)
            with suppress(OSError):
                os.chown(copy, (status := os.lstat(path)).st_uid, status.st_gid)
        self.records[path] = merging.of_copy(copy, signature)

    def _add_link(self, path: str, target: str) -> None:
        inward = os.path.isabs(target) and paths.within_any(os.path.normpath(target), self._tops)
        os.symlink(self._root * inward + target, self._root + path)
        self.records[path] = Record(merging.mark(self._root + path), ["link", target])

    def _add_portal(self, path: str) -> None:
        os.symlink(PORTAL + path, self._root + path)
        self.records[path] = merging.of_portal(path)

    def _add_present(self, path: str, hard_links: bool) -> list[str]:
        """Returns what is inside it."""
        found = merging.mark(path)
        if path in self.records:
            both_folders = self.records[path].copy == found[:1] == ["folder"]
            return paths.children(path) if both_folders else []
        if not (found and self._outlook.is_present(path)):
            return []
        if not self._add_folder(os.path.dirname(path)):
            return []
        if found[0] == "link":
            self._add_link(path, str(found[1]))
        elif found[0] == "folder" and not self._stays_whole(path):
            self._add_folder(path)
            return paths.children(path)
        elif not (found[0] == "file" and hard_links and self._add_hard_link(path)):
            self._add_portal(path)
        return []

    def _stays_whole(self, folder: str) -> bool:
        tops = self._tops
        return snapshot.stays_whole(folder, tops, self._state) or snapshot.is_crowded(folder, tops)

    def _add_hard_link(self, path: str) -> bool:
        if kinds.is_database(path):
            return False
        try:
            os.link(path, self._root + path)
        except OSError:
            return False
        self.records[path] = merging.of_hard_link(self._root + path)
        return True


class WorkingCopy:
    def __init__(self, folder: str, taken: Snapshot) -> None:
        self._folder, self._taken = folder, taken
        self._key = Path(folder).parent.name
        self._home = Path(folder).parents[2] / "copies"
        self._name = _digest(vars(taken) | {"taken_at": 0})
        self._ledger_file = self._home / f"{self._name}.json"
        self._journal_file = self._home / "journal.json"

    @classmethod
    def of(cls, folder: str | None) -> "WorkingCopy | None":
        """None without a snapshot, and for one of version 0.1."""
        taken = Snapshot.load(folder) if folder else None
        return cls(folder, taken) if folder and taken else None

    @property
    def root(self) -> str:
        """Where `enter` puts it. Paths in it are this and the original's."""
        project = self._taken.roots[0]
        home = os.path.realpath(atomic.make_private_dir(self._home))
        if os.access(project, os.W_OK) and not _on_one_mount(home, project):
            return f"{project}/{kinds.COPY_PREFIX}{_digest([home, self._name])}/files"
        return f"{home}/{self._name}/files"

    def lay_out(
        self, root: str, chain: Sequence[Predecessor], hard_links: bool = False
    ) -> tuple[dict[str, Record], list[str]]:
        """In a folder of its own. By itself, it carries nothing back. Also returns warnings."""
        if not os.path.isdir(self._folder):
            raise EcoschedError("its snapshot is gone")
        outlook = Outlook(self._taken, self._key, chain, self._journal())
        layout = _Layout(self._taken, self._folder, outlook, root)
        try:
            self._taken.check_room(paths.nearest_existing(root))
            layout.build(hard_links)
        except BaseException:
            atomic.remove_tree(os.path.dirname(root))
            raise
        return layout.records, outlook.warnings()

    def launch_in(self, root: str, launch: Launch) -> Launch:
        covered = [*self._taken.roots, *self._taken.nearby]
        covered += [path for path in self._taken.files if not paths.within_any(path, covered)]
        if installed := [p for p in paths.editable_paths(launch) if paths.within_any(p, covered)]:
            search = filter(None, [launch.environment.get("PYTHONPATH"), *installed])
            environment = launch.environment | {"PYTHONPATH": os.pathsep.join(search)}
            launch = replace(launch, environment=environment)
        return mirror.relocate(launch, covered, root)

    def enter(self, run: Path, chain: Sequence[Predecessor]) -> tuple[str, list[str]]:
        """The copy's root, and warnings. Safe to repeat."""
        with self._locked():
            atomic.make_private_dir(run)
            ledger, warnings = self._ledger(), []
            if ledger and not ledger.users:
                warnings = self._merge(ledger, run)  # what a run that was lost has left
                ledger = self._ledger()
            if ledger:
                _follow_project(ledger)
            else:
                atomic.remove_tree(place := os.path.dirname(root := self.root))
                os.mkdir(place, 0o700)
                Path(place, ".gitignore").write_text("*\n")
                records, doubts = self.lay_out(root, chain, hard_links=True)
                ledger, warnings = _Ledger(root, records, [], [], []), warnings + doubts
            ledger.users = sorted({*ledger.users, _name_of(run)})
            ledger.writers = sorted({*ledger.writers, self._key})
            self._save(ledger)
            return ledger.root, warnings

    def leave(self, run: Path, unless_in_use: bool = False) -> list[str]:
        """Carry all changes back. Returns warnings. Safe to repeat."""
        with self._locked():
            ledger = self._ledger()
            if not ledger or (unless_in_use and set(ledger.users) - {_name_of(run)}):
                return []
            return self._merge(ledger, run)

    def publish(self, run: Path, unless_within_s: float = 0) -> list[str]:
        """Carry back what has been written so far. Returns warnings."""
        if not 0 <= time.time() - self._ledger_file.stat().st_mtime < unless_within_s:
            with self._locked():
                if ledger := self._ledger():
                    return self._merge(ledger, run, stays=True)
        return []

    def _merge(self, ledger: _Ledger, run: Path, stays: bool = False) -> list[str]:
        place = os.path.dirname(ledger.root)
        ledger.users = [name for name in ledger.users if stays or name != _name_of(run)]
        if not all(map(os.path.lexists, (f"{place}/.gitignore", f"{ledger.root}/dev"))):
            self._ledger_file.unlink()
            with suppress(OSError):
                os.rename(place, f"{place}-{int(time.time())}")
            return [f"Its working copy, {place}, was deleted, so its results could not be saved."]
        kept = str(run / "kept")
        merger = merging.Merger(ledger.root, ledger.records, kept, lambda: self._save(ledger))
        # Someone may be half-way through deleting the copy, so the user's own files wait.
        warnings = merger.merge(not ledger.users, set(ledger.written) if stays else None)
        if merger.changed:
            self._note(merger.changed, ledger.writers)
        ledger.written = sorted({*ledger.written, *merger.changed})
        if stays or ledger.users or not merger.is_complete:
            _follow_project(ledger)
            self._save(ledger)
        else:
            merger.correct_paths(ledger.written)
            self._ledger_file.unlink()
            atomic.remove_tree(place)
        return warnings

    @contextmanager
    def _locked(self) -> Iterator[None]:
        with locks.holding(atomic.make_private_dir(self._home) / "lock"):
            yield

    def _ledger(self) -> _Ledger | None:
        if not (stored := atomic.read_json(self._ledger_file)):
            return None
        ledger, jobs = _Ledger(**stored), Path(self._folder).parents[1]
        ledger.records = {path: Record(*record) for path, record in ledger.records.items()}
        runs = (jobs / name for name in ledger.users)
        ledger.users = [
            _name_of(r) for r in runs if r.exists() and not (r / "result.json").exists()
        ]
        if not os.path.isdir(ledger.root):  # the state folder may have moved
            ledger.root = self.root
        return ledger

    def _save(self, ledger: _Ledger) -> None:
        atomic.write_json(self._ledger_file, vars(ledger))

    def _journal(self) -> Journal:
        return atomic.read_json(self._journal_file) or {}

    def _note(self, changed: list[str], writers: list[str]) -> None:
        """Only a snapshot that is older than an entry has any use for it."""
        now, jobs = time.time(), Path(self._folder).parents[1]
        oldest = 0.0
        with suppress(OSError):
            oldest = min((path.stat().st_mtime for path in jobs.glob("*/snapshot")), default=now)
        journal = {path: entry for path, entry in self._journal().items() if entry[0] > oldest}
        for path in changed:
            journal[path] = (now, sorted({*journal.get(path, (0, []))[1][-20:], *writers}))
        atomic.write_json(self._journal_file, journal)


def _name_of(run: Path) -> str:
    return f"{run.parent.name}/{run.name}"


def _follow_project(ledger: _Ledger) -> None:
    """Let go of what was deleted in the project, to free its space and let a retry start clean."""
    for path, record in list(ledger.records.items()):
        is_hard_link = record.original[:1] == ["file"] and record.original == record.copy[:2]
        copy = ledger.root + path
        if is_hard_link and merging.mark(path)[:2] != record.original:
            with suppress(OSError):
                if merging.matches(merging.mark(copy), record.copy):
                    os.unlink(copy)
                    del ledger.records[path]
                    os.link(path, copy, follow_symlinks=False)
                    ledger.records[path] = merging.of_hard_link(copy)


@contextmanager
def _publishing(copy: WorkingCopy, run: Path, notes: list[str]) -> Iterator[None]:
    """So that logs and checkpoints can be followed in the project while the job runs."""

    def publish() -> None:
        rest_s = _PUBLISH_EVERY_S
        while not ended.wait(rest_s):
            began_s = time.thread_time()
            with suppress(OSError):  # the last pass reports what still fails then
                notes.extend(copy.publish(run, unless_within_s=rest_s / 2))
            rest_s = max(_PUBLISH_EVERY_S, (time.thread_time() - began_s) / _PUBLISH_SHARE_OF_TIME)

    ended = threading.Event()
    (thread := threading.Thread(target=publish, daemon=True)).start()
    try:
        yield
    finally:
        ended.set()
        thread.join()


def step_outside(state: Path, directory: str) -> tuple[str, list[str]]:
    """For a job that is submitted from a working copy, which will be gone when it starts.

    Returns that copy's root, or nothing, and warnings. The project is brought up to date.
    """
    for file in state.glob(f"copies/{'?' * 16}.json") if "/files/" in directory else ():
        stored = atomic.read_json(file)
        if stored and stored["users"] and paths.is_within(directory, stored["root"]):
            copy = WorkingCopy.of(str(state / "jobs" / stored["writers"][0] / "snapshot"))
            return stored["root"], copy.publish(state / "jobs" / stored["users"][0]) if copy else []
    return "", []


def begin(launch: Launch, spec: RunSpec, run: Path, cleanup: ExitStack, notes: list[str]) -> Launch:
    """The launch that runs the snapshot. A pilot's copy is its own, and lasts until `cleanup`."""
    if not (copy := WorkingCopy.of(spec.snapshot)):
        if not os.path.exists(f"{spec.snapshot}.json"):  # of version 0.1
            raise EcoschedError("its snapshot is gone")
        return launch
    if spec.pilot:
        cleanup.callback(atomic.remove_tree, run / PILOTS_COPY)
        copy.lay_out(root := os.path.realpath(run / PILOTS_COPY / "files"), spec.chain)
    else:
        root, warnings = copy.enter(run, spec.chain)
        notes += warnings
        cleanup.enter_context(_publishing(copy, run, notes))
    return copy.launch_in(root, launch)


def bring_back(folder: str, run: Path) -> list[str]:
    """End a run of a snapshot of any version. Returns warnings."""
    try:
        copy = WorkingCopy.of(folder)
        return copy.leave(run) if copy else old_snapshot.bring_back(folder)
    except OSError as error:
        return [
            f"Its files could not all be put in place ({error.strerror}: {error.filename}). They "
            f"stay in its working copy, which {Path(folder).parents[2]}/copies names."
        ]
