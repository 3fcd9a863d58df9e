"""Keep a state folder and the public surface of this version: python tests/released/record.py NAME

Run it once for each new format version, and never again for an old one.
"""

import json
import os
import re
import shutil
import sqlite3
import sys
import tempfile
from contextlib import closing
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent))

from released import surface  # noqa: E402
from support.user import BIN, User, eventually  # noqa: E402

TRAINING = "for e in 1 2 3 4 5 6; do sleep 0.4; echo Epoch $e/6 loss 0.5; done"
FAR_AHEAD = ["--intensity=100", "--duration=1h", "--not-before=3500d"]
SAVES = "[ -e restored ] && exec echo second; trap exit USR1; echo first; while sleep 1; do :; done"


def use(user):
    """Jobs 3 (waiting), 7 (paused), 9 (on a site) and 11 (to be piloted) can still run."""
    user.configure('region = "DE"\npue = 1.2\n')
    user("submit", "--now", "--wait", "--name=piloted", "--max-co2=1kg", "sh", "-c", TRAINING)
    user("run", "--project=thesis", "sh", "-c", "echo out; echo err >&2; exit 3", status=3)
    user("submit", "--pausable", "--memory=1MB", *FAR_AHEAD, "sh", "-c", "echo resumed")
    user("submit", "--after=3", *FAR_AHEAD, "true")
    user("submit", "--cron=0 1 * * *", "--deadline=8h", *FAR_AHEAD, "true")

    user("submit", "--now", "--wait", "--duration=1s", "test", "-e", "fixed", status=1)
    user.write("fixed", "")
    user.finish(user.json("retry", 6))

    saves = ["--checkpoint-signal=USR1", "sh", "-c", SAVES]
    user("submit", "--now", "--duration=1h", *saves)
    eventually(lambda: user("logs", 7).stdout)
    user("pause", 7)

    user("site", "add", "shed", "--region=SE", "--pue=1.5")
    user("submit", "--site=shed", "--now", "--wait", "--duration=1s", "echo", "there")
    user("submit", "--site=shed", "--env=A=b", *FAR_AHEAD[1:], "sh", "-c", "echo $A")
    user("import", user.write("emissions.csv", surface.EMISSIONS))
    user("submit", "--after=3", "--now", "--pilot", "sh", "-c", TRAINING)
    shown = [user.json("show", job["id"]) for job in user.all_jobs()]
    user("daemon", "stop")
    user.clean_up()
    return shown


def keep_state(user, kept):
    user.env = {key: user.env[key] for key in user.env if key != "LD_PRELOAD"}
    user.env["PATH"] = "/usr/bin:/bin"
    shown = use(user)
    shutil.copytree(user.state, kept, ignore=shutil.ignore_patterns("queue.db", "daemon.*"))
    with closing(sqlite3.connect(user.state / "queue.db")) as database:
        database.execute("DELETE FROM setting WHERE name = 'host'")
        version = database.execute("PRAGMA user_version").fetchone()[0]
        lines = [*database.iterdump(), f"PRAGMA user_version = {version};", ""]
    (kept / "queue.sql").write_text("\n".join(lines))
    (kept / "shown.json").write_text(json.dumps(shown, indent=1) + "\n")
    for path in filter(Path.is_file, kept.rglob("*")):
        text = path.read_bytes().replace(bytes(user.root), b"@ROOT@")
        path.write_bytes(re.sub(re.escape(bytes(BIN)) + rb"/python[\d.]*", b"@PYTHON@", text))


def keep_surface(user, kept):
    os.environ["ECOSCHED_HOME"] = str(user.root / "tracked")
    lines = {"commands": surface.commands(), "python": surface.python_names()}
    for kind, found in (lines | {"json": surface.json_keys(user)}).items():
        (kept / f"{kind}.txt").write_text("".join(f"{line}\n" for line in found))


if __name__ == "__main__":
    os.environ["ECOSCHED_OFFLINE"] = "1"
    for keep in (keep_state, keep_surface):
        with tempfile.TemporaryDirectory(prefix="ecosched-") as scratch:
            someone = User(Path(scratch))
            try:
                keep(someone, HERE / sys.argv[1])
            finally:
                someone.clean_up()
