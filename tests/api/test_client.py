"""`ecosched.Client`, against the same queue as the command."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest
from support.user import epochs_script, eventually, moment

import ecosched

QUICK = {"duration": "1s", "power": 100, "intensity": 200}


def test_a_script_goes_through_pilot_wait_run_and_report_in_silence(user, client, capfd):
    user.write("train.py", epochs_script(after="print(os.environ['SEED'], *sys.argv[1:])"))
    handlers = {number: signal.getsignal(number) for number in signal.valid_signals()}
    job = client.submit(
        ["train.py", "--lr", 0.1], cwd=user.project, env={"SEED": 1}, now=True, project="unet"
    )
    low, high = job.predicted.energy_range_kwh
    assert 0 < low <= job.predicted.energy_kwh <= high
    assert job.wait(timeout=60) is job
    assert (job.id, job.state, job.outcome, job.exit_code) == (1, "done", "succeeded", 0)
    assert job.logs().endswith("1 --lr 0.1\n")
    assert "Epoch 1/1000" in job.logs(pilot=True)
    assert job.as_dict() == user.json("show", 1)
    assert job.actual.co2_g == client.report(job).as_dict()["actual"]["co2_g"] > 0
    assert str(client.report(project="unet")) + "\n" == user("report", "--project=unet").stdout
    assert client.jobs(project="unet") == [client.job(1)] == [job]
    assert client.jobs(project="other") == []
    assert "SEED" not in os.environ
    assert {number: signal.getsignal(number) for number in handlers} == handlers
    assert capfd.readouterr() == ("", "")


def test_keywords_take_python_values(user, client):
    deadline = (datetime.now(UTC) + timedelta(days=2)).replace(microsecond=0)
    first = client.submit("echo 'a b'", not_before=timedelta(hours=1), **QUICK)
    shown = client.submit(
        ["true"], deadline=deadline, duration=90, after=first, memory=0.5, max_co2=500, power=300
    ).as_dict()
    assert first.as_dict()["command"] == ["echo", "a b"]
    assert moment(shown["deadline"]) == deadline.timestamp()
    assert [shown[key] for key in ("after", "memory_gb", "max_co2_g")] == [[1], 0.5, 500]
    assert shown["predicted"]["energy_kwh"] == pytest.approx(0.0075)


def test_an_estimate_is_priced_and_stores_nothing(user, client):
    estimate = client.estimate(duration="4h", power=300, intensity=250, pue=1.5)
    assert (estimate.id, estimate.state, estimate.actual) == (None, None, None)
    assert (estimate.predicted.energy_kwh, estimate.predicted.co2_g) == pytest.approx((1.8, 450))
    poland, sweden = client.estimates(duration="4h", power=300, region=["PL", "SE"])
    assert poland.predicted.co2_g > 5 * sweden.predicted.co2_g
    with pytest.raises(ecosched.EcoschedError, match="not in the queue"):
        estimate.wait()
    assert not user.state.exists()


def test_waiting_times_out_and_the_job_can_be_cancelled_and_retried(client):
    job = client.submit(["true"], not_before="1h", **QUICK)
    with pytest.raises(TimeoutError, match="still waiting"):
        job.wait(timeout=0.1)
    assert job.move(not_before="2h").cancel().outcome == "cancelled"
    assert job.retry(now=True).wait(60).outcome == "succeeded"


@pytest.mark.parametrize(
    ("command", "options", "cause"),
    [
        ([], {}, "nothing to submit"),
        (["typo.py"], {}, "Cannot find"),
        (["true", "a\0"], {}, "NUL"),
        (["true"], {"dedline": "1h"}, "Did you mean deadline"),
        (["true"], {"gpus": 1.5}, "whole number"),
        (["true"], {"duration": float("nan")}, "--duration"),
        (["true"], {"cwd": "/no/such/folder"}, "not a folder"),
        (["true"], {"env": {"A=B": "1"}}, "variable's name"),
        (["true"], {"wait": True, "detach": True}, "contradict"),
    ],
)
def test_bad_input_raises_and_queues_nothing(client, command, options, cause):
    with pytest.raises(ecosched.InputError, match=cause) as raised:
        client.submit(command, **options)
    assert isinstance(raised.value, ecosched.EcoschedError)
    assert client.jobs() == []


def test_a_failed_pilot_raises_with_its_output_and_progress_is_heard(user, client):
    heard = []
    with pytest.raises(ecosched.EcoschedError, match="status 3") as raised:
        ecosched.Client(progress=heard.append).submit(["sh", "-c", "echo oops; exit 3"])
    assert raised.value.output == ("oops",)
    assert heard[0].text.startswith("Pilot:")
    assert heard[-1].share_done == 1
    assert client.jobs() == []


def test_threads_share_a_client_and_each_job_runs_once_in_its_own_surroundings(user, client):
    def work(number):
        folder = user.write(f"{number}/log", "").parent
        job = client.submit(["sh", "-c", "echo $N >>log"], cwd=folder, env={"N": number}, **QUICK)
        return job.wait(100)

    with ThreadPoolExecutor(8) as pool:
        jobs = list(pool.map(work, range(8)))
    assert sorted(job.id for job in jobs) == list(range(1, 9))
    assert [(user.project / f"{n}/log").read_text() for n in range(8)] == [
        f"{n}\n" for n in range(8)
    ]


def test_a_run_is_on_record_though_its_program_left_at_once(user):
    program = "import ecosched; ecosched.Client().run(['sh', '-c', 'echo done >out'])"
    subprocess.run([sys.executable, "-c", program], env=user.env, cwd=user.project, check=True)
    eventually((user.project / "out").exists)
    assert user.finish({"id": 1})["outcome"] == "succeeded"


def test_a_pilots_log_has_all_its_parts(client):
    job = client.submit(["true"], intensity=1, duration=1, not_before="1h")
    for name in ("pilot-1", "pilot-1.2"):  # as after Slurm has requeued it
        (run := client.session().store.folder(job.record).run(name)).path.mkdir()
        run.output.write_text(f"{name}\n")
    assert job.logs(pilot=True) == "pilot-1\npilot-1.2\n"
