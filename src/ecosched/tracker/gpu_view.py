"""Which NVIDIA GPUs a job sees, in CUDA's terms, and what it then did with them.

We keep UUIDs, since numbers can change at a reboot. The job gets numbers, since DeepSpeed, vLLM
and Ray call int() on them.
"""

import re
import sys
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path

from ecosched.tracker.launch import Launch
from ecosched.tracker.meters import nvidia
from ecosched.tracker.meters.nvidia import Gpu
from ecosched.tracker.processes import uncounted_output
from ecosched.tracker.records import GpuUse, MeterState

VARIABLE, _ORDER, _BY_BUS = "CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "PCI_BUS_ID"
_SET_IN_PYTHON = "chose-gpus"  # the hook makes this file
_ASK_CUDA_TIMEOUT_S = 30
# In a process of its own: CUDA reads its variables once, and does not survive a fork.
_ASK_CUDA = f"""
import ctypes, os, uuid
os.environ.pop("{VARIABLE}", None), os.environ.pop("{_ORDER}", None)
try: cuda = ctypes.CDLL("libcuda.so.1")
except OSError: raise SystemExit
count, device, raw = ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(16)
cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count))
for index in range(count.value):
    cuda.cuDeviceGet(ctypes.byref(device), index) or cuda.cuDeviceGetUuid(raw, device)
    print("GPU-%s" % uuid.UUID(bytes=raw.raw))
"""
_OVERRIDES_IN_PYTHON = rf"""(?m)^[^#\n]*(environ\[|putenv\()["']{VARIABLE}["'](\]\s*=[^=]|,)"""
_OVERRIDES_IN_SHELL = (
    rf"""(?m)^[^#\n]*(\b{VARIABLE}=["']?\d|\bunset {VARIABLE}|--gpu[_-]ids[= ]\d"""
    r"|\bdeepspeed\s.*--(num_gpus|include|exclude)\b)"
)


@cache
def _fastest_first() -> list[str]:
    command = [sys.executable, "-I", "-S", "-c", _ASK_CUDA]
    return uncounted_output(command, _ASK_CUDA_TIMEOUT_S).split()


def _by_default_order(gpus: list[Gpu], environment: Mapping[str, str]) -> list[Gpu] | None:
    """As CUDA numbers unlike GPUs when left to itself. None where the bus's order is to serve."""
    if len({gpu.name for gpu in gpus}) < 2 or environment.get(_ORDER) == _BY_BUS:
        return None
    by_uuid = {gpu.uuid: gpu for gpu in gpus}
    return [by_uuid[u] for u in _fastest_first()] if by_uuid.keys() == {*_fastest_first()} else None


def visible(gpus: list[Gpu], environment: Mapping[str, str]) -> list[Gpu]:
    """Apply CUDA_VISIBLE_DEVICES as CUDA does: a bad entry hides all that follow it."""
    gpus = _by_default_order(gpus, environment) or gpus
    if (setting := environment.get(VARIABLE)) is None:
        return gpus
    cards = list(dict.fromkeys(gpu.parent or gpu.uuid for gpu in gpus))
    found: list[Gpu] = []
    for entry in (part.strip() for part in setting.split(",")):
        if entry.startswith(nvidia.SLICE_PREFIX):
            listed = [gpu for gpu in gpus if gpu.uuid.startswith(entry)]
            matches = listed or [nvidia.unlisted_slice(entry)]
        else:
            named = _cards_named(entry, cards)
            matches = [next(g for g in gpus if card in (g.uuid, g.parent)) for card in named]
        if len(matches) != 1 or matches[0] in found:
            break
        found += matches
    return found


def _cards_named(entry: str, cards: list[str]) -> list[str]:
    if entry.isdecimal():
        return cards[int(entry) : int(entry) + 1]
    # A Jetson's UUID has no prefix.
    names = {card: "GPU-" + card.removeprefix("GPU-") for card in cards}
    return [card for card in cards if entry.startswith("GPU-") and names[card].startswith(entry)]


def showing(uuids: Sequence[str], environment: Mapping[str, str]) -> dict[str, str]:
    """The variables that make a job see just these, in this order."""
    if not uuids:
        return {VARIABLE: ""}
    gpus = nvidia.list_gpus()
    by_default = _by_default_order(gpus, environment)
    cards = list(dict.fromkeys(gpu.parent or gpu.uuid for gpu in by_default or gpus))
    numbers = {card: str(number) for number, card in enumerate(cards)}
    setting = ",".join(numbers.get(uuid, uuid) for uuid in uuids)  # a slice has no number
    return {VARIABLE: setting} | ({} if by_default else {_ORDER: _BY_BUS})


def places(launch: Launch) -> tuple[int, ...]:
    """The devices that its text names outright. Only a run can tell which it uses."""
    code = re.sub(r"(?m)^\s*#.*", "", launch.text())
    named = re.findall(r"""["']cuda(?::(\d+))?["']|\.cuda\(\)""", code)
    given = re.findall(r"\bcuda:(\d+)", " ".join(launch.argv))
    return tuple(sorted({int(place or 0) for place in given or named}))


def _overrides(launch: Launch) -> bool:
    """By its text, for what neither the hook nor a process's environment shows."""
    text, is_python = launch.text(), (launch.script or "").endswith(".py")
    shell = " ".join(launch.argv) if is_python else text  # a docstring may show such a command
    return bool(re.search(_OVERRIDES_IN_PYTHON, text) or re.search(_OVERRIDES_IN_SHELL, shell))


def use_of(launch: Launch, meters: MeterState, hook_folder: Path) -> GpuUse | None:
    """`launch` has the environment that the run really got. None if it used no GPU."""
    if not (used := meters.gpu_ids):
        return None
    gpus = nvidia.list_gpus()

    def shown(environment: Mapping[str, str]) -> list[str]:
        return [gpu.uuid for gpu in visible(gpus, environment)]

    seen = shown(launch.environment)
    inside = ({*shown(launch.environment | {VARIABLE: text})} for text in meters.cuda_settings)
    pinned = not {*used} <= {*seen} or any(own != {*seen} for own in inside)
    pinned = pinned or (hook_folder / _SET_IN_PYTHON).exists() or _overrides(launch)
    in_order = [uuid for uuid in dict.fromkeys([*seen, *used]) if uuid in used]
    return GpuUse(seen, in_order, (meters.peak_gpu_memory_bytes or 0) // len(used) or None, pinned)
