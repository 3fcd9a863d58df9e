"""A pilot leaves the user's files as they were, whichever view the machine allows."""

import os
import socket
import subprocess

import pytest
from support.user import epochs_script, fingerprint, skip_outside_ci

# A real user namespace in which we are not root, and one that may not nest another.
AS_ORDINARY_USER = ["unshare", "--user", "--map-user=1000", "--map-group=1000"]
NAMESPACES_FORBIDDEN = [
    *("unshare", "--user", "--map-root-user", "sh", "-c"),
    'for n in user mnt; do echo 0 > /proc/sys/user/max_${n}_namespaces || exit; done; exec "$@"',
    "sh",
]

FUSSY = """
    from pathlib import Path
    out, log = Path(sys.argv[2]), Path(sys.argv[3].partition("=")[2])
    os.mkdir("results")                       # refuses an existing folder
    out.mkdir(parents=True)
    assert not Path("checkpoint").exists()    # would resume
    Path("checkpoint").write_text("weights")
    for path in ("train.log", log, "linked/log", sys.argv[4], Path(__file__).parent / "beside.log"):
        with open(path, "a") as file:
            file.write("ran\\n")
    os.remove("scrap")
    os.rename("previous", "previous.bak")
    assert Path("../elsewhere/data").read_text() == "data"
"""


def become(user, who):
    wrapper = {"self": [], "ordinary": AS_ORDINARY_USER, "forbidden": NAMESPACES_FORBIDDEN}[who]
    probe = wrapper or ["unshare", "--user", "--map-root-user", "--mount"]
    try:
        subprocess.run([*probe, "true"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        skip_outside_ci("this machine allows no user namespaces")
    user.program = [*wrapper, *user.program]


def everything(user):
    folders = (path for path in user.root.iterdir() if path != user.state)
    return [fingerprint(folder) for folder in sorted(folders)]


@pytest.mark.parametrize("who", ["self", "ordinary", "forbidden"])
def test_the_real_run_starts_as_if_no_pilot_had_happened(user, who):
    become(user, who)
    elsewhere, target = user.root / "elsewhere", user.root / "link target"
    for name in ("train.log", "scrap", "previous/old", "../link target/log", "../elsewhere/a, b:c"):
        user.write(name, "")
    user.write("../elsewhere/data", "data")
    user.write("../elsewhere/relative.log", "")
    (user.project / "linked").symlink_to(target)
    user.write("train.py", epochs_script(before=FUSSY))
    arguments = [
        "--out",
        elsewhere / "new/out",
        f"--log={elsewhere}/a, b:c",
        "../elsewhere/relative.log",
    ]
    before = everything(user)

    result = user("submit", "--not-before=1h", user.project / "train.py", *arguments)
    assert everything(user) == before
    assert ("NOT protected" in " ".join(result.stderr.split())) == (who == "forbidden")
    assert list(user.state.glob("jobs/*/ecosched-pilot-*")) == []

    user("start", 1)
    user("wait", 1)
    logs = [user.project / "train.log", user.project / "beside.log", target / "log"]
    for log in (*logs, elsewhere / "a, b:c", elsewhere / "relative.log"):
        assert log.read_text() == "ran\n"


@pytest.mark.parametrize("who", ["self", "ordinary"])
@pytest.mark.slow
def test_an_overlay_covers_hard_coded_paths_but_keeps_downloads(user, who):
    become(user, who)
    (user.home / "log").write_text("mine")
    script = f"""
        import os, socket
        cached = ("~/.cache/model", "~/.cache/out")
        for path in ("~/checkpoint", "~/log", "{user.root}/scratch", *cached):
            open(os.path.expanduser(path), "a").write("pilot")
        socket.socket(socket.AF_UNIX).connect("{user.root}/s")
    """
    user.write("train.py", script)
    with socket.socket(socket.AF_UNIX) as service:
        service.bind(f"{user.root}/s")
        service.listen()
        user("estimate", "train.py")
    assert sorted(path.name for path in user.home.iterdir()) == [".cache", "log"]
    assert (user.home / "log").read_text() == "mine"
    assert not (user.root / "scratch").exists()
    assert (user.home / ".cache/model").read_text() == "pilot"

    user("estimate", "train.py", "--out", user.home / ".cache/out", status=1)  # the socket is gone
    assert (user.home / ".cache/out").read_text() == "pilot"


@pytest.mark.parametrize("who", ["self", "ordinary"])
def test_a_link_from_the_working_directory_into_a_cache_is_covered(user, who):
    become(user, who)
    target = user.home / ".cache" / "runs"
    target.mkdir(parents=True)
    (user.project / "runs").symlink_to(target)
    user("estimate", "sh", "-c", "cd runs && touch checkpoint")
    assert list(target.iterdir()) == []


def test_an_ordinary_user_can_write_in_a_group_folder(user):
    become(user, "ordinary")
    if os.geteuid() != 0:
        pytest.skip("only root can give a folder to another group")
    shared = user.root / "lab" / "runs"
    shared.mkdir(parents=True)
    for folder in (shared, shared.parent, user.project):
        os.chown(folder, -1, 4242)
    user("estimate", "sh", "-c", f"touch here {shared}/there")
    assert list(shared.iterdir()) + list(user.project.iterdir()) == []


def test_a_copy_covers_paths_inside_shell_code(user):
    user.configure('pilot_isolation = "copy"')
    log = user.write("../elsewhere/log", "mine")
    user(
        "estimate",
        "sh",
        "-c",
        f"echo x >> {log}; echo y > {user.project}/new; cat {log} | grep minex",
    )
    assert log.read_text() == "mine"
    assert list(user.project.iterdir()) == []


def test_a_copy_reports_a_write_that_it_could_not_cover(user):
    user.configure('pilot_isolation = "copy"')
    log = user.write("log", "")
    user.write("train.py", f"open('{log}', 'a').write('x')")
    assert f"{log} changed during the pilot" in user.json("estimate", "train.py")["warnings"][0]


@pytest.mark.slow
def test_too_much_to_copy_is_refused_but_environments_do_not_count(user):
    user.configure('pilot_isolation = "copy"\npilot_copy_limit_mb = 1')
    user.write("venv/pyvenv.cfg", "")
    user.write("venv/big", "x" * 2_000_000)
    user("estimate", "test", "-s", "./venv/big")
    user.write("data", "x" * 2_000_000)
    message = user.error("submit", "true")
    assert "1 MB" in message
    assert "--duration" in message
    assert user.all_jobs() == []


@pytest.mark.parametrize("isolation", ["auto", "copy"])
def test_the_pilot_of_a_snapshot_writes_neither_to_it_nor_to_the_original(user, isolation):
    user.configure(f'pilot_isolation = "{isolation}"')
    user.write("train.py", "import os\nos.mkdir('out')\nopen('out/log', 'a').write('ran')")
    user("submit", "--snapshot", "--wait", "train.py")
    assert (user.project / "out/log").read_text() == "ran"
