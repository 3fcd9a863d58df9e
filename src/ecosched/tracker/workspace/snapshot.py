"""`--snapshot`: run a frozen copy of the job's files, then bring what it wrote back."""

import json
import math
import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from ecosched.errors import InputError
from ecosched.formats import units
from ecosched.system import atomic
from ecosched.tracker.launch import Launch
from ecosched.tracker.workspace import mirror, paths

LIMIT_BYTES = 1_000_000_000
LARGEST_FILE_BYTES = 10_000_000
LARGEST_FOLDER_ENTRIES = 10_000


def _manifest(root: str) -> Path:
    return Path(root + ".json")


def freeze(launch: Launch, root: str, state_folder: str) -> tuple[Launch, list[str]]:
    """The launch that runs the frozen copy, and the paths that were too big to freeze."""
    roots = [os.path.realpath(launch.directory)]
    if launch.script and not paths.is_within(launch.script, roots[0]):
        roots.append(os.path.dirname(launch.script))
    named = [p for p in paths.argument_paths(launch) if os.path.isfile(p)]
    left_live: list[str] = []

    def share(path: str, status: os.stat_result) -> bool:
        if stat.S_ISLNK(status.st_mode):
            return not paths.within_any(os.path.realpath(path), roots)
        if not stat.S_ISDIR(status.st_mode):
            too_big = status.st_size > LARGEST_FILE_BYTES
        elif path in roots:
            return False
        elif (
            path == state_folder or os.path.basename(path) == ".git" or mirror.is_environment(path)
        ):
            return True
        else:
            too_big = os.path.dirname(path) in roots and not paths.tree_size(
                path, LARGEST_FOLDER_ENTRIES, math.inf
            )
        if too_big:
            left_live.append(path)
        return too_big

    found = mirror.survey([*roots, *named], share, LIMIT_BYTES)
    if not found:
        raise InputError(
            f"--snapshot: the job's files exceed {units.size(LIMIT_BYTES)} "
            f"or {mirror.MOST_ENTRIES:,} files.",
            "Submit from a folder that holds just the code, or leave --snapshot out.",
        )
    mirror.build(found, root)
    atomic.write_json(_manifest(root), found.files | {p: mirror.signature(p) for p in found.shared})
    return mirror.relocate(launch, found, root), sorted(left_live)


def follow(launch: Launch, old_root: str, root: str) -> Launch:
    """The launch and the links of a snapshot that has been moved."""
    for folder, subfolders, names in os.walk(root):
        for link in filter(os.path.islink, (Path(folder, name) for name in subfolders + names)):
            if paths.is_within(target := os.readlink(link), old_root):
                link.unlink()
                link.symlink_to(target.replace(old_root, root, 1))
    moved = json.dumps(asdict(launch)).replace(json.dumps(old_root)[1:-1], json.dumps(root)[1:-1])
    return Launch(**json.loads(moved))


def holds_output(root: str) -> bool:
    """Whether a file that a job wrote is nowhere else."""
    manifest = atomic.read_json(_manifest(root)) or {}
    return any(_is_written(copy, root, manifest) for copy in _entries(root))


def _entries(root: str) -> Iterator[str]:
    for folder, subfolders, names in os.walk(root):
        subfolders[:] = [name for name in subfolders if name != "__pycache__"]
        yield from (os.path.join(folder, name) for name in (*names, *subfolders))


def _is_written(copy: str, root: str, manifest: dict[str, mirror.Signature | None]) -> bool:
    is_file = os.path.isfile(copy) and not os.path.islink(copy)
    return is_file and mirror.signature(copy) != manifest.get(copy[len(root) :])


def bring_back(root: str) -> list[str]:
    """Put new and changed files where the job meant them, never over a user's later edit."""
    manifest = atomic.read_json(_manifest(root)) or {}
    kept = []
    for copy in _entries(root):
        original = copy[len(root) :]
        if os.path.islink(copy) and not os.path.isabs(os.readlink(copy)):  # ours are absolute
            with suppress(OSError):
                os.symlink(os.readlink(copy), original)
        elif _is_written(copy, root, manifest):
            untouched = mirror.signature(original) in (manifest.get(original), None)
            if untouched and _place(copy, original):
                manifest[original] = mirror.signature(original)
            else:
                kept.append(copy)
    atomic.write_json(_manifest(root), manifest)
    return [
        f"{copy[len(root) :]} changed after the snapshot or cannot be written, so it was left "
        f"alone. The job's version is {copy}"
        for copy in kept[:10]
    ] + ([f"{len(kept) - 10} more of the job's files stay under {root}"] if kept[10:] else [])


def _place(copy: str, original: str) -> bool:
    aside = f"{original}.ecosched-{os.getpid()}"
    try:
        os.makedirs(os.path.dirname(original), exist_ok=True)
        shutil.copy2(copy, aside)
        os.replace(aside, original)
    except OSError:
        with suppress(OSError):
            os.unlink(aside)
        return False
    return True
