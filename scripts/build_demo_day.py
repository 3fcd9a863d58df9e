"""Derive the day that examples/demo.py plays from Electricity Maps' hourly data.

python scripts/build_demo_day.py DATA_FOLDER
"""

import sys
from datetime import datetime, timedelta
from pathlib import Path

from build_tables import read

FIRST_HOUR = datetime.fromisoformat("2024-06-24T22:00+02:00")
DAY_FILE = Path(__file__).resolve().parents[1] / "examples" / "day.csv"


def main(data: Path) -> None:
    rows = read(data / "grid/series/DE.csv.gz")
    by_hour = {datetime.fromisoformat(row["time"]): float(row["intensity"]) for row in rows}
    hours = (FIRST_HOUR + timedelta(hours=n) for n in range(24))
    lines = (f"{hour.isoformat(timespec='minutes')},{by_hour[hour]:.0f}\n" for hour in hours)
    DAY_FILE.write_text("time,g/kWh\n" + "".join(lines))


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
