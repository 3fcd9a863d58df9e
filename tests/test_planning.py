import random
from itertools import accumulate

import pytest

from ecosched.data.grid import Source
from ecosched.data.series import Series
from ecosched.scheduler.jobs import Job, State
from ecosched.scheduler.planner import Ask, Booking, Machine, free_starts, plan
from ecosched.scheduler.pricing import co2_g
from ecosched.scheduler.reconcile import Seen, Verb, reconcile
from ecosched.scheduler.records import Request, Slot
from ecosched.scheduler.window import cleanest_start
from ecosched.tracker.rundir import Sample

HOUR = 3600
EPOCH = 1_800_000_000
ONE_CPU = Machine(1, [])


def hourly(*values):
    return Series([float(HOUR * n) for n in range(len(values) + 1)], list(values))


@pytest.mark.parametrize(
    "minutes", [(1, 4), (5, 300), (1441, 3000)], ids=["in a slot", "hours", "days"]
)
@pytest.mark.parametrize("seed", range(60))
def test_window_search_equals_brute_force(seed, minutes):
    rng = random.Random(f"{seed}{minutes}")
    lengths = [rng.choice([5, 7, 30, 60, 133]) for _ in range(200)]
    values = [rng.choice([rng.uniform(0, 900), 100.0]) for _ in lengths]
    by_minute = [
        value for value, length in zip(values, lengths, strict=True) for _ in range(length)
    ]
    series = Series([EPOCH + 60.0 * m for m in accumulate(lengths, initial=0)], values)
    duration = rng.randint(*minutes)
    a, b, c, d = sorted(rng.randrange(1500) for _ in range(4))  # mostly in mid-slot

    means = {
        m: sum(by_minute[m : m + duration]) / duration for m in [*range(a, b + 1), *range(c, d + 1)]
    }
    lowest = min(means.values())
    expected = min(m for m, mean in means.items() if mean <= lowest + 1e-7)

    allowed = [(EPOCH + 60.0 * first, EPOCH + 60.0 * last) for first, last in ((a, b), (c, d))]
    start = cleanest_start(series, 60.0 * duration, allowed)
    assert start == EPOCH + 60 * expected
    assert series.mean(start, start + 60 * duration) == pytest.approx(lowest)


@pytest.mark.parametrize("seed", range(50))
def test_free_starts_equal_brute_force(seed):
    rng = random.Random(seed)
    starts = (rng.randrange(60) for _ in range(8))
    bookings = [
        Booking(s, s + rng.randint(1, 15), rng.randint(1, 2), rng.randint(0, 1)) for s in starts
    ]
    length, cpus, gpus = rng.randint(1, 9), rng.randint(1, 4), rng.randint(1, 2)
    ask = Ask(length, length, rng.randrange(20), 999, cpus, gpus)
    spans = free_starts(ask, Machine(4, ["a", "b"]), bookings)

    def fits(second):
        others = [b for b in bookings if b.start <= second < b.end]
        return cpus + sum(b.cpus for b in others) <= 4 and gpus + sum(b.gpus for b in others) <= 2

    for start in range(100):
        expected = start >= ask.earliest and all(map(fits, range(start, start + length)))
        assert any(first <= start <= last for first, last in spans) == expected


def test_the_upper_duration_still_meets_the_deadline_when_the_last_slot_is_cleanest():
    chosen = plan(Ask(HOUR, 1.5 * HOUR, 0, 4 * HOUR), hourly(500, 400, 300, 100), ONE_CPU, [])
    assert 2.49 * HOUR < chosen.start <= 2.5 * HOUR


@pytest.mark.parametrize(
    ("values", "min_saving_pct", "hour"),
    [
        ((500, 495, 500, 500), 2, 0),
        ((500, 495, 500, 500), 0, 1),
        ((500, 300.5, 300, 500), 2, 1),
        ((500, 300.5, 300, 500), 0, 2),
        ((500, 491, 489.5, 500), 2, 2),
        ((400, 400, 400, 400), 0, 0),
        ((0, 0, 100, 0), 0, 0),
    ],
)
def test_it_waits_only_for_a_worthwhile_saving(values, min_saving_pct, hour):
    ask = Ask(HOUR, HOUR, 0, 4 * HOUR, min_saving_pct=min_saving_pct)
    assert plan(ask, hourly(*values), ONE_CPU, []).start == hour * HOUR


def test_time_beyond_the_figures_is_not_taken_as_clean():
    series = hourly(900, 200, 200, 200, 900, 900, 190)
    assert plan(Ask(3 * HOUR, 3 * HOUR, 0, 24 * HOUR), series, ONE_CPU, []).start == HOUR


def test_a_taken_window_is_left_to_its_job():
    ask, taken = Ask(HOUR, HOUR, 0, 5 * HOUR), [Booking(HOUR, 2 * HOUR, 1, 0)]
    series = hourly(500, 100, 500, 200, 500)
    assert plan(ask, series, ONE_CPU, taken).start == 3 * HOUR
    assert plan(ask, series, Machine(2, []), taken).start == HOUR
    assert "late" in plan(ask, series, ONE_CPU, [Booking(0, 9 * HOUR, 1, 0)]).warning


def test_each_interval_is_priced_at_its_own_intensity():
    kwh = 3.6e6
    samples = [Sample(HOUR * n, HOUR * n, 0, used * kwh, 0, 0) for n, used in enumerate((0, 1, 4))]
    assert co2_g(samples, hourly(100, 500), pue=1) == pytest.approx(1600)


def job(state=State.WAITING, **columns):
    request = Request(["true"], "/", visible_gpus=["a", "b"])
    source = Source("constant", "", None, None, None, 1.0)
    return Job(
        name="", request=request, source=source, state=state, submitted_at=0, queued_at=0, **columns
    )


def launched(jobs, cpus):
    runs = {j.key: Seen.SUPERVISED for j in jobs}
    actions = reconcile(jobs, runs, Machine(cpus, ["a", "b"]), now=100)
    return [(jobs.index(a.job), a.slot) for a in actions if a.verb == Verb.LAUNCH]


def test_gpus_are_never_handed_out_twice():
    jobs = [job(planned_start=n + 1, gpus=1) for n in range(3)] + [job(planned_start=9)]
    assert launched(jobs, 8) == [(0, Slot(1, ["a"])), (1, Slot(1, ["b"])), (3, Slot(1, []))]


def test_small_jobs_do_not_starve_a_big_one():
    running = job(State.RUNNING, slot=Slot(1, []))
    assert launched([running, job(planned_start=1, cpus=2), job(planned_start=2)], 2) == []


def test_a_pilot_takes_what_is_free_but_spares_a_job_near_its_deadline():
    pilot = job(State.PILOTING)
    assert launched([job(planned_start=110, deadline=9999), pilot], 2) == [(1, Slot(2, ["a", "b"]))]
    assert launched([job(planned_start=110, deadline=120, cpus=2), pilot], 2) == []
