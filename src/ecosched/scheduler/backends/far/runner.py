"""What a site starts for a run: it waits for the start, wins the claim, and supervises."""

import getpass
import os
import re
import signal
import subprocess
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ecosched.errors import EcoschedError
from ecosched.scheduler.backends.far import directives
from ecosched.scheduler.backends.far.folder import SiteRun
from ecosched.scheduler.backends.protocol import Order, moved_into
from ecosched.system import atomic, locks
from ecosched.tracker import gpu_view, launch
from ecosched.tracker.meters import hardware, nvidia
from ecosched.tracker.records import PilotSpec, RunResult, RunSpec
from ecosched.tracker.run import supervisor
from ecosched.tracker.run.recorder import install_prolog
from ecosched.tracker.workspace import isolation

_POLL_S = 1.0
_SETUP_TIMEOUT_S = 600
_AFTER_SETUP = b"\0ecosched-environment\0"


def _take(folder: Path, names: list[str], count: int, held: list[int]) -> list[str]:
    taken: list[str] = []
    for name in names:
        if len(taken) < count and (lock := locks.try_lock(folder / name)) is not None:
            held.append(lock)
            taken.append(name)
    return taken


def _share(run: SiteRun, order: Order) -> list[str] | None:
    """Its GPUs, once enough of the site is free. The locks last as long as this process."""
    folder = atomic.make_private_dir(run.root / "slots")
    cpus = [f"cpu-{n}" for n in range(order.site_cpus or hardware.usable_cpus())]
    listed = [] if order.gpus == 0 else nvidia.list_gpus()[: order.site_gpus]
    filled = {gpu.uuid for gpu in listed if nvidia.rivals_on(gpu).fill(gpu, None)}
    gpus = sorted((gpu.uuid for gpu in listed), key=filled.__contains__)
    if len(gpus) < (order.gpus or 0):
        raise EcoschedError(f"it needs {order.gpus} GPUs, and the site shows {len(gpus)}")
    held: list[int] = []
    with locks.holding(folder / "turn"):
        my_gpus = _take(folder, gpus, order.gpus or len(gpus), held)
        my_cpus = _take(folder, cpus, order.cpus or len(cpus), held)
        has_gpus = len(my_gpus) >= min(order.gpus or 1, len(gpus))
        if has_gpus and len(my_cpus) >= min(order.cpus or 1, len(cpus)):
            return my_gpus
        for lock in held:
            os.close(lock)
    return None


def _wait_for_turn(run: SiteRun, order: Order) -> list[str]:
    while not run.claim_file.exists() and (start := run.start()):
        left_s = start[0] - time.time()
        if left_s <= 0 and (gpus := _share(run, order)) is not None:
            return gpus
        time.sleep(min(left_s, _POLL_S) if left_s > 0 else _POLL_S)
    return []


def _apply_setup(setup: str) -> None:
    script = f"{setup}\n[ $? = 0 ] || exit 1\nprintf '\\0ecosched-environment\\0'; env -0"
    done = subprocess.run(["bash", "-c", script], capture_output=True, timeout=_SETUP_TIMEOUT_S)
    _, found, listing = done.stdout.partition(_AFTER_SETUP)
    if not found:
        said = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise EcoschedError(f"the site's --setup failed: {said or setup}")
    os.environ.clear()
    for name, _, text in (entry.partition(b"=") for entry in listing.split(b"\0") if entry):
        os.environb[name] = text


def _capture(run: SiteRun, order: Order) -> launch.Launch:
    directory = str(run.work) if order.project else order.directory
    if not os.path.isdir(directory):
        raise EcoschedError(f"its working directory, {directory}, is gone")
    os.chdir(directory)
    os.environ.update(order.environment, PWD=directory)
    if order.setup:
        _apply_setup(order.setup)
    command = [moved_into(word, order.directory, directory) for word in order.command]
    if order.script:
        script = os.path.abspath(command[0])
        command = [*(launch.shebang_of(script) or ["bash"]), script, *command[1:]]
        if elsewhere := directives.value(directives.words(order.directives), "--chdir", "-D"):
            os.chdir(moved_into(elsewhere, order.directory, directory))
            os.environ["PWD"] = os.getcwd()
    return launch.Surroundings.capture().launch(command)


def _link_logs(run: SiteRun, options: list[str]) -> bool:
    """Honour a script's --output and --error. True if the two are to be kept apart."""
    job_id = os.environ["SLURM_JOB_ID"]
    meanings = {"%": "%", "x": os.environ.get("SLURM_JOB_NAME", ""), "s": "batch"}
    meanings |= dict.fromkeys("jJA", job_id) | dict.fromkeys("nt", "0")
    meanings |= {"N": os.environ.get("SLURMD_NODENAME", ""), "u": getpass.getuser()}
    mode = "a" if directives.value(options, "--open-mode") == "append" else "w"
    output = directives.value(options, "--output", "-o")
    errors = directives.value(options, "--error", "-e")
    for log, pattern in ((run.output, output), (run.errors, errors if errors != output else None)):
        if pattern and pattern != os.devnull:
            name = re.sub(
                r"%(\d*)(.)", lambda m: meanings.get(m[2], m[0]).zfill(int(m[1] or 0)), pattern
            )
            open(name, mode).close()
            log.symlink_to(os.path.abspath(name))
    return run.errors.is_symlink()


def _pass_on_signals(run: SiteRun, options: list[str]) -> None:
    """`--signal=B:...` is for the batch script, in whose place we stand."""

    def forward(number: int, _: object) -> None:
        with suppress(OSError, TypeError):
            os.kill(atomic.read_json(run.process_file)["pid"], number)

    numbers = [signal.SIGUSR1, signal.SIGUSR2]
    if re.match(r"R?BR?:(SIG)?(TERM|15)\b", directives.value(options, "--signal") or ""):
        numbers.append(signal.SIGTERM)
    for number in numbers:
        signal.signal(number, forward)


def _pilot_spec(run: SiteRun, order: Order, job: launch.Launch, wanted: PilotSpec) -> PilotSpec:
    wanted = replace(
        wanted,
        scratch=str(run.path / f"ecosched-pilot-{run.name}"),
        state_folder=str(run.path.parent),
        # What srun starts would be outside an overlay.
        isolation="copy" if order.uses_srun else wanted.isolation,
        confined=wanted.confined and not order.uses_srun,
    )
    return isolation.choose(job, wanted)


def _prepare(run: SiteRun, order: Order, gpus: list[str], in_slurm: bool) -> RunSpec:
    spec, job = run.spec(), _capture(run, order)
    visible = gpu_view.visible(nvidia.list_gpus(), job.environment)
    spec = replace(spec, launch_file=str(run.launch_file), gpus=[gpu.uuid for gpu in visible])
    if in_slurm:
        options = directives.words(order.directives)
        job = replace(job, environment=install_prolog(run, job.environment))
        spec = replace(
            spec,
            node=os.environ.get("SLURMD_NODENAME") or os.uname().nodename,
            gpus_reserved=bool(order.gpus) and not order.uses_srun,
            foreground=not spec.pilot and _link_logs(run, options),
        )
        _pass_on_signals(run, options)
    elif gpus or order.hides_gpus:
        shown = None if gpus == spec.gpus else ",".join(gpus)
        spec = replace(spec, gpus=gpus, gpus_reserved=bool(order.gpus), visible_gpus=shown)
    job.save(run.launch_file)
    os.chdir("/")
    return replace(spec, pilot=spec.pilot and _pilot_spec(run, order, job, spec.pilot))


def _start(run: SiteRun, order: Order, in_slurm: bool) -> RunResult | None:
    """None if the run was withdrawn, or another process won it."""
    has_claim = False
    try:
        gpus = [] if in_slurm else _wait_for_turn(run, order)
        if not (has_claim := run.claim()):
            return None
        waited_s = max(time.time() - start[1], 0.0) if (start := run.start()) else None
        slurm_id = os.environ["SLURM_JOB_ID"] if in_slurm else None
        atomic.write_json(run.began_file, {"waited_s": waited_s, "slurm_id": slurm_id})
        run.write_spec(_prepare(run, order, gpus, in_slurm))
    except (OSError, subprocess.SubprocessError, EcoschedError) as error:
        if not (has_claim or (run.path.exists() and run.withdraw())):
            return None
        cause = error.cause if isinstance(error, EcoschedError) else str(error)
        return RunResult("not_started", time.time(), detail=cause)
    return supervisor.Supervisor(run).supervise(has_claim=True)


def main(path: str) -> None:
    run = SiteRun.at(Path(path))
    if not (order := run.order()):
        return
    in_slurm = bool(order.directives)
    if in_slurm:  # Slurm signals the job itself; we stay to record how it ends
        signal.signal(signal.SIGTERM, lambda *_: None)
    if run.has_started() and not in_slurm:
        result: RunResult | None = supervisor.Supervisor(run).supervise()
    else:
        result = _start(run, order, in_slurm)
    if result:
        supervisor.keep_result(run, result)
