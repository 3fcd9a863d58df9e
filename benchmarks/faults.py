"""The tests' fault trial, at length: python benchmarks/faults.py [KILLS [SEED]]"""

import sys
import tempfile
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from support.chaos import run_trial
from support.user import User


def main(kills: int = 500, seed: int = 1) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        user = User(Path(scratch).resolve())
        try:
            trial = run_trial(user, seed, kills)
        finally:
            user.clean_up()
    print(f"{trial.kills.total()} kills: {dict(trial.kills)}")
    outcomes = dict(Counter(job["outcome"] for job in trial.jobs))
    print(f"{len(trial.jobs)} jobs, {len(trial.acknowledged)} acknowledged: {outcomes}")
    print(*trial.faults or ["No faults."], sep="\n")
    sys.exit(bool(trial.faults))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
