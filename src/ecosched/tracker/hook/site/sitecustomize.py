"""Python imports this at start-up, from the PYTHONPATH that the supervisor gives a job.

It only starts a sleeping thread and waits for a training library to be imported, so a brief
process pays next to nothing. It must at least load on a Python too old for the rest.
"""

import _signal  # type: ignore[import-not-found]
import _thread
import atexit
import os
import sys
import time

TYPE_CHECKING = False  # importing `typing` would cost more than all the rest
if TYPE_CHECKING:
    from typing import Any

_SITE = os.path.dirname(os.path.abspath(__file__))
_PACKAGE = "_ecosched_hook"
# A module, and the function in frameworks.py that attaches to it.
_WATCHED = {
    "torch": "pytorch",
    "lightning.pytorch.trainer.call": "lightning",
    "pytorch_lightning.trainer.call": "lightning",
    "transformers.trainer_callback": "trainer",
    "keras.src.callbacks.callback_list": "keras",
    "keras.src.callbacks": "keras",
    "tf_keras.src.callbacks": "keras",
    "tqdm.std": "tqdm",
}
_FIRST_LOOK_S = 0.4
# What we import. A file of the user's with such a name would be run in its place.
_NEEDED = "ast json re typing math operator linecache tokenize token opcode weakref enum keyword"
_sleep = time.sleep  # before gevent or a test can replace it


def _load(name: str) -> "Any":
    package: Any = type(sys)(_PACKAGE)
    package.__path__ = [os.path.dirname(_SITE)]
    sys.modules.setdefault(_PACKAGE, package)
    return __import__(_PACKAGE + "." + name, fromlist=[name])


class _SideThread:
    """Unknown to `threading`, so the job neither counts it nor waits for it."""

    def start(self) -> None:
        self._busy = _thread.allocate_lock()
        _thread.start_new_thread(self._run, (_thread.get_ident(), time.monotonic()))

    def _run(self, main_thread: int, began_s: float) -> None:
        try:
            _signal.pthread_sigmask(_signal.SIG_BLOCK, _signal.valid_signals())
            _sleep(_FIRST_LOOK_S)
            names = (name + ".py" for name in _NEEDED.split() if name not in sys.modules)
            if any(os.path.exists(os.path.join(sys.path[0], name)) for name in names):
                return
            with self._busy:
                looker = _load("looker").Looker(main_thread, began_s)
            while True:
                with self._busy:
                    gap_s = looker.look()
                _sleep(gap_s)
        except BaseException:  # it would be printed among the job's output
            return

    def hold(self) -> None:
        """A fork or an exit must not catch it half-way through an import or a line."""
        self._held = self._busy.acquire(timeout=2)

    def release(self) -> None:
        if self._held:
            self._held = False
            self._busy.release()

    def start_in_child(self) -> None:
        if sys._getframe(1).f_code.co_name == "_execute_child":  # which is about to exec
            self._busy = _thread.allocate_lock()
        else:
            self.start()


def _watch_the_stack() -> None:
    thread = _SideThread()
    thread.start()
    atexit.register(thread.hold)
    os.register_at_fork(
        before=thread.hold, after_in_parent=thread.release, after_in_child=thread.start_in_child
    )


class _Watcher:
    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        if name not in _WATCHED:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (f.find_spec(name, path, target) for f in later if hasattr(f, "find_spec"))
        spec: Any = next(filter(None, specs), None)
        if spec and getattr(spec.loader, "name", None) == name:  # a loader of this module alone
            load = spec.loader.exec_module

            def load_and_attach(module: "Any") -> None:
                load(module)
                try:
                    getattr(_load("frameworks"), _WATCHED[name])(module)
                except Exception:  # a version that we do not know; its output may still do
                    return

            spec.loader.exec_module = load_and_attach
        return spec


def _watch_gpu_choice(folder: str) -> None:
    """A job that sets its own GPUs cannot be given others, and nothing outside it can tell."""
    putenv = os.putenv

    def watched(name: "Any", value: "Any") -> None:
        putenv(name, value)
        if name == b"CUDA_VISIBLE_DEVICES" and value:
            try:
                os.close(os.open(os.path.join(folder, "chose-gpus"), os.O_CREAT, 0o600))
            except OSError:
                return

    os.putenv = watched


def _hand_over() -> None:
    """Run the sitecustomize that this one hides, if there is one."""
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _SITE]
    ours = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ours)


if __name__ == "sitecustomize":
    if os.environ.get("ECOSCHED_HOOK"):
        sys.meta_path.insert(0, _Watcher())
        _watch_gpu_choice(os.environ["ECOSCHED_HOOK"])
        if sys.hexversion >= 0x03080000 and os.environ.get("LOCAL_RANK", "0") == "0":
            _watch_the_stack()
    _hand_over()
