"""The files that belong to one job."""

from dataclasses import asdict

from ecosched import atomic
from ecosched.data.grid import Grid
from ecosched.data.series import Series
from ecosched.home import Home
from ecosched.scheduler.jobs import Job
from ecosched.tracker.rundir import RunDir


class JobFolder:
    def __init__(self, home: Home, job: Job) -> None:
        self._job = job
        self.path = home.jobs / job.key
        self.launch_file = self.path / "launch.json"  # holds the environment, so may hold secrets
        self.intensity_file = self.path / "intensity.json"
        self.snapshot = self.path / "snapshot"
        self.owner_lock = self.path / "owner.lock"  # held by the command that waits on an estimate

    def run(self, name: str | None = None) -> RunDir:
        """A run by name, or the latest."""
        return RunDir(self.path / (name or self._job.run_name or "none"))

    def keep_intensity(self, series: Series) -> None:
        atomic.make_private_dir(self.path)
        atomic.write_json(self.intensity_file, asdict(series))

    def grid(self) -> Grid:
        source = self._job.source
        stored = atomic.read_json(self.intensity_file) if source.kind == "file" else None
        return Grid(source, Series(**stored) if stored else None)
