"""A run's folder on a site, and the order that it carries out."""

import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from ecosched import atomic
from ecosched.tracker.rundir import RunDir, from_stored


@dataclass(frozen=True)
class Order:
    command: list[str]
    directory: str  # the submitter's
    project: str | None  # the copy of it on the site; None where the site sees the original
    environment: dict[str, str] = field(default_factory=dict)
    setup: str | None = None
    cpus: int | None = 1  # None, for a pilot, takes all that are free; as for GPUs
    gpus: int | None = 0
    hides_gpus: bool = False  # even where it gets none
    site_cpus: int | None = None
    site_gpus: int | None = None
    script: bool = False  # the command is a batch script
    uses_srun: bool = False
    directives: list[str] = field(default_factory=list)  # #SBATCH lines; the later wins
    sbatch_options: list[str] = field(default_factory=list)  # these beat the lines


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
