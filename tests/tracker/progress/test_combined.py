"""A rank's looks and its launcher's, as the hook writes them, on a simulated clock."""

import json
import os
import subprocess

import pytest

from ecosched.tracker.hook.levels import Level, Look
from ecosched.tracker.progress.combined import JobProgress
from ecosched.tracker.records import ProgressSpec, Sample

LAUNCHER = os.getpid()


@pytest.fixture
def rank():
    """A real child, since the tree of processes is read."""
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
        yield child.pid


def watched(folder, rank, rank_seen_s, rank_ends_s):
    """Of 30 epochs, each of ten steps of a second. The launcher outlives the rank."""
    watch = JobProgress(folder, ProgressSpec())
    for at_s in range(1, rank_ends_s + 3):
        levels = {LAUNCHER: []}
        if at_s in rank_seen_s:
            epoch, step = divmod(at_s, 10)
            levels[rank] = [Level("e", "", "epoch", epoch, 30), Level("s", "", "step", step, 10)]
        for pid, loops in levels.items():
            look = Look([loop._asdict() for loop in loops])._asdict()
            record = {"time": at_s, "steps": 0, "ranks": 1, "looks": [look]}
            with open(folder / f"{pid}.looks", "a") as file:
                print(json.dumps(record), file=file)
        living = {LAUNCHER, rank} if at_s < rank_ends_s else {LAUNCHER}
        watch.see_processes(Sample(at_s, at_s, 0, 0, 0, 0), living)
    return watch


def test_a_launchers_looks_do_not_make_a_silent_rank_seem_stalled(tmp_path, rank):
    assert watched(tmp_path, rank, range(1, 30), 300).progress(succeeded=True).done == 30


@pytest.mark.parametrize("succeeded", [None, False], ids=["launcher alive", "job failed"])
@pytest.mark.parametrize("last_seen_s", [200, 284])
def test_a_rank_that_dies_is_not_credited_with_the_rest(tmp_path, rank, last_seen_s, succeeded):
    watch = watched(tmp_path, rank, range(1, last_seen_s + 1), 285)
    seen = watch.progress(succeeded=succeeded)
    assert watch.exact_marks[-1][1] == last_seen_s / 10  # the ends of epochs are written from these
    assert succeeded is None or seen.done == last_seen_s / 10
