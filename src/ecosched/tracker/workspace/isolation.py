"""A throwaway view of the user's files, for a pilot to write to."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from ecosched.system.atomic import remove_tree
from ecosched.tracker.launch import Launch
from ecosched.tracker.records import PilotSpec
from ecosched.tracker.workspace import mirror, overlay
from ecosched.tracker.workspace.paths import protected_paths

_PROBE_TIMEOUT_S = 20


def choose(launch: Launch, wanted: PilotSpec) -> PilotSpec:
    """An overlay if one really works here, else a copy. Raises TooLarge if neither can be had."""
    if wanted.isolation == "overlay" and sys.platform == "linux":
        # An overlay cannot keep its writes on NFS or on another overlay.
        name = Path(wanted.scratch).name
        for folder in (Path(wanted.scratch).parent, "/var/tmp", tempfile.gettempdir(), "/dev/shm"):
            candidate = replace(wanted, scratch=os.path.join(os.path.realpath(folder), name))
            if _overlay_works(launch, candidate):
                return candidate
    mirror.survey_for_pilot(launch, wanted)
    return replace(wanted, isolation="copy")


def _overlay_works(launch: Launch, spec: PilotSpec) -> bool:
    try:
        os.mkdir(spec.scratch, 0o700)
    except OSError:
        return False
    try:
        view = overlay.View(
            protected_paths(launch), [], spec.scratch, spec.state_folder, seed=False
        )
        probe = ["/bin/sh", "-c", ":"]
        subprocess.run(probe, preexec_fn=view.enter, timeout=_PROBE_TIMEOUT_S, check=True)
    except (OSError, subprocess.SubprocessError):
        return False
    finally:
        remove_tree(spec.scratch)
    return True


class Isolation:
    """One pilot's view. Start `launch`, calling `enter` in the child; `close` afterwards."""

    def __init__(self, launch: Launch, spec: PilotSpec) -> None:
        self.launch = launch
        self.enter: Callable[[], None] = lambda: None
        self._spec = spec
        self._made_caches: list[str] = []
        self._originals: mirror.Survey | None = None

    def open(self, shared: list[str]) -> None:
        """`shared` are folders of our own that the pilot may really write to."""
        launch, spec = self.launch, self._spec
        os.mkdir(spec.scratch, 0o700)
        if spec.isolation == "overlay":
            protected = protected_paths(launch)
            caches, self._made_caches = overlay.download_caches(launch.environment, protected)
            view = overlay.View(protected, caches, spec.scratch, spec.state_folder)
            self.enter = lambda: view.enter(shared)
        else:
            self._originals = mirror.survey_for_pilot(launch, spec)
            mirror.build(self._originals, spec.scratch)
            covered = [*self._originals.roots, *self._originals.inner_links.values()]
            moved = mirror.relocate(launch, covered, spec.scratch)
            # Virtual environments are linked, not copied, so Python must not write into them.
            self.launch = replace(
                moved, environment=moved.environment | {"PYTHONDONTWRITEBYTECODE": "1"}
            )

    def close(self) -> list[str]:
        """Discard the view. Returns warnings."""
        remove_tree(self._spec.scratch)
        for cache in self._made_caches:
            if os.path.isdir(cache) and not os.listdir(cache):
                os.rmdir(cache)
        changed = self._originals.changed_files() if self._originals else []
        if not changed:
            return []
        return [
            f"{changed[0]}{f' and {len(changed) - 1} more' if changed[1:] else ''} changed during "
            "the pilot. Unless that was you, the job writes there by a hard-coded path, which "
            "a copy cannot cover: check before the run starts."
        ]
