import json
import os
import subprocess
import sys

import psutil
import pytest
from support.user import eventually

from ecosched.tracker import readings
from ecosched.tracker.processes import Identity, ProcessTree
from ecosched.tracker.readings import TaskClock

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's process accounts")

# Each process writes down the CPU time that the kernel gave it.
BURN = """
import os, signal, sys, time
def burn(seconds):
    while time.process_time() < seconds: pass
    os.write(1, b"%f " % time.process_time())
    os._exit(0)
def until_all_have_ended():
    try:
        while True: os.wait()
    except ChildProcessError: pass
"""
IGNORING = "signal.signal(signal.SIGCHLD, signal.SIG_IGN)\n"
BRIEF = "for _ in range(10):\n    os.fork() or burn(0.08)\n    until_all_have_ended()"
TREES = {
    "brief children": BRIEF,
    "orphan outliving the job": "os.fork() or (os.setsid(), os.fork() or burn(0.8), os._exit(0))",
    "ignored children": IGNORING + BRIEF,
}
WATCH = """
import json, os, subprocess, sys, time
from ecosched.tracker import processes
if sys.argv[2] == "forbidden":
    processes.TaskClock.open = lambda: None
tree = processes.ProcessTree()
processes.keep_orphans()
job = subprocess.Popen([sys.executable, "-S", "-c", sys.argv[1]], stdout=subprocess.PIPE)
try:
    while True:
        tree.usage()
        os.waitpid(-1, os.WNOHANG)[0] or time.sleep(0.02)
except ChildProcessError:
    usage = tree.usage()
print(json.dumps([sum(map(float, job.stdout.read().split())), usage.cpu_s, usage.misses_children]))
"""


def watch(job, task_clock="allowed"):
    command = [sys.executable, "-c", WATCH, BURN + job + "\nburn(0)", task_clock]
    return json.loads(subprocess.check_output(command))


@linux_only
@pytest.mark.parametrize("name", TREES)
def test_cpu_time_of_the_whole_tree(name):
    if name == "ignored children" and not TaskClock.open():
        pytest.skip("this host forbids perf events")
    truth_s, cpu_s, misses_children = watch(TREES[name])
    assert truth_s > 0.8
    # The task clock includes what a hypervisor takes away.
    assert 0.97 * truth_s < cpu_s < truth_s * (1.25 if name == "ignored children" else 1.03)
    assert not misses_children


@linux_only
def test_without_a_task_clock_ignored_children_are_polled_and_the_doubt_is_known():
    truth_s, cpu_s, misses_children = watch(TREES["ignored children"], "forbidden")
    assert 0.5 * truth_s < cpu_s < 1.03 * truth_s
    assert misses_children


@pytest.fixture
def start():
    started = []

    def start(script):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        started.append(subprocess.Popen([sys.executable, "-uSc", BURN + script], **pipes))
        return started[-1]

    yield start
    for process in started:
        process.communicate()


def step(process):
    process.stdin.write(b"\n")
    process.stdin.flush()
    return process.stdout.readline()


@linux_only
def test_a_rooted_tree_counts_waited_children_and_not_its_watchers(start):
    root = start("input()\nos.fork() or burn(0.3)\nos.wait()\nprint(time.process_time())\ninput()")
    tree = ProcessTree(root=root.pid)
    tree.usage()
    start("burn(0.2)").wait()
    truth_s = sum(map(float, step(root).split()))
    usage = tree.usage()
    assert usage.pids == {root.pid}
    assert usage.cpu_s == pytest.approx(truth_s, abs=0.025)
    step(root)
    root.wait()
    assert tree.usage().cpu_s >= usage.cpu_s
    assert tree.alive() == []


def test_a_watcher_below_the_root_leaves_itself_out():
    script = (
        "import os\nfrom ecosched.tracker.processes import ProcessTree\n"
        "pids = ProcessTree(root=os.getppid()).usage().pids\n"
        "print(os.getppid() in pids, os.getpid() in pids)"
    )
    assert subprocess.check_output([sys.executable, "-c", script]) == b"True False\n"


@linux_only
def test_memory_that_forks_share_counts_once(start):
    root = start(
        "data = b'x' * 100_000_000\nreader, writer = os.pipe()\ninput()\n"
        "for _ in range(3):\n    os.fork() or (os.close(writer), os.read(reader, 1), os._exit(0))\n"
        "print()\nsys.stdin.read()"
    )
    tree = ProcessTree(root=root.pid)
    step(root)
    usage = tree.usage()
    assert len(usage.pids) == 4
    assert 100e6 < usage.memory_bytes < 125e6


def test_a_tree_without_proc(start, monkeypatch):
    monkeypatch.setattr(readings, "HAS_PROC", False)
    root = start(
        "input()\nif not os.fork():\n    while time.process_time() < 0.2: pass\n"
        "    print()\n    input()\n    os._exit(0)\nos.wait()\nprint()\nsys.stdin.read()"
    )
    tree = ProcessTree(root=root.pid)
    step(root)
    assert len(tree.alive()) == 2
    step(root)
    eventually(lambda: tree.usage().pids == {root.pid})
    assert 0.18 < tree.usage().cpu_s < 0.35
    assert os.getpid() not in tree.usage().pids


def test_a_corrected_clock_does_not_make_a_process_new(start, monkeypatch):
    """As on macOS, where psutil moves create_time() with the clock."""
    monkeypatch.setattr(readings, "HAS_PROC", False)
    root = start("input()\nwhile time.process_time() < 0.2: pass\nprint()\nsys.stdin.read()")
    step(root)
    tree, identity = ProcessTree(root=root.pid), Identity.of(root.pid)
    before_s = tree.usage().cpu_s
    monkeypatch.setattr(psutil.Process, "create_time", lambda self: 1234.5)
    assert [process.pid for process in tree.alive()] == [root.pid]
    assert tree.usage().cpu_s == pytest.approx(before_s, abs=0.02)
    assert identity.find()
