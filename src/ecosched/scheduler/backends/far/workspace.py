"""A copy of the user's project that runs work in.

Runs that were handed over with the same files share one, as they would share a folder at home.
It lasts until the last of them is forgotten, and that is only once its results are home.
"""

import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from ecosched.system import atomic
from ecosched.system.atomic import remove_tree


class Workspace:
    def __init__(self, root: Path, name: str) -> None:
        if not name.isalnum():
            raise ValueError(f"{name!r} does not name a folder of ours")
        self._root, self.name, self.path = root, name, root / "work" / name
        self._notes = root / "shares" / name
        self._users = self._notes / "runs"
        self._manifest_file = self._notes / "manifest.json"
        self._project_file = self._notes / "project.json"

    @classmethod
    def used_by(cls, root: Path, run_name: str) -> list["Workspace"]:
        marks = root.glob(f"shares/*/runs/{run_name}")
        return [cls(root, name) for name in {run_name, *(mark.parts[-3] for mark in marks)}]

    def _manifest(self) -> dict[str, list[int]] | None:
        of_version_0_1 = self._root / "runs" / self.name / "manifest.json"
        stored = atomic.read_json(self._manifest_file)
        return atomic.read_json(of_version_0_1) if stored is None else stored  # type: ignore[no-any-return]

    def _signature(self, name: str) -> list[int]:
        status = (path := self.path / name).lstat()
        is_folder = path.is_dir() and not path.is_symlink()
        return [] if is_folder else [status.st_size, status.st_ctime_ns]

    def _signatures(self) -> Iterator[tuple[str, list[int]]]:
        for folder, subfolders, names in os.walk(self.path):
            subfolders[:] = [name for name in subfolders if name not in ("__pycache__", ".git")]
            for path in (Path(folder, name) for name in (*names, *subfolders)):
                with suppress(FileNotFoundError):  # another run is at work
                    if path.is_symlink() or path.is_file() or path.is_dir():
                        name = str(path.relative_to(self.path))
                        yield name, self._signature(name)

    def exists(self) -> bool:
        return self._manifest_file.exists() and self.path.is_dir()

    def enter(self, run_name: str) -> None:
        (atomic.make_private_dir(self._users) / run_name).touch(0o600)

    def fill(self, project: str, names: Iterable[str]) -> None:
        """Add what it has never had. What is there may be a run's work, and stays."""
        manifest, source = self._manifest(), self._root / "projects" / project
        if manifest is None:
            remove_tree(self.path)  # of a visit that was cut off
        manifest = manifest or {}
        atomic.make_private_dir(self.path)
        for name in names:
            if name not in manifest and not os.path.lexists(self.path / name):
                for added in _copy(source, self.path, name):
                    manifest[added] = self._signature(added)
        atomic.make_private_dir(self._notes)
        atomic.write_json(self._project_file, project)
        atomic.write_json(self._manifest_file, manifest)

    def written(self) -> list[str]:
        if (manifest := self._manifest()) is None:
            return []
        return [name for name, signature in self._signatures() if manifest.get(name) != signature]

    def take_over(self, earlier: "Workspace") -> None:
        """Copy what the runs before ours wrote, unless ours has something newer."""
        for name in earlier.written():
            ours, theirs = self.path / name, earlier.path / name
            if not os.path.lexists(ours) or theirs.lstat().st_mtime_ns > ours.lstat().st_mtime_ns:
                _copy(earlier.path, self.path, name)

    def leave(self, run_name: str) -> None:
        (self._users / run_name).unlink(missing_ok=True)
        if any(self._users.glob("*")):
            return
        if project := atomic.read_json(self._project_file):
            self._keep_results(self._root / "projects" / project)
        remove_tree(self.path)
        remove_tree(self._notes)

    def _keep_results(self, project: Path) -> None:
        """In the lasting copy, so that a checkpoint that went home need not travel back."""
        for name in self.written():
            with suppress(OSError):
                if self._signature(name) and _makes_way(project, name):
                    os.replace(self.path / name, project / name)


def _makes_way(root: Path, name: str) -> bool:
    """Make the folders above a name. False if a link would lead it elsewhere."""
    if any((root / parent).is_symlink() for parent in Path(name).parents[:-1]):
        return False
    (root / name).parent.mkdir(parents=True, exist_ok=True)
    return True


def _copy(source: Path, target: Path, name: str) -> list[str]:
    """Returns the names that it has added."""
    new = [str(parent) for parent in Path(name).parents[:-1] if not (target / parent).exists()]
    if not (os.path.lexists(source / name) and _makes_way(target, name)):
        return []
    if (source / name).is_dir() and not (source / name).is_symlink():
        (target / name).mkdir(exist_ok=True)
    else:
        aside = (target / name).with_name(f".ecosched-{os.urandom(4).hex()}")
        shutil.copy2(source / name, aside, follow_symlinks=False)
        os.replace(aside, target / name)
    return [*new, name]
