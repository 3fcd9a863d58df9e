import pytest

from ecosched.data.series import Series
from ecosched.data.sources import Source
from ecosched.scheduler.accounting.pricing import co2_g, price_run
from ecosched.scheduler.daemon.reconcile import Seen, Verb, reconcile
from ecosched.scheduler.jobs.folder import JobFolder
from ecosched.scheduler.jobs.job import Job, State
from ecosched.scheduler.jobs.records import Capacity, Plan, Request, Share
from ecosched.system.home import Home
from ecosched.tracker.records import Sample

HOUR = 3600


def hourly(*values):
    return Series([float(HOUR * n) for n in range(len(values) + 1)], list(values))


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
    actions = reconcile(jobs, runs, Capacity(cpus, ["a", "b"]), now=100)
    return [(jobs.index(a.job), a.slot) for a in actions if a.verb == Verb.LAUNCH]


def test_gpus_are_never_handed_out_twice():
    jobs = [job(planned_start=n + 1, gpus=1) for n in range(3)] + [job(planned_start=9)]
    assert launched(jobs, 8) == [(0, Share(1, ["a"])), (1, Share(1, ["b"])), (3, Share(1, []))]


def test_small_jobs_do_not_starve_a_big_one():
    running = job(State.RUNNING, slot=Share(1, []))
    assert launched([running, job(planned_start=1, cpus=2), job(planned_start=2)], 2) == []


def test_a_pilot_takes_what_is_free_but_spares_a_job_near_its_deadline():
    pilot = job(State.PILOTING)
    assert launched([job(planned_start=110, deadline=9999), pilot], 2) == [
        (1, Share(2, ["a", "b"]))
    ]
    assert launched([job(planned_start=110, deadline=120, cpus=2), pilot], 2) == []
    first = job(planned_start=110, deadline=9999, cpus=2, plan=Plan([], [(110, 5000)]))
    behind = job(planned_start=5000, deadline=6000, plan=Plan([], [(5000, 5999)]))
    assert launched([first, pilot], 2) != []
    assert launched([first, behind, pilot], 2) == []


def test_a_frozen_job_keeps_its_gpu_and_resumes_ahead_of_one_that_wants_it():
    frozen = job(State.PAUSED, gpus=2, slot=Share(0, ["a", "b"]))
    jobs = [job(planned_start=1, gpus=1), frozen]
    actions = reconcile(jobs, {frozen.key: Seen.FROZEN}, Capacity(1, ["a", "b"]), now=100)
    assert [(a.verb, a.job, a.slot) for a in actions] == [(Verb.THAW, frozen, Share(1, ["a", "b"]))]


def test_a_job_leaves_alone_the_gpu_that_another_is_confined_to():
    confined = job(planned_start=999, gpus=1)
    confined.request = Request(["true"], "/", visible_gpus=["a"])
    assert launched([job(planned_start=1, gpus=1), confined], 8) == [(0, Share(1, ["b"]))]


def test_the_saving_is_against_an_unbroken_run_that_draws_no_idle_power(tmp_path):
    paused = job(State.RUNNING, run_name="run-1")
    paused.source = Source("file", "", None, None, None)
    folder = JobFolder(Home(tmp_path, tmp_path), paused)
    folder.keep_intensity(hourly(100, 500, 200))
    folder.run().path.mkdir()
    for hour, (kwh, paused_h) in enumerate([(0, 0), (1, 0), (1.1, 1), (2.1, 1)]):
        sample = Sample(hour * HOUR, hour * HOUR, 0, kwh * 3.6e6, 0, 0, paused_h * HOUR)
        folder.run().append_sample(sample)
    usage, _ = price_run(paused, folder, folder.run())
    assert (usage.co2_g, usage.run_now_co2_g) == pytest.approx((100 + 50 + 200, 100 + 500))
