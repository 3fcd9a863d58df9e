"""The working directory's way to a site, and the results' way back."""

import filecmp
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from ecosched.errors import EcoschedError, InputError
from ecosched.scheduler.backends import transport
from ecosched.scheduler.backends.sites import Site
from ecosched.system.atomic import remove_tree
from ecosched.tracker.workspace.mirror import is_environment
from ecosched.tracker.workspace.paths import children, is_within

_SOME_FILES_FAILED, _SOME_FILES_VANISHED = 23, 24
_TOTALS = re.compile(rb"Total bytes (?:sent|received): ([\d,]+)")
_MOST_NAMED = 5


class Incomplete(EcoschedError):
    """The site answered, but some files could not be copied."""


def _require(tool: str) -> None:
    if not shutil.which(tool):
        raise InputError(f"Sending files to a site needs {tool} on this machine.", "Install it.")


def _git(directory: str, *arguments: str) -> subprocess.CompletedProcess[bytes]:
    environment = {k: v for k, v in os.environ.items() if not k.startswith("GIT_")}
    return subprocess.run(["git", *arguments], cwd=directory, capture_output=True, env=environment)


def _not_ignored(directory: str) -> list[str]:
    listing = ("ls-files", "-z", "--cached", "--others", "--exclude-standard")
    done = _git(directory, *listing)
    if done.returncode or not done.stdout:  # in no repository, or in an ignored part of one
        with tempfile.TemporaryDirectory() as empty:
            _git(empty, "init", "--bare")
            done = _git(directory, f"--git-dir={empty}", "--work-tree=.", *listing)
    if done.returncode:
        raise InputError(f"git cannot list {directory}: {transport.last_words(done.stderr)}")
    found = []
    for name in filter(None, os.fsdecode(done.stdout).split("\0")):
        path = os.path.normpath(os.path.join(directory, name))
        is_repository = os.path.isdir(path) and not os.path.islink(path) and path != directory
        found += _not_ignored(path) if is_repository else [path]
    return found


def files_to_send(directory: str, state_folder: str) -> list[str]:
    """Relative paths. A folder among them goes empty, since jobs expect their output folders."""
    if not os.path.isdir(directory):
        raise InputError(f"Its working directory, {directory}, is gone.")
    _require("git")
    verdicts = {directory: True}

    def belongs(folder: str) -> bool:
        if folder not in verdicts:
            ours = folder == state_folder or os.path.basename(folder) in (".git", "__pycache__")
            verdicts[folder] = (
                belongs(os.path.dirname(folder)) and not ours and not is_environment(folder)
            )
        return verdicts[folder]

    files = {p for p in _not_ignored(directory) if os.path.lexists(p) and p != directory}
    files = {path for path in files if belongs(os.path.dirname(path))}
    for folder in [folder for folder, verdict in verdicts.items() if verdict]:
        inner = (p for p in children(folder) if os.path.isdir(p) and not os.path.islink(p))
        files.update(filter(belongs, inner))
    return sorted(os.path.relpath(path, directory) for path in files)


def frozen_files(copy: str, directory: str, state_folder: str) -> tuple[list[str], list[str]]:
    """Those to send from a snapshot, and those that it leaves in the working directory."""
    names = files_to_send(copy, state_folder)
    links = {name for name in names if os.path.islink(os.path.join(copy, name))}
    live = files_to_send(directory, state_folder)
    linked = [name for name in live if links.intersection(map(str, (name, *Path(name).parents)))]
    return [name for name in names if name not in links], linked


def size_bytes(directory: str, names: Sequence[str]) -> int:
    paths = (Path(directory, name) for name in names)
    return sum(path.lstat().st_size for path in paths if path.is_file())


def _rsync(site: Site, source: str, target: str, names: Sequence[str], *options: str) -> int:
    """Returns the bytes that crossed the network."""
    _require("rsync")
    # rsync splits this itself, and knows only quotes, which are doubled to stand for themselves.
    shell = " ".join("'" + word.replace("'", "''") + "'" for word in transport.ssh_command(site))
    command = ["rsync", "-lpt", "--protect-args", "--stats", "--from0", "--files-from=-", *options]
    done = subprocess.run(
        [*command, "-e", shell, "--", source, target],
        input=b"\0".join(os.fsencode(f"./{name}") for name in names),
        capture_output=True,
        env=os.environ | {"LC_ALL": "C"},
    )
    said = " ".join(done.stderr.decode(errors="replace").strip().splitlines()[:1])
    if done.returncode == _SOME_FILES_FAILED:
        raise Incomplete(said)
    if done.returncode not in (0, _SOME_FILES_VANISHED):
        raise transport.Unreachable(f"rsync failed: {said}")
    return sum(int(count.replace(b",", b"")) for count in _TOTALS.findall(done.stdout))


def send(site: Site, directory: str, names: Sequence[str], target: str) -> int:
    """Only what differs from the site's copy travels."""
    if not names:
        return 0
    exact = ("--modify-window=-1", "--force")  # an edit within the same second counts
    return _rsync(site, f"{directory}/", f"{site.ssh}:{target}/", names, *exact)


def fetch(site: Site, source: str, names: Sequence[str], staging: Path) -> int:
    literal = re.sub(r"([*?\[\\])", r"\\\1", source) if re.search(r"[*?\[]", source) else source
    return _rsync(site, f"{site.ssh}:{literal}/", f"{staging}/", names, "--safe-links")


def place(staging: Path, directory: str, files_as_of: float) -> list[str]:
    """Move fetched results into the user's folder, never over a newer file. Returns warnings."""
    kept = []
    for folder, subfolders, names in os.walk(staging):
        links = (name for name in subfolders if Path(folder, name).is_symlink())
        for fetched in (Path(folder, name) for name in (*names, *links)):
            name = fetched.relative_to(staging)
            if not _place(fetched, Path(directory, name), directory, files_as_of):
                kept.append(str(name))
    if not kept:
        remove_tree(staging)
        return []
    more = f" and {len(kept) - _MOST_NAMED} more" if kept[_MOST_NAMED:] else ""
    return [
        f"Left as they are here, being newer or not writable: {', '.join(kept[:_MOST_NAMED])}"
        f"{more}. The job's versions are in {staging}"
    ]


def _place(fetched: Path, target: Path, directory: str, files_as_of: float) -> bool:
    aside = target.with_name(f".ecosched-{os.getpid()}")

    def is_newer() -> bool:
        # Unlike mtime, copying or moving a file into place cannot set ctime back.
        status = target.lstat() if os.path.lexists(target) else None
        return bool(status and max(status.st_mtime, status.st_ctime) > files_as_of)

    try:
        if not os.path.isdir(directory) or not is_within(os.path.normpath(target), directory):
            return False
        if not (is_newer() and _same(fetched, target)):
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(fetched, aside, follow_symlinks=False)
            if is_newer():
                return False
            os.replace(aside, target)
        fetched.unlink()
    except OSError:
        return False
    finally:
        with suppress(OSError):
            aside.unlink()
    return True


def _same(one: Path, other: Path) -> bool:
    return one.is_file() and other.is_file() and filecmp.cmp(one, other, shallow=False)
