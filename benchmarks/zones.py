"""The zones and the test year that the forecast and back-test benchmarks share."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "scripts"))

from build_tables import read
from fit_forecast import TEST_YEAR, Zone, averages_before, fit, load_zone, new_year, training_zones

__all__ = ["Zone", "averages_before", "fit", "load_zone", "new_year", "read", "training_zones"]

TEST_START = new_year(TEST_YEAR)
STANDARD = (
    *("DE", "GB", "FR", "DK-DK1", "ES", "NL", "PL"),
    *("US-CAL-CISO", "US-TEX-ERCO", "US-MIDA-PJM", "CA-ON", "AU-NSW"),
)
