import csv
import io
import json

import pytest
from support.user import epochs_script

from ecosched import InputError

FLAT = ("--intensity", 100)
QUICK = (*FLAT, "--duration", "2s", "--power", 10)
LATER = (*QUICK, "--not-before", "1h")


def test_each_point_runs_frozen_code_with_its_values_as_text(user):
    script = "import os, sys; print(sys.argv[1:], os.environ['S'], os.environ['ECOSCHED_JOB_ID'])"
    user.write("show.py", script)
    sweep = ("--sweep", "x=a b,$(touch no);", "--sweep", "seed=1..2", "--env", "S={seed}")
    jobs = user.json("submit", *LATER, *sweep, "show.py", "{x}", "${x}", "{{x}}")["jobs"]
    assert [(job["sweep_id"], job["params"]["seed"]) for job in jobs] == [(1, s) for s in "1212"]
    user.write("show.py", "raise SystemExit('edited')")
    [line] = [line for line in user("queue").stdout.splitlines() if "show.py" in line]
    assert line.startswith("1-4")
    assert user("queue", "--sweep", 1).stdout.count("seed=") == 4
    user("start", "--sweep", 1)
    user("wait", "--sweep", 1)
    assert user("logs", 4).stdout == "['$(touch no);', '${x}', '{x}'] 2 4\n"
    assert [path.name for path in user.project.iterdir()] == ["show.py"]
    assert len(list(user.state.glob("jobs/*/snapshot"))) == 1
    assert sorted(user.json("report", "--sweep", 1)["ranking"]["co2_g"]) == [1, 2, 3, 4]
    rows = list(csv.DictReader(io.StringIO(user("report", "--csv", "3-4").stdout)))
    assert json.loads(rows[0]["params"]) == {"x": "$(touch no);", "seed": "1"}


def test_a_bad_sweep_queues_nothing_and_braces_mean_nothing_outside_one(client, user):
    for command, values, options, said in [
        (["echo", "{a}", "{b}"], {"a": [1]}, {}, "no values"),
        (["{a}"], {"a": ["echo", "no-such-program"]}, {}, "Cannot find"),
        (["echo", "{a}"], {"a": [1]}, {"cron": "* * * * *"}, "--cron"),
        (["echo", "{a}"], {"a": range(4)}, {"sweep_max_energy": "3Wh"}, "sweep's budget"),
    ]:
        with pytest.raises(InputError, match=said):
            client.sweep(command, values, intensity=1, duration="1h", power=1, **options)
    assert not client.jobs()
    assert not list(user.state.glob("jobs/*"))
    assert client.submit(["echo", "{a}{{"], intensity=1, duration=1).wait().logs() == "{a}{{\n"


@pytest.mark.slow
def test_two_pilots_serve_a_sweep_over_epochs_and_finished_points_sharpen_the_rest(client, user):
    text = "import sys, time\nfor e in range(n := int(sys.argv[1])):\n"
    user.write("train.py", text + "    time.sleep(0.05); print(f'Epoch {e + 1}/{n}')")
    values = {"epochs": [40, 80, 160], "lr": [0.1, 0.01]}
    jobs = client.sweep("train.py {epochs} {lr}", values, intensity=100, not_before="1h")
    documents = [job.as_dict() for job in jobs]
    assert sum(bool(each["pilot"]) for each in documents) == 2
    assert "same work for every lr" in documents[2]["predicted"]["basis"]
    assert 1.5 < jobs[2].predicted.duration_s / jobs[0].predicted.duration_s < 2.7
    before = jobs[3].predicted.duration_range_s
    jobs[2].start().wait()
    after = jobs[3].as_dict()["predicted"]
    assert "1 finished point" in after["basis"]
    assert after["duration_range_s"][1] / after["duration_range_s"][0] < before[1] / before[0]


def test_a_failed_first_pilot_refuses_the_sweep(user):
    user.write("bad.py", "raise SystemExit('no data')")
    assert "no data" in user.error("submit", *FLAT, "--sweep", "n=1,2,3", "bad.py", "{n}", status=1)
    assert user.all_jobs() == []


@pytest.mark.slow
def test_another_point_is_piloted_when_the_first_is_cancelled(client, user):
    user.write("train.py", epochs_script(3))
    gate = client.submit(["true"], intensity=1, duration=1, not_before="1h")
    jobs = client.sweep("train.py {seed}", {"seed": range(3)}, intensity=1, after=gate)
    assert "piloting" not in user("queue", "--sweep", jobs[0].id).stdout
    jobs[0].cancel()
    gate.start()
    assert [job.outcome for job in jobs.wait(120)] == ["cancelled", "succeeded", "succeeded"]


@pytest.mark.slow
def test_a_sweep_that_outruns_its_budget_is_stopped_within_it(client, user):
    user.write("spin.py", "while True: pass")
    options = {"duration": 1, "power": 0.1, "sweep_max_energy": "0.005Wh", "intensity": 100}
    jobs = client.sweep("spin.py {seed}", {"seed": range(5)}, **options).wait(150)
    assert {job.outcome for job in jobs} == {"over_budget"}
    ran = [job.actual for job in jobs if job.actual]
    one_sample_kwh = max(each.energy_kwh / each.duration_s for each in ran) * 1.5
    assert len(ran) < 5
    assert sum(each.energy_kwh for each in ran) < 5e-6 + len(ran) * one_sample_kwh
