"""A job inherits what it would from its submitter's shell, whichever shell started the daemon."""

import json
import os
import shlex
import subprocess
import sys

import pytest
from support.user import SYSTEMCTL, eventually, stand_in

from ecosched.errors import InputError
from ecosched.tracker.meters import hardware

# Not in Python, which changes some of these as it starts.
SHOW = r"""
grep -E '^(Umask|Sig(Blk|Ign)|Cpus_allowed):' /proc/self/status; cat /proc/self/limits
nice; ionice; chrt -p $$ | cut -d: -f2; echo "${LC_CTYPE-no locale}"; ls -1 /proc/self/fd
"""
# Root could undo any limit, so it gives that up.
ORDINARY = "setpriv --bounding-set=-sys_nice,-sys_resource " * (os.getuid() == 0)
LATER = "ecosched submit --json --duration=1s --not-before=1h"


def shell(user, script, status=0):
    command = [*shlex.split(ORDINARY), "bash", "-c", script]
    options = {"cwd": user.project, "env": user.env, "stdin": subprocess.DEVNULL, "text": True}
    done = subprocess.run(command, capture_output=True, timeout=120, **options)
    assert done.returncode == status, done.stderr
    return done.stdout, " ".join(done.stderr.split())


def run_by_the_daemon(user, job):
    """No command of ours runs meanwhile, so none can have started it."""
    eventually(lambda: list(user.state.glob("jobs/*/run-1/result.json")))
    return user.finish(json.loads(job))


@pytest.mark.slow
@pytest.mark.parametrize(
    "daemons",
    [
        "ulimit -Sv 9000000; ulimit -St 900; trap '' INT USR1 TERM; ionice -c3 chrt -b 0",
        "ulimit -v 9000000 -t 900 -s 4096; nice -n 7",
    ],
)
def test_a_delayed_job_and_its_pilot_inherit_from_the_submitter(user, daemons):
    user.write("show.sh", SHOW)
    shell(user, f"{daemons} {LATER} true")
    mine = "unset LANG; ulimit -Ss hard; ulimit -Sn 333; ulimit -c 0; umask 027; trap '' HUP USR2"
    mine += "; nice -n 2 ionice -c2 -n6 env --block-signal=ALRM"
    bare, _ = shell(user, f"{mine} bash show.sh")
    job, said = shell(user, f"{mine} ecosched submit --json --not-before=8s --intensity=1 show.sh")
    assert run_by_the_daemon(user, job)["warnings"] == []
    assert user("logs", 2).stdout == user("logs", 2, "--pilot").stdout == bare
    assert shell(user, f"{mine} ecosched run show.sh")[0] == bare
    assert "cannot have" not in said


@pytest.mark.slow
def test_what_a_service_cannot_give_is_said_at_submission(user):
    stand_in(user, SYSTEMCTL)
    shell(user, "ulimit -v 9000000; ecosched service install")
    job, said = shell(user, "ecosched submit --json --duration=1s --now sh -c 'ulimit -v'")
    assert "cannot have your `ulimit -v`" in said
    (warning,) = user.finish(json.loads(job))["warnings"]
    assert "`ulimit -v`" in warning
    assert user("logs", 1).stdout == "9000000\n"


@pytest.mark.slow
def test_a_daemon_from_a_tight_shell_gives_way_to_any_command_from_a_freer_one(user):
    shell(user, f"{LATER} true; ecosched daemon stop; nice ecosched daemon start")
    shell(user, "ecosched queue")
    assert os.getpriority(os.PRIO_PROCESS, user.json("daemon status")["pid"]) == os.nice(0)


@pytest.mark.slow
def test_a_command_from_a_tight_shell_leaves_the_start_to_the_daemon(user):
    shell(user, f"{LATER} sh -c 'ulimit -t; nice'")
    shell(user, "ulimit -t 900; nice ecosched start 1; nice ecosched wait 1")
    assert user("logs", 1).stdout.split() == ["unlimited", str(os.nice(0))]


def test_run_passes_on_its_input_and_descriptors(user):
    script = "seq 3 | ecosched run sh -c 'wc -l; wc -l < $0; echo kept >&7' <(seq 5) 7> seven"
    assert shell(user, script)[0].split() == ["3", "5"]
    assert (user.project / "seven").read_text() == "kept\n"


def test_submit_refuses_a_descriptor_in_the_arguments(user):
    assert "lasts only as long" in shell(user, "ecosched submit wc -l <(seq 5)", status=2)[1]
    assert not list(user.state.glob("jobs/*"))


@pytest.mark.slow
def test_submit_leaves_its_input_alone_and_says_what_the_job_will_miss(user):
    loop = f"seq 2 | while read n; do {LATER} echo $n > /dev/null; echo $n; done"
    printed, said = shell(user, loop)
    assert (printed, said.count("`--stdin` keeps it")) == ("1\n2\n", 1)
    assert "descriptor 3" in shell(user, f"{LATER} true 3< /dev/null")[1]
    assert "arning" not in shell(user, f"{LATER} true")[1]
    forwarded = "SSH_CONNECTION=x SSH_AUTH_SOCK=gone"
    assert "forwarded agent" in shell(user, f"{forwarded} {LATER} sh -c 'git push -q'")[1]


@pytest.mark.slow
def test_kept_input_reaches_the_pilot_the_run_and_a_retry(user):
    job = """sh -c 'od -An -tx1; [ "$ECOSCHED_PILOT" ] || [ -e again ]'"""
    _, said = shell(user, rf"printf 'a\0\377' | ecosched submit --stdin --now {job}")
    assert "redirected" not in said
    user.finish({"id": 1}, status=1)
    user.write("again", "")
    user.finish(user.json("retry", 1))
    for flags in ([], ["--pilot"]):
        assert user("logs", 1, *flags).stdout.split() == ["61", "00", "ff"]
    assert not list(user.state.glob("jobs/*/stdin"))


@pytest.mark.slow
def test_each_tick_of_a_schedule_gets_the_kept_input(user):
    shell(user, "seq 5 | ecosched submit --stdin --duration=1s --cron '* * * * * */3' wc -l")
    eventually(lambda: len(list(user.state.glob("jobs/*/run-1/result.json"))) >= 2)
    assert user("logs", 2).stdout == user("logs", 3).stdout == "5\n"


@pytest.mark.parametrize(
    ("script", "typed", "hinted"),
    [
        ("pass", ["--deadline", "2h"], "--deadline"),
        ("pass", ["--lr=1", "--gpus=2"], "--gpus"),
        ("'--gpus', '--deadline'", ["--gpus=2", "--deadline=2h"], None),
    ],
)
def test_an_option_of_ours_after_the_script_gets_a_hint(user, script, typed, hinted):
    user.write("train.py", script)
    said = user("estimate", "--duration=1s", sys.executable, "train.py", *typed).stderr
    hints = [line.split()[1] for line in said.splitlines() if line.startswith("Hint:")]
    assert hints == ([hinted] if hinted else [])


@pytest.mark.parametrize(
    ("own", "files"),
    [
        ("0::/", {"memory.max": 10**9, "cpu.max": "50000 100000"}),  # a container
        (
            "0::/user.slice/job",
            {
                "user.slice/memory.max": 10**9,
                "user.slice/job/memory.max": "max",
                "user.slice/job/cpu.max": "100000 100000",
                "other/memory.max": 5,
            },
        ),
        (
            "4:memory:/docker/ab\n2:cpu,cpuacct:/docker/ab",  # seen from inside as the top
            {
                "memory/memory.limit_in_bytes": 10**9,
                "cpu/cpu.cfs_quota_us": 90000,
                "cpu/cpu.cfs_period_us": 100000,
            },
        ),
    ],
)
def test_limits_of_containers_and_cgroups_are_the_capacity(tmp_path, own, files):
    for name, text in [("../../../proc/self/cgroup", own), *files.items()]:
        (path := (tmp_path / "sys/fs/cgroup" / name).resolve()).parent.mkdir(
            parents=True, exist_ok=True
        )
        path.write_text(f"{text}\n")
    assert (hardware.usable_memory_bytes(tmp_path), hardware.usable_cpus(tmp_path)) == (10**9, 1)


def test_jobs_are_planned_within_that_memory(client, monkeypatch):
    monkeypatch.setattr(hardware, "usable_memory_bytes", lambda: 10**9)
    with pytest.raises(InputError, match="--memory is more than the 1"):
        client.estimate("true", duration="1h", memory="2GB")
