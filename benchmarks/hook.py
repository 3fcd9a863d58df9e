"""What the hook adds to each training step.

    python benchmarks/hook.py PYTHON_WITH_TORCH

The same loop of tiny steps runs with the hook attached and detached, in alternating blocks within
one process, so that the machine's drift cancels. Its periodic reports fall within the blocks.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from ecosched.tracker.progress.hook_folder import HookFolder

TRAINING = """
import statistics, time, torch
from torch.optim.optimizer import _global_optimizer_post_hooks as hooks
from torch.utils.data.dataloader import DataLoader, _BaseDataLoaderIter as Iterator

STEPS, BLOCKS = 200, 1500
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
    began_s = time.process_time()
    for batch in loader:
        optimizer.step()
    step_us[is_on].append((time.process_time() - began_s) / STEPS * 1e6)
off_us, on_us = map(statistics.fmean, step_us)
print(f"An empty step: {off_us:.1f} us alone, {on_us:.1f} us with the hook ({on_us / off_us:.3f}x)")
print(f"The hook: {on_us - off_us:.1f} us a step")
"""


def main(python: str) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        script, folder = Path(scratch, "train.py"), HookFolder(Path(scratch, "hook"))
        script.write_text(TRAINING)
        environment = folder.install(os.environ | {"OMP_NUM_THREADS": "1"})
        subprocess.run([python, script], env=environment, check=True)
        print(f"Reports written meanwhile: {len(list(folder.new_records(set())))}")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
