"""Version 0.1 is really installed, left with work of every kind, and upgraded in place."""

import subprocess
import sys

import pytest
from released.test_stored import holds
from support.user import ROOT, SYSTEMCTL, eventually, stand_in

pytestmark = [pytest.mark.packaging, pytest.mark.timeout(900)]
RELEASED = "b857e9d"
FIGURES = ("predicted", "pilot", "deadline", "submitted_at", "pue", "command")
QUICK = ("--duration=10s", "--power=100")


def install(venv, source):
    subprocess.run([sys.executable, "-m", "venv", venv], check=True)
    subprocess.run([venv / "bin/pip", "install", "--quiet", source], check=True)


@pytest.fixture
def released(user):
    (source := user.root / "released").mkdir()
    archive = subprocess.run(
        ["git", "archive", RELEASED], cwd=ROOT, capture_output=True, check=True
    )
    subprocess.run(["tar", "-x", "-C", source], input=archive.stdout, check=True)
    install(user.root / "venv", source)
    user.program = [user.root / "venv/bin/ecosched"]
    user.env["PATH"] = "/usr/bin:/bin"
    user.configure("intensity = 100")
    return source


def counted(name, then="true"):
    return "sh", "-c", f"echo {name} >>runs; {then}"


@pytest.mark.parametrize("with_service", [True, False])
def test_all_that_was_under_way_finishes_once_with_its_figures(user, released, with_service):
    install(user.root / "far", released)
    user("site", "add", "stays", "--intensity=50", "--python", user.root / "far/bin/python")
    user("site", "add", "follows", "--intensity=50")
    if with_service:
        stand_in(user, SYSTEMCTL)
        user("service", "install")
    gate = "until [ -e go ]; do sleep 0.2; done"
    finished = user.json("run", *counted("finished"))
    user("submit", *QUICK, *counted("running", gate))
    user("submit", *QUICK, "--not-before=1h", *counted("waiting"))
    user("submit", *QUICK, "--site=stays", "--not-before=1h", *counted("old site"))
    user("submit", *QUICK, "--site=follows", *counted("running there", gate))
    user("submit", *QUICK, "--site=follows", "--not-before=1h", *counted("handed over"))
    user("submit", *QUICK, "--cron=* * * * * */20", "--deadline=1m", "true")
    eventually(lambda: [user.json("show", n)["state"] for n in (2, 5)] == ["running"] * 2)
    before = user.all_jobs()[:7]

    install(user.root / "venv", ROOT)
    if with_service:  # as systemd does, from the unit that the old version wrote
        eventually(lambda: not user.processes("scheduler.resident"))
        [unit] = user.home.rglob("*.service")
        assert "-m ecosched.scheduler.resident" in unit.read_text().replace('"', "")
        subprocess.run(["systemctl", "--user", "restart", unit.name], env=user.env, check=True)
    eventually((user.state / "queue.v1.db").exists)  # by the daemon, with no command typed
    assert user.json("service status")["running"] == with_service
    ticked = len(user.all_jobs())
    user.write("go", "")
    for job_id in (3, 4, 6):
        user("start", job_id)
    user("wait", 2, 3, 4, 5, 6)
    eventually(lambda: len(user.all_jobs()) > ticked)
    assert user.finish({"id": ticked + 1})["schedule_id"] == 7

    names = ["finished", "handed over", "old site", "running", "running there", "waiting"]
    assert sorted((user.project / "runs").read_text().splitlines()) == names
    after = user.all_jobs()
    for then, now in zip(before[:6], after, strict=False):
        assert all(holds(now[key], then[key]) for key in FIGURES), (then, now)
    assert holds(after[0]["actual"], finished["actual"])
    assert "site check stays --install" in " ".join(after[3]["warnings"])
    assert "upgrades it" in " ".join(user("site", "check", "stays").stdout.split())
