"""A throwaway view of the user's files, for a pilot to write to."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from ecosched.errors import EcoschedError
from ecosched.system.atomic import remove_tree
from ecosched.tracker.launch import Launch
from ecosched.tracker.records import PilotSpec
from ecosched.tracker.workspace import caches, landlock, mirror, overlay, paths
from ecosched.tracker.workspace.guard import Guard
from ecosched.tracker.workspace.room import Room
from ecosched.tracker.workspace.writes import Listener

if TYPE_CHECKING:
    import psutil

_PROBE_TIMEOUT_S = 20
_OVERLAY_ERRORS = re.compile(
    r"cross-device link|Value too large|Read-only file|could not isolate|Operation not permitted|"
    r"Bad owner or permissions|set[ug]id|owned by (uid 0|root)|dubious ownership|"
    r"ch(own|grp|anging (group|ownership))|CUDA (unknown|driver init)|cuInit|Object is remote|"
    r"Too many levels of symbolic links|Stale file handle|Permission denied"
)


def choose(launch: Launch, wanted: PilotSpec) -> PilotSpec:
    """An overlay if one really works here, else a copy. Raises TooLarge if neither can be had."""
    wanted = replace(wanted, confined=wanted.confined and landlock.works())
    if wanted.isolation == "overlay" and sys.platform == "linux":
        # An overlay cannot keep its writes on NFS or on another overlay.
        name = Path(wanted.scratch).name
        for folder in (Path(wanted.scratch).parent, "/var/tmp", tempfile.gettempdir(), "/dev/shm"):
            candidate = replace(wanted, scratch=os.path.join(os.path.realpath(folder), name))
            if _overlay_works(launch, candidate):
                return candidate
    if not wanted.confined:
        mirror.survey_for_pilot(launch, wanted)
    return replace(wanted, isolation="copy")


def _overlay_works(launch: Launch, spec: PilotSpec) -> bool:
    try:
        os.mkdir(spec.scratch, 0o700)
    except OSError:
        return False
    try:
        view = overlay.View(paths.protected_paths(launch), [], spec.scratch, spec.state_folder, 0)
        probe = ["/bin/sh", "-c", ":"]
        subprocess.run(probe, preexec_fn=view.enter, timeout=_PROBE_TIMEOUT_S, check=True)
    except (OSError, subprocess.SubprocessError):
        return False
    finally:
        remove_tree(spec.scratch)
    return True


def second_try(spec: PilotSpec, output: list[str]) -> PilotSpec | None:
    """For a failed pilot whose overlay may be the cause. Only a confined copy is as safe."""
    if spec.isolation != "overlay" or not spec.confined:
        return None
    text = "\n".join(output)
    missed = "No such file" in text and any(point in text for point in overlay.automounts())
    return replace(spec, isolation="copy") if missed or _OVERLAY_ERRORS.search(text) else None


def discard(spec: PilotSpec) -> None:
    remove_tree(spec.scratch)
    remove_tree(_temporary_folder(spec))


def _temporary_folder(spec: PilotSpec) -> str:
    """Not in the scratch folder, whose path is too long for a socket's."""
    return os.path.realpath(f"/tmp/{os.path.basename(spec.scratch)}-tmp")


def _load_cuda_module() -> None:
    """CUDA's first use after boot runs this setuid helper, which a pilot cannot."""
    helper = shutil.which("nvidia-modprobe")
    if helper and os.path.exists("/dev/nvidiactl") and not os.path.exists("/dev/nvidia-uvm"):
        with suppress(OSError, subprocess.SubprocessError):
            subprocess.run([helper, "-u", "-c=0"], capture_output=True, timeout=_PROBE_TIMEOUT_S)


class Isolation:
    """One pilot's view. Start `launch`, calling `enter` in the child; `close` afterwards."""

    def __init__(self, launch: Launch, spec: PilotSpec) -> None:
        self.launch = launch
        self._spec = replace(spec, scratch=os.path.realpath(spec.scratch))
        self._in_copy = spec.isolation == "copy"
        self._confined = self._in_copy and spec.confined
        self._protected = paths.protected_paths(launch)
        self._caches: list[str] = []
        self._made: set[str] = set()
        self._unfinished: set[str] = set()
        self._originals: mirror.Survey | None = None
        self._listener: Listener | None = None

    def open(self, shared: list[str]) -> None:
        """`shared` are folders of our own that the pilot may really write to."""
        launch, spec = self.launch, self._spec
        _load_cuda_module()
        os.mkdir(spec.scratch, 0o700)
        self._own = [spec.scratch, *map(os.path.realpath, shared)]
        if self._confined:
            os.mkdir(temporary := _temporary_folder(spec), 0o700)
            self._own.append(temporary)
        self._caches, made = caches.download_caches(launch.environment, self._protected)
        self._made.update(made)
        self._memory_before = set(paths.children(caches.SHARED_MEMORY))
        self._room = Room([*self._own, *self._caches])
        if self._in_copy:
            self._copy()
        else:
            spare_bytes = shutil.disk_usage(spec.scratch).free / 4
            places = self._protected, self._caches, spec.scratch, spec.state_folder
            self._view, self._shared = overlay.View(*places, spare_bytes), shared
        targets = map(os.path.realpath, filter(os.path.islink, paths.children(self._protected[0])))
        protected = [*self._protected, *targets]
        self._guard = Guard(
            self._room, self._own, self._caches, protected, self._in_copy, self._confined
        )
        self._listener = Listener(self._guard.judge)

    def _copy(self) -> None:
        launch, spec, root = self.launch, self._spec, self._spec.scratch
        if spec.confined:  # what does not fit is linked
            spare_bytes = shutil.disk_usage(root).free / 4
            spec = replace(spec, copy_limit_bytes=min(spec.copy_limit_bytes, spare_bytes))
        found = self._originals = mirror.survey_for_pilot(launch, spec)
        if not self._room.allows(root, found.size_bytes):
            raise EcoschedError(f"it {self._room.shortage()}")
        # Virtual environments are linked, not copied, so Python must not write into them.
        extra = {"PYTHONDONTWRITEBYTECODE": "1", "GIT_CEILING_DIRECTORIES": root}
        if spec.confined:
            extra["TMPDIR"] = temporary = self._own[-1]
            staged = paths.children(launch.environment.get("TMPDIR", ""))
            for path in staged[: mirror.MOST_SIBLINGS]:
                os.symlink(os.path.abspath(path), os.path.join(temporary, os.path.basename(path)))
            if os.path.isdir(home := caches.home_of(launch.environment)):
                found.folders.add(home)
                extra["HOME"] = root + home
        mirror.build(found, root, link_beside=spec.confined)
        moved = mirror.relocate(launch, [*found.roots, *found.inner_links.values()], root)
        self.launch = replace(moved, environment=moved.environment | extra)

    def enter(self) -> None:
        assert self._listener
        if not self._in_copy:
            self._view.enter(self._shared)
        guarded = self._listener.enter()
        if self._confined:
            # Landlock cannot except a part of a folder, so only the guard can protect one.
            outside = [*self._caches, caches.SHARED_MEMORY]
            holding = {f for f in outside for p in self._protected if paths.is_within(p, f)}
            landlock.confine([*self._own, *(f for f in outside if guarded or f not in holding)])

    def trouble(self) -> str | None:
        """Why the pilot must be stopped at once."""
        return self._room.shortage()

    def note_unfinished(self, processes: "Iterable[psutil.Process]") -> None:
        """Call just before they are stopped."""
        import psutil

        for process in processes:
            with suppress(psutil.Error, OSError):
                files = process.open_files()
                self._unfinished |= {f.path for f in files if getattr(f, "mode", "w") != "r"}

    def close(self) -> list[str]:
        """Discard the view. Returns warnings."""
        refused: set[str] = set()
        if self._listener:
            self._listener.close()
            self._made |= self._guard.made
            refused = self._guard.refused
        for path in self._unfinished if self._listener and not self._listener.heard else ():
            with suppress(OSError):
                is_new = self._in_copy and os.path.dirname(path) == caches.SHARED_MEMORY
                is_lock = paths.within_any(path, self._caches) and caches.is_lock(path)
                if is_lock or (is_new and path not in self._memory_before):
                    self._made.add(path)
        caches.clear_up(self._made, self._unfinished, self._caches)
        discard(self._spec)
        if refused:
            return [
                f"The pilot was not allowed to change {paths.listed(refused)}, since a copy cannot "
                "cover a hard-coded path. Give the job that path as an argument, or skip the "
                "pilot with --duration."
            ]
        if self._confined or not (changed := self._originals and self._originals.changed_files()):
            return []
        return [
            f"{paths.listed(changed, 1)} changed during the pilot. Unless that was you, the job "
            "writes there by a hard-coded path, which a copy cannot cover: check before the run "
            "starts."
        ]
