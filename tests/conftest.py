import json
import os
import shutil
import signal
import subprocess
import sys
import textwrap
import time
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

import loopback_guard
import psutil
import pytest

ROOT = Path(__file__).resolve().parents[1]
SHARED_DATA = ROOT.parent / "shared" / "data"
BIN = Path(sys.executable).parent


def pytest_configure(config):
    os.environ["ECOSCHED_OFFLINE"] = "1"  # a test that wants a service starts its own
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        loopback_guard.PROXIES[name] = os.environ.pop(name)
    loopback_guard.install(config)
    _hear_terminal_signals()


def _hear_terminal_signals():
    """`nohup` and `&` ignore them for every descendant, unless one on the way has a handler."""
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


@pytest.fixture(autouse=True)
def _package_index_for_packaging_tests(request, monkeypatch):
    """The one exception: pip installs dependencies. The ecosched it installs stays guarded."""
    if request.node.get_closest_marker("packaging"):
        monkeypatch.setenv("LOOPBACK_GUARD_OFF", "1")
        for name, value in loopback_guard.PROXIES.items():
            monkeypatch.setenv(name, value)


def eventually(condition, timeout_s=60):
    give_up_at = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < give_up_at, "the condition never came true"
        time.sleep(0.05)
    return value


def moment(text):
    return datetime.fromisoformat(text).timestamp()


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def fingerprint(folder):
    """Every name, content and modification time under a folder."""
    return {
        str(path): (path.lstat().st_mtime_ns, path.is_file() and path.read_bytes())
        for path in Path(folder).rglob("*")
    }


def skip_outside_ci(reason):
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)


class User:
    """Someone at a shell, with their own home, project folder and queue."""

    def __init__(self, root):
        self.root = root
        self.state, self.home, self.project = root / "state", root / "home", root / "project"
        self.home.mkdir()
        self.project.mkdir()
        self.program = [str(BIN / "ecosched")]
        self.env = {
            "PATH": f"{BIN}:/usr/bin:/bin",
            "HOME": str(self.home),
            "TZ": "UTC",
            "LANG": "C.UTF-8",
            "ECOSCHED_HOME": str(self.state),
            "ECOSCHED_OFFLINE": "1",
            **loopback_guard.environment(),
        }

    def start(self, *arguments, env=None, **options):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
        return subprocess.Popen(
            [*self.program, *map(str, arguments)],
            cwd=options.pop("cwd", self.project),
            env=self.env | (env or {}),
            stdin=options.pop("stdin", subprocess.DEVNULL),
            text=True,
            **options,
        )

    def __call__(self, *arguments, status=0, **options):
        process = self.start(*arguments, **options)
        out, err = process.communicate(timeout=170)
        assert process.returncode == status, f"{out}\n{err}"
        assert "\nTraceback" not in "\n" + err
        return subprocess.CompletedProcess(arguments, status, out, err)

    def error(self, *arguments, status=2, **options):
        """The error message, unwrapped."""
        return " ".join(self(*arguments, status=status, **options).stderr.split())

    def json(self, command, *arguments, **options):
        return json.loads(self(*command.split(), "--json", *arguments, **options).stdout)

    def finish(self, job, status=0):
        return self.json("wait", job["id"], status=status)["jobs"][0]

    def all_jobs(self):
        return self.json("queue", "--all")["jobs"]

    def write(self, name, text):
        path = self.project / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))
        return path

    def configure(self, text):
        self.state.mkdir(exist_ok=True)
        (self.state / "config.toml").write_text(text)

    def intensity_file(self, rows):
        lines = [f"{datetime.fromtimestamp(at, UTC).isoformat()},{value}" for at, value in rows]
        path = self.root / "intensity.csv"
        path.write_text("\n".join(["time,intensity", *lines]))
        return path

    def run_folder(self, name="run-1"):
        return eventually(lambda: next(self.state.glob(f"jobs/*/{name}"), None))

    def processes(self, module=""):
        """Those that this user's commands started: they carry the state folder's path."""
        found = []
        for process in psutil.process_iter():
            try:
                ours = process.environ().get("ECOSCHED_HOME") == str(self.state)
                if ours and module in " ".join(process.cmdline()):
                    found.append(process)
            except psutil.Error:
                continue
        return found

    def clean_up(self):
        while processes := self.processes():
            for process in processes:
                with suppress(psutil.NoSuchProcess):
                    process.kill()


@pytest.fixture
def user(tmp_path):
    someone = User(tmp_path)
    yield someone
    someone.clean_up()


@pytest.fixture
def services():
    """Stand-ins for the grid services, on loopback."""
    from grid_stand_ins import StandIns

    with StandIns() as running:
        yield running


@pytest.fixture
def shared_data():
    if not SHARED_DATA.is_dir():
        pytest.skip("the publishers' data is not beside the checkout")
    return SHARED_DATA


@pytest.fixture(scope="session")
def nvml_library(tmp_path_factory):
    """A stand-in for the NVIDIA driver's library, which the real pynvml then loads."""
    if sys.platform != "linux" or not shutil.which("cc"):
        skip_outside_ci("the stand-in NVML library needs Linux and a C compiler")
    folder = tmp_path_factory.mktemp("nvml")
    source = ROOT / "tests" / "nvml_stand_in.c"
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-o", folder / "libnvidia-ml.so.1", source], check=True
    )
    return folder


def epochs_script(total=1000, each_s=0.02, before="", after=""):
    """Prints epochs for long enough to be piloted; its real run skips the waiting."""
    return "\n".join(
        [
            "import os, sys, time",
            "pilot = 'ECOSCHED_PILOT' in os.environ",
            textwrap.dedent(before),
            f"for epoch in range({total}):",
            f"    time.sleep({each_s} * pilot)",
            f"    print(f'Epoch {{epoch + 1}}/{total} loss 0.5')",
            textwrap.dedent(after),
        ]
    )
