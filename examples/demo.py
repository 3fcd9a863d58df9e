"""The whole loop in about a minute: offline, in a state folder of its own.

Only the grid's day is sped up. The pilot, the wait, the training and the metering are real.
"""

import csv
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from datetime import UTC, datetime
from pathlib import Path

EXAMPLES = Path(__file__).resolve().parent
PLAYED_FILE = "germany-sped-up.csv"
HOUR_S = 2.5  # how long an hour of the day takes, unless the machine is slow
JOB_HOURS = 7
EPOCH_S = 0.7  # several times what an epoch needs, so that a busy machine keeps the same pace


def quietly(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def seconds_for(*command):
    began_s = time.monotonic()
    quietly(*command)
    return time.monotonic() - began_s


def step(comment, *command):
    print(f"\n# {comment}\n$ {shlex.join(command)}", flush=True)
    subprocess.run(command, check=True)


def play_day(hour_s):
    """Write the day as an intensity file that starts now. Returns how long it lasts."""
    with open(EXAMPLES / "day.csv") as file:
        day = [row["g/kWh"] for row in csv.DictReader(file)]
    now = time.time()
    starts = (datetime.fromtimestamp(now + hour * hour_s, UTC) for hour in range(len(day)))
    rows = (f"{start.isoformat()},{value}\n" for start, value in zip(starts, day, strict=True))
    Path(PLAYED_FILE).write_text("time,g/kWh\n" + "".join(rows))
    return len(day) * hour_s


def demonstrate(least_hour_s):
    """Returns the finished job's JSON document."""
    # The pilot must end during the night, and the training must fit into the sunny hours.
    command_s = seconds_for("ecosched", "estimate", "--duration=1h", "--intensity=100")
    hour_s = max(least_hour_s, round(command_s / 2, 1))
    epoch_s = round(EPOCH_S * hour_s / HOUR_S, 1)
    training = "train.py", f"--epochs={round(JOB_HOURS * hour_s / epoch_s)}", f"--pace={epoch_s}"
    print(
        "# This demo plays a real day quickly: Germany's grid from 22:00 on 24 June 2024\n"
        f"# (Electricity Maps), at {hour_s:g} s for each hour. The planner knows the whole day,\n"
        "# where it would usually have a forecast. The job, its wait and its metering are real."
    )
    options = "--intensity", PLAYED_FILE, "--deadline", f"{int(play_day(hour_s))}s"
    step(
        "It is night, and the grid is dirty. Submit a training that is due in a day.",
        *("ecosched", "submit", *options, *training),
    )
    step("The prompt is back, and the job waits for the sun.", "ecosched", "queue")
    job_id = str(json.loads(quietly("ecosched", "queue", "--all", "--json"))["jobs"][-1]["id"])
    step("A daemon starts it when its time comes.", "ecosched", "wait", job_id)
    step("Predicted beside actual, and what waiting saved.", "ecosched", "report", job_id)
    return json.loads(quietly("ecosched", "show", job_id, "--json"))


def main():
    for least_hour_s in (HOUR_S, 2 * HOUR_S):
        job = demonstrate(least_hour_s)
        if job["saved_co2_g"] > 0:
            moments = (datetime.fromisoformat(job[key]) for key in ("started_at", "submitted_at"))
            waited_s = (next(moments) - next(moments)).total_seconds()
            print(
                f"\n# The job waited {waited_s:.0f} s, and emitted "
                f"{job['saved_co2_g'] / job['run_now_co2_g']:.0%} less than if it had started at "
                "once,\n# with its pilot counted. A pilot is a far smaller part of a longer job."
            )
            return
        print("\n# Nothing was saved: this machine was too busy for a day at that speed.\n")
    sys.exit(1)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(ECOSCHED_HOME=f"{folder}/state", ECOSCHED_OFFLINE="1")
        os.environ.pop("ECOSCHED_REGION", None)
        os.mkdir(f"{folder}/project")
        os.chdir(f"{folder}/project")
        shutil.copy(EXAMPLES / "train.py", ".")
        try:
            main()
        except (KeyboardInterrupt, subprocess.CalledProcessError):
            sys.exit(1)
        finally:
            for ending in (["cancel", "1-2"], ["wait", "1-2"], ["daemon", "stop"]):
                subprocess.run(["ecosched", *ending], capture_output=True)
