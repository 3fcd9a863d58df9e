"""A copy of chosen paths, laid out under one folder as they are under `/`.

Everything beside them is a link to the original, so `../data` still reads. Links are made
last, after every folder and file, so building a mirror never writes through one.
"""

import fcntl
import os
import shutil
import stat
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from ecosched.errors import InputError
from ecosched.formats import units
from ecosched.tracker.launch import Launch
from ecosched.tracker.records import PilotSpec
from ecosched.tracker.workspace import paths

MOST_ENTRIES = 100_000
MOST_SIBLINGS = 2000
_FICLONE = 0x40049409
_WORTH_CLONING_BYTES = 100_000
_MOST_CODE_BYTES = 5_000_000

Signature = list[int]


class TooLarge(InputError):
    pass


def signature(path: str) -> Signature | None:
    try:
        status = os.lstat(path)
    except OSError:
        return None
    return [status.st_size, status.st_mtime_ns]


def copy_file(source: str, copy: str) -> None:
    """With its times and mode. It shares the original's blocks where the file system can."""
    if os.path.getsize(source) > _WORTH_CLONING_BYTES:
        with suppress(OSError):
            with open(source, "rb") as original, open(copy, "wb") as clone:
                fcntl.ioctl(clone, _FICLONE, original.fileno())
            return shutil.copystat(source, copy)
    shutil.copy2(source, copy)


def code_text(launches: Sequence[Launch], files: Iterable[str]) -> str:
    """The commands and the start of their code, in which to look for names."""
    parts, left = [word for launch in launches for word in launch.argv], _MOST_CODE_BYTES
    for path in [*{launch.script for launch in launches if launch.script}, *files]:
        with suppress(OSError), open(path, "rb") as file:
            parts.append(os.fsdecode(content := file.read(left)))
            if (left := left - len(content)) <= 0:
                break
    return "\n".join(parts)


@dataclass
class Survey:
    roots: list[str]
    folders: set[str] = field(default_factory=set)
    files: dict[str, Signature] = field(default_factory=dict)
    inner_links: dict[str, str] = field(default_factory=dict)  # to the target's copy
    shared: set[str] = field(default_factory=set)  # linked to the original
    size_bytes: int = 0

    def changed_files(self) -> list[str]:
        return [path for path, before in self.files.items() if signature(path) != before]


def is_environment(folder: str) -> bool:
    return any(os.path.exists(os.path.join(folder, n)) for n in ("pyvenv.cfg", "conda-meta"))


def survey(
    roots: list[str], share: Callable[[str, os.stat_result], bool], limit_bytes: float
) -> Survey | None:
    """What a mirror of `roots` would hold; None as soon as that is too much."""
    found, pending, seen = Survey(roots), list(roots), set()
    while pending:
        path = pending.pop()
        if path in seen:
            continue
        seen.add(path)
        try:
            status = os.lstat(path)
        except OSError:
            if os.path.isdir(parent := paths.nearest_existing(path)):
                found.folders.add(parent)
            continue
        if paths.is_kernel_path(path) or share(path, status):
            found.shared.add(path)
        elif stat.S_ISLNK(status.st_mode):
            target = os.path.realpath(path)
            if not os.path.islink(target):  # else a loop
                found.inner_links[path] = target
                pending.append(target)
        elif stat.S_ISDIR(status.st_mode):
            found.folders.add(path)
            pending += paths.children(path)
        elif stat.S_ISREG(status.st_mode) and os.access(path, os.R_OK):
            found.files[path] = [status.st_size, status.st_mtime_ns]
            found.size_bytes += status.st_size
        elif not stat.S_ISREG(status.st_mode):
            found.shared.add(path)
        if found.size_bytes > limit_bytes or len(seen) > MOST_ENTRIES:
            return None
    return found


def survey_for_pilot(launch: Launch, spec: PilotSpec) -> Survey:
    roots = paths.protected_paths(launch)
    # `--out /runs/a` often means /runs/a.log and /runs/a_best.pt too.
    for path in roots[1:]:
        siblings = paths.children(os.path.dirname(path))
        roots += [s for s in siblings if s.startswith((path + ".", path + "_", path + "-"))]

    def share(path: str, status: os.stat_result) -> bool:
        if stat.S_ISDIR(status.st_mode):
            return path not in roots and (path == spec.state_folder or is_environment(path))
        beyond_reach = status.st_uid != os.geteuid() and not os.access(path, os.W_OK)
        return stat.S_ISREG(status.st_mode) and beyond_reach

    # Scripts write beside themselves, so their folder is covered too if it fits.
    attempts = [[*roots, os.path.dirname(launch.script)], roots] if launch.script else [roots]
    for attempt in attempts:
        if found := survey(attempt, share, spec.copy_limit_bytes):
            return found
    raise TooLarge(
        "Without user namespaces a pilot runs on a copy of the working directory and the paths "
        f"in the arguments, and they exceed {units.size(spec.copy_limit_bytes)} "
        f"or {MOST_ENTRIES:,} files.",
        "Skip the pilot with --duration (such as --duration 2h), or raise the size with "
        "`ecosched config set pilot_copy_limit_mb N`.",
    )


def build(found: Survey, root: str) -> None:
    folders = set(found.folders)
    for path in (*found.folders, *found.files, *found.inner_links, *found.shared):
        while path != "/" and (path := os.path.dirname(path)) not in folders:
            folders.add(path)
    for folder in folders:
        os.makedirs(root + folder, exist_ok=True)
    for path in found.files:
        try:
            copy_file(path, root + path)
        except FileNotFoundError:  # deleted since the survey
            continue
    links = {path: root + target for path, target in found.inner_links.items()}
    links |= {path: path for path in found.shared}
    for folder in folders:
        if not paths.within_any(folder, found.roots) or folder in found.shared:
            links = {p: p for p in paths.children(folder)[:MOST_SIBLINGS]} | links
    for path, target in links.items():
        if not os.path.lexists(root + path):
            os.symlink(target, root + path)


def relocate(launch: Launch, covered: list[str], root: str) -> Launch:
    """The launch, changed only where it would otherwise reach an original that was copied."""
    directory = root + os.path.realpath(launch.directory)

    def moved(text: str) -> str:
        original = paths.real_path(text, launch.directory, launch)
        copy = os.path.realpath(root + original)
        if not (paths.within_any(original, covered) and paths.is_within(copy, root)):
            return text
        if paths.real_path(text, directory, launch) == copy:
            return text
        return copy + "/" * text.endswith("/")

    argv = []
    for previous, argument in zip(["", *launch.argv], launch.argv, strict=False):
        for start, end in reversed(paths.path_spans(argument, previous)):
            argument = argument[:start] + moved(argument[start:end]) + argument[end:]
        argv.append(argument)
    environment = {
        name: ":".join(moved(part) if part.startswith("/") else part for part in value.split(":"))
        for name, value in launch.environment.items()
    }
    return replace(
        launch,
        argv=argv,
        directory=directory,
        environment=environment | {"PWD": directory},
        script=launch.script and moved(launch.script),
    )
