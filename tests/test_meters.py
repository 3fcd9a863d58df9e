import os
import subprocess
import sys
import time

import pytest
from conftest import epochs_script, eventually

from ecosched.errors import InputError
from ecosched.tracker import find_cpu
from ecosched.tracker.meters import Meters
from ecosched.tracker.meters.nvidia import Gpu, list_gpus, visible_gpus
from ecosched.tracker.meters.rapl import Rapl
from ecosched.tracker.processes import TreeUsage
from ecosched.tracker.rundir import MeterState, RunDir, Sample

# Each process writes down the CPU time that the kernel gave it.
TREES = {
    "brief children": "for _ in range(20):\n    os.fork() or burn(0.05)\n    os.wait()",
    "orphan outliving the job": "os.fork() or (os.setsid(), os.fork() or burn(1), os._exit(0))",
}
BURN = """
import os, time
def burn(seconds):
    while time.process_time() < seconds: pass
    os.write(1, b"%f " % time.process_time())
    os._exit(0)
"""


@pytest.mark.parametrize("name", TREES)
def test_cpu_time_of_the_whole_tree(user, name):
    user.write("job.py", BURN + TREES[name] + "\nburn(0)")
    job = user.json("run", "job.py")
    truth_s = sum(map(float, user("logs", 1).stdout.split()))
    assert truth_s > 1
    assert job["actual"]["cpu_s"] == pytest.approx(truth_s, rel=0.08)


def test_a_job_is_not_over_while_it_hands_on_from_process_to_process(user):
    script = "import os\nfor _ in range(500):\n    os.fork() and os._exit(0)\nprint('last')"
    user.write("job.py", script)
    assert user("run", "job.py").stdout == "last\n"


def test_a_sleeping_job_is_not_charged_for_its_neighbour(user):
    neighbour = subprocess.Popen([sys.executable, "-c", "while True: pass"])
    try:
        assert user.json("run", "sleep", "1.5")["actual"]["cpu_s"] < 0.05
    finally:
        neighbour.kill()
        neighbour.wait()


def zone(root, folder, name, microjoules, range_uj=None):
    (root / folder).mkdir(exist_ok=True)
    (root / folder / "name").write_text(name + "\n")
    (root / folder / "energy_uj").write_text(f"{microjoules}\n")
    if range_uj:
        (root / folder / "max_energy_range_uj").write_text(f"{range_uj}\n")


def test_rapl_counts_each_joule_once(tmp_path):
    names = {
        "0": "package-0",
        "0:0": "core",
        "0:1": "dram",
        "1": "package-1",
        "1:0": "dram",
        "2": "psys",
    }
    zones = {f"intel-rapl:{n}": name for n, name in names.items()} | {
        "intel-rapl-mmio:0": "package-0"
    }
    for folder, name in zones.items():
        zone(tmp_path, folder, name, 0)
    rapl = Rapl(tmp_path)
    for folder, name in zones.items():
        zone(tmp_path, folder, name, 1_000_000 if name == "dram" else 5_000_000)
    assert rapl.read() == (10, 2)


@pytest.mark.parametrize(("range_uj", "joules"), [(1000, 150e-6), (None, None)])
def test_rapl_wrap(tmp_path, range_uj, joules):
    zone(tmp_path, "intel-rapl:0", "package-0", 900, range_uj)
    rapl = Rapl(tmp_path)
    zone(tmp_path, "intel-rapl:0", "package-0", 50)
    assert rapl.read()[0] == joules


@pytest.mark.parametrize("readable", [True, False])
def test_cpu_energy_says_how_it_was_obtained(tmp_path, readable):
    zone(tmp_path, "intel-rapl:0", "package-0", 0 if readable else "denied")
    meters = Meters([], False, tmp_path)
    meters.start(TreeUsage(set(), 0, 0), Sample(time.time(), 0, 0, 0, 0, 0), MeterState())
    zone(tmp_path, "intel-rapl:0", "package-0", 40_000_000)
    sample = meters.sample(TreeUsage(set(), 1000, 10**9))  # more than the rest of the machine
    assert meters.state().methods == {
        "cpu": "apportioned" if readable else "modelled",
        "ram": "modelled",
    }
    assert (sample.cpu_j == pytest.approx(40)) == readable
    assert len(meters.state().notes) == (not readable)
    assert sample.ram_j == pytest.approx(0.3725 * sample.elapsed_s)


@pytest.mark.parametrize(
    ("brand", "tdp_w"),
    [
        ("AMD EPYC 7763 64-Core Processor", 280),
        ("Intel(R) Xeon(R) CPU E5-2680 0 @ 2.70GHz", 130),
        ("Intel(R) Xeon(R) CPU E5-2680 v4 @ 2.40GHz", 120),
        ("Intel(R) Xeon(R) CPU @ 2.20GHz", None),
        ("AMD EPYC", None),
        ("", None),
    ],
)
def test_find_cpu(brand, tdp_w):
    assert getattr(find_cpu(brand), "tdp_w", None) == tdp_w


def test_a_torn_sample_is_ignored_even_after_more_are_added(tmp_path):
    run, whole = RunDir(tmp_path), Sample(1, 2, 3, 4, 5, 6)
    run.append_sample(whole)
    with open(run.samples_file, "a") as file:
        file.write("9,9,9,9,9,9")
    assert list(run.samples()) == [whole]
    run.append_sample(whole)
    assert list(run.samples()) == [whole, whole]


@pytest.mark.parametrize(
    ("setting", "indices"),
    [
        (None, [0, 1]),
        ("", []),
        ("-1", []),
        ("1,0", [1, 0]),
        ("GPU-b", [1]),
        ("0,7,1", [0]),
        ("GPU-", []),
    ],
)
def test_cuda_visible_devices(setting, indices):
    gpus = [Gpu("GPU-aa", None), Gpu("GPU-bb", None)]
    assert visible_gpus(gpus, setting) == [gpus[index] for index in indices]


def test_a_mig_slice_gets_a_plain_message():
    with pytest.raises(InputError, match="MIG"):
        visible_gpus([Gpu("GPU-aa", None)], "MIG-1234")


@pytest.fixture
def driver(user, nvml_library):
    """The stand-in's folder. It is a cache, so that a pilot's writes reach it."""
    folder = user.home / ".cache"
    folder.mkdir()
    user.env |= {"LD_LIBRARY_PATH": str(nvml_library), "NVML_STAND_IN": str(folder)}
    return folder


def gpu_watts(usage):
    return usage["components"]["gpu"]["energy_kwh"] * 3.6e6 / usage["duration_s"]


def test_gpus_add_up_with_and_without_an_energy_counter(user, driver):
    actual = user.json("run", "--gpus=2", "sleep", "1.5")["actual"]
    assert gpu_watts(actual) == pytest.approx(300, rel=0.03)
    assert actual["components"]["gpu"]["method"] == "measured"


def test_a_job_gets_and_pays_for_only_the_gpus_that_its_pilot_used(user, driver):
    claim = """
        print("sees", os.environ["CUDA_VISIBLE_DEVICES"])
        print(os.getpid(), file=open(os.environ["NVML_STAND_IN"] + "/pids-0", "w"), flush=True)
    """
    user.write("train.py", epochs_script(before=claim, after="time.sleep(1)"))
    job = user.finish(user.json("submit", "train.py"))
    predicted = job["predicted"]
    assert job["gpus"] == 1
    assert predicted["energy_kwh"] * 3.6e6 / predicted["duration_s"] == pytest.approx(100, rel=0.1)
    assert gpu_watts(job["actual"]) == pytest.approx(100, rel=0.03)
    assert "sees GPU-0\n" in user("logs", 1).stdout


def test_a_shared_gpu_is_apportioned_and_a_neighbours_is_not_charged(user, driver):
    for index in (0, 1):
        (driver / f"pids-{index}").write_text(f"{os.getpid()}\n")
    actual = user.json("run", "sh", "-c", f"echo $$ >> {driver}/pids-0; sleep 3")["actual"]
    assert 25 < gpu_watts(actual) < 51
    assert actual["components"]["gpu"]["method"] == "apportioned"


def test_a_gpu_that_stops_answering_leaves_a_reported_gap(user, driver):
    command = f"until [ -e {driver}/lost ]; do sleep 0.1; done; sleep 1"
    job = user.json("submit", "--duration=1h", "--gpus=1", "sh", "-c", command)
    eventually((user.run_folder() / "meters.json").exists)
    (driver / "lost").touch()
    job = user.finish(job)
    assert job["actual"]["components"]["gpu"]["method"] == "modelled"
    assert "gave no readings" in " ".join(job["notes"])


def test_a_job_whose_gpu_has_gone_says_why_it_waits(user, driver):
    user("submit", "--duration=1h", "--not-before=1h", "true")
    assert user.json("show", 1)["warnings"] == []
    assert "absent" in user.json("show", 1, env={"LD_LIBRARY_PATH": ""})["warnings"][0]


@pytest.mark.gpu
def test_a_real_gpu_agrees_with_nvidia_smi(user):
    if not list_gpus():
        pytest.skip("no NVIDIA GPU")
    user.env = dict(os.environ) | user.env
    query = ["nvidia-smi", "-i", "0", "--query-gpu=power.draw", "--format=csv,noheader,nounits"]
    actual = user.json("run", "--gpus=1", "sleep", "5")["actual"]
    assert actual["components"]["gpu"]["method"] == "measured"
    assert gpu_watts(actual) == pytest.approx(float(subprocess.check_output(query)), rel=0.25)
