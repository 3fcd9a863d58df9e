"""Starting a job's first process. Only a supervisor that has won the claim may."""

import os
import subprocess
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from ecosched import atomic
from ecosched.errors import EcoschedError
from ecosched.tracker import processes
from ecosched.tracker.hook_folder import HookFolder
from ecosched.tracker.launch import Launch
from ecosched.tracker.processes import Identity
from ecosched.tracker.rundir import RunDir, RunSpec

if TYPE_CHECKING:
    from ecosched.tracker.pilot_watch import PilotWatch


def start(
    run: RunDir, spec: RunSpec, cleanup: ExitStack, notes: list[str]
) -> tuple[subprocess.Popen[bytes], "PilotWatch | None"]:
    launch = Launch.load(Path(spec.launch_file))
    if not launch:
        raise EcoschedError("its saved environment is gone")
    if not os.path.isdir(launch.directory):
        raise EcoschedError(f"its working directory, {launch.directory}, is gone")
    os.umask(launch.umask)
    extra = {processes.RUN_MARKER: str(run.path)}
    if spec.visible_gpus is not None:
        extra["CUDA_VISIBLE_DEVICES"] = spec.visible_gpus
    isolation = watch = None
    if spec.pilot:  # imported here, since a full run's supervisor must stay small
        from ecosched.tracker import pilot
        from ecosched.tracker.isolation import Isolation
        from ecosched.tracker.pilot_watch import PilotWatch

        watch = PilotWatch(run, spec.progress, spec.pilot.limit_s, launch)
        view = isolation = Isolation(launch, spec.pilot)
        cleanup.callback(lambda: notes.extend(view.close()))
        isolation.open([str(atomic.make_private_dir(run.hook_folder))])
        launch, extra = isolation.launch, extra | pilot.ENVIRONMENT
        output = errors = watch.job_output
    else:
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
        output = errors = atomic.private_opener(str(run.output), flags)
        if spec.foreground:
            errors = atomic.private_opener(str(run.errors), flags)
    if spec.node:  # batch scripts go back to it, and a pilot's must stay in its copy
        extra["SLURM_SUBMIT_DIR"] = launch.directory
    environment = {"PYTHONUNBUFFERED": "1"} | launch.environment | extra
    if spec.progress.hook:
        environment = HookFolder(run.hook_folder).install(environment)

    def prepare() -> None:
        # The child names itself before exec, so no crash can leave a job unaccounted for.
        atomic.write_json(run.process_file, asdict(Identity.of(os.getpid())), durable=False)
        try:
            if isolation:
                isolation.enter()
        except OSError as error:
            os.write(2, f"ecosched could not isolate the pilot: {error}\n".encode())
            os._exit(126)
        launch.apply_limits()

    processes.keep_orphans()
    job = subprocess.Popen(
        launch.argv,
        cwd=launch.directory,
        env=environment,
        stdout=output,
        stderr=errors,
        start_new_session=True,
        preexec_fn=prepare,
    )
    return job, watch
