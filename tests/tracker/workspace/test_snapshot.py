"""Snapshots and their working copies. test_differential.py takes them through the queue."""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import pytest
from support import random_edits
from support.trees import become, tree
from support.user import eventually, rewritten

from ecosched.scheduler.jobs.store import Store
from ecosched.system.atomic import remove_tree
from ecosched.system.home import Home
from ecosched.tracker.launch import Launch
from ecosched.tracker.records import Predecessor, RunSpec
from ecosched.tracker.workspace import edits, mirror, old_snapshot, snapshot, working_copy
from ecosched.tracker.workspace.working_copy import WorkingCopy

LARGE_BYTES = 200


@pytest.fixture(autouse=True)
def _small_limits(monkeypatch):
    monkeypatch.setattr(snapshot, "LARGEST_FILE_BYTES", LARGE_BYTES - 1)
    monkeypatch.setattr(mirror, "MOST_SIBLINGS", 10)
    monkeypatch.setattr(snapshot, "LARGEST_FOLDER_ENTRIES", 20)


class Frozen:
    """A job with a snapshot, without the queue."""

    def __init__(self, user, *argv, project=None, **options):
        self.project = project or user.project
        self.launch = Launch(["sh", *argv], str(self.project), user.env)
        self.folder = user.state / "jobs" / os.urandom(4).hex()
        frozen = str(self.folder / "snapshot")
        self.warnings = snapshot.freeze([self.launch], frozen, str(user.state), **options)
        self.copy = WorkingCopy.of(frozen)

    def enter(self, run="run-1", chain=()):
        root, self.warnings = self.copy.enter(self.folder / run, chain)
        return Path(root + str(self.project))

    def leave(self, run="run-1"):
        return self.copy.leave(self.folder / run)

    def run(self, script, **how):
        output = sh(script, self.enter(**how))
        self.warnings += self.leave()
        return output


def sh(script, folder):
    return subprocess.check_output(["sh", "-ec", script], cwd=folder, text=True)


@pytest.mark.parametrize("seeds", [range(15), pytest.param(range(15, 150), marks=pytest.mark.slow)])
def test_random_edits_leave_what_they_would_without_a_snapshot(user, seeds, monkeypatch, capsys):
    for seed in seeds:
        results = []
        for frozen in (False, True):
            remove_tree(user.project)
            random_edits.populate(user.project, LARGE_BYTES)
            job = Frozen(user, only_code=seed % 5 == 0) if frozen else None
            monkeypatch.chdir(job.enter() if job else user.project)
            if job:
                job.enter("run-2")
            random_edits.main(seed, LARGE_BYTES, 20)
            warnings = job.leave("run-2") if job else []  # a sibling that ends half-way
            for part in range(4):
                random_edits.main(seed * 4 + part + 1000, LARGE_BYTES, 5)
                warnings += job.copy.publish(job.folder / "run-1") if job and seed % 2 else []
            random_edits.main(seed + 10**6, LARGE_BYTES, 5)
            warnings += job.leave() if job else []
            results.append(
                [seed, capsys.readouterr().out.split("\n"), tree(user.project), warnings]
            )
        for got, wanted in zip(results[1][1:], results[0][1:], strict=True):
            assert got == wanted, seed
        remove_tree(user.state)


def test_edits_do_not_reach_the_job_and_the_job_does_not_undo_them(user):
    sh("for f in code.py gone.py edited removed; do echo old > $f; done", user.project)
    job = Frozen(user)
    sh("rm gone.py; for f in added edited removed; do echo mine > $f; done", user.project)
    inside = job.enter()
    user.write("code.py", "while it runs")
    script = "cat code.py gone.py; ls; rm removed; echo job | tee added > edited"
    assert sh(script, inside).split() == ["old", "old", "code.py", "edited", "gone.py", "removed"]
    stays, *set_aside = job.leave()
    assert sh("cat added edited removed code.py", user.project) == "mine\n" * 3 + "while it runs"
    assert not (user.project / "gone.py").exists()
    assert stays.endswith("/removed.")
    assert [Path(w.rpartition("version is ")[2]).read_text() for w in set_aside] == ["job\n"] * 2


def test_jobs_that_overlap_share_their_files_and_others_add_their_lines(user):
    user.write("results.csv", "name\n")
    first, second = Frozen(user), Frozen(user)
    user.write("code.py", "")
    other = Frozen(user)
    insides = [job.enter() for job in (first, second, other)]
    assert insides[0] == insides[1] != insides[2]
    for job, inside in zip((first, second, other), insides, strict=True):
        sh("echo row >> results.csv", inside)
        assert job.leave() == []
    assert (user.project / "results.csv").read_text() == "name\n" + "row\n" * 3
    assert not list(user.state.glob("copies/*/files"))


def test_snapshots_that_run_in_turn_build_on_each_others_results(user):
    user.write("count", "0")
    for job in [Frozen(user) for _ in range(3)]:
        job.run(
            "n=$(($(cat count) + 1)); echo $n > count; mkdir -p runs; ls runs | wc -l > runs/$n"
        )
        assert job.warnings == []
    assert sh("cat count runs/*", user.project).split()[0] == "3"
    assert len(list(user.project.glob("runs/*"))) == 3


def test_a_restart_finds_its_checkpoint_in_a_folder_that_the_user_made_meanwhile(user):
    job = Frozen(user)
    (user.project / "out").mkdir(0o700)
    job.run("mkdir -p out; echo 7 > out/step")
    assert job.run("cat out/step") == "7\n"
    assert (user.project / "out").stat().st_mode & 0o777 == 0o700


def test_results_show_while_it_runs_but_the_users_files_go_only_at_its_end(user, monkeypatch):
    monkeypatch.setattr(working_copy, "_PUBLISH_EVERY_S", 0.02)
    user.write("scrap", "")
    job = Frozen(user)
    with ExitStack() as running:
        spec = RunSpec("", snapshot=str(job.folder / "snapshot"))
        inside = working_copy.begin(job.launch, spec, job.folder / "run-1", running, []).directory
        for epoch in (1, 2):
            sh(f"rm -f scrap epoch*; touch epoch{epoch} a.db a.db-journal", inside)
            wanted = [f"epoch{epoch}", "scrap"]
            eventually(lambda: sorted(os.listdir(user.project)) == wanted)  # noqa: B023
    sh("rm a.db-journal", inside)
    assert (job.leave(), sorted(os.listdir(user.project))) == ([], ["a.db", "epoch2"])


@pytest.mark.slow
def test_a_job_that_a_snapshot_submits_runs_in_the_project(user):
    later = 'ecosched submit --snapshot --duration=1s --now --after=1 "$PWD/next.sh"'
    user.write("job.sh", f"echo 'pwd > out' > next.sh; {later}")
    user("submit", "--snapshot", "--duration=1s", "--now", "--wait", "job.sh")
    user("wait", 2)
    assert (user.project / "out").read_text() == f"{user.project}\n"


def test_a_chain_sees_what_its_earlier_jobs_wrote_but_not_the_users_edits(user):
    sh("for f in code.py a.yaml b.yaml data notes stale; do echo old > $f; done", user.project)
    job = Frozen(user, after=[1])
    sh("echo mine | tee notes > b.yaml", user.project)
    time.sleep(0.2)  # file times are coarse
    began = time.time()
    sh("echo new | tee code.py a.yaml data > made; rm stale", user.project)
    seen = job.run("grep '' *", chain=[Predecessor(began, time.time(), None)])
    assert dict(line.split(":") for line in seen.split()) == {
        **dict.fromkeys(["a.yaml", "data", "made"], "new"),
        **dict.fromkeys(["b.yaml", "code.py", "notes"], "old"),
    }
    assert [warning.rpartition(": ")[2] for warning in job.warnings] == ["a.yaml.", "notes."]


def test_a_schedule_freezes_only_code_and_settings(user):
    names = "job.py run.yaml params.json x.json data.json in.csv"
    sh(f"for f in {names} gone.csv; do echo old > $f; done", user.project)
    job = Frozen(user, "--config", "x.json", only_code=True)
    for word in ("monday", "tuesday"):
        sh(f"rm -f gone.csv; for f in {names} new.csv; do echo {word} > $f; done", user.project)
        assert (
            job.run(f"cat {names} new.csv; test ! -e gone.csv").split() == ["old"] * 4 + [word] * 3
        )


def test_a_folder_that_is_too_big_to_freeze_can_be_renamed_but_is_never_deleted(user):
    sh(
        "for d in data cache; do mkdir $d; for n in $(seq 30); do : > $d/$n; done; done",
        user.project,
    )
    job = Frozen(user)
    assert job.warnings == ["Too big for the snapshot, so read live: cache, data."]
    job.run("mv data old; mkdir data; : > data/new; : > old/more; rm -r cache")
    assert [len(os.listdir(user.project / n)) for n in ("data", "old", "cache")] == [1, 31, 30]
    assert job.warnings[0].endswith("/cache.")


def test_without_hard_links_a_rotated_checkpoint_survives(user, monkeypatch):
    def refuse(*_, **__):
        raise PermissionError

    monkeypatch.setattr(os, "link", refuse)
    for name in "abc":
        user.write(name, name * LARGE_BYTES)
    Frozen(user).run("mv a a.old; echo new > a; mv b t; mv c b; mv t c")
    assert sh("for f in *; do echo $f; head -c1 $f; echo; done", user.project).split() == [
        *("a", "n", "a.old", "a", "b", "c", "c", "b")
    ]
    assert not any(path.is_symlink() for path in user.project.iterdir())


@pytest.mark.parametrize("harm", ["rm -rf {root}", "rm -rf {root}/../.gitignore {inside}/*"])
def test_a_working_copy_that_someone_deletes_takes_nothing_with_it(user, harm):
    user.write("code.py", "mine")
    job = Frozen(user)
    inside = job.enter()
    sh(harm.format(root=job.copy.root, inside=inside), user.root)
    assert "was deleted" in job.leave()[0]
    assert (user.project / "code.py").read_text() == "mine"


def test_a_project_on_another_file_system_holds_its_own_working_copy(user):
    if not os.access("/dev/shm", os.W_OK):
        pytest.skip("there is no second file system")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        (project := Path(folder, "project")).mkdir()
        (project / "big").write_text("x" * LARGE_BYTES)
        job = Frozen(user, project=project)
        assert job.run("ls -A; test ! -L big; mv big old; : > big") == "big\n"
        assert sorted(os.listdir(project)) == ["big", "old"]


def test_an_editable_install_is_frozen_too(user):
    user.write("src/pkg.py", "print('old')")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", user.root / "env"], check=True)
    packages = next(user.root.glob("env/lib/*/site-packages"))
    (packages / "pkg.pth").write_text(f"{user.project}/src\n")
    job = Frozen(user)
    user.write("src/pkg.py", "print('new')")
    job.enter()
    command = [f"{user.root}/env/bin/python", "-c", "import pkg"]
    moved = job.copy.launch_in(job.copy.root, Launch(command, str(user.project), {}))
    assert subprocess.check_output(moved.argv, env=moved.environment) == b"old\n"


def test_a_released_snapshot_keeps_a_checkpoint_that_its_job_moved_aside(user):
    model, root = user.write("model.pt", "old"), str(user.root / "snapshot")
    (inside := Path(root + str(user.project))).mkdir(parents=True)
    (inside / "model.pt").symlink_to(model)
    Path(root + ".json").write_text(f'{{"{model}": [3, {model.stat().st_mtime_ns}]}}')
    sh("mv model.pt model.old; echo new > model.pt; mkdir empty", inside)
    assert old_snapshot.bring_back(root) == []
    assert sh("cat model.old model.pt; ls -d empty", user.project) == "oldnew\nempty\n"


@pytest.mark.slow
def test_the_config_makes_it_the_default_for_a_chain_and_one_job_opts_out(user):
    user("config", "set", "snapshot", "true")
    user.write("input", "old ")
    user.write("job.sh", "cat input > $1; echo frozen >> $1")
    user("submit", "--duration=1s", "--not-before=1h", "sh", "-c", "printf 'new ' > input")
    user("submit", "--duration=1s", "--after=1", "--now", "job.sh", "second")
    user("submit", "--duration=1s", "--after=1", "--now", "--no-snapshot", "job.sh", "third")
    user.write("job.sh", "cat input > $1; echo edited >> $1")
    user("start", 1)
    user("wait", 1, 2, 3)
    assert sh("cat second third", user.project) == "new frozen\nnew edited\n"
    assert "contradict" in user.error("submit", "--snapshot", "--no-snapshot", "true")


@pytest.mark.slow
def test_results_come_back_although_the_supervisor_was_killed(user):
    script = f"echo 1 > out; touch {user.home}/up; until [ -e {user.home}/go ]; do sleep 0.1; done"
    user("submit", "--snapshot", "--duration=1s", "--now", "sh", "-c", script)
    eventually((user.home / "up").exists)
    for process in user.processes("tracker.supervisor"):
        process.kill()
    (user.home / "go").touch()
    user("wait", 1, status=1)
    assert (user.project / "out").read_text() == "1\n"


def test_an_edit_anywhere_in_the_project_is_flagged_where_the_user_looks(user):
    for name in ("train.sh", "pkg/deep/model.py", "conf/a.yaml", "same.py", "data.csv"):
        user.write(name, "")
    user("submit", "--duration=1s", "--not-before=1h", "train.sh")
    sh("echo x | tee data.csv > pkg/deep/model.py; rm conf/a.yaml; touch same.py", user.project)
    wanted = "Edited after submission: conf/a.yaml, pkg/deep/model.py."

    def says(*command):
        return wanted in " ".join(user(*command).stdout.split())

    assert says("queue")
    assert says("show", 1)
    user("start", 1)
    user("wait", 1)
    assert says("report", 1)


def test_noting_the_code_of_the_root_folder_neither_fails_nor_strays(user):
    edits.record(Launch(["true"], "/", {}), str(user.state), file := user.root / "code.json")
    assert not [path for path in json.loads(file.read_text()) if path.startswith(("/proc", "/sys"))]


@pytest.mark.slow
def test_a_sweeps_points_add_up_and_its_snapshot_lasts_while_one_can_be_retried(user):
    user.write("job.sh", f"echo $1 >> results.csv; [ $1 != 3 ] || [ -e {user.home}/fixed ]")
    user("submit", "--duration=1s", "--now", "--sweep=n=1..3", "job.sh", "{n}")
    user.write("job.sh", "exit 9")
    user("wait", "1-3", status=1)
    store = Store(Home.find(user.state))
    rewritten(store, store.get(1), finished_at=1.0)
    user("clean")
    (user.home / "fixed").touch()
    user("retry", 3)
    user("wait", 3)
    assert sorted((user.project / "results.csv").read_text().split()) == ["1", "2", "3", "3"]
    user("clean", "--all")
    assert not list(user.state.glob("jobs/*/snapshot"))


def test_a_snapshot_that_would_crowd_the_disk_is_refused(user):
    become(user, "self")
    user.state.mkdir()
    user.write("table", "x" * 3_000_000)
    script = f"mount -t tmpfs -o size=4m small {user.state}; ecosched submit --snapshot true"
    command = ["unshare", "--user", "--map-root-user", "--mount", "sh", "-ec", script]
    done = subprocess.run(command, cwd=user.project, env=user.env, capture_output=True, text=True)
    assert (done.returncode, "would crowd the disk" in done.stderr) == (2, True)
