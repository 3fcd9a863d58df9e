"""How quick the commands are, and how small things stay, as ratios within this run.

python benchmarks/responsiveness.py

Needs Linux and `.[bench]`. Like overhead.py, it runs with nothing but loopback.
"""

import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import psutil
from overhead import background, enter_empty_network

from ecosched.scheduler.daemon.queue import Queue
from ecosched.scheduler.jobs.job import Job
from ecosched.system.home import Home
from ecosched.tracker.readings import cpu_clock_s
from ecosched.tracker.records import Sample

ECOSCHED = str(Path(sys.executable).with_name("ecosched"))
WAITING = ["--region=DE", "--duration=10m", "--not-before=2h", "--deadline=7d", "true"]
CODECARBON = """
from codecarbon import OfflineEmissionsTracker
tracker = OfflineEmissionsTracker(country_iso_code="DEU", log_level="error")
tracker.start()
tracker.stop()
"""


class Desk:
    """A state folder, and commands run against it."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir()
        self.folder, self.state = folder, folder / "state"
        self.environment = {"PATH": os.environ["PATH"], "HOME": str(folder), "TMPDIR": str(folder)}
        self.environment |= {"ECOSCHED_HOME": str(self.state), "ECOSCHED_OFFLINE": "1"}

    def seconds(self, *command: str, **more: str) -> float:
        began_s, environment = time.perf_counter(), self.environment | more
        subprocess.run(command, cwd=self.folder, env=environment, capture_output=True, check=True)
        return time.perf_counter() - began_s

    def queue(self) -> Queue:
        return Queue(Home(self.state, self.state / "config.toml"))

    def fill(self, finished: int, waiting: int) -> None:
        """With copies of a job that really ran, and of one really submitted, in varied lengths."""
        self.seconds(ECOSCHED, "run", "--region=DE", "true")
        self.seconds(ECOSCHED, "submit", *WAITING)
        self.seconds(ECOSCHED, "daemon", "stop")
        store, rng = self.queue().store, random.Random(0)
        with store.transaction():
            for job, count in ((store.get(1), finished), (store.get(2), waiting)):
                for _ in range(count - 1):
                    fresh = {"id": None, "key": Job.model_fields["key"].default_factory()}
                    if job.estimate:
                        length_s = rng.uniform(60, 900)
                        lengths = {"duration_s": length_s, "duration_range_s": (length_s,) * 2}
                        fresh |= {"estimate": replace(job.estimate, **lengths), "plan": None}
                    store.add(job.with_values(fresh), "Submitted.")
        self.seconds(ECOSCHED, "queue")


def compare(title: str, ours, theirs, rounds: int = 9, pause_s: float = 0.0) -> None:
    pairs = []
    for _ in range(rounds + 1):
        time.sleep(pause_s)
        pairs.append((theirs(), ours()))
    theirs_s, ours_s = map(statistics.median, zip(*pairs[1:], strict=True))
    print(f"{title}: {ours_s:.3f} s against {theirs_s:.3f} s, {ours_s / theirs_s:.2f}x", flush=True)


def starting(desk: Desk) -> None:
    def click() -> float:
        return desk.seconds(sys.executable, "-c", "import click")

    words = {"_ECOSCHED_COMPLETE": "bash_complete", "COMP_WORDS": "ecosched s", "COMP_CWORD": "1"}
    compare("--help, against importing click", lambda: desk.seconds(ECOSCHED, "--help"), click, 21)
    compare("Completion, the same", lambda: desk.seconds(ECOSCHED, **words), click, 21)
    compare(
        "run -- true, against CodeCarbon's start and stop",
        lambda: desk.seconds(ECOSCHED, "run", "--", "true"),
        lambda: desk.seconds(sys.executable, "-c", CODECARBON),
        rounds=5,
    )


def at_scale(small: Desk, large: Desk) -> None:
    small.fill(5, 5)
    large.fill(10_000, 1_000)
    try:
        for command in (["queue"], ["submit", *WAITING]):
            compare(
                f"{command[0]} with 10,000 finished and 1,000 waiting, against 10 jobs",
                lambda command=command: large.seconds(ECOSCHED, *command),
                lambda command=command: small.seconds(ECOSCHED, *command),
                rounds=5,
                pause_s=1.0,
            )
        daemon = background(large.state, "daemon")
        time.sleep(3)
        before_s, before_bytes = cpu_clock_s(daemon.pid), daemon.memory_info().rss
        time.sleep(120)
        print(
            f"The daemon with 1,000 waiting: {(cpu_clock_s(daemon.pid) - before_s) / 120:.2%} of a "
            f"core, {len(daemon.children())} children, {before_bytes / 1e6:.0f} MB, and "
            f"{daemon.memory_info().rss / before_bytes:.2f}x that two minutes later"
        )
    finally:
        for desk in (small, large):
            desk.seconds(ECOSCHED, "daemon", "stop")


def peaks_mb(desk: Desk, printed_mb: int, days: int) -> list[float]:
    """Of the supervisor and the daemon, once the daemon has priced the run."""
    script = f"yes 'step 1/9' | head -c {printed_mb}M; touch up; until [ -e go ]; do sleep .1; done"
    desk.seconds(ECOSCHED, "submit", *WAITING)
    desk.seconds(ECOSCHED, "submit", "--now", "--region=DE", "--duration=1h", "sh", "-c", script)
    try:
        while not (desk.folder / "up").exists():
            time.sleep(0.1)
        time.sleep(3)
        queue = desk.queue()
        run = queue.folder(queue.store.get(2)).run()
        processes = [background(desk.state, name) for name in ("supervisor", "daemon")]
        peaks = [peak_mb(processes[0])]
        processes[0].suspend()
        if days:  # the record of a long run, in place of this one's
            began = time.time() - days * 86400
            with open(run.samples_file, "w") as file:
                file.write(",".join(Sample._fields) + "\n")
                for s in range(days * 86400):
                    file.write(",".join(map(str, Sample(began + s, s, s, s, s, s))) + "\n")
        (desk.folder / "go").touch()
        time.sleep(0.5)
        processes[0].kill()  # or it would add its own, smaller totals
        while queue.store.get(2).state != "done":
            time.sleep(0.5)
        return [*peaks, peak_mb(processes[1])]
    finally:
        (desk.folder / "go").touch()
        desk.seconds(ECOSCHED, "daemon", "stop")


def peak_mb(process: psutil.Process) -> float:
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6


def main(scratch: Path) -> None:
    starting(Desk(scratch / "starting"))
    at_scale(Desk(scratch / "small"), Desk(scratch / "large"))
    quiet = peaks_mb(Desk(scratch / "quiet"), 1, 0)
    heavy = peaks_mb(Desk(scratch / "heavy"), 500, 30)
    for name, quiet_mb, heavy_mb in zip(("supervisor", "daemon"), quiet, heavy, strict=True):
        print(
            f"The {name}'s peak, with 500 MB printed and a 30-day record: {heavy_mb:.0f} MB, "
            f"{heavy_mb / quiet_mb:.2f}x that of a brief, quiet job"
        )


if __name__ == "__main__":
    enter_empty_network()
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder).resolve())
