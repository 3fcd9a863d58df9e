"""What this machine knows of the copies of a project on a site. Only its courier writes it.

- Jobs share a copy while none of its files has been edited here, so they see each other's files
  as they would at home.
- A result replaces a file here only if that is as it was sent, or as we last brought it home.
- What it replaces is kept if the job may not have finished it, or never saw it.
"""

import os
import shutil
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

from ecosched.scheduler.backends import transfer
from ecosched.scheduler.backends.far.ferry import Signature, signature
from ecosched.system import atomic
from ecosched.tracker.workspace.paths import listed


@dataclass
class Copy:
    name: str
    directory: str
    as_of: float
    sent: dict[str, Signature] = field(default_factory=dict)  # these two as they are here
    placed: dict[str, Signature] = field(default_factory=dict)
    fetched: dict[str, Signature] = field(default_factory=dict)  # as they were there
    sources: list[str] = field(default_factory=list)  # copies whose results it takes over

    def is_in_step(self, directory: str, files: Mapping[str, Signature]) -> bool:
        """New files can be added to it. An edit would reach the jobs that it already has."""
        known = self.sent | self.placed
        edited = any(known.get(name, now) != now for name, now in files.items())
        others = (name for name in self.sent if name not in files)
        return (
            directory == self.directory
            and not edited
            and all(signature(os.path.join(directory, name)) == known[name] for name in others)
        )


class Copies:
    def __init__(self, site_folder: Path) -> None:
        self._folder = site_folder / "copies"

    def get(self, name: str | None) -> Copy | None:
        stored = name and atomic.read_json(self._folder / f"{name}.json")
        return Copy(**stored) if stored else None

    def put(self, copy: Copy) -> None:
        atomic.write_json(atomic.make_private_dir(self._folder) / f"{copy.name}.json", asdict(copy))

    def keep_only(self, names: Iterable[str]) -> list[Copy]:
        """Returns those, the newest first. What they take over stays too."""
        found = list(filter(None, map(self.get, set(names))))
        wanted = {name for copy in found for name in (copy.name, *copy.sources)}
        for path in self._folder.glob("*.json"):
            if path.stem not in wanted:
                path.unlink()
        return sorted(found, key=lambda copy: -copy.as_of)

    def note_results(self, key: str, names: Iterable[str]) -> None:
        path = atomic.make_private_dir(self._folder) / f"{key}.results"
        atomic.write_json(path, sorted({*(atomic.read_json(path) or ()), *names}), durable=False)

    def results(self, key: str, directory: str) -> list[str]:
        """What has come home, of a project or of one command, and is still there."""
        names = atomic.read_json(self._folder / f"{key}.results") or ()
        return list(transfer.signatures(directory, names))

    def place(self, copy: Copy, staging: Path, backups: Path, is_whole: bool) -> list[str]:
        """`is_whole` if the job succeeded, and no other is still writing. Returns warnings."""
        sources = filter(None, map(self.get, copy.sources))
        ours = [copy.sent, copy.placed, *(source.placed for source in sources)]

        def may_replace(name: str) -> bool:
            path = os.path.join(copy.directory, name)
            if known := [each[name] for each in ours if name in each]:
                return signature(path) in known
            # Unlike mtime, copying or moving a file into place cannot set ctime back.
            return max((status := os.lstat(path)).st_mtime, status.st_ctime) <= copy.as_of

        def was_unseen(name: str) -> bool:
            return not any(name in each for each in ours)

        def backup_of(name: str) -> Path | None:
            return backups / name if was_unseen(name) or not is_whole else None

        done = transfer.place(staging, copy.directory, may_replace, backup_of)
        unseen = list(filter(was_unseen, done.set_aside))
        copy.placed |= done.placed
        warnings = []
        if done.kept:
            warnings.append(
                "Left as they are here, having changed since the job was sent or not being "
                f"writable: {listed(done.kept)}. The job's versions are in {staging}"
            )
        if unseen:
            warnings.append(
                f"It replaced {listed(unseen)}, which it had not been sent, since git ignores "
                f"it (see --include). What was there before is in {backups} until `clean`."
            )
        return warnings

    def remove_vanished(self, copy: Copy, written: Collection[str], backups: Path) -> list[str]:
        """What came home from it earlier, and a job has since deleted.

        They are only set aside, since a site that purges old files looks the same from here.
        """
        if not written:  # the whole copy may be gone
            return []
        gone = []
        for name in [n for n in copy.placed if n not in written and n not in copy.sent]:
            path = Path(copy.directory, name)
            with suppress(OSError):
                if signature(path) == copy.placed.pop(name):
                    (backups / name).parent.mkdir(0o700, parents=True, exist_ok=True)
                    shutil.move(path, backups / name)
                    gone.append(name)
            copy.fetched.pop(name, None)
        if not gone:
            return []
        return [
            f"No longer on the site, so taken out of your folder too: {listed(gone)}. "
            f"Copies are in {backups} until `clean`."
        ]
