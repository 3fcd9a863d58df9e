"""Snapshots that version 0.1 took. Their jobs run in the snapshot itself."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from ecosched.system import atomic
from ecosched.tracker.launch import Launch
from ecosched.tracker.workspace import mirror, paths


def _manifest(root: str) -> Path:
    return Path(root + ".json")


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
    manifest = atomic.read_json(_manifest(root))
    return manifest is not None and any(_is_written(c, root, manifest) for c in _entries(root))


def _entries(root: str) -> Iterator[str]:
    for folder, subfolders, names in os.walk(root):
        subfolders[:] = [name for name in subfolders if name != "__pycache__"]
        yield from (os.path.join(folder, name) for name in (*names, *subfolders))


def _is_written(copy: str, root: str, manifest: dict[str, mirror.Signature | None]) -> bool:
    is_file = os.path.isfile(copy) and not os.path.islink(copy)
    return is_file and mirror.signature(copy) != manifest.get(copy[len(root) :])


def bring_back(root: str) -> list[str]:
    """Put new and changed files where the job meant them, never over a user's later edit."""
    if (manifest := atomic.read_json(_manifest(root))) is None:
        return []
    kept = []
    for copy in filter(os.path.islink, _entries(root)):
        # A large file that the job moved aside, before its successor takes the name.
        source, target = os.readlink(copy), copy[len(root) :]
        if source in manifest and not os.path.islink(root + source):
            try:
                if not os.path.lexists(target):
                    os.makedirs(os.path.dirname(target), exist_ok=True)
                    os.rename(source, target)
                    os.unlink(copy)
                    os.symlink(target, copy)
                    continue
            except OSError:
                pass
            manifest[source] = [-1, -1]  # so it is left alone
    for copy in _entries(root):
        original = copy[len(root) :]
        if os.path.islink(copy) and not os.path.isabs(os.readlink(copy)):  # ours are absolute
            with suppress(OSError):
                os.symlink(os.readlink(copy), original)
        elif os.path.isdir(copy) and not os.path.islink(copy) and not os.listdir(copy):
            with suppress(OSError):
                os.makedirs(original)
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
    ] + ([f"See {root} for {len(kept) - 10} more of the job's files."] if kept[10:] else [])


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
