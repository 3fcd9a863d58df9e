"""Files' way to a site, and the results' way back. `far/ferry.py` is the other end."""

import filecmp
import os
import shlex
import shutil
import stat
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO, NamedTuple

from ecosched.errors import EcoschedError
from ecosched.scheduler.backends import transport
from ecosched.scheduler.backends.far import ferry
from ecosched.scheduler.backends.far.ferry import Signature
from ecosched.scheduler.backends.sites import Site

_START = "import sys; exec(eval(sys.stdin.buffer.readline()))"


class Incomplete(EcoschedError):
    """The site answered, but some files could not be copied."""


class Arrival(NamedTuple):
    size_bytes: int
    settled: dict[str, Signature]  # there, of the files that need not be fetched again unchanged
    failures: list[str]


class Placed(NamedTuple):
    placed: dict[str, Signature]
    kept: list[str]  # in the staging folder
    set_aside: list[str]  # the files that were here before


@contextmanager
def _ferry(site: Site, *request: object) -> Iterator[tuple[IO[bytes], IO[bytes]]]:
    """Its input and its output."""
    far_end = shlex.join([transport.from_home(site.python), "-I", "-c", _START])
    command = [*transport.ssh_command(site), "--", site.ssh or "", far_end]
    with tempfile.TemporaryFile() as said:
        try:
            ssh = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=said, cwd="/"
            )
        except OSError as error:
            raise transport.Unreachable(f"ssh cannot be run: {error.strerror}") from None
        assert ssh.stdin
        assert ssh.stdout
        try:
            ssh.stdin.write(ascii(Path(ferry.__file__).read_text()).encode() + b"\n")
            ferry.say(ssh.stdin, request)
            ssh.stdin.flush()
            yield ssh.stdin, ssh.stdout
        except (EOFError, BrokenPipeError):
            is_cut_off = ssh.wait() == transport.SSH_FAILED or ssh.returncode < 0
            said.seek(0)
            cause = transport.last_words(said.read()) or "the connection was closed"
            raise (transport.Unreachable if is_cut_off else Incomplete)(cause) from None
        finally:
            with suppress(OSError):
                ssh.stdin.close()
            ssh.kill()
            ssh.wait()
            ssh.stdout.close()


def signatures(directory: str, names: Sequence[str]) -> dict[str, Signature]:
    found = {name: ferry.signature(os.path.join(directory, name)) for name in names}
    return {name: signature for name, signature in found.items() if signature is not None}


def send(site: Site, directory: str, names: Sequence[str], target: str) -> int:
    """Only what differs from the site's copy travels. Returns its bytes."""
    if not names:
        return 0
    with _ferry(site, "receive", target, signatures(directory, names)) as (there, back):
        ferry.write(there, Path(directory), ferry.hear(back))
        size_bytes, failures = ferry.hear(back)
    if failures:
        raise Incomplete(failures[0])
    return int(size_bytes)


def _leads_out(name: str, link: str) -> bool:
    target = os.path.normpath(os.path.join(os.path.dirname(name), link))
    return os.path.isabs(target) or target.split(os.sep)[0] == os.pardir


def fetch(site: Site, source: str, had: Mapping[str, Signature | None], staging: Path) -> Arrival:
    """Of the names in `had`, those that are no longer as they were."""
    size_bytes, settled, failures = 0, {}, []
    had = {**had, **signatures(str(staging), list(had))}  # from a fetch that was cut off
    with _ferry(site, "send", source, had) as (_, back):
        try:
            for entry, size, failure in ferry.read(back, staging):
                size_bytes += size
                if entry.link and _leads_out(entry.name, entry.link):
                    (staging / entry.name).unlink()
                    failure = f"{entry.name} is a link that leads out of the folder"
                if failure:
                    failures.append(failure)
                elif entry.signature is not None and (entry.settled or not entry.signature):
                    settled[entry.name] = entry.signature
        except OSError as error:  # such as a full disk, so it is tried again
            raise EcoschedError(f"{error.strerror}: {staging}") from None
    return Arrival(size_bytes, settled, failures)


def place(
    staging: Path,
    directory: str,
    may_replace: Callable[[str], bool],
    backup_of: Callable[[str], Path | None],
) -> Placed:
    """Move fetched results into the user's folder, never over a file that has changed since."""
    done = Placed({}, [], [])
    for folder, subfolders, names in os.walk(staging):
        for fetched in (Path(folder, name) for name in (*subfolders, *names)):
            name = str(fetched.relative_to(staging))
            target, backup = Path(directory, name), backup_of(name)
            try:
                if not os.path.isdir(directory):
                    raise FileNotFoundError(directory)
                if stat.S_ISDIR(fetched.lstat().st_mode):
                    target.mkdir(exist_ok=True)
                    continue
                if not _same(fetched, target):
                    set_aside = _replace(fetched, target, partial(may_replace, name), backup)
                    done.set_aside.extend([name] * set_aside)
                fetched.unlink()
                done.placed.update(signatures(directory, [name]))
            except OSError:
                done.kept.extend([] if fetched.is_dir() else [name])
    if not done.kept:
        shutil.rmtree(staging)
    return done


def _replace(fetched: Path, target: Path, may: Callable[[], bool], backup: Path | None) -> bool:
    """Returns whether it has set a file aside."""
    aside = target.with_name(f".ecosched-{os.getpid()}")
    # An earlier version that is there already is the one worth keeping.
    keeps = bool(backup and os.path.lexists(target) and not os.path.lexists(backup))
    try:
        shutil.copy2(fetched, aside, follow_symlinks=False)
        if backup and keeps and may():
            backup.parent.mkdir(0o700, parents=True, exist_ok=True)
            shutil.copy2(target, backup, follow_symlinks=False)
        if os.path.lexists(target) and not may():
            raise FileExistsError(target)
        os.replace(aside, target)
    finally:
        with suppress(OSError):
            aside.unlink()
    return keeps


def _same(one: Path, other: Path) -> bool:
    if one.is_symlink() or other.is_symlink():
        return one.is_symlink() and other.is_symlink() and one.readlink() == other.readlink()
    return other.is_file() and filecmp.cmp(one, other, shallow=False)
