"""Python imports this at start-up, from the PYTHONPATH that the supervisor gives a job.

It only waits for a training library to be imported, so other Python processes pay nothing.
It must at least load on a Python too old for the rest.
"""

import os
import sys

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


def _attach(name: str, module: "Any") -> None:
    import importlib.util

    if _PACKAGE not in sys.modules:
        path = os.path.join(os.path.dirname(_SITE), "__init__.py")
        spec: Any = importlib.util.spec_from_file_location(_PACKAGE, path)
        sys.modules[_PACKAGE] = importlib.util.module_from_spec(spec)
    getattr(importlib.import_module(_PACKAGE + ".frameworks"), _WATCHED[name])(module)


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
                    _attach(name, module)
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
    _hand_over()
