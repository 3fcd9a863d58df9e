"""The forecaster, on grids whose future is known by construction."""

import math
import random
from datetime import UTC, datetime
from statistics import pstdev
from zoneinfo import ZoneInfo

import pytest
from support.user import ROOT

from ecosched.data.forecast.forecaster import extend, forecast
from ecosched.data.series import Series
from ecosched.formats.units import DAY_S, HOUR_S

NOW = 20_000 * DAY_S


def sunny(moment):
    return 300 + 100 * math.cos(2 * math.pi * (moment // HOUR_S) / 24)


def sampled(curve, start, end, slot_s=HOUR_S):
    edges = [start + slot * slot_s for slot in range(math.ceil((end - start) / slot_s) + 1)]
    return Series(edges, [curve(edge) for edge in edges[:-1]])


def typical(start, end):
    return sampled(sunny, start // HOUR_S * HOUR_S, end)


def test_without_observations_it_is_the_averages():
    assert forecast(typical, None, NOW, NOW + DAY_S) == typical(NOW, NOW + DAY_S)


@pytest.mark.parametrize("slot_s", [300, 1800, HOUR_S])
@pytest.mark.parametrize("seen_s", [HOUR_S, DAY_S, 60 * DAY_S])
@pytest.mark.parametrize("age_s", [0, 3 * DAY_S, 900 * DAY_S])
def test_another_basis_sets_the_level(slot_s, seen_s, age_s):
    observed = sampled(lambda t: 0.2 * sunny(t), NOW - age_s - seen_s, NOW - age_s, slot_s)
    ours = forecast(typical, observed, NOW, NOW + 14 * DAY_S)
    expected = sampled(lambda t: 0.2 * sunny(t), NOW, NOW + 14 * DAY_S)
    assert ours.edges == expected.edges
    assert ours.g_per_kwh == pytest.approx(expected.g_per_kwh, abs=1e-3)


def test_a_windy_spell_lasts_for_hours_and_is_gone_in_two_weeks():
    observed = sampled(lambda t: sunny(t) - 150 * (t >= NOW - 12 * HOUR_S), NOW - 28 * DAY_S, NOW)
    ours = forecast(typical, observed, NOW, NOW + 14 * DAY_S)
    below = [sunny(start) - value for start, _, value in ours.slots()]
    assert below[0] == pytest.approx(150, rel=0.15)
    assert below[0] > below[12] > below[48] > below[-1]
    assert sum(below[-24:]) / 24 < 30


def test_without_averages_the_observed_days_give_the_shape():
    ours = forecast(None, sampled(sunny, NOW - 3 * DAY_S, NOW), NOW, NOW + 2 * DAY_S)
    assert ours.g_per_kwh == pytest.approx(typical(NOW, NOW + 2 * DAY_S).g_per_kwh, abs=1e-3)


def test_a_flat_history_stays_exactly_flat():
    observed = sampled(lambda t: 123.4, NOW - 5 * DAY_S + 17, NOW, 700)
    assert set(forecast(None, observed, NOW, NOW + 3 * DAY_S).g_per_kwh) == {123.4}


def test_observed_hours_keep_their_values():
    observed = Series([NOW - 7200, NOW - 3600, NOW - 1800, NOW], [50, 10, 30])
    assert forecast(typical, observed, NOW - 7200, NOW + DAY_S).g_per_kwh[:2] == [50, 20]


def test_any_history_gives_finite_figures_that_cover_the_span():
    draw = random.Random(1)
    for _ in range(150):
        edges = [NOW - draw.uniform(0, 40 * DAY_S)]
        for _ in range(draw.choice([1, 2, 50])):
            edges.append(edges[-1] + draw.choice([0.5, 300, HOUR_S, DAY_S, 40 * DAY_S]))
        observed = Series(edges, [draw.choice([0, 0, 3, 900]) for _ in edges[1:]])
        averages = draw.choice([typical, None, lambda start, end: Series([start, end], [0.0])])
        start = NOW + draw.uniform(-DAY_S, DAY_S)
        end = start + draw.choice([0, 5, 14 * DAY_S])
        ours = forecast(averages, observed, start, end)
        assert ours.covers(start, end)
        assert all(0 <= value < 5000 for value in ours.g_per_kwh)


@pytest.mark.parametrize("averages", [typical, None])
@pytest.mark.parametrize("history_s", [0, 10 * DAY_S])
def test_a_providers_forecast_is_extended_without_a_jump(averages, history_s):
    def direct(moment):
        return 0.3 * sunny(moment) + 40 * (moment > NOW + DAY_S)

    theirs = sampled(direct, NOW, NOW + 2 * DAY_S + 1800, 1800)
    observed = sampled(direct, NOW - history_s, NOW) if history_s else None
    both = extend(theirs, averages, observed, NOW + 14 * DAY_S)
    count = len(theirs.g_per_kwh)
    assert list(both.slots())[:count] == list(theirs.slots())
    assert both.edges == sorted(set(both.edges))
    assert both.end == NOW + 14 * DAY_S
    for start, _, value in list(both.slots())[count : count + 2]:
        assert value == pytest.approx(direct(start), rel=0.05)


def test_a_forecast_that_is_long_enough_is_left_alone():
    theirs = typical(NOW, NOW + 2 * DAY_S)
    assert extend(theirs, typical, None, NOW + DAY_S) == theirs


def test_a_year_of_history_gives_its_own_seasons():
    def seasonal(moment):
        return sunny(moment) if datetime.fromtimestamp(moment, UTC).month in (5, 6, 7) else 300

    january, june = (datetime(2030, month, 1, tzinfo=UTC).timestamp() for month in (1, 6))
    ours = forecast(None, sampled(seasonal, january - 400 * DAY_S, january), june, june + DAY_S)
    assert ours.g_per_kwh == pytest.approx(typical(june, june + DAY_S).g_per_kwh, rel=0.01)


def test_the_fit_reads_no_row_from_its_test_period_and_learns_persistence(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    from fit_forecast import Zone, fit, new_year

    def grid(future):
        draw, wind = random.Random(0), [0.0]

        def curve(moment):
            wind[0] = 0.9 * wind[0] + draw.gauss(0, 10)
            return sunny(moment) + wind[0] + future * (moment >= new_year(2024))

        return Zone("X", ZoneInfo("UTC"), sampled(curve, new_year(2022), new_year(2025)))

    fitted = fit([grid(0)], new_year(2024))
    assert (fitted == fit([grid(500)], new_year(2024))).all()
    zone, errors = grid(0), []
    for at in range(int(new_year(2024)), int(new_year(2025)), 49 * HOUR_S):
        ours = forecast(typical, zone.series.between(at - 28 * DAY_S, at), at, at + 1, fitted)
        errors.append(ours.g_per_kwh[0] - zone.series.mean(at, at + 1))
    assert pstdev(errors) < 12  # each hour's news is 10; the wind as a whole is 23


def test_one_dark_noon_does_not_multiply_the_night():
    def solar(start, end):
        return sampled(lambda t: 20 if t // HOUR_S % 24 == 12 else 500, start, end)

    noon = NOW + 12 * HOUR_S
    ours = forecast(solar, Series([noon, noon + HOUR_S], [400]), noon + HOUR_S, noon + DAY_S)
    assert all(400 <= value <= 750 for value in ours.g_per_kwh)
