"""Looks in, the whole job's duration out, on a simulated clock."""

from itertools import accumulate

import pytest

from ecosched.tracker.hook.levels import Level, Look
from ecosched.tracker.progress.nest import Nest
from ecosched.tracker.progress.pilot import StopRule, extrapolate, is_slowing
from ecosched.tracker.progress.reader import Progress


def pilot(looks):
    """(when it stopped, what it had read, its estimate), from (seconds, levels) pairs."""
    nest, rule = Nest(), StopRule(None, False, True)
    for at_s, levels in looks:
        nest.add(Look(levels), at_s)
        if at_s >= rule.target_s(seen := nest.progress(), at_s):
            return at_s, seen, extrapolate(seen, [(0, 0), (at_s, at_s)])
    pytest.fail("the pilot ran the whole job")


def training(epochs, steps, step_s, validation_s, now_s=20.0, around=()):
    """Its first steps are slow."""
    for epoch in range(epochs):
        outer = [*around, Level("e", "", "epoch", epoch, epochs)]
        for step in range(steps):
            yield now_s, [*outer, Level("s", "", "step", step, steps)]
            now_s += step_s * (5 if epoch * steps + step < 3 else 1)
        yield now_s, [*outer, Level("v", "", "step", 0, 10)]
        now_s += validation_s


@pytest.mark.parametrize(("epochs", "steps"), [(1000, 20), (200, 100), (50, 400)])
def test_whole_epochs_take_in_validation_at_under_a_twentieth_of_an_hours_job(epochs, steps):
    pilot_s, seen, estimate = pilot(training(epochs, steps, 0.15, steps * 0.05))
    truth_s = 20 + epochs * steps * 0.2
    assert estimate.duration_s == pytest.approx(truth_s, rel=0.01)
    assert (pilot_s < 0.05 * truth_s, seen.doubt) == (True, "")


def test_hour_long_epochs_are_estimated_from_steps_with_room_for_validation():
    pilot_s, _, estimate = pilot(training(5, 7200, 0.5, validation_s=400))
    assert pilot_s < 120
    assert estimate.duration_s == pytest.approx(20 + 5 * 3600, rel=0.01)
    assert estimate.duration_range_s[1] > 20 + 5 * 4000


def test_a_long_set_up_in_each_trial_is_timed_rather_than_taken_for_start_up():
    def looks():
        for number in range(50):
            trial = Level("t", "", "trial", number, 50)
            yield 60.0 * number, [trial]
            yield from training(10, 10, 0.2, 0, 60.0 * number + 37, [trial])

    _, seen, estimate = pilot(looks())
    assert seen.doubt == ""
    assert estimate.duration_s == pytest.approx(3000, rel=0.05)


def test_workers_that_finish_together_do_not_look_faster_than_they_are():
    def looks():
        for done in range(1600):
            at_s = 10.0 * (done // 16 + bool(done % 16)) + 0.05 * ((done - 1) % 16) * bool(done)
            yield at_s, [Level("p", "", "task", done, 1600, gathers=True)]

    assert pilot(looks())[2].duration_s == pytest.approx(1000, rel=0.05)


def test_turns_that_grow_dearer_are_noticed():
    _, seen, _ = pilot((n**2 / 1000, [Level("n", turns=n, length=5000)]) for n in range(5000))
    assert is_slowing(seen)
    assert not is_slowing(pilot(training(100, 20, 0.1, 0.5))[1])


@pytest.mark.parametrize(("succeeded", "done"), [(True, 20), (False, 19.8)])
def test_the_steps_after_the_last_look_count_only_if_the_job_ended_well(succeeded, done):
    nest = Nest()
    for at_s, levels in list(training(20, 10, 0.1, 0))[:-2]:
        nest.add(Look(levels), at_s)
    nest.add(Look(), at_s + 0.3)
    assert nest.progress(succeeded=succeeded).done == pytest.approx(done)


def seldom_seen(*epochs, capped=False):
    """Of 30 epochs of a second each. The first look finds the model's loop over its layers."""
    nest = Nest()
    for epoch in epochs:
        levels = [
            Level("e", "", "epoch", epoch, 30, capped=capped),
            Level("s", "", "step", 0, 200),
            Level("layers", turns=0, length=2),
        ]
        nest.add(Look(levels if epoch == epochs[0] else levels[:2]), 5.0 + epoch)
    nest.add(Look(), 35.0)
    return nest


@pytest.mark.parametrize("epochs", [(0,), (4,), (0, 25), (0, 1, 25)], ids=str)
def test_a_job_that_ended_well_did_all_its_work_however_seldom_it_was_seen(epochs):
    seen = seldom_seen(*epochs).progress(succeeded=True)
    assert (seen.done, seen.steps_per_epoch) == (30, 200)


@pytest.mark.parametrize(("succeeded", "capped"), [(False, False), (True, True)])
def test_one_look_does_not_finish_a_loop_that_may_have_been_left_early(succeeded, capped):
    assert seldom_seen(4, capped=capped).progress(succeeded=succeeded).done <= 5


def test_a_neighbour_that_starts_is_not_taken_for_turns_that_grow_dearer():
    times_s = accumulate((1.8 if n > 45 else 1) + n / 1000 for n in range(80))
    marks = [(at_s, done) for done, at_s in enumerate(times_s, 1)]
    assert not is_slowing(Progress("epoch", marks, 90))
