"""What tracking at 1 Hz costs, beside CodeCarbon's process mode. Needs Linux and `.[bench]`.

python benchmarks/overhead.py [SECONDS]

Each tracker watches its own copy of one job, all at the same time: three processes that work a
few percent of the time. CodeCarbon's process does nothing but start that job and track it.

CodeCarbon can call web services, so this uses its offline tracker, and moves itself into a network
namespace with nothing but loopback. Where it cannot, it refuses to run.
"""

import importlib.util
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from ecosched.tracker.readings import cpu_clock_s

SETTLE_S = 5
JOB = """
import os, sys, time
if os.fork() and os.fork():
    open(sys.argv[1], "w").close()
while not os.path.exists("stop") and os.path.exists(sys.argv[0]):
    sum(range(100_000))
    time.sleep(0.1)
"""
CODECARBON = """
import subprocess, sys
from codecarbon import OfflineEmissionsTracker
tracker = OfflineEmissionsTracker(
    country_iso_code="DEU", tracking_mode="process", measure_power_secs=1, log_level="error"
)
tracker.start()
subprocess.run(sys.argv[1:])
sys.exit(not tracker.stop())
"""


def enter_empty_network() -> None:
    if [name for _, name in socket.if_nameindex()] == ["lo"]:
        return
    unshare = ["unshare", "--user", "--map-current-user", "--net"]
    try:
        if os.environ.get("ECOSCHED_BENCHMARK_UNSHARED"):
            raise OSError("a new one has other interfaces too")
        subprocess.run([*unshare, "true"], check=True)
    except (OSError, subprocess.SubprocessError) as error:
        sys.exit(f"Refusing to run CodeCarbon without a loopback-only network namespace: {error}")
    os.environ["ECOSCHED_BENCHMARK_UNSHARED"] = "1"
    os.execvp(unshare[0], [*unshare, sys.executable, *sys.argv])


def start(folder: Path, name: str, *tracker: str) -> psutil.Popen:
    """With a bare environment and home, so that no personal settings reach a tracker."""
    environment = {"PATH": os.environ["PATH"], "HOME": str(folder), "TMPDIR": str(folder)}
    environment |= {"ECOSCHED_HOME": str(folder / f"state-{name}"), "ECOSCHED_OFFLINE": "1"}
    command = [sys.executable, *tracker, sys.executable, "-S", "job.py", name]
    return psutil.Popen(command, cwd=folder, env=environment, stdout=subprocess.DEVNULL)


def background(state: Path, module: str) -> psutil.Process:
    for process in psutil.process_iter(["cmdline"]):
        words = " ".join(process.info["cmdline"] or [])
        if str(state) in words and module in words:
            return process
    sys.exit(f"The {module} is not running.")


def measure(folder: Path, seconds: float) -> None:
    (folder / "job.py").write_text(JOB)
    ecosched = ("-m", "ecosched")
    started = {
        "peer": start(folder, "peer", "-c", CODECARBON),
        "run": start(folder, "run", *ecosched, "run", "--intensity=100"),
        "queued": start(folder, "queued", *ecosched, "submit", "--intensity=100", "--duration=1h"),
    }
    try:
        while not all((folder / name).exists() for name in started):
            if any(process.poll() for process in started.values()):
                sys.exit("A tracker failed to start.")
            time.sleep(0.2)
        time.sleep(SETTLE_S)
        watched = {
            "CodeCarbon": started["peer"],
            "supervisor": background(folder / "state-queued", "supervisor"),
            "daemon": background(folder / "state-queued", "daemon"),
            "run": started["run"],
        }
        before_s = {name: cpu_clock_s(process.pid) for name, process in watched.items()}
        time.sleep(seconds)
        spent_s = {name: cpu_clock_s(p.pid) - before_s[name] for name, p in watched.items()}
        rss = {name: process.memory_info().rss for name, process in watched.items()}
    finally:
        (folder / "stop").touch()
    psutil.wait_procs([watched["supervisor"], watched["daemon"]], timeout=30)
    if any(process.wait(60) for process in started.values()):
        sys.exit("A tracker failed, so the figures mean nothing.")
    print(f"Over {seconds:g} s   CPU ms/s  of peer's  memory MB  of peer's  CPU s until then")
    for name in watched:
        print(
            f"{name:10}  {spent_s[name] / seconds * 1000:8.2f}  "
            f"{spent_s[name] / spent_s['CodeCarbon']:9.2f}  {rss[name] / 1e6:9.1f}  "
            f"{rss[name] / rss['CodeCarbon']:9.2f}  {before_s[name]:16.2f}"
        )


if __name__ == "__main__":
    if not importlib.util.find_spec("codecarbon"):
        sys.exit("CodeCarbon is needed: pip install '.[bench]'")
    enter_empty_network()
    with tempfile.TemporaryDirectory() as scratch:
        measure(Path(scratch).resolve(), float(sys.argv[1]) if sys.argv[1:] else 60)
