"""Testing a site, and installing ecosched there."""

import importlib.util
import os
import shlex
import subprocess
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import ecosched
from ecosched.errors import EcoschedError
from ecosched.formats import units
from ecosched.scheduler.backends import transfer, transport
from ecosched.scheduler.backends.protocol import Reply
from ecosched.scheduler.backends.sites import Site, Sites
from ecosched.scheduler.backends.transport import Unreachable

_CLOCK_TOLERANCE_S = 10.0
_INSTALL_TIMEOUT_S = 600.0
_NEEDS = {"psutil": "psutil>=5.9", "pynvml": "nvidia-ml-py>=12.535"}
_MAKE_VENV = """
import os, subprocess, sys, venv
if sys.version_info < (3, 11):
    sys.exit("this is Python %d.%d, and 3.11 or newer is needed" % sys.version_info[:2])
folder = os.path.abspath(os.path.expanduser(sys.stdin.read()))
os.makedirs(folder, 0o700, exist_ok=True)
venv.create(folder + "/venv", symlinks=True)
python = folder + "/venv/bin/python"
print("\\n" + python, flush=True)
subprocess.run([python, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))"])
"""


@dataclass(frozen=True)
class Finding:
    check: str
    ok: bool
    detail: str
    remedy: str = ""


def _ssh_remedy(site: Site, cause: str) -> str:
    config = ["-F", site.ssh_config] if site.ssh_config else []
    by_hand = shlex.join(["ssh", *config, site.ssh or ""])
    if "Host key" in cause:
        return f"Run `{by_hand}` once, and compare the host's key with the one its owner gives."
    if "Permission denied" in cause:
        return (
            "It must let you in without a prompt: use ssh-copy-id and ssh-add, or for a second "
            "factor keep a ControlMaster connection open."
        )
    return f"Check the name, your network or VPN, and that `{by_hand}` works."


def _hardware(seen: Reply) -> str:
    gpus = [f"{count} x {name}" for name, count in Counter[str](seen.gpus).items()]
    return ", ".join([f"{seen.cpus} CPUs", *gpus])


def _findings(sites: Sites, site: Site) -> Iterator[Finding]:
    name = shlex.quote(site.name)
    try:
        if site.ssh:
            transport.run(site, ["true"])
            yield Finding("Connection", True, f"ssh {site.ssh}")
    except Unreachable as error:
        yield Finding("Connection", False, error.cause, _ssh_remedy(site, error.cause))
        return
    try:
        asked_at, seen, answered_at = time.time(), transport.describe(site), time.time()
    except Unreachable as error:
        remedy = f"Run `ecosched site check {name} --install`, or add it again with --python."
        if isinstance(error, transport.Unusable):
            remedy = "Add it again with --dir, naming a folder that you may write to."
        yield Finding("Install", False, error.cause, remedy)
        return
    sites.note_reply(site.name, seen)
    advice = sites.upgrade_advice(site.name) or ""
    yield Finding("Install", True, f"ecosched {seen.version}, working in {seen.root}", advice)
    ahead_s = seen.time - min(max(seen.time, asked_at), answered_at)
    if abs(ahead_s) > _CLOCK_TOLERANCE_S:
        how = f"{units.duration(abs(ahead_s))} {'ahead of' if ahead_s > 0 else 'behind'} this one"
        remedy = "Jobs would start that far off plan. Turn on NTP on the machine that is wrong."
        yield Finding("Clock", False, how, remedy)
    else:
        yield Finding("Clock", True, "agrees with this one")
    if not (site.shared or seen.rsync):
        yield Finding("Files", False, "rsync is missing there", "Have it installed.")
    if site.slurm:
        remedy = "Check that `sinfo` works there in a non-interactive shell, and the partition."
        trouble = seen.trouble
        yield Finding("Slurm", not trouble, trouble or "answers", remedy if trouble else "")
    else:  # under Slurm this would be the login node, which says nothing of the others
        gpus = len(seen.gpus) if site.gpus is None else site.gpus
        sites.put(site.name, replace(site, cpus=site.cpus or seen.cpus, gpus=gpus))
        yield Finding("Hardware", True, _hardware(seen))


def check(sites: Sites, site: Site) -> list[Finding]:
    findings = list(_findings(sites, site))
    failed = (f.detail for f in findings if not f.ok and f.check != "Clock")
    sites.note_trouble(site.name, next(failed, None))
    return findings


def _copy_module(site: Site, module: str, library: str) -> None:
    found = importlib.util.find_spec(module)
    assert found
    assert found.origin
    origin = Path(found.origin)
    top = origin.parent if found.submodule_search_locations else origin
    files = [p for p in [top, *top.rglob("*")] if "__pycache__" not in p.parts]
    transfer.send(site, str(top.parent), [os.path.relpath(p, top.parent) for p in files], library)


def _succeed(done: subprocess.CompletedProcess[bytes], what: str, remedy: str) -> list[str]:
    if done.returncode:
        raise EcoschedError(f"{what}: {transport.last_words(done.stderr)}", remedy)
    return os.fsdecode(done.stdout).splitlines()


def install(sites: Sites, site: Site, base_python: str) -> Site:
    """Copy this very version into a virtual environment, with no need of a package index."""
    command = [transport.from_home(base_python), "-c", "exec(input())"]
    script = f"exec({_MAKE_VENV!r})\n{site.folder}".encode()
    python, library = _succeed(
        transport.run(site, command, script),
        f"No virtual environment could be made on {site.name}",
        "Name a Python 3.11 or newer there with --python.",
    )[-2:]
    for module in (ecosched.__name__, *_NEEDS):
        _copy_module(site, module, library)
    if transport.run(site, [python, "-c", "import psutil"]).returncode:  # built for another system
        pip = [python, "-m", "pip", "install", "--ignore-installed", *_NEEDS.values()]
        for step in ([python, "-m", "ensurepip"], pip):
            _succeed(
                transport.run(site, step, timeout_s=_INSTALL_TIMEOUT_S),
                f"psutil could not be installed on {site.name}",
                f"Install it by hand for {python}, then check again.",
            )
    site = replace(site, python=python)
    sites.put(site.name, site)
    return site
