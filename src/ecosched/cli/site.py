"""`site`: the places where jobs may run."""

import os
import sys
from typing import TYPE_CHECKING, Any

import click

from ecosched.cli import options
from ecosched.cli.options import print_json
from ecosched.errors import InputError
from ecosched.system.home import Home

if TYPE_CHECKING:
    from ecosched.scheduler.backends.sites import Site, Sites

_NEEDS = {
    "slurm": ("partition", "account", "slurm_options", "slurm_conf"),
    "ssh": ("ssh_config", "shared"),
}
_install = click.option(
    "--install", is_flag=True, help="Install ecosched in a virtual environment there first."
)


@click.group()
def site() -> None:
    """Add, list, check and remove ssh hosts and Slurm clusters.

    \b
    Example:
      ecosched site add berlin --region DE --ssh login.example.org --slurm --install
    """
    from ecosched.cli.setup import revive_quietly

    revive_quietly()


def _checked(name: str, typed: dict[str, Any], home: Home) -> "Site":
    from ecosched import config
    from ecosched.data import own_figures, regions
    from ecosched.scheduler.admission import offers
    from ecosched.scheduler.backends.sites import DEFAULT_FOLDER, Site

    for needed, keys in _NEEDS.items():
        if not typed[needed] and (key := next((k for k in keys if typed[k]), None)):
            option = key.replace("_", "-").replace("options", "option")
            raise InputError(f"--{option} needs --{needed}.", "Give both, or neither.")
    host = typed["ssh"]
    if host is not None and (not host or host[0] in "-/." or any(c in host for c in " \t\n/:")):
        raise InputError(
            f"--ssh: {host!r} is not a host.",
            "Give HOST or USER@HOST. A port or a jump host belongs in ~/.ssh/config.",
        )
    offers.check_slurm_options(typed["slurm_options"])
    typed["slurm_options"] = list(typed["slurm_options"])
    typed["pue"] = typed["pue"] and config.PARSERS["pue"](typed["pue"], "--pue")
    typed["region"] = typed["region"] and regions.find_region(typed["region"]).code
    paths = ["ssh_config"]
    if typed["intensity"] and own_figures.constant(typed["intensity"]) is None:
        paths.append("intensity")
    if host:
        defaults = {"folder": DEFAULT_FOLDER, "python": "python3"}
    else:
        defaults = {"folder": str(home.state / "sites" / name / "far"), "python": sys.executable}
        defaults["slurm_conf"] = os.environ.get("SLURM_CONF", "") * typed["slurm"]
        typed |= {"shared": True, "path": os.environ.get("PATH")}
        paths += ["folder", "slurm_conf"]
    typed |= {key: typed[key] or value or None for key, value in defaults.items()}
    typed |= {key: os.path.abspath(os.path.expanduser(typed[key])) for key in paths if typed[key]}
    new = Site(name, **typed)
    if new.intensity:
        offers.grid_of(new, config.load(home.config), home, offline=True)
    return new


def _check(sites: "Sites", chosen: "Site", install: bool, python: str | None) -> dict[str, Any]:
    from dataclasses import asdict

    from ecosched.scheduler.backends import checking
    from ecosched.scheduler.backends.transport import Unreachable

    if install and chosen.ssh:
        try:
            chosen = checking.install(sites, chosen, python or chosen.python)
        except Unreachable as error:  # the check says how to mend it
            click.echo(f"Not installed: {error.cause}", err=True)
    findings = checking.check(sites, chosen)
    ok = all(finding.ok for finding in findings)
    return {"name": chosen.name, "ok": ok, "checks": [asdict(finding) for finding in findings]}


def _print_checks(result: dict[str, Any]) -> None:
    from ecosched.reports.render.terminal import paragraph

    click.echo(paragraph(f"{result['name']}: {'ready' if result['ok'] else 'not ready'}"))
    for check in result["checks"]:
        label = f"  {'ok' if check['ok'] else 'FAILED':<8}{check['check']:<12}"
        text = "\n".join(filter(None, [check["detail"], check["remedy"]]))
        click.echo(paragraph(text, label, len(label)))


@site.command()
@click.argument("name")
@click.option("--region", metavar="R", help="Where it is: zone, country, state or cloud region.")
@click.option("--intensity", metavar="FILE_OR_NUMBER", help="Its own figures, in g/kWh.")
@click.option("--pue", metavar="X", help="Its building's overhead factor. Default: 1.")
@click.option("--cpus", type=click.IntRange(1, 10**6), metavar="N", help="The most to use at once.")
@click.option("--gpus", type=click.IntRange(0, 10**5), metavar="N", help="The same for GPUs.")
@click.option("--ssh", metavar="HOST", help="Reach it by ssh. Default: it is this machine.")
@click.option("--ssh-config", metavar="FILE", help="In place of ~/.ssh/config.")
@click.option("--shared", is_flag=True, help="It sees your files under the same paths: send none.")
@click.option("--dir", "folder", metavar="PATH", help="Our folder there, seen by all its nodes.")
@click.option(
    "--python", metavar="PATH", help="A Python there with ecosched, or to --install from."
)
@click.option("--setup", metavar="SHELL", help="Run before each job, such as 'module load cuda'.")
@click.option("--slurm", is_flag=True, help="Launch through Slurm. Default: as a plain process.")
@click.option("--partition", metavar="NAME", help="Slurm's partition.")
@click.option("--account", metavar="NAME", help="Slurm's account.")
@options.slurm_option
@click.option("--slurm-conf", metavar="FILE", help="Default: $SLURM_CONF, unless over ssh.")
@_install
@options.as_json
def add(name: str, install: bool, as_json: bool, **typed: Any) -> None:
    """Add a site, and check it.

    \b
    Example:
      ecosched site add stockholm --region SE --ssh me@gpu.example.org --install
    """
    from ecosched.scheduler.backends.sites import Sites

    home = Home.find()
    sites = Sites(home)
    sites.check_new_name(name)
    new = _checked(name, typed, home)
    sites.put(name, new)
    if new.ssh and not (new.region or new.intensity):
        click.echo("Warning: without --region it is priced as this machine is.", err=True)
    result = _check(sites, new, install, None)
    if as_json:
        return print_json(result)
    click.echo("Added.")
    _print_checks(result)


@site.command()
@click.argument("names", nargs=-1, metavar="[NAME]...")
@_install
@click.option("--python", metavar="PATH", help="With --install, the Python there to build on.")
@options.as_json
def check(names: tuple[str, ...], install: bool, python: str | None, as_json: bool) -> None:
    """Test the connection, the install and the clock. Exits 1 if any fails.

    \b
    Example:
      ecosched site check berlin --install
    """
    from ecosched.scheduler.backends.sites import Sites
    from ecosched.scheduler.jobs.records import LOCAL

    sites = Sites(Home.find())
    chosen = [sites.get(name) for name in names or sites.all() if name != LOCAL]
    results = [_check(sites, each, install, python) for each in chosen]
    if as_json:
        print_json({"sites": results})
    elif not results:
        click.echo("There is only this machine, which `ecosched doctor` checks.")
    for result in () if as_json else results:
        _print_checks(result)
    sys.exit(0 if all(result["ok"] for result in results) else 1)


@site.command("list")
@options.as_json
def list_all(as_json: bool) -> None:
    """List the sites, and how each last answered.

    \b
    Example:
      ecosched site list
    """
    from dataclasses import asdict

    from ecosched import config
    from ecosched.reports.render.terminal import table
    from ecosched.scheduler.backends.sites import Site, Sites
    from ecosched.scheduler.jobs.records import LOCAL

    home = Home.find()
    sites, settings = Sites(home), config.load(home.config)
    region = os.environ.get("ECOSCHED_REGION") or settings.region
    here = Site(LOCAL, str(home.state), sys.executable, region, pue=settings.pue, shared=True)
    documents, rows = [], []
    for each in (here, *sites.all().values()):
        trouble = health.trouble if (health := sites.health(each.name)) else None
        documents.append(asdict(each) | {"unreachable": trouble})
        limits = {"CPU": each.cpus, "GPU": each.gpus}
        rows.append(
            [
                each.name,
                each.region or "-",
                f"{each.pue:g}" if each.pue else "-",
                ", ".join(f"{count} {what}" for what, count in limits.items() if count) or "-",
                each.ssh or "here",
                "Slurm" if each.slurm else "process",
                "unreachable" if trouble else "ok",
            ]
        )
    if as_json:
        return print_json({"sites": documents})
    click.echo(table(["Name", "Region", "PUE", "Capacity", "Host", "Launch", "State"], rows, 4))


@site.command()
@click.argument("name")
@options.as_json
def remove(name: str, as_json: bool) -> None:
    """Forget a site. Nothing on it is deleted.

    \b
    Example:
      ecosched site remove berlin
    """
    from ecosched.reports.render.terminal import paragraph
    from ecosched.scheduler.backends.sites import Sites
    from ecosched.scheduler.daemon.queue import Queue
    from ecosched.scheduler.jobs.records import LOCAL
    from ecosched.system.atomic import remove_tree

    if name == LOCAL:
        raise InputError("The site `local` is this machine, and always exists.", "Name another.")
    queue = Queue(Home.find())
    sites = Sites(queue.home)
    gone = sites.get(name)
    with queue.exclusive():
        for job in queue.store.live():
            if job.siting and name in (job.site, *(o.site for o in job.siting.open_options)):
                raise InputError(
                    f"Job {job.id} may still run on {name}.", "Wait for it, move it or cancel it."
                )
        sites.put(name, None)
        remove_tree(sites.folder(name))
    if as_json:
        return print_json({"removed": name})
    click.echo(paragraph("Removed." + f" Its folder {gone.folder} stays there." * bool(gone.ssh)))
