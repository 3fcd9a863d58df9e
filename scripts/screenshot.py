"""Make docs/report.png from a real run of the example. Needs `.[dev]` and .ci/install-browser.

So that it takes five minutes and not a day, Germany's averages for a June day are played as an
intensity file, at ten seconds for each hour.
"""

import os
import subprocess
import sys
import tempfile
import time
from datetime import datetime
from pathlib import Path

from ecosched.data.regions import find_region
from ecosched.formats.times import iso
from ecosched.formats.units import HOUR_S

ROOT = Path(__file__).resolve().parents[1]
FIRST_HOUR = datetime.fromisoformat("2024-06-11T22:00+02:00").timestamp()
SLOT_S, SLOTS = 10, 26

sys.path.insert(0, str(ROOT / "tests"))
from support import browser  # noqa: E402


def make_page(folder: Path) -> Path:
    def ecosched(*arguments: object) -> None:
        environment = os.environ | {"ECOSCHED_HOME": str(folder / "state"), "ECOSCHED_OFFLINE": "1"}
        command = [Path(sys.executable).with_name("ecosched"), *map(str, arguments)]
        subprocess.run(command, cwd=folder, env=environment, check=True)

    day = find_region("DE").typical(FIRST_HOUR, FIRST_HOUR + SLOTS * HOUR_S)
    now = round(time.time())
    rows = [f"{iso(now + n * SLOT_S)},{value:.0f}" for n, value in enumerate(day.g_per_kwh)]
    (folder / "june-day.csv").write_text("\n".join(["time,g/kWh", *rows]))
    options = "--region=DE", "--intensity=june-day.csv", f"--deadline={SLOTS * SLOT_S - 5}s"
    ecosched("submit", *options, "--wait", ROOT / "examples" / "train.py")
    ecosched("report", 1, "--html=report.html")
    return folder / "report.html"


def main(folder: Path) -> None:
    page = make_page(folder)
    with browser.start() as driver:
        browser.show(driver, page, width=900)
        bottom = "return document.getElementById('figures').getBoundingClientRect().bottom"
        browser.show(driver, page, width=900, height=round(driver.execute_script(bottom)) + 12)
        driver.save_screenshot(ROOT / "docs" / "report.png")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
