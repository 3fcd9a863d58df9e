"""The sensorless models against real readings, and the CPU matcher against real brand strings.

python benchmarks/power_models.py DATA_FOLDER
"""

import csv
import gzip
import statistics
import sys
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np

from ecosched.tracker import find_cpu
from ecosched.tracker.meters.hardware import cpu_share_of_tdp, gpu_share_of_tdp


def read(path: Path) -> list[dict[str, str]]:
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt", newline="") as file:
        return list(csv.DictReader(file))


def fitted_curve(load: np.ndarray, share: np.ndarray, weight: np.ndarray) -> tuple[float, ...]:
    """a, b and c of a + b x load^c, by weighted least squares."""
    fits = []
    for c in np.linspace(0.2, 2, 91):
        terms = np.column_stack([weight, load**c * weight])
        (a, b), residual, *_ = np.linalg.lstsq(terms, share * weight, rcond=None)
        fits.append((residual[0], a, b, c))
    return min(fits)[1:]


def cpu_power(data: Path) -> None:
    rows = [row for row in read(data / "hardware/cpu_package.csv") if row["tdp_w"]]
    names = np.array([row["cpu"] for row in rows])
    load = np.array([float(row["util"]) for row in rows])
    share = np.array(
        [float(r["package_watts"]) / float(r["tdp_w"]) / int(r["sockets"]) for r in rows]
    )

    def left_out(weight: np.ndarray) -> np.ndarray:
        predicted = np.empty(len(rows))
        for own in (names == name for name in set(names)):
            a, b, c = fitted_curve(load[~own], share[~own], weight[~own])
            predicted[own] = a + b * load[own] ** c
        return predicted

    models = {
        "TDP x load": load,
        "ecosched (fitted to none of them)": np.array([cpu_share_of_tdp(x) for x in load]),
        "a + b x load^c, each CPU left out": left_out(np.ones(len(rows))),
        "the same, fitted to relative error": left_out(1 / share),
    }
    print(f"CPU package power: {len(rows)} readings of {len(set(names))} CPUs")
    print(f"{'':34}  median error  mean error  median by CPU: best  middle  worst")
    for label, predicted in models.items():
        errors = abs(predicted / share - 1)
        by_cpu = [np.median(errors[names == name]) for name in set(names)]
        print(
            f"{label:34}  {np.median(errors):12.1%}  {errors.mean():10.1%}  "
            f"{min(by_cpu):19.0%}  {np.median(by_cpu):6.0%}  {max(by_cpu):5.0%}"
        )


def gpu_energy(data: Path) -> None:
    traces = defaultdict(list)
    for row in read(data / "runs/gpu_traces.csv.gz"):
        traces[row["trace"]].append(row)
    print(f"\nGPU energy without a sensor: {len(traces)} trainings")
    for label, model in (("power limit", lambda load: 1.0), ("ecosched", gpu_share_of_tdp)):
        errors = [
            sum(float(r["power_limit_w"]) * model(float(r["gpu_util_pct"]) / 100) for r in rows)
            / sum(float(r["gpu_watts"]) for r in rows)
            - 1
            for rows in traces.values()
        ]
        print(
            f"{label:12} median error {statistics.median(map(abs, errors)):.1%}, "
            f"from {min(errors):+.0%} to {max(errors):+.0%}"
        )


def brands(data: Path) -> None:
    outcomes: dict[str, Counter[str]] = defaultdict(Counter)
    for row in read(data / "hardware/cpu_brands.csv"):
        cpu = find_cpu(row["brand"])
        outcome = "none" if not cpu else "right" if cpu.model == row["model"] else "wrong"
        outcomes[row["status"]][outcome] += 1
    print("\nCPU brand strings  strings  right model  wrong model  no model")
    for status, count in sorted(outcomes.items()):
        print(
            f"{status:17}  {count.total():7}  {count['right']:11}  {count['wrong']:11}  "
            f"{count['none']:8}"
        )
    print(f"Matched: {outcomes['match']['right'] / outcomes['match'].total():.1%} of the matchable")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    for part in (cpu_power, gpu_energy, brands):
        part(Path(sys.argv[1]))
