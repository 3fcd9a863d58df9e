"""Other people's recordings of the services, read by our parsers and served to our client."""

import json
from collections import Counter

import pytest
from support.grid_stand_ins import Reply
from support.user import moment

from ecosched.config import Config
from ecosched.data.services import (
    SERVICES,
    electricitymaps,
    energinet,
    energy_charts,
    neso,
    open_meteo,
    watttime,
)
from ecosched.data.services.client import ServiceError
from ecosched.data.services.feed import Feed
from ecosched.data.services.service import Access
from ecosched.data.slots import Origin


@pytest.fixture
def recorded(shared_data):
    def read(pattern):
        [path] = (shared_data / "responses").glob(pattern)
        return path.read_bytes()

    return read


PARSERS = {
    "neso": lambda body: neso.parse(body, moment("2026-10-03T20:05Z")),
    "electricitymaps": lambda body: electricitymaps.parse(body, body["zone"]),
    "watttime": lambda body: watttime.parse(body, "CAISO_NORTH", Origin.OBSERVED),
    "energidataservice": lambda body: energinet.parse(body, Origin.OBSERVED)["DK2"][::-1],
    "energy-charts": energy_charts.parse,
}


@pytest.mark.parametrize(
    ("pattern", "count", "start", "minutes", "g_per_kwh", "origin"),
    [
        ("neso/national_24h*", 49, "2017-10-01T11:30Z", 30, 143, "observed"),
        ("neso/national_fw48h*", 8, "2024-01-12T06:00Z", 30, 293, "forecast"),
        ("neso/national_pt24h*", 8, "2024-01-11T06:00Z", 30, 271, "observed"),
        ("neso/national_range_zero*", 4, "2026-08-06T10:00Z", 30, 61, "observed"),
        ("neso/regional_24h*", 48, "2020-05-19T20:00Z", 30, 307, "estimated"),
        ("neso/regional_current*", 1, "2026-11-10T09:30Z", 30, 263, "forecast"),
        ("neso/regional_fw48h*", 97, "2026-10-03T19:30Z", 30, 281, "estimated"),
        ("neso/regional_range*", 5, "2022-12-31T23:30Z", 30, 152, "estimated"),
        ("electricitymaps/v3_history*", 24, "2024-03-05T20:00Z", 60, 599, "observed"),
        ("electricitymaps/v3_latest*", 1, "2024-03-06T19:00Z", 60, 216, "estimated"),
        ("electricitymaps/v4_history*", 24, "2026-08-21T18:00Z", 60, 246, "observed"),
        ("electricitymaps/v4_latest*", 1, "2026-08-22T17:00Z", 60, 75, "estimated"),
        ("electricitymaps/v4_forecast*", 25, "2026-08-22T17:00Z", 60, 77, "forecast"),
        ("watttime/*forecast*", 288, "2022-07-15T00:00Z", 5, 394.625, "observed"),
        ("watttime/*historical*", 2, "2022-07-15T00:00Z", 5, 394.625, "estimated"),
        ("energidataservice/*", 3, "2026-10-20T12:25Z", 5, 85, "observed"),
    ],
)
def test_recorded_figures(recorded, pattern, count, start, minutes, g_per_kwh, origin):
    slots = PARSERS[pattern.partition("/")[0]](json.loads(recorded(pattern)))
    assert len(slots) == count
    value = pytest.approx(g_per_kwh, abs=1e-3)
    assert slots[0] == (moment(start), moment(start) + 60 * minutes, value, origin)


def test_energy_charts_leaves_its_empty_slots_out(recorded):
    slots = energy_charts.parse(json.loads(recorded("energy-charts/co2eq*")))
    assert Counter(slot.origin for slot in slots) == {"observed": 24, "forecast": 75}
    assert [slot.g_per_kwh for slot in slots[23:25]] == pytest.approx([59.6, 49.4], abs=0.05)
    assert {slot.end - slot.start for slot in slots} == {900}


def test_a_percentile_is_not_an_intensity(recorded):
    with pytest.raises(ServiceError, match="not marginal rates"):
        watttime.parse(json.loads(recorded("watttime/signal_index*")), "PSCO", Origin.OBSERVED)


@pytest.mark.parametrize(
    ("pattern", "status", "words"),
    [
        ("neso/error_400_postcode*", 400, "No postcode match"),
        ("neso/error_400_regionid*", 400, "valid region ID"),
        ("neso/error_400_range*", 400, "greater than 31 days"),
        ("neso/error_unknown_path*", 200, "valid path"),
        ("neso/error_500*", 200, "resource not found"),
        ("electricitymaps/*invalid_token*", 401, "Invalid auth-token"),
        ("electricitymaps/*not_in_plan*", 401, "do not have access"),
        ("watttime/*example_error*", 400, "invalid parameters"),
        ("watttime/error_no_coverage*", 404, "No coverage"),
        ("watttime/error_403*", 403, "user name and password"),
        ("energy-charts/error*", 400, "not the code for an available country"),
    ],
)
def test_recorded_errors(recorded, services, tmp_path, pattern, status, words):
    name = pattern.partition("/")[0]
    services.always[name.replace("-", "_")] = Reply(status, recorded(pattern))
    access = Access(Config(), services.environment(name))
    assert words in Feed(SERVICES[name], "national", tmp_path, access).refresh(1.9e9, 20)


def test_a_recorded_fuel_mix(recorded, services, tmp_path):
    services.always["eia"] = Reply(body=recorded("eia/fuel_mix*"))
    access = Access(Config(), services.environment(), in_background=True)
    feed = Feed(SERVICES["eia"], "ISNE", tmp_path, access)
    assert feed.refresh(moment("2026-10-18T05:00Z"), 20) is None
    first, _, last = feed.record().slots
    assert (first.start, last.end) == (moment("2026-10-17T00:00Z"), moment("2026-10-17T03:00Z"))
    grams = 8446 * 490 + 18 * 650 + 2256 * 12 + 388 * 24 + 2179 * 11 + 5 * 45
    assert first.g_per_kwh == pytest.approx(grams / 13_292, abs=0.01)


def test_recorded_weather_in_local_time_and_imperial_units(recorded):
    body = json.loads(recorded("open-meteo/forecast*"))
    record, hourly = open_meteo.parse(body), body["hourly"]
    assert record.first_hour * 3600 == moment("2026-03-04T05:00Z")
    wind_ms = sum(hourly["wind_speed_10m"][:2]) / 2 * 1609.344 / 3600
    celsius = (sum(hourly["temperature_2m"][:2]) / 2 - 32) / 1.8
    assert record.values[0] == pytest.approx((wind_ms, celsius, None), abs=0.01)
