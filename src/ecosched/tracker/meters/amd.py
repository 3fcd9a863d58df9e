"""AMD GPUs: power from hwmon, and who uses them from the kernel's own accounts.

ROCm programs appear under /sys/class/kfd, and Vulkan and OpenGL ones in their files' fdinfo.
A card's sensors are read only while the job is on it, since reading wakes a sleeping card.
"""

import re
from collections import Counter
from contextlib import suppress
from pathlib import Path

from ecosched.tracker import readings
from ecosched.tracker.meters import hardware
from ecosched.tracker.meters.charges import Charge, PowerRecord, Use

_IN_USE_BYTES = 50_000_000  # ROCm takes a little memory on every card that it can see
_FIND_FILES_EVERY_S = 2.0


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def _number(path: Path) -> int | None:
    text = _text(path)
    return int(text) if text.isdecimal() else None


class Card:
    def __init__(self, hwmon: Path, device: Path, kfd: Path) -> None:
        self._hwmon, self._device = hwmon, device
        self.address = device.resolve().name
        self.name = _text(device / "product_name") or f"AMD GPU {self.address}"
        # Only APUs have a northbridge voltage. Their power figure includes the CPU.
        self.integrated = (hwmon / "in1_input").exists()
        minors = {node.name.removeprefix("renderD") for node in device.glob("drm/renderD*")}
        self.kfd_ids = {
            _text(node / "gpu_id")
            for node in kfd.glob("topology/nodes/*")
            if minors & set(re.findall(r"drm_render_minor (\d+)", _text(node / "properties")))
        }
        self._record: PowerRecord | None = None

    def watts(self) -> float | None:
        for name in ("power1_average", "power1_input"):
            if microwatts := _number(self._hwmon / name):
                return microwatts / 1e6
        return None

    def load(self) -> float | None:
        percent = _number(self._device / "gpu_busy_percent")
        return None if percent is None else percent / 100

    def joules(self, span_s: float) -> tuple[float, str | None]:
        """The whole card's energy over the span, and the sensor that gave it."""
        if not self._record:
            cap_w = (_number(self._hwmon / "power1_cap") or 0) / 1e6
            self._record = PowerRecord(cap_w or hardware.find_gpu_tdp_w(self.name))
        joules = self._record.from_power(self.watts(), span_s)
        if joules is None:
            return self._record.modelled(self.load(), span_s), None
        return joules, "hwmon power"

    def rest(self) -> None:
        self._record = None


def find_cards(system: Path) -> list[Card]:
    cards = []
    for hwmon in sorted(system.glob("class/drm/card*/device/hwmon/hwmon*")):
        is_connector = "-" in hwmon.parents[2].name
        if not is_connector and _text(hwmon / "name") == "amdgpu":
            cards.append(Card(hwmon, hwmon.parents[1], system / "class/kfd/kfd"))
    return cards


class AmdGpus:
    def __init__(self, cards: list[Card], system: Path, proc: Path = Path("/proc")) -> None:
        self._cards, self._kfd, self._proc = cards, system / "class/kfd/kfd/proc", proc
        self._found_ago_s = _FIND_FILES_EVERY_S
        self._fdinfos: list[Path] = []
        self._rocm_pids: set[int] = set()
        self._engine_ns: dict[tuple[str, str], int] = {}
        self._earlier_pids: set[int] = set()

    def _find_files(self, job_pids: set[int]) -> None:
        self._fdinfos, self._rocm_pids, self._found_ago_s = [], set(), 0.0
        for pid in job_pids:
            for descriptor, path in readings.open_files(pid).items():
                if path.endswith("/dev/kfd"):
                    self._rocm_pids.add(pid)
                elif "/dev/dri/" in path:
                    self._fdinfos.append(self._proc / f"{pid}/fdinfo/{descriptor}")

    def _engine_time_s(self) -> dict[str, float]:
        """The job's busy time on each card since the last call, outside ROCm."""
        now_ns = {}
        for info in map(_text, self._fdinfos):
            fields = dict(re.findall(r"^drm-([\w-]+):\s*(\S+)", info, re.M))
            engines = (int(ns) for ns in re.findall(r"^drm-engine-\w+:\s*(\d+) ns", info, re.M))
            now_ns[fields.get("pdev", ""), fields.get("client-id", "")] = sum(engines)
        spent_ns: Counter[str] = Counter()
        for client, total_ns in now_ns.items():
            spent_ns[client[0]] += max(total_ns - self._engine_ns.get(client, total_ns), 0)
        self._engine_ns = now_ns
        return {address: ns / 1e9 for address, ns in spent_ns.items()}

    def _rocm_users(self) -> dict[int, dict[str, int]]:
        """For each ROCm process, its memory on the cards that it uses."""
        users = {}
        for folder in self._kfd.glob("[0-9]*"):
            with suppress(OSError, ValueError):  # it may end meanwhile
                queued = {_text(path) for path in folder.glob("queues/*/gpuid")}
                held = {p.name[5:]: _number(p) or 0 for p in folder.glob("vram_*")}
                busy = queued | {card for card, size in held.items() if size > _IN_USE_BYTES}
                users[int(folder.name)] = {card: held.get(card, 0) for card in busy}
        return users

    def read(self, job_pids: set[int], span_s: float) -> list[Charge]:
        self._found_ago_s += span_s
        if self._found_ago_s >= _FIND_FILES_EVERY_S:
            self._find_files(job_pids)
        users, engine_s = self._rocm_users(), self._engine_time_s()
        if not span_s:
            self._earlier_pids = set(users)
            return []
        ours, doubt = job_pids & users.keys(), None
        if not ours and self._rocm_pids & job_pids:  # in a container, the pids are the host's
            ours = users.keys() - self._earlier_pids
            doubt = "AMD GPU processes that began after the job are taken to be the job's."
        charges = []
        for card in self._cards:
            held = {
                pid: sum(cards[key] for key in keys)
                for pid, cards in users.items()
                if (keys := card.kfd_ids & cards.keys())
            }
            if on_card := ours & held.keys():
                share, memory_bytes = len(on_card) / len(held), sum(held[pid] for pid in on_card)
                shared = f"{card.name} was shared; its energy is split by process."
                use = Use(share, doubt or (shared if share < 1 else None), memory_bytes)
            elif busy_s := engine_s.get(card.address):
                share = busy_s / max((card.load() or 1) * span_s, busy_s)
                use = Use(share, f"The energy of {card.name} is split by GPU time.")
            else:
                card.rest()
                continue
            charges.append(use.charge(card.name, card.name, *card.joules(span_s)))
        return charges
