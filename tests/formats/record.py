"""Keep a state folder as this version writes it: python tests/formats/record.py NAME

Run it once for each new format version, and never again for an old one.
"""

import json
import shutil
import sqlite3
import sys
import tempfile
from contextlib import closing
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent))

from conftest import User  # noqa: E402

TRAINING = "for e in 1 2 3 4 5 6; do sleep 0.4; echo Epoch $e/6 loss 0.5; done"
FAR_AHEAD = ["--intensity=100", "--duration=1h", "--not-before=3500d"]


def use(user):
    user.configure('region = "DE"\npue = 1.2\n')
    user("submit", "--now", "--wait", "--name=piloted", "--max-co2=1kg", "sh", "-c", TRAINING)
    user("run", "--project=thesis", "sh", "-c", "echo out; echo err >&2; exit 3", status=3)
    user("submit", "--pausable", "--memory=1MB", *FAR_AHEAD, "sh", "-c", "echo resumed")
    user("submit", "--after=3", *FAR_AHEAD, "true")
    user("submit", "--cron=0 1 * * *", "--deadline=8h", *FAR_AHEAD, "true")
    shown = [user.json("show", job["id"]) for job in user.all_jobs()]
    user("daemon", "stop")
    return shown


def main(name):
    with tempfile.TemporaryDirectory(prefix="ecosched-") as scratch:
        user = User(Path(scratch))
        user.env = {key: user.env[key] for key in user.env if key != "LD_PRELOAD"}
        user.env["PATH"] = "/usr/bin:/bin"
        shown, kept = use(user), HERE / name
        shutil.copytree(user.state, kept, ignore=shutil.ignore_patterns("queue.db", "daemon.*"))
        with closing(sqlite3.connect(user.state / "queue.db")) as database:
            database.execute("DELETE FROM setting WHERE name = 'host'")
            version = database.execute("PRAGMA user_version").fetchone()[0]
            lines = [*database.iterdump(), f"PRAGMA user_version = {version};", ""]
        (kept / "queue.sql").write_text("\n".join(lines))
        (kept / "shown.json").write_text(json.dumps(shown, indent=1) + "\n")
        for path in kept.rglob("*"):
            if path.is_file():
                path.write_bytes(path.read_bytes().replace(scratch.encode(), b"@ROOT@"))


if __name__ == "__main__":
    main(*sys.argv[1:])
