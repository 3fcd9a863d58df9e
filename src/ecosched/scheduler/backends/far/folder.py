"""A run's folder on a site, and the interface of what launches it there."""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

from ecosched.scheduler.backends.protocol import News, Order
from ecosched.system import atomic
from ecosched.tracker.records import from_stored
from ecosched.tracker.run.folder import RunDir


class SiteRun(RunDir):
    def __init__(self, root: Path, name: str) -> None:
        if not name.isalnum():
            raise ValueError(f"{name!r} does not name a run")
        super().__init__(root / "runs" / name)
        self.root, self.name = root, name
        self.work = root / "work" / name
        self.order_file = self.path / "order.json"
        self.launch_file = self.path / "launch.json"
        self.start_file = self.path / "start.json"
        self.began_file = self.path / "began.json"
        self.manifest_file = self.path / "manifest.json"
        self.batch_file = self.path / "batch.sh"
        self.slurm_file = self.path / "slurm.json"
        self.slurm_log = self.path / "slurm.log"
        self.missed_file = self.path / "missed"  # dates from when Slurm had lost sight of it

    @classmethod
    def at(cls, path: Path) -> "SiteRun":
        return cls(path.parents[1], path.name)

    def order(self) -> Order | None:
        stored = atomic.read_json(self.order_file)
        return from_stored(Order, stored) if stored else None

    def has_started(self) -> bool:
        return self.claim_file.is_file()

    def start(self) -> tuple[float, float] | None:
        """When it was told to start, and when it could have: no sooner than it was told."""
        stored = atomic.read_json(self.start_file)
        return (stored[0], stored[1]) if stored else None

    def _signatures(self) -> Iterator[tuple[str, list[int]]]:
        for folder, subfolders, names in os.walk(self.work):
            subfolders[:] = [name for name in subfolders if name not in ("__pycache__", ".git")]
            links = (name for name in subfolders if Path(folder, name).is_symlink())
            for path in (Path(folder, name) for name in (*names, *links)):
                status = path.lstat()
                if path.is_symlink() or path.is_file():
                    yield str(path.relative_to(self.work)), [status.st_size, status.st_ctime_ns]

    def copy_project(self, project: Path) -> None:
        """Each run has its own copy, so that later submissions cannot change it."""
        atomic.make_private_dir(self.work.parent)
        shutil.copytree(project, self.work, symlinks=True)
        atomic.write_json(self.manifest_file, dict(self._signatures()))

    def written_files(self) -> list[str]:
        manifest = atomic.read_json(self.manifest_file)
        if manifest is None:
            return []
        return [path for path, signature in self._signatures() if manifest.get(path) != signature]


class Launcher(Protocol):
    trouble: str | None  # why it does not answer

    def tend(self, run: SiteRun, start_at: float | None) -> None:
        """See that the run starts then, or gets a result if it never will. Safe to repeat."""

    def is_alive(self, run: SiteRun) -> bool: ...

    def release(self, run: SiteRun) -> bool:
        """Give up a run that will not start. True if it surely had not."""

    def describe(self, run: SiteRun, news: News) -> News:
        """With what only the launcher knows."""
