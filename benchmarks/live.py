"""Pilots' estimates of live CPU trainings, beside Carbontracker's rule on the same runs.

    python benchmarks/live.py ENVIRONMENT [NAME...]

ENVIRONMENT is a virtual environment with tests/frameworks.txt and pykeen. Each training is
submitted unmodified, with no hint of its length. Carbontracker's rule is the first epoch's energy
times the epochs; it is applied to the full run's own record, with start-up left out of that epoch
as its `epoch_start` would leave it. Use a quiet machine.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from ecosched.tracker.progress.reader import interpolate
from ecosched.tracker.run.folder import RunDir

HERE = Path(__file__).resolve().parent
TWO_RANKS = ["torchrun", "--standalone", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
TRAININGS = {
    "plain": [HERE / "trainings/plain.py", 70],
    "lightning": [HERE / "trainings/with_lightning.py", 60],
    "trainer": [HERE / "trainings/with_trainer.py", 30],
    "torchrun": [*TWO_RANKS, HERE.parent / "examples/sharded.py", "--epochs=16"],
    "pykeen": ["pykeen", "train", "distmult", "--dataset=kinships", "--number-epochs=700"],
}


def carbontracker_kwh(run: RunDir) -> float:
    joules_at = [(sample.time, sample.energy_j) for sample in run.samples()]
    lines = [x for path in run.hook_folder.glob("*.marks") for x in path.read_text().splitlines()]
    marks = [mark for mark in map(json.loads, lines) if mark.get("unit") == "epoch"]
    time_at = [(mark["done"], mark["time"]) for mark in marks]
    # From the first step to the same point an epoch later.
    began, ended = (interpolate(time_at, time_at[0][0] + epochs) for epochs in (0, 1))
    first_j = interpolate(joules_at, ended) - interpolate(joules_at, began)
    return first_j * marks[-1]["total"] / 3.6e6


def measure(command: list[object], environment: Path) -> tuple[dict, float]:
    with tempfile.TemporaryDirectory() as scratch:
        state, project = Path(scratch, "state"), Path(scratch, "project")
        project.mkdir()
        variables = {
            "ECOSCHED_HOME": str(state),
            "ECOSCHED_OFFLINE": "1",
            "GLOO_SOCKET_IFNAME": "lo",
        }
        variables |= {"PYSTOW_HOME": str(project), "PYTHONDONTWRITEBYTECODE": "1"}
        variables["PATH"] = f"{environment / 'bin'}:{os.environ['PATH']}"
        submit = [sys.executable, "-m", "ecosched", "submit", "--now", "--wait", "--json"]
        result = subprocess.run(
            [*submit, "--intensity=400", *map(str, command)],
            cwd=project,
            env=os.environ | variables,
            capture_output=True,
            text=True,
        )
        if result.returncode:
            sys.exit(result.stderr[-3000:])
        return json.loads(result.stdout), carbontracker_kwh(
            RunDir(next(state.glob("jobs/*/run-1")))
        )


def main(environment: Path, names: list[str]) -> None:
    print("training   pilot s  run s  time error  energy error  in range  Carbontracker's rule")
    ours, theirs = [], []
    for name in names or TRAININGS:
        job, rule_kwh = measure(TRAININGS[name], environment.absolute())
        actual, errors = job["actual"], job["error_pct"]
        low_kwh, high_kwh = job["predicted"]["energy_range_kwh"]
        ours.append(errors["energy"])
        theirs.append(100 * (rule_kwh / actual["energy_kwh"] - 1))
        print(
            f"{name:9}  {job['pilot']['duration_s']:7.0f}  {actual['duration_s']:5.0f}  "
            f"{errors['duration']:+9.1f}%  {ours[-1]:+11.1f}%  "
            f"{low_kwh <= actual['energy_kwh'] <= high_kwh!s:>8}  {theirs[-1]:+19.1f}%",
            flush=True,
        )
    medians = (statistics.median(map(abs, errors)) for errors in (ours, theirs))
    print("Median energy error: {:.1f}%, against {:.1f}%".format(*medians))


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]), sys.argv[2:])
