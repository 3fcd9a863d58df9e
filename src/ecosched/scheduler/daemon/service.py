"""The systemd user unit or launchd agent that keeps a daemon through logout and reboot."""

import getpass
import hashlib
import os
import plistlib
import subprocess
import sys
from pathlib import Path

from ecosched.errors import EcoschedError
from ecosched.system import atomic, locks, workers
from ecosched.system.home import Home

_MANAGER_TIMEOUT_S = 30
_INHERITED = ("PATH", "SSH_AUTH_SOCK", "ECOSCHED_OFFLINE")


def _command(home: Home) -> list[str]:
    return [*workers.command("scheduler.resident"), str(home.state), str(home.config)]


def _environment() -> dict[str, str]:
    """For finding sbatch and reaching sites. Jobs get their submitter's, whatever is here."""
    return {name: os.environ[name] for name in _INHERITED if name in os.environ}


def _suffix(home: Home) -> str:
    """Each state folder has a service of its own."""
    return hashlib.sha256(os.fsencode(home.state)).hexdigest()[:8]


def _ask(*command: str) -> str:
    try:
        done = subprocess.run(
            command,
            capture_output=True,
            text=True,
            stdin=subprocess.DEVNULL,
            timeout=_MANAGER_TIMEOUT_S,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise EcoschedError(f"{command[0]}: {getattr(error, 'strerror', error)}") from error
    if done.returncode:
        raise EcoschedError(f"{command[0]}: {(done.stderr or done.stdout).strip() or 'it failed'}")
    return done.stdout.strip()


def _answers(*command: str) -> str | None:
    try:
        return _ask(*command)
    except EcoschedError:
        return None


def _quoted(text: str) -> str:
    """As one word of a unit file."""
    escaped = "".join(
        chr(byte) if 32 <= byte < 127 and byte not in b'\\"' else f"\\x{byte:02x}"
        for byte in os.fsencode(text)
    )
    return '"' + escaped.replace("%", "%%") + '"'


class Systemd:
    manager = "systemd"

    def __init__(self, home: Home) -> None:
        self._home = home
        folder = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
        self.file = folder / "systemd/user" / f"ecosched-{_suffix(home)}.service"

    def text(self) -> str:
        program, *arguments = map(_quoted, _command(self._home))
        settings = (_quoted(f"{name}={value}") for name, value in _environment().items())
        return "\n".join(
            [
                "[Unit]",
                "Description=ecosched's queue",
                "",
                "[Service]",
                f"ExecStart={program} {' '.join(arguments).replace('$', '$$')}",
                f"Environment={' '.join(settings)}",
                "Restart=on-failure",
                "RestartSec=5",
                "# Running jobs outlive a restart of the daemon, and one another's lack of memory.",
                "KillMode=process",
                "OOMPolicy=continue",
                "TasksMax=infinity",
                "",
                "[Install]",
                "WantedBy=default.target",
                "",
            ]
        )

    def start(self) -> None:
        _ask("systemctl", "--user", "daemon-reload")
        _ask("systemctl", "--user", "enable", self.file.name)
        _ask("systemctl", "--user", "restart", self.file.name)
        _answers("loginctl", "--no-ask-password", "enable-linger")

    def stop(self) -> None:
        _answers("systemctl", "--user", "disable", "--now", self.file.name)

    def caveat(self) -> str | None:
        if _answers("loginctl", "show-user", str(os.getuid()), "--property=Linger") == "Linger=yes":
            return None
        return (
            "It runs only while you are logged in. To lift that: "
            f"sudo loginctl enable-linger {getpass.getuser()}"
        )


class Launchd:
    manager = "launchd"

    def __init__(self, home: Home) -> None:
        self._home, self._domain = home, f"gui/{os.getuid()}"
        self._label = f"ecosched.{_suffix(home)}"
        self.file = Path.home() / "Library/LaunchAgents" / f"{self._label}.plist"

    def text(self) -> str:
        agent = {
            "Label": self._label,
            "ProgramArguments": _command(self._home),
            "EnvironmentVariables": _environment(),
            "RunAtLoad": True,
            "KeepAlive": {"SuccessfulExit": False},
            "AbandonProcessGroup": True,
            "ProcessType": "Interactive",  # or else macOS throttles the jobs
        }
        return plistlib.dumps(agent).decode()

    def start(self) -> None:
        self.stop()
        _ask("launchctl", "bootstrap", self._domain, str(self.file))

    def stop(self) -> None:
        _answers("launchctl", "bootout", f"{self._domain}/{self._label}")

    def caveat(self) -> str | None:
        return (
            "It runs while you are logged in, so after a reboot jobs wait for your login. macOS "
            "may deny its jobs ~/Documents, ~/Desktop, ~/Downloads, iCloud Drive and other disks. "
            "Keep projects elsewhere, or in System Settings, under Privacy & Security, give Full "
            f"Disk Access to {os.path.realpath(sys.executable)}"
        )


def for_this_system(home: Home) -> Systemd | Launchd:
    return Launchd(home) if sys.platform == "darwin" else Systemd(home)


def is_running(home: Home) -> bool:
    return locks.is_locked(home.service_lock)


def install(home: Home) -> None:
    service = for_this_system(home)
    existed = service.file.exists()
    atomic.make_private_dir(service.file.parent)
    atomic.write_text(service.file, service.text())
    try:
        service.start()
    except EcoschedError as error:
        if not existed:
            uninstall(home)
        raise EcoschedError(
            f"The service could not be started. {error.cause}",
            f"This account may have no {service.manager} session. Instead, have cron start the "
            "queue: `crontab -e`, and a line `@reboot /path/to/ecosched daemon start`.",
        ) from error


def uninstall(home: Home) -> None:
    service = for_this_system(home)
    if service.file.exists():
        service.stop()
        service.file.unlink()


def reboot_notice(home: Home) -> str | None:
    """What a reboot would mean without a service, the first time that this is asked."""
    if home.reboot_noticed.exists() or for_this_system(home).file.exists():
        return None
    home.reboot_noticed.touch(0o600)
    return (
        "After a reboot, waiting jobs stay queued but do not start until you run an ecosched "
        "command. `ecosched service install` takes care of that. This is said only once."
    )
