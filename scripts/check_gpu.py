"""Take a CUDA training through pilot, run, pause and report, and compare with nvidia-smi.

It has a queue of its own in a temporary folder, and asks no grid service. `make test-gpu` runs it.
"""

import argparse
import json
import os
import platform
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import datetime
from itertools import pairwise
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
TRAINING = ROOT / "scripts" / "gpu_training.py"
EPOCHS = 40
LIMIT_S = 420
TOLERANCE_PCT = 10  # nvidia-smi gives samples of power, and ecosched mostly a counter
Row = tuple[str, bool | None, str]  # None where there is nothing to pass or fail


class Stopped(Exception):
    pass


def output(*command: object, timeout_s: float = 60, **options: object) -> str:
    words = list(map(str, command))
    try:
        done = subprocess.run(
            words,
            capture_output=True,
            text=True,
            timeout=timeout_s,
            stdin=subprocess.DEVNULL,
            **options,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise Stopped(str(error)) from None
    if done.returncode:
        raise Stopped(f"{Path(words[0]).name}: {(done.stdout + done.stderr).strip()[-600:]}")
    return done.stdout


def smi(fields: str) -> list[list[str]]:
    lines = output("nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader,nounits")
    return [[cell.strip() for cell in line.split(",")] for line in lines.splitlines()]


class Witness(threading.Thread):
    """What nvidia-smi says of each GPU, a few times a second."""

    def __init__(self) -> None:
        super().__init__(daemon=True)
        self.watts, self.megabytes, self.done = (
            defaultdict(list),
            defaultdict(list),
            threading.Event(),
        )

    def run(self) -> None:
        while not self.done.wait(0.25):
            with suppress(Stopped):
                for uuid, watts, megabytes in smi("uuid,power.draw,memory.used"):
                    with suppress(ValueError):  # [N/A]
                        self.megabytes[uuid].append(float(megabytes))
                        self.watts[uuid].append((time.time(), float(watts)))

    def busiest(self) -> str | None:
        """Found by its memory, so that it does not rest on ecosched's own word."""
        spans = {uuid: max(used) - min(used) for uuid, used in self.megabytes.items() if used}
        return max(spans, key=spans.get, default=None)

    def joules(self, start: float, end: float) -> float:
        return sum(
            max(min(later, end) - max(at, start), 0) * (watts + later_watts) / 2
            for (at, watts), (later, later_watts) in pairwise(self.watts[self.busiest()])
        )


def find_pytorch(given: str | None, device: str) -> tuple[str, str, float]:
    """A Python that can train there, its PyTorch's version, and its steps a second."""
    own = ROOT / ".venv-gpu" / "bin" / "python"
    for python in [given] if given else ["python3", ROOT / ".venv-torch/bin/python", own]:
        try:
            version, rate = output(python, TRAINING, device, timeout_s=120).split()[-2:]
            return os.path.abspath(shutil.which(python)), version, float(rate)
        except Stopped as error:
            if given:
                remedy = "Name a Python whose PyTorch suits the driver: make test-gpu TORCH=PATH"
                raise Stopped(f"{error} {remedy}") from None
    print("Installing PyTorch in .venv-gpu, once: about 3 GB.", file=sys.stderr)
    output(sys.executable, "-m", "venv", own.parents[1])
    output(own, "-m", "pip", "install", "torch", "numpy", timeout_s=3600)
    return find_pytorch(str(own), device)


class Queue:
    def __init__(self, folder: Path) -> None:
        self.project = folder / "project"
        self.project.mkdir()
        self._env = os.environ | {"ECOSCHED_HOME": str(folder / "state"), "ECOSCHED_OFFLINE": "1"}
        self.give_up_at = time.monotonic() + LIMIT_S

    def __call__(self, verb: str, *arguments: object) -> dict:
        command = sys.executable, "-m", "ecosched", *verb.split(), "--json", *arguments
        if (left_s := self.give_up_at - time.monotonic()) <= 0:
            raise Stopped(f"It took over {LIMIT_S} s.")
        return json.loads(output(*command, timeout_s=left_s, cwd=self.project, env=self._env))

    def epochs_done(self) -> int:
        return self("logs", 1)["output"].count("Epoch ")

    def wait_until(self, condition: Callable[[], object]) -> None:
        while not condition():
            job = self("show", 1)
            if job["state"] == "done" or any("waits for" in text for text in job["warnings"]):
                said = self("logs", 1)["output"][-300:]
                raise Stopped(" ".join([job["reason"], *job["warnings"], said]))
            time.sleep(0.5)

    def close(self) -> None:
        self.give_up_at = time.monotonic() + 30
        for command in (["cancel", 1], ["daemon stop"]):
            with suppress(Stopped):
                self(*command)


def describe(queue: Queue) -> Iterator[Row]:
    cards, doctor = smi("uuid,name,driver_version"), queue("doctor")
    yield "ecosched", None, f"{doctor['version']}, pilots by {doctor['pilot_isolation']}"
    yield "System", None, f"{platform.platform()}, Python {platform.python_version()}"
    yield "GPUs", None, "; ".join(f"{name} (driver {driver})" for _, name, driver in cards)
    sensors = {meter["detail"] for meter in doctor["meters"] if meter["component"] == "gpu"}
    visible = len(doctor["visible_gpus"])
    yield "NVML", visible > 0, f"{visible} of {len(cards)} visible; {', '.join(sorted(sensors))}"


def exercise(
    queue: Queue, witness: Witness, command: list[object], pause_s: float
) -> Iterator[Row]:
    job = queue("submit", "--intensity=100", "--not-before=1h", "--pilot-time=60s", *command)
    if not (predicted := job["predicted"]):
        raise Stopped(" ".join([job["reason"], *job["warnings"]]))
    left = len(list(queue.project.iterdir()))
    yield "Pilot", job["gpus"] == 1 and not left, f"{job['gpus']} GPU used, {left} files left"

    queue("start", 1)
    queue.wait_until(lambda: queue.epochs_done() >= EPOCHS // 8)
    queue("pause", 1)
    queue.wait_until(lambda: queue("show", 1)["state"] == "paused")
    paused_at, epochs = time.time(), queue.epochs_done()
    time.sleep(pause_s)
    stood, watts = (
        queue.epochs_done() == epochs,
        witness.joules(paused_at, paused_at + pause_s) / pause_s,
    )
    queue("resume", 1)
    yield "Pause", stood, f"{pause_s:.0f} s after epoch {epochs}, at {watts:.0f} W"

    (job,) = queue("wait", 1)["jobs"]
    epochs, is_saved = queue.epochs_done(), (queue.project / "model.pt").exists()
    yield "Run", epochs == EPOCHS and is_saved, f"{epochs} of {EPOCHS} epochs, {job['outcome']}"
    time.sleep(1)  # for a sample after the end
    yield from judge(queue("report", 1), witness)
    actual_s = job["actual"]["duration_s"]
    yield "Estimate", None, f"{predicted['duration_s']:.0f} s for a run of {actual_s:.0f} s"


def judge(job: dict, witness: Witness) -> Iterator[Row]:
    gpu = job["actual"]["components"].get("gpu") or {"method": None, "detail": "", "energy_kwh": 0}
    found = " ".join(
        [f"{gpu['method']}: {gpu['detail']}.", *(n for n in job["notes"] if "GPU-" in n)]
    )
    yield "Report", gpu["method"] == "measured", found
    span = (datetime.fromisoformat(job[key]).timestamp() for key in ("started_at", "finished_at"))
    ours_j, theirs_j = gpu["energy_kwh"] * 3.6e6, witness.joules(*span)
    if not theirs_j:
        raise Stopped("nvidia-smi gave no power readings to compare with.")
    off_pct = 100 * (ours_j / theirs_j - 1)
    figures = (
        f"{ours_j:.0f} J; nvidia-smi {theirs_j:.0f} J; {off_pct:+.1f}% ({TOLERANCE_PCT}% allowed)"
    )
    yield "Energy", abs(off_pct) <= TOLERANCE_PCT, figures


def check(folder: Path, options: argparse.Namespace) -> Iterator[Row]:
    queue, witness = Queue(folder), Witness()
    try:
        yield from describe(queue)
        python, version, steps_per_s = find_pytorch(options.python, options.device)
        yield "Training", None, f"PyTorch {version} on {options.device}"
        queue.give_up_at = time.monotonic() + LIMIT_S
        witness.start()
        steps = max(round(steps_per_s * options.seconds / EPOCHS), 1)
        command = [python, TRAINING, options.device, steps]
        yield from exercise(queue, witness, command, options.seconds / 9)
    except Stopped as error:
        yield "Stopped", False, str(error)
    finally:
        witness.done.set()
        queue.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", help="one with PyTorch; by default it is found or installed")
    parser.add_argument("--device", default="cuda", help="cpu, to test this check with no GPU")
    parser.add_argument("--seconds", type=float, default=90, help="of training")
    options, began_s, has_failed = parser.parse_args(), time.monotonic(), False
    if not shutil.which("nvidia-smi"):
        sys.exit("nvidia-smi is not on your PATH. This check needs an NVIDIA GPU and its driver.")
    print("| Check | Result | Found |\n|---|---|---|", flush=True)
    with tempfile.TemporaryDirectory(prefix="ecosched-gpu-", ignore_cleanup_errors=True) as folder:
        for name, passed, found in check(Path(folder), options):
            result = {True: "ok", False: "FAILED", None: ""}[passed]
            print(
                f"| {name} | {result} | {' '.join(found.replace('|', '/').split())} |", flush=True
            )
            has_failed |= passed is False
    print(f"| Time | | {time.monotonic() - began_s:.0f} s |")
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
