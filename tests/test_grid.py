import csv
import gzip
import statistics
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import pytest
from conftest import moment

from ecosched.data import averages, regions
from ecosched.data.files import read_intensity_file
from ecosched.data.grid import choose_grid
from ecosched.errors import InputError

BERLIN = ZoneInfo("Europe/Berlin")


def test_every_hourly_zone_has_a_whole_profile():
    hourly = [region for region in regions.all_regions().values() if region.hourly]
    assert len(hourly) == 158
    for region in hourly:
        profile = averages.bundled_profile(region.code)
        assert [len(hours) for hours in profile.values()] == [24] * 24
        assert min(choose_grid(region.code, None, "").series(1.8e9, 1.8e9 + 86400).g_per_kwh) > 0


def test_a_clean_local_hour_follows_daylight_saving():
    start = moment("2023-01-01T00:00Z")
    hours = [start + 3600 * n for n in range(365 * 24)]
    history = [(at, 100 if datetime.fromtimestamp(at, BERLIN).hour == 12 else 500) for at in hours]
    profile = averages.build_profile(history, BERLIN)
    series = averages.typical_series(
        profile, BERLIN, moment("2027-03-27T00:00Z"), moment("2027-03-29T00:00Z")
    )
    clean = [datetime.fromtimestamp(at, UTC) for at, _, value in series.slots() if value < 101]
    assert [(at.day, at.hour) for at in clean] == [(27, 11), (28, 10)]


@pytest.mark.parametrize("code", ["DE", "US-CAL-CISO", "AU-NSW"])
def test_bundled_averages_follow_the_source_data(shared_data, code):
    with gzip.open(shared_data / f"grid/series/{code}.csv.gz", "rt") as file:
        rows = [(moment(row["time"]), float(row["intensity"])) for row in csv.DictReader(file)]
    zone = ZoneInfo(regions.find_region(code).time_zone)
    bundled = averages.bundled_profile(code)
    for cell, hours in averages.build_profile(rows, zone).items():
        assert bundled[cell] == pytest.approx(hours, abs=0.051)
    june = [(t, g) for at, g in rows if (t := datetime.fromtimestamp(at, zone)).month == 6]
    plain = [
        statistics.fmean(g for t, g in june if t.hour == h and t.weekday() < 5) for h in range(24)
    ]
    assert statistics.correlation(plain, bundled[6, False]) > 0.97


@pytest.mark.parametrize(
    ("text", "code"),
    [
        ("de", "DE"),
        ("DEU", "DE"),
        ("united kingdom", "GB"),
        ("UK", "GB"),
        ("NA", "NA"),
        ("Reunion", "RE"),
    ],
)
def test_region_spellings(text, code):
    assert regions.find_region(text).code == code


def test_a_country_without_hourly_data_is_flat():
    grid = choose_grid("Ukraine", None, "")
    assert grid.source.kind == "annual"
    assert len(grid.series(1.8e9, 1.9e9).g_per_kwh) == 1


@pytest.mark.parametrize(
    ("time_zone", "code"),
    [
        ("Europe/Berlin", "DE"),
        ("Australia/Sydney", "AU-NSW"),
        ("America/Toronto", "WORLD"),
        ("UTC", "WORLD"),
    ],
)
def test_time_zone_guess_is_declared(time_zone, code):
    source = choose_grid(None, None, time_zone).source
    assert source.region == code
    assert ("guess" in source.notes[0]) == (code != "WORLD")


CLEAN = (
    "time,intensity\n2030-01-13T10:00:00Z,300.5\n2030-01-13T10:00:30Z,100\n2030-01-13T12:00:00Z,0\n"
)
SAVED_AS = {
    "clean": CLEAN.encode(),
    "bom and crlf": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16 tabs": CLEAN.replace(",", "\t").encode("utf-16"),
    "gzip": gzip.compress(CLEAN.encode()),
    "no header": CLEAN.partition("\n")[2].encode(),
    "title and blanks": ("My grid,\n,\n" + CLEAN.upper().replace("\n", "\n\n")).encode(),
    "german": b"Zeit;Wert\n13.01.2030 10:00:00;300,5\n13.01.2030 10:00:30;100\n13.01.2030 12:00;0",
    "american": b"time,g\n1/13/30 10:00 AM,300.5\n1/13/30 10:00:30 AM,100\n1/13/30 12:00 PM,0",
    "unix, reversed": b"intensity,time\n0,1894536000\n100,1894528830\n300.5,1894528800",
    "offsets and kg": b"time,kg/kWh\n2030-01-13T11:00+01:00,.3005\n"
    b"2030-01-13T10:00:30Z,.1\n2030-01-13 07:00-05:00,0",
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_file_as_people_save_it(tmp_path, form):
    path = tmp_path / "grid.csv"
    path.write_bytes(SAVED_AS[form])
    series = read_intensity_file(path).series
    assert [edge - moment("2030-01-13T10:00Z") for edge in series.edges] == [0, 30, 7200, 14370]
    assert series.g_per_kwh == pytest.approx([300.5, 100, 0])


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "no rows"),
        (CLEAN + "noon,5", "line 5: 'noon' is not a time"),
        (CLEAN.replace("2030-01-13T10:00:00Z", "2030-13-13T10:00:00Z"), "line 2"),
        (CLEAN + "2030-01-13T13:00Z,-5", "line 5: '-5' is not an intensity"),
        (CLEAN + "2030-01-13T12:00Z,5", "second, different"),
        (CLEAN + "2030-01-13T13:00Z,5,5", "more cells"),
        (CLEAN + "2030-01-13 14:00 CET,5", "is not a time"),
        ("time,intensity\n01/02/2030 10:00,1\n01/02/2030 11:00,2", "day or the month"),
        ("time,a,b\n2030-01-13,1,2\n2030-01-14,1,2", "which column"),
    ],
)
def test_a_doubtful_file_is_refused(tmp_path, text, words):
    path = tmp_path / "grid.csv"
    path.write_text(text)
    with pytest.raises(InputError, match=words):
        read_intensity_file(path)


def test_a_gap_is_reported_and_not_zero(tmp_path):
    path = tmp_path / "grid.csv"
    path.write_text(CLEAN.replace(",100", ","))
    file = read_intensity_file(path)
    assert file.series.g_per_kwh == [300.5, 0]
    assert "gaps" in file.notes[0]


def test_a_publishers_download_gives_its_life_cycle_column(shared_data):
    file = read_intensity_file(shared_data / "grid/as-downloaded/emaps-2025-01_DE_2024_hourly.csv")
    assert (file.basis, file.series.g_per_kwh[:2]) == ("lifecycle", [177.74, 179.08])
