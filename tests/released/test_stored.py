"""What every released version stored still opens whole. record.py made the folders."""

import json
import shutil
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import pytest

from ecosched.scheduler.jobs import store
from ecosched.system.home import Home
from ecosched.tracker import records
from ecosched.tracker.run.folder import RunDir

KEPT = sorted(path.parent for path in Path(__file__).parent.glob("*/queue.sql"))
# These follow the plan, the wording or the machine of the day.
MAY_DIFFER = {"reason", "warnings", "notes", "events", "segments", "planned_start", "planned_co2_g"}


def restore(user, kept):
    shutil.copytree(kept, user.state)
    for path in user.state.rglob("*"):
        if path.is_file():
            text = path.read_bytes().replace(b"@ROOT@", bytes(user.root))
            path.write_bytes(text.replace(b"@PYTHON@", sys.executable.encode()))
    with closing(sqlite3.connect(user.state / "queue.db")) as database:
        database.executescript((user.state / "queue.sql").read_text())
    return json.loads((user.state / "shown.json").read_text())


def holds(now, then):
    """Later versions may add keys."""
    if isinstance(then, dict):
        return all(holds(now[key], value) for key, value in then.items() if key not in MAY_DIFFER)
    return now == (pytest.approx(then) if isinstance(then, float) else then)


def schema(path):
    with closing(sqlite3.connect(path)) as database:
        tables = [name for (name,) in database.execute("SELECT name FROM sqlite_master")]
        return {t: {c[1:3] for c in database.execute(f"PRAGMA table_info('{t}')")} for t in tables}


@pytest.mark.parametrize("kept", KEPT, ids=lambda path: path.name)
def test_a_stored_queue_opens_whole_and_its_waiting_job_still_runs(user, kept):
    shown = restore(user, kept)
    for job, then in zip(user.all_jobs(), shown, strict=True):
        assert holds(job, then), (job, then)
    assert user("logs", 1).stdout.endswith("Epoch 6/6 loss 0.5\n")
    store.Store(Home.find(user.root / "fresh")).set_setting("host", "here")
    assert schema(user.state / "queue.db") == schema(user.root / "fresh/queue.db")

    run = RunDir(next(user.state.glob("jobs/*/pilot-1")).with_name("run-1"))
    assert (run.spec().budgets[0].limit, run.result().exit_code) == (1000, 0)
    joules = shown[0]["actual"]["energy_kwh"] * 3.6e6 / shown[0]["pue"]
    assert run.last_sample().energy_j == pytest.approx(joules)

    assert user.finish(user.json("start", 3))["outcome"] == "succeeded"
    assert user("logs", 3).stdout == "resumed\n"


@pytest.mark.slow
@pytest.mark.parametrize("kept", [path for path in KEPT if path.name != "v1"], ids=lambda p: p.name)
def test_stored_jobs_that_are_paused_on_a_site_or_unpiloted_each_finish_once(user, kept):
    restore(user, kept)
    user.write("restored", "")
    for command, job_id in (("resume", 7), ("start", 9), ("start", 3)):
        user(command, job_id)
    user("wait", 7, 9, 11)
    assert [user("logs", job_id).stdout for job_id in (7, 9)] == ["first\nsecond\n", "b\n"]
    assert user.json("show", 11)["pilot"]["work"]["total_epochs"] == 6


def test_the_present_versions_are_among_those_kept():
    dumps = "".join((kept / "queue.sql").read_text() for kept in KEPT)
    assert f"PRAGMA user_version = {store.FORMAT_VERSION};" in dumps
    specs = (path for kept in KEPT for path in kept.rglob("spec.json"))
    assert records.FORMAT_VERSION in {json.loads(path.read_text())["version"] for path in specs}
