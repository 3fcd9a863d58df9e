"""The user's sites, in sites.json beside the config, and how each last answered."""

import difflib
import json
import re
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import NamedTuple

from pydantic import TypeAdapter

from ecosched.errors import InputError
from ecosched.scheduler.jobs.records import LOCAL
from ecosched.system import atomic, locks
from ecosched.system.home import Home

DEFAULT_FOLDER = "~/.ecosched-site"
_NAME = re.compile(r"[^\W_][^/\x00-\x1f\x7f]{0,39}")
_BAD_NEWS_HOLDS_S = 900.0


@dataclass(frozen=True)
class Site:
    name: str
    folder: str  # on the site
    python: str  # one that has ecosched
    region: str | None = None
    intensity: str | None = None
    pue: float | None = None
    cpus: int | None = None
    gpus: int | None = None
    ssh: str | None = None
    ssh_config: str | None = None
    shared: bool = False  # it sees our files under the same paths
    setup: str | None = None
    slurm: bool = False
    partition: str | None = None
    account: str | None = None
    slurm_options: list[str] = field(default_factory=list)
    slurm_conf: str | None = None
    path: str | None = None  # where Slurm's commands were, for a site without ssh


class Health(NamedTuple):
    at: float
    trouble: str | None


class Sites:
    def __init__(self, home: Home) -> None:
        self._home = home
        self._file = home.config.with_name("sites.json")

    def all(self) -> dict[str, Site]:
        try:
            sites = TypeAdapter(list[Site]).validate_python(json.loads(self._file.read_bytes()))
        except FileNotFoundError:
            return {}
        except ValueError:
            raise InputError(
                f"{self._file} is damaged.", "Mend it, or move it away and add the sites again."
            ) from None
        return {site.name: site for site in sites}

    def get(self, name: str) -> Site:
        sites = self.all()
        if name not in sites:
            near = difflib.get_close_matches(name, [LOCAL, *sites], 1)
            raise InputError(
                f"There is no site {name!r}.",
                f"Did you mean {near[0]}?" if near else "`ecosched site list` lists them.",
            )
        return sites[name]

    def check_new_name(self, name: str) -> None:
        if not _NAME.fullmatch(name):
            raise InputError(
                f"{name!r} cannot name a site.",
                "Start with a letter or digit, use no slash, and keep to 40 characters.",
            )
        if name.lower() in (LOCAL, *map(str.lower, self.all())):
            raise InputError(
                f"There is a site {name!r} already.", "Choose another name, or remove that site."
            )

    def put(self, name: str, site: Site | None) -> None:
        """Add, change or, with None, remove one."""
        atomic.make_private_dir(self._file.parent)
        with locks.holding(self._file.with_suffix(".lock")):
            sites = [asdict(each) for each in (self.all() | {name: site}).values() if each]
            atomic.write_text(self._file, json.dumps(sites, indent=2) + "\n")

    def folder(self, name: str) -> Path:
        """On this machine."""
        return atomic.make_private_dir(self._home.state / "sites" / name)

    def health(self, name: str) -> Health | None:
        stored = atomic.read_json(self._home.state / "sites" / name / "health.json")
        return Health(*stored) if stored else None

    def note_health(self, name: str, trouble: str | None) -> None:
        atomic.write_json(self.folder(name) / "health.json", [time.time(), trouble], durable=False)

    def is_down(self, name: str) -> bool:
        health = self.health(name)
        return bool(health and health.trouble and time.time() - health.at < _BAD_NEWS_HOLDS_S)
