"""How well `estimate_run` predicts real trainings' energy from their first epochs.

python benchmarks/estimates.py DATA_FOLDER
"""

import csv
import statistics
import sys
from collections import defaultdict
from pathlib import Path

from ecosched.tracker import estimate_run


def runs_with_power(data: Path) -> list[list[tuple[float, float]]]:
    runs = defaultdict(list)
    with open(data / "runs/epochs.csv", newline="") as file:
        for row in csv.DictReader(file):
            if watts := row["gpu_watts"] or row["node_watts"]:
                seconds = float(row["seconds"])
                runs[row["run"]].append((seconds, seconds * float(watts)))
    return list(runs.values())


def main(data: Path) -> None:
    runs = runs_with_power(data)
    print("epochs seen  runs  median error  mean error  range held  median width")
    for seen in (1, 2, 3, 4):
        errors, held, widths = [], [], []
        for run in (run for run in runs if len(run) > seen):
            true_j = sum(joules for _, joules in run)
            estimate = estimate_run(run[:seen], len(run))
            low_j, high_j = estimate.energy_range_j
            errors.append(abs(estimate.energy_j / true_j - 1))
            held.append(low_j <= true_j <= high_j)
            widths.append((high_j - low_j) / true_j)
        print(
            f"{seen:11}  {len(errors):4}  {statistics.median(errors):12.1%}  "
            f"{statistics.fmean(errors):10.1%}  {statistics.fmean(held):10.0%}  "
            f"{statistics.median(widths):12.0%}"
        )


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
