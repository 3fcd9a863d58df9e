import subprocess
import time

import pytest
from conftest import ROOT, moment, skip_outside_ci

pytestmark = [pytest.mark.frameworks, pytest.mark.timeout(600)]
TORCH_BIN = ROOT / ".venv-torch" / "bin"


def test_a_pytorch_training_in_its_own_environment_goes_through_the_loop(user):
    if not TORCH_BIN.exists():
        skip_outside_ci("no PyTorch environment; `make test-slow` builds it")
    user.env["PATH"] = f"{TORCH_BIN}:/usr/bin:/bin"
    ours = subprocess.run(
        [TORCH_BIN / "python", "-I", "-c", "import ecosched"], capture_output=True
    )
    assert b"No module named 'ecosched'" in ours.stderr
    clean_from = int(time.time()) + 60
    grid = user.intensity_file([(clean_from - 3600, 600), (clean_from, 100)])

    job = user.json("submit", "--intensity", grid, ROOT / "examples/torch_digits.py", "--epochs=80")
    assert "of 80 epochs" in job["predicted"]["basis"]
    assert list(user.project.iterdir()) == []
    job = user.finish(job)

    assert moment(job["started_at"]) >= clean_from
    assert job["actual"]["co2_g"] == pytest.approx(100 * job["actual"]["energy_kwh"])
    assert job["saved_co2_g"] > 0
    assert (user.project / "digits-run/checkpoint.pt").stat().st_size > 1e6
    assert float(user("logs", 1).stdout.split()[-1]) > 0.9
