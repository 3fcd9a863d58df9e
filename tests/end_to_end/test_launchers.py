"""Real launchers, and `make test-gpu`, with the stand-in's GPUs listed and the CPU computing."""

import os
import re
import socket
import subprocess
import sys

import pytest
from support.gpus import USE_GPU, gpu_watts
from support.user import ROOT, skip_outside_ci

pytestmark = [pytest.mark.frameworks, pytest.mark.timeout(600)]
TORCH_BIN = ROOT / ".venv-torch" / "bin"

TRAINING = """
use_gpu(int(os.environ["LOCAL_RANK"]))
import time, torch
model = torch.nn.Linear(8, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
{prepare}
for step in range(600):
    inputs = torch.randn(16, 8)
    loss = (model(inputs) - inputs.sum(1, keepdim=True)).square().mean()
    {step}
    time.sleep(0.1 * ("ECOSCHED_PILOT" in os.environ))
open("loss-" + os.environ["RANK"], "w").write(str(loss.item()))
torch.distributed.destroy_process_group()
"""
LAUNCHERS = {
    "deepspeed --master_port={port}": (
        """
import deepspeed
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # a minute of compiling
config = {"train_micro_batch_size_per_gpu": 16}
model, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)""",
        "model.backward(loss); model.step()",
    ),
    "accelerate launch --multi_gpu --num_processes=2 --main_process_port={port}": (
        """
import accelerate
accelerator = accelerate.Accelerator(cpu=True)
model, optimizer = accelerator.prepare(model, optimizer)""",
        "optimizer.zero_grad(); accelerator.backward(loss); optimizer.step()",
    ),
    "torchrun --nproc-per-node=2 --master-addr=127.0.0.1 --master-port={port}": (
        """
torch.distributed.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(model)""",
        "optimizer.zero_grad(); loss.backward(); optimizer.step()",
    ),
}


@pytest.fixture(autouse=True)
def _pytorch(user):
    if not (TORCH_BIN / "deepspeed").exists():
        skip_outside_ci("no PyTorch environment; `make test-frameworks` builds it")
    user.env |= {"PATH": f"{TORCH_BIN}:/usr/bin:/bin", "OMP_NUM_THREADS": "1"}
    # On the CPU, DeepSpeed takes the number of the machine's devices from LOCAL_SIZE.
    user.env |= {"GLOO_SOCKET_IFNAME": "lo", "DS_ACCELERATOR": "cpu", "LOCAL_SIZE": "3"}


@pytest.mark.parametrize("launcher", LAUNCHERS, ids=lambda text: text.split()[0])
def test_a_launcher_trains_on_the_gpus_that_others_leave(user, driver, launcher):
    prepare, step = LAUNCHERS[launcher]
    user.write("train.py", USE_GPU + TRAINING.format(prepare=prepare, step=step))
    with socket.create_server(("127.0.0.1", 0)) as free:
        command = launcher.format(port=free.getsockname()[1]).split()
    (driver / "count").write_text("3")
    (driver / "pids-0").write_text(f"{os.getpid()} 22000\n")

    job = user.json("submit", "--not-before=1h", "--cpus=1", *command, "train.py")
    assert job["gpus"] == 2
    assert "of 600 steps" in job["predicted"]["basis"]
    assert not list(user.project.glob("loss-*"))
    (driver / "pids-0").replace(driver / "pids-1")
    user("start", 1)
    job = user.finish(job)

    def uses(*flags):
        return sorted(re.findall(r"sees (\S+) uses (\d)", user("logs", 1, *flags).stdout))

    assert uses("--pilot") == [("1,2", "1"), ("1,2", "2")]
    assert uses() == [("0,2", "0"), ("0,2", "2")]
    assert all(float((user.project / f"loss-{rank}").read_text()) < 0.01 for rank in (0, 1))
    assert job["actual"]["components"]["gpu"]["method"] == "measured"
    assert gpu_watts(job["actual"]) == pytest.approx(200, rel=0.03)


NVIDIA_SMI = """#!/bin/sh
case $1 in
*driver_version) printf 'GPU-0, Stand-in, 1.0\\nGPU-1, Stand-in, 1.0\\n';;
*) echo "GPU-0, 100.00, $(cat "$NVML_STAND_IN/pids-0" | wc -l)"; echo 'GPU-1, [N/A], 0';;
esac
"""


def test_make_test_gpu(user, driver):
    on_gpu = f'#!/bin/sh\necho $$ >> {driver}/pids-0; exec {TORCH_BIN}/python "$@"'
    for name, text in (("nvidia-smi", NVIDIA_SMI), ("python-on-gpu", on_gpu)):
        user.write(f"../bin/{name}", text).chmod(0o755)
    env = user.env | {"PATH": f"{user.root}/bin:/usr/bin:/bin", "TMPDIR": str(user.root)}
    settings = "TORCH=python-on-gpu", "GPU_OPTIONS=--device=cpu --seconds=15"
    make = [
        "make",
        "--assume-old=.venv/.ready",
        "test-gpu",
        f"BIN={os.path.dirname(sys.executable)}",
    ]
    done = subprocess.run([*make, *settings], cwd=ROOT, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    passed = re.findall(r"^\| (\w+) \| ok \|", done.stdout, re.M)
    assert passed == ["NVML", "Pilot", "Pause", "Run", "Report", "Energy"]
    print(done.stdout)

    (driver / "mismatch").touch()
    (user.root / "bin/python-on-gpu").write_text("#!/bin/sh\necho no CUDA here; exit 1")
    done = subprocess.run([*make, *settings], cwd=ROOT, env=env, capture_output=True, text=True)
    assert done.returncode
    assert re.search(r"NVML \| FAILED .*mismatch.*\n.*FAILED .*no CUDA here", done.stdout)
