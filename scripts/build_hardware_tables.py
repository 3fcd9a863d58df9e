"""Derive the CPU and GPU tables that the package ships from the publishers' data.

    python scripts/build_hardware_tables.py DATA_FOLDER

NOTICE credits the publishers.
"""

import re
import statistics
import sys
from collections import defaultdict
from pathlib import Path

from build_tables import read, write

TWO_FIGURES = re.compile(r"Intel Core (?:i\d-1[2-4]\d{2,3}|(?:Ultra )?\d \d{3})([A-Z]*)")


def whole(count: str) -> int | None:
    return int(float(count)) if count else None


def base_watts(cpus: list[dict[str, str]]) -> list[str]:
    """Some sources give a turbo figure, or a temperature, where the rest give the base power.

    Since Intel has published both, a part's last letters name its base power's class.
    """
    classes = defaultdict(list)
    for cpu in cpus:
        if found := TWO_FIGURES.fullmatch(cpu["model"]):
            classes[found[1]].append(float(cpu["tdp_w"]))

    def base(cpu: dict[str, str]) -> str:
        found, watts = TWO_FIGURES.fullmatch(cpu["model"]), float(cpu["tdp_w"])
        usual = statistics.median(classes[found[1]]) if found else float(cpu["tdp_min_w"] or watts)
        return f"{usual:g}" if watts > (1.8 if found else 2.5) * usual else cpu["tdp_w"]

    return list(map(base, cpus))


def main(data: Path) -> None:
    cpus = list(read(data / "hardware/cpus.csv"))
    write(
        "tracker/tables/cpus.csv.gz",
        ["model", "tdp_w", "cores", "threads"],
        (
            [cpu["model"], watts, whole(cpu["cores"]), whole(cpu["threads"])]
            for cpu, watts in zip(cpus, base_watts(cpus), strict=True)
        ),
    )
    write(
        "tracker/tables/gpus.csv.gz",
        ["model", "tdp_w"],
        sorted({(gpu["model"], gpu["tdp_w"]) for gpu in read(data / "hardware/gpus.csv")}),
    )


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
