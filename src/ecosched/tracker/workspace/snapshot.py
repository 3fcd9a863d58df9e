"""`--snapshot`: the job's files as they were at submission, and which of them a run gets.

A snapshot never changes, so any number of runs may share it. Each gets a working copy.
It shields a job from its user's edits, not from the results of other jobs.
"""

import math
import os
import re
import shutil
import stat
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

from ecosched.errors import InputError
from ecosched.formats import units
from ecosched.system import atomic
from ecosched.tracker.launch import Launch
from ecosched.tracker.records import Predecessor
from ecosched.tracker.workspace import kinds, mirror, paths

LIMIT_BYTES = 1_000_000_000
LARGEST_FILE_BYTES = 10_000_000
LARGEST_FOLDER_ENTRIES = 10_000
_CLOCK_SLACK_S = 0.05  # file times come from a coarser clock than ours
_REPOSITORIES = (".git", ".hg")

Journal = dict[str, tuple[float, list[str]]]
"""By path, when a run of any snapshot last changed it, and the keys of all that have."""


@dataclass(frozen=True)
class Snapshot:
    """Paths are the originals'. A frozen file's copy is at the snapshot's folder + its path."""

    roots: list[str]  # the working directory first
    taken_at: float
    only_code: bool  # and settings
    after: list[int]  # the jobs that come before it
    files: dict[str, mirror.Signature] = field(default_factory=dict)
    links: dict[str, str] = field(default_factory=dict)
    folders: list[str] = field(default_factory=list)
    live: list[str] = field(default_factory=list)  # there at the time, and not frozen
    nearby: list[str] = field(default_factory=list)  # outside the roots, and may be changed

    @classmethod
    def load(cls, folder: str) -> "Snapshot | None":
        """None for one of version 0.1, which is its own working copy."""
        stored = atomic.read_json(_manifest(folder))
        return cls(**stored) if stored else None

    def check_room(self, folder: str) -> None:
        """A copy of it must leave some of the disk to other programs."""
        size_bytes = sum(size_bytes for size_bytes, _ in self.files.values())
        if size_bytes > (free_bytes := shutil.disk_usage(folder).free) / 2:
            raise InputError(
                f"The snapshot's {units.size(size_bytes)} would crowd the disk of {folder}, which "
                f"has {units.size(free_bytes)} free.",
                "Make room there, or submit with --no-snapshot.",
            )


def _manifest(folder: str) -> Path:
    return Path(folder + "-contents.json")


def stays_whole(folder: str, roots: Sequence[str], state_folder: str) -> bool:
    """Whether a folder is reached through one link, and never entry by entry."""
    if folder in roots:
        return False
    is_tools = os.path.basename(folder) in _REPOSITORIES or mirror.is_environment(folder)
    return is_tools or folder == state_folder or paths.is_kernel_path(folder)


def is_crowded(folder: str, roots: Sequence[str]) -> bool:
    at_top = os.path.dirname(folder) in roots and folder not in roots
    return at_top and not paths.tree_size(folder, LARGEST_FOLDER_ENTRIES, math.inf)


def freeze(
    launches: Sequence[Launch],
    folder: str,
    state_folder: str,
    only_code: bool = False,
    after: Sequence[int] = (),
) -> list[str]:
    """One snapshot for launches from one directory. Returns warnings."""
    roots = [os.path.realpath(launches[0].directory)]
    scripts = {launch.script for launch in launches if launch.script}
    roots += sorted({os.path.dirname(s) for s in scripts if not paths.is_within(s, roots[0])})
    named = sorted(
        {p for each in launches for p in paths.argument_paths(each) if os.path.isfile(p)}
    )
    settings = {text for launch in launches for text in kinds.settings_among(launch.argv)}
    always = scripts | {paths.real_path(text, roots[0], launches[0]) for text in settings}
    state_folder = os.path.realpath(state_folder)
    taken, too_big = Snapshot(roots, time.time(), only_code, list(after)), []
    pending, seen, size_bytes = [*roots, *named], set(), 0
    while pending:
        if (path := pending.pop()) in seen or kinds.is_ours(path):
            continue
        seen.add(path)
        with suppress(FileNotFoundError):
            status = os.lstat(path)
            wanted = not only_code or path in always or kinds.is_settings(path)
            wanted = (wanted or kinds.is_code(path)) and not kinds.is_mlflow_database(path)
            if stat.S_ISDIR(status.st_mode) and not stays_whole(path, roots, state_folder):
                if is_crowded(path, roots):
                    too_big.append(path)
                else:
                    taken.folders.append(path)
                    pending += paths.children(path)
            elif wanted and stat.S_ISLNK(status.st_mode):
                taken.links[path] = os.readlink(path)
            elif not (wanted and stat.S_ISREG(status.st_mode) and os.access(path, os.R_OK)):
                taken.live.append(path)
            elif status.st_size > LARGEST_FILE_BYTES:
                too_big.append(path)
            else:
                taken.files[path] = [status.st_size, status.st_mtime_ns]
                size_bytes += status.st_size
        if size_bytes > LIMIT_BYTES or len(seen) > mirror.MOST_ENTRIES:
            raise InputError(
                f"--snapshot: the job's files exceed {units.size(LIMIT_BYTES)} "
                f"or {mirror.MOST_ENTRIES:,} files.",
                "Submit from a folder that holds just the code, or with --no-snapshot.",
            )
    taken.live.extend(too_big)
    _store(taken, folder)
    taken.nearby.extend(_nearby(taken, launches[0]))
    atomic.write_json(_manifest(folder), asdict(taken))
    names = paths.listed([os.path.relpath(path, roots[0]) for path in too_big])
    return [f"Too big for the snapshot, so read live: {names}."] if too_big else []


def _store(taken: Snapshot, folder: str) -> None:
    taken.check_room(str(atomic.make_private_dir(Path(folder))))
    for path in list(taken.files):
        os.makedirs(os.path.dirname(folder + path), exist_ok=True)
        try:
            mirror.copy_file(path, folder + path)
        except FileNotFoundError:  # deleted just now
            del taken.files[path]


def _nearby(taken: Snapshot, launch: Launch) -> list[str]:
    """What a link would not stand in for: files in the folder above, and git's working tree."""
    text = mirror.code_text(launch, filter(kinds.is_code, taken.files))
    above = os.path.dirname(taken.roots[0])
    names = {os.path.join(above, name) for name in re.findall(r"\.\./([\w.-]+)", text)}
    found = sorted(filter(os.path.isfile, names))
    top = paths.repository_top(taken.roots[0])
    return [*found, top] if top and top != taken.roots[0] and re.search(r"\bgit\b", text) else found


class Outlook:
    """Decides, path by path, whether a run gets the frozen state or the present one."""

    def __init__(
        self, taken: Snapshot, key: str, chain: Sequence[Predecessor], journal: Journal
    ) -> None:
        self._taken, self._chain, self._journal = taken, chain, journal
        self._kin = {key, *(earlier.snapshot_key for earlier in chain)}
        self._folders, self._live = set(taken.folders), set(taken.live)
        self.guessed: list[str] = []  # settings that may be a user's edit all the same
        self.passed_over: list[str] = []  # data that changed, but not while the chain ran

    def is_present(self, path: str) -> bool:
        taken = self._taken
        frozen = path in taken.files or path in taken.links
        if kinds.is_bytecode(path):  # Python would take it for the frozen source's
            return False
        if path in self._live or (path in self._folders and os.path.lexists(path)):
            return True
        written_at, writers = self._journal.get(path, (0.0, []))
        if written_at > taken.taken_at:
            is_data = not (frozen and (kinds.is_code(path) or kinds.is_settings(path)))
            if is_data or self._kin.intersection(writers):
                return True
        if not (frozen or path in self._folders):
            outside = not paths.within_any(path, taken.roots)
            return taken.only_code or outside or bool(self._chain)
        if taken.only_code:
            return not frozen
        return bool(self._chain) and self._chain_changed(path)

    def _chain_changed(self, path: str) -> bool:
        """For what no journal has, which only its times can tell."""
        taken = self._taken
        if os.path.islink(path) and taken.links.get(path) == os.readlink(path):
            return False
        if kinds.is_code(path) or taken.files.get(path, ()) == mirror.signature(path):
            return False
        is_settings = kinds.is_settings(path)
        spans = [
            (earlier.started_at - _CLOCK_SLACK_S, earlier.finished_at + _CLOCK_SLACK_S)
            for earlier in self._chain
            if not (is_settings and earlier.snapshot_key)
        ]
        status = os.lstat(paths.nearest_existing(path))
        if not os.path.lexists(path) or status.st_ctime < taken.taken_at:
            # Deleted, or moved here with its folder. Neither leaves a time of its own.
            changed = any(start <= os.lstat(_changed_parent(path)).st_ctime for start, _ in spans)
        else:
            moments = (status.st_mtime, status.st_ctime)
            changed = any(start <= at <= end for start, end in spans for at in moments)
        if changed == is_settings:
            (self.guessed if changed else self.passed_over).append(path)
        return changed

    def warnings(self) -> list[str]:
        guessed, passed_over = (
            paths.listed([os.path.relpath(path, self._taken.roots[0]) for path in set(found)])
            for found in (self.guessed, self.passed_over)
        )
        return [
            f"Changed while an earlier job of its chain ran, so not read as frozen: {guessed}."
        ] * bool(guessed) + [
            f"Changed since submission, but not by its chain, so read as frozen: {passed_over}."
        ] * bool(passed_over)


def _changed_parent(path: str) -> str:
    return paths.nearest_existing(os.path.dirname(path))
