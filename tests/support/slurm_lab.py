"""Two real Slurm clusters of two nodes each, and a real sshd, in namespaces of their own."""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from support.user import eventually, skip_outside_ci

PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
TOOLS = ("sbatch", "slurmctld", "slurmd", "munged", "ip", "nsenter", "sshd", "ssh", "rsync", "git")
ZONES = {"east": "Asia/Tokyo", "west": "America/Los_Angeles"}
PORTS = {"east": 16817, "west": 26817}
MARK = "ECOSCHED_TEST_LAB"
_SLURM_CONF = """ClusterName={name}
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort={port}
SlurmUser=root
AuthInfo=socket={root}/munge.sock
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
SchedulerParameters=sched_interval=1,bf_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
ReturnToService=2
MinJobAge=10
NodeName=n1 NodeHostname=localhost NodeAddr=127.0.0.1 Port={first} CPUs=8 RealMemory=4000
NodeName=n2 NodeHostname=localhost NodeAddr=127.0.0.1 Port={second} CPUs=8 RealMemory=4000
PartitionName=main Nodes=n1,n2 Default=YES State=UP
PartitionName=other Nodes=n2 State=UP
"""
_SSHD_CONF = """ListenAddress 127.0.0.1:{port}
HostKey {root}/host_key
AuthorizedKeysFile {root}/client_key.pub
AuthenticationMethods publickey
PidFile none
StrictModes no
PermitUserRC no
SetEnv HOME={folder}/home
ForceCommand {folder}/login
"""
_SSH_CONF = """Host *
HostName 127.0.0.1
IdentityFile {root}/client_key
IdentitiesOnly yes
IdentityAgent none
GlobalKnownHostsFile /dev/null
"""


def script(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


class Cluster:
    """Its login shell has its own home and time zone, and lists the commands that arrive."""

    def __init__(self, lab, name):
        self.lab, self.name, self.folder = lab, name, lab.root / name
        self.home, self.bin = self.folder / "home", self.folder / "bin"
        self.conf, self.logins = self.folder / "slurm.conf", self.folder / "logins"
        self.controller = self.sshd = None
        for part in ("state", "n1", "n2", "home", "bin"):
            (self.folder / part).mkdir(parents=True)
        port, places = PORTS[name], {"root": lab.root, "folder": self.folder}
        self.ssh_port = port + 5
        self.conf.write_text(
            _SLURM_CONF.format(name=name, port=port, first=port + 1, second=port + 2, **places)
        )
        (self.folder / "sshd.conf").write_text(_SSHD_CONF.format(port=self.ssh_port, **places))
        self.env = {"SLURM_CONF": str(self.conf), "TZ": ZONES[name]}
        login = lab.env | self.env | {"HOME": str(self.home), "PATH": f"{self.bin}:{PATH}"}
        script(
            self.folder / "login",
            f"export {shlex.join(f'{key}={value}' for key, value in login.items())}\n"
            f'cd && echo "$SSH_ORIGINAL_COMMAND" >>{self.logins}\n'
            'exec sh -c "$SSH_ORIGINAL_COMMAND"',
        )
        (self.bin / "python3").symlink_to(os.path.realpath(sys.executable))
        self.mend()
        for node in ("n1", "n2"):
            lab.start(f"{name}-{node}", "slurmd", "-D", "-N", node, env=self.env)

    def mend(self):
        """Start whatever a test has stopped."""
        if not self.controller:
            self.controller = self.lab.start(f"{self.name}-ctld", "slurmctld", "-D", env=self.env)
        if not self.sshd:
            sshd = shlex.join([shutil.which("sshd", path=PATH), "-D", "-e", "-f"])
            own_run = "mount -t tmpfs none /run && mkdir /run/sshd"
            command = f"{own_run} && exec {sshd} {self.folder}/sshd.conf"
            self.sshd = self.lab.start(f"{self.name}-sshd", "unshare", "-m", "sh", "-c", command)

    def await_ready(self):
        eventually(lambda: self.slurm("sinfo", "-hN", "-pmain", "-o%t").split() == ["idle"] * 2)
        eventually(lambda: self.lab.run("ssh", "-F", self.lab.ssh_config, self.name, "echo yes"))

    def stop(self, daemon):
        process = getattr(self, daemon)
        process.terminate()
        process.wait()
        setattr(self, daemon, None)

    def slurm(self, *command):
        return self.lab.run(*command, env=self.env | {"SLURM_TIME_FORMAT": "%s"})

    def queue(self, columns="%i"):
        return self.slurm("squeue", "-h", f"-o{columns}").splitlines()

    def wrap(self, command, text):
        """Put a script before one of the login shell's commands. `$real` is that command."""
        script(self.bin / command, f"real={shutil.which(command, path=PATH)}\n{text}")

    def reset(self):
        self.mend()
        for path in self.bin.iterdir():
            if path.name != "python3":
                path.unlink()
        eventually(lambda: self.slurm("scancel", "--user=root") == "" and not self.queue())
        self.await_ready()


class Lab:
    def __init__(self):
        missing = [tool for tool in TOOLS if not shutil.which(tool, path=PATH)]
        if missing:
            skip_outside_ci(f"{', '.join(missing)} not installed: .ci/install-slurm installs them")
        if os.geteuid() or subprocess.run(["unshare", "-num", "true"]).returncode:
            skip_outside_ci("Slurm's daemons and their namespaces need root")
        self.root = Path(tempfile.mkdtemp(prefix="ecosched-lab-"))
        self.root.chmod(0o755)
        self.env = {"PATH": PATH, MARK: str(self.root)}
        self.ssh_config = self.root / "ssh.conf"
        self.enter, self.clusters, self._started = [], {}, []

    def build(self):
        # With 127.0.0.1 alone, getaddrinfo resolves nothing at all.
        inside = "ip link set lo up && ip addr add 127.0.0.2/8 dev lo && hostname localhost"
        ready = self.root / "ready"
        holder = self.start(
            "holder", "unshare", "-nu", "sh", "-c", f"{inside} && : >{ready} && exec sleep 1d"
        )
        eventually(ready.exists)
        self.enter = [shutil.which("nsenter", path=PATH), f"--target={holder.pid}", "-n", "-u"]
        self.run("mungekey", "-c", "-k", self.root / "munge.key")
        files = {"socket": "sock", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
        options = [f"--{option}={self.root}/munge.{end}" for option, end in files.items()]
        self.start("munge", "munged", "--foreground", "--force", *options)
        eventually((self.root / "munge.sock").exists)
        self._make_keys()
        self.clusters = {name: Cluster(self, name) for name in PORTS}
        self.east, self.west = self.clusters.values()
        for cluster in self.clusters.values():
            cluster.await_ready()

    def _make_keys(self):
        for name in ("host_key", "client_key"):
            self.run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", self.root / name)
        key = (self.root / "host_key.pub").read_text()
        known = self.root / "known_hosts"
        known.write_text("".join(f"[127.0.0.1]:{port + 5} {key}" for port in PORTS.values()))
        hosts = [f"Host {name}\nPort {port + 5}\n" for name, port in PORTS.items()]
        hosts.append(f"Host stranger\nPort {PORTS['east'] + 5}\nUserKnownHostsFile {known}.none\n")
        common = _SSH_CONF.format(root=self.root) + f"UserKnownHostsFile {known}\n"
        self.ssh_config.write_text("".join(hosts) + common)

    def start(self, log, *command, env=None):
        with open(self.root / f"{log}.log", "ab") as output:
            process = subprocess.Popen(
                [*self.enter, *command],
                env=self.env | (env or {}),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                cwd=self.root,
            )
        self._started.append(process)
        return process

    def run(self, *command, env=None):
        """Its output, or an empty string where it failed."""
        done = subprocess.run(
            [*self.enter, *map(str, command)],
            env=self.env | (env or {}),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        return done.stdout

    def processes(self, word=""):
        """All that were started in here: they carry this lab's mark."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get(MARK) == str(self.root):
                    found += [process] * (word in " ".join(process.cmdline()))
        return found

    def end(self, processes):
        for process in processes:
            with suppress(psutil.Error):
                for each in (*process.children(recursive=True), process):
                    each.kill()

    def close(self):
        self.end(psutil.Process(p.pid) for p in self._started if p.poll() is None)
        self.end(self.processes())
        for process in self._started:
            process.wait()
        shutil.rmtree(self.root, ignore_errors=True)


class Traveller:
    """A user whose shell is inside the lab."""

    def __init__(self, user, lab):
        self.user, self.lab = user, lab
        user.program = [*lab.enter, *user.program]
        user.env["TZ"] = "Europe/Berlin"

    def add(self, name, host, *options, slurm=True):
        reach = ["--ssh", host, "--ssh-config", self.lab.ssh_config, "--python", sys.executable]
        reach += ["--dir", self.folder(name), *["--slurm"] * slurm]
        return self.user.json("site add", name, *reach, *options)

    def folder(self, name):
        return self.user.root / "far" / name

    def show(self, job):
        return self.user.json("show", job["id"])

    def until(self, job, **wanted):
        def reached():
            shown = self.show(job)
            return all(shown[key] == value for key, value in wanted.items()) and shown

        return eventually(reached, 120)


@pytest.fixture(scope="session", name="lab")
def _lab():
    lab = Lab()
    try:
        lab.build()
        yield lab
    finally:
        lab.close()


@pytest.fixture(name="me")
def _me(user, lab):
    yield Traveller(user, lab)
    user.clean_up()
    for cluster in lab.clusters.values():
        cluster.reset()
    lab.end(lab.processes(str(user.root)))
