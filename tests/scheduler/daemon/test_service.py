"""The service. No user session of systemd or launchd is here: scripts stand in for their tools."""

import plistlib
import re
import shlex
import shutil
import subprocess

import pytest
from support.user import SYSTEMCTL, eventually, is_alive, skip_outside_ci, stand_in

from ecosched.scheduler.daemon import service
from ecosched.system.home import Home


def test_systemd_accepts_the_unit_for_an_awkward_folder(tmp_path):
    if not shutil.which("systemd-analyze"):
        skip_outside_ci("systemd-analyze is not installed")
    state = tmp_path / 'a "b" 100% $HOME\\é\n'
    unit = service.Systemd(Home(state, state / "config.toml"))
    (tmp_path / unit.file.name).write_text(unit.text())
    checked = subprocess.run(
        ["systemd-analyze", "verify", "--man=no", tmp_path / unit.file.name],
        env={"PATH": "/usr/bin:/bin", "SYSTEMD_LOG_LEVEL": "debug", "LANG": "C.UTF-8"},
        capture_output=True,
        text=True,
    )
    assert checked.returncode == 0
    assert not re.search(rf"{unit.file.name}:\d+:", checked.stderr)
    assert "KillMode: process" in checked.stdout
    # As systemd read it back; it turns $$ into $ only when it starts the command.
    command_line = re.search("Command Line: (.*ecosched.*)", checked.stdout)[1]
    assert shlex.split(command_line)[5].replace("\\n", "\n") == str(state).replace("$", "\\$\\$")


def test_the_launchd_agent_spares_running_jobs(tmp_path):
    agent = plistlib.loads(service.Launchd(Home(tmp_path / "<a>", tmp_path)).text().encode())
    assert agent["ProgramArguments"][-2] == str(tmp_path / "<a>")
    assert (agent["RunAtLoad"], agent["AbandonProcessGroup"]) == (True, True)
    assert "~/Documents" in service.Launchd(Home(tmp_path, tmp_path)).caveat()


@pytest.mark.slow
def test_a_service_takes_over_starts_the_jobs_and_hands_back(user):
    stand_in(user, SYSTEMCTL)
    later = ["--duration=1s", "--not-before=1h", "true"]
    assert "service install" in " ".join(user("submit", *later).stderr.split())
    assert "reboot" not in user("submit", *later).stderr
    ordinary = user.json("daemon status")["pid"]

    status = user.json("service install")
    assert (status["installed"], status["running"]) == (True, True)
    assert "enable-linger" in status["caveat"]
    assert not is_alive(ordinary)
    job = user.json(
        "submit", "--duration=1h", "--now", "sh", "-c", "until [ -e go ]; do sleep .1; done"
    )
    eventually((user.run_folder() / "meters.json").exists)  # until its exec, the job looks like one
    (supervisor,) = user.processes("tracker.supervisor")
    assert supervisor.ppid() == user.json("daemon status")["pid"]

    user("service", "install")  # a restart
    assert user.json("service uninstall")["installed"] is False
    assert user.processes("scheduler.resident") == []
    assert user.json("daemon status")["running"]
    user.write("go", "")
    assert user.finish(job)["outcome"] == "succeeded"


def test_without_a_user_session_nothing_is_left_installed(user):
    stand_in(user, "#!/bin/sh\necho Failed to connect to bus >&2; exit 1")
    message = user.error("service", "install", status=1)
    assert "Failed to connect to bus" in message
    assert "@reboot" in message
    assert list(user.home.rglob("*.service")) == []
