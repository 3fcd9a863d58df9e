"""What the meters would do on this machine, found by trying them."""

import time
from pathlib import Path

from ecosched.tracker.meters import amd, apple, hardware, nvidia
from ecosched.tracker.meters.charges import (
    APPORTIONED,
    MEASURED,
    MODELLED,
    UNKNOWN_GPU_W,
    ChipSensor,
    Sensing,
)
from ecosched.tracker.meters.combined import RAM_MODEL, SYSTEM
from ecosched.tracker.meters.nvidia_meter import sensor_of
from ecosched.tracker.meters.rapl import Rapl

_TRIAL_S = 0.1


def survey(system: Path = SYSTEM) -> list[Sensing]:
    monitor = apple.open_monitor()
    offers = _chip_offers(apple.AppleChip(monitor) if monitor else Rapl(system / "class/powercap"))
    if monitor:
        offers.append(Sensing("gpu", "Apple GPU", APPORTIONED, apple.AppleChip.name))
    elif apple.is_apple_silicon():
        offers.append(Sensing("gpu", "Apple GPU", None, "it needs the `apple` extra"))
    return offers + _nvidia_offers() + [_amd_offer(card) for card in amd.find_cards(system)]


def _chip_offers(chip: ChipSensor) -> list[Sensing]:
    processor = hardware.processor()
    chip.read()
    time.sleep(_TRIAL_S)
    package_j, dram_j = chip.read()
    name, memory = processor.brand or "unnamed CPU", f"{hardware.memory_bytes() / 1e9:.0f} GB"
    return [
        Sensing("cpu", name, MODELLED, processor.describe(), _cpu_advice(chip, processor))
        if package_j is None
        else Sensing("cpu", name, APPORTIONED, chip.name),
        Sensing("ram", memory, MODELLED, RAM_MODEL)
        if dram_j is None
        else Sensing("ram", memory, APPORTIONED, chip.name),
    ]


def _cpu_advice(chip: ChipSensor, processor: hardware.Processor) -> str:
    if isinstance(chip, Rapl) and chip.forbidden:
        return (
            "The CPU has energy counters that only root may read. An administrator can open them "
            f"until the next boot with `sudo chmod a+r {chip.files}`. That lets any local user "
            "try the power side channel CVE-2020-8694, so think twice on a shared machine."
        )
    if processor.virtual:
        return (
            "This virtual machine shows no CPU energy counters. Only a physical machine, or a "
            "bare-metal instance, gives readings."
        )
    if apple.is_apple_silicon():
        return "For Apple's own CPU, memory and GPU figures, install the `apple` extra."
    return (
        "No working CPU energy counters were found. On Linux with an Intel or AMD CPU, try "
        "`sudo modprobe intel_rapl_msr`; a container must also be allowed to see "
        "/sys/devices/virtual/powercap."
    )


def _nvidia_offers() -> list[Sensing]:
    if trouble := nvidia.driver_trouble():
        advice = "Make `nvidia-smi` work. After a driver update, that usually takes a reboot."
        return [Sensing("gpu", "NVIDIA driver", None, f"NVML says: {trouble}", advice)]
    offers = []
    for gpu in nvidia.list_gpus():
        device, sensor = f"{gpu.name} ({gpu.uuid})" if gpu.name else gpu.uuid, sensor_of(gpu)
        model = f"no sensor; load x {gpu.limit_w or UNKNOWN_GPU_W:g} W"
        offers.append(Sensing("gpu", device, MEASURED if sensor else MODELLED, sensor or model))
    return offers


def _amd_offer(card: amd.Card) -> Sensing:
    if card.integrated:
        return Sensing("gpu", card.name, None, "it is part of the CPU's package")
    _, sensor = card.joules(_TRIAL_S)
    return Sensing(
        "gpu", card.name, MEASURED if sensor else MODELLED, sensor or "no sensor answers"
    )
