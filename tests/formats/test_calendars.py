"""Cron expressions and available hours."""

from datetime import date, datetime
from zoneinfo import ZoneInfo

import pytest

from ecosched.errors import InputError
from ecosched.formats import hours, times

BERLIN = ZoneInfo("Europe/Berlin")
HOUR = 3600


def at(text, zone=BERLIN):
    return datetime.fromisoformat(text).replace(tzinfo=zone).timestamp()


def ticks(text, start, end, zone=BERLIN):
    expression, found = times.check_cron(text, start, zone), [start]
    while (tick := times.next_tick(expression, found[-1], zone)) < end:
        found.append(tick)
    return [datetime.fromtimestamp(tick, zone) for tick in found[1:]]


@pytest.mark.parametrize(
    ("zone", "text"),
    [
        ("Europe/Berlin", "30 2 * * *"),
        ("Europe/Berlin", "0 2 * * *"),
        ("Europe/Berlin", "0 3 * * *"),
        ("America/New_York", "0 1 * * *"),
        ("America/Santiago", "@daily"),
        ("Australia/Lord_Howe", "45 1 * * *"),
        ("Europe/Berlin", "0 5-5 * * *"),
    ],
)
def test_a_daily_job_ticks_once_on_every_day_of_a_year(zone, text):
    zone = ZoneInfo(zone)
    year = ticks(text, at("2026-12-31T23:59", zone), at("2027-12-31T23:59", zone), zone)
    assert [tick.timetuple().tm_yday for tick in year] == list(range(1, 366))


def test_an_hourly_job_ticks_in_every_hour_that_passes():
    assert len(ticks("30 * * * *", at("2027-10-31"), at("2027-11-01"))) == 25
    assert len(ticks("30 * * * *", at("2027-03-28"), at("2027-03-29"))) == 23


@pytest.mark.parametrize(
    ("now", "latest"),
    [
        ("2027-10-28T02:30", "2027-10-28T02:30"),
        ("2027-10-29T02:29:59.5", "2027-10-28T02:30"),
        ("2027-10-29T02:30", "2027-10-29T02:30"),
        ("2027-10-31T12:00", "2027-10-31T02:30"),
    ],
)
def test_missed_ticks_merge_into_the_latest(now, latest):
    assert times.latest_tick("30 2 * * *", at("2027-10-28T02:30"), at(now), BERLIN) == at(latest)


@pytest.mark.parametrize(
    "text", ["", "nightly", "0 1 * *", "61 * * * *", "0 0 31 2 *", "R * * * *", "@reboot"]
)
def test_a_bad_cron_expression_is_refused(text):
    with pytest.raises(InputError, match="--cron"):
        times.check_cron(text, at("2027-01-01"), BERLIN)


NIGHTS = [(0, 8), (18, 32), (42, 56), (66, 80), (90, 104), (114, 168)]


@pytest.mark.parametrize(
    ("text", "week_h"),
    [
        ("not Mon-Fri 08:00-18:00", NIGHTS),
        ("  Except weekdays 8am to 6pm ", NIGHTS),
        ("Mon-Fri 0-8, 18-24; Sat, Sunday", NIGHTS),
        ("mon\u2013fri 00:00 - 08:00 18:00 - 24:00, weekends", NIGHTS),
        ("Sun 22:00-06:30", [(0, 6.5), (166, 168)]),
        ("Fri-Mon; not Sat 12-13", [(0, 24), (96, 132), (133, 168)]),
    ],
)
def test_hours_read_as_people_write_them(text, week_h):
    monday = at("2027-01-11")
    spans = hours.parse(text, "hours", BERLIN).open_spans(monday, monday + 168 * HOUR)
    assert [((a - monday) / HOUR, (b - monday) / HOUR) for a, b in spans] == week_h


def test_hours_follow_the_wall_clock_across_daylight_saving():
    nights = hours.parse("22:00-06:00", "hours", BERLIN)
    for evening, morning in (("2027-03-27", "2027-03-28"), ("2027-10-30", "2027-10-31")):
        spans = nights.open_spans(at(f"{evening}T12:00"), at(f"{morning}T12:00"))
        assert spans == [(at(f"{evening}T22:00"), at(f"{morning}T06:00"))]
    assert hours.parse("Sun-Mon", "hours", BERLIN).longest_s == 48 * HOUR
    assert hours.parse("daily", "hours", BERLIN) is None


@pytest.mark.parametrize(
    "text", ["", "nights", "25-3", "9:70-10", "9-9", "s 1-2", "not daily", "9-17 Mon-Fri", "9"]
)
def test_bad_hours_are_refused(text):
    with pytest.raises(InputError, match="available_hours"):
        hours.check(text, "available_hours")


def test_a_time_that_comes_twice_is_said_to_be_the_first(user):
    day = next(d for d in range(25, 32) if date(date.today().year + 1, 10, d).weekday() == 6)  # noqa: DTZ011
    when = f"{date.today().year + 1}-10-{day}T02:30"  # noqa: DTZ011
    options = ["--duration=4:00:00", "--power=2kW", "--intensity=100"]
    user.env["TZ"] = "Europe/Paris"
    plan = user.json("estimate", f"--not-before={when}", *options)
    assert plan["predicted"]["energy_kwh"] == pytest.approx(8)
    assert f"the first, at 02:30 CEST. For the second, give {when}+01:00" in plan["warnings"][0]
    assert user.json("estimate", f"--not-before={when}+01:00", *options)["warnings"] == []
