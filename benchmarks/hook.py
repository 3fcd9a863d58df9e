"""What the hook costs a run.

    python benchmarks/hook.py PYTHON_WITH_TORCH

Its side thread is timed by that thread's own CPU clock, during a training of small steps. For
what it adds to each step, empty steps run with the hook attached and detached, in alternating
blocks within one process, so that the machine's drift cancels.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from ecosched.tracker.progress.hook_folder import HookFolder

LOOKS = """
import os, time
first_thread = min(set(os.listdir("/proc/self/task")) - {str(os.getpid())}, key=int)
began_s = time.monotonic()
import torch
model = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(4)))
optimizer = torch.optim.Adam(model.parameters())
loader = torch.utils.data.DataLoader(torch.randn(3200, 256), batch_size=64)
def train_one_epoch():
    for batch in loader:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
for epoch in range(10_000):
    train_one_epoch()
    if time.monotonic() - began_s > 60:
        break
cpu_s = int(open(f"/proc/self/task/{first_thread}/schedstat").read().split()[0]) / 1e9
run_s = time.monotonic() - began_s
print(f"The side thread: {1000 * cpu_s:.0f} ms of CPU in {run_s:.0f} s ({cpu_s / run_s:.2%})")
"""
STEPS = """
import statistics, time, torch
from torch.optim.optimizer import _global_optimizer_post_hooks as hooks
from torch.utils.data.dataloader import DataLoader, _BaseDataLoaderIter as Iterator

STEPS, BLOCKS = 200, 500
attached = dict(hooks), Iterator.__next__, DataLoader.__iter__
detached = {}, Iterator.__next__.__wrapped__, DataLoader.__iter__.__wrapped__
weight = torch.zeros(1, requires_grad=True)
weight.grad = torch.zeros(1)
optimizer = torch.optim.SGD([weight])
loader = DataLoader(range(STEPS), batch_size=None)
step_us = [[], []]
for epoch in range(2 * BLOCKS):
    is_on = (epoch + epoch // 2) % 2
    hooks.clear()
    wanted, Iterator.__next__, DataLoader.__iter__ = attached if is_on else detached
    hooks.update(wanted)
    began_s = time.thread_time()
    for batch in loader:
        optimizer.step()
    step_us[is_on].append((time.thread_time() - began_s) / STEPS * 1e6)
off_us, on_us = map(statistics.median, step_us)
print(f"A PyTorch step: {on_us - off_us:.1f} us more, on an empty one of {off_us:.0f} us")
"""


def main(python: str) -> None:
    for source in (LOOKS, STEPS):
        with tempfile.TemporaryDirectory() as scratch:
            script, folder = Path(scratch, "train.py"), HookFolder(Path(scratch, "hook"))
            script.write_text(source)
            environment = folder.install(os.environ | {"OMP_NUM_THREADS": "1"})
            subprocess.run([python, script], env=environment, check=True)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
