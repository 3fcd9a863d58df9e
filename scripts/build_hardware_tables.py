"""Derive the CPU and GPU tables that the package ships from the publishers' data.

    python scripts/build_hardware_tables.py DATA_FOLDER

NOTICE credits the publishers.
"""

import sys
from pathlib import Path

from build_tables import read, write


def whole(count: str) -> int | None:
    return int(float(count)) if count else None


def main(data: Path) -> None:
    write(
        "tracker/tables/cpus.csv.gz",
        ["model", "tdp_w", "cores", "threads"],
        (
            [cpu["model"], cpu["tdp_w"], whole(cpu["cores"]), whole(cpu["threads"])]
            for cpu in read(data / "hardware/cpus.csv")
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
