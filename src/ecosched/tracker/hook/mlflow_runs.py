"""A job's MLflow: noting which runs it logs to, and how to reach them once it has ended."""

from __future__ import annotations

import functools
import json
import os
import re
import sys
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

NOTES = "mlflow-runs"  # in the hook's folder, and there only if the figures are wanted
# A run that is only read or tagged is not one that the job worked on.
_LOGGING = ("log_metric", "log_param", "log_batch", "log_artifact", "set_terminated")
_FOR_ANY_STORE = (
    r"HOME|PATH|LD_LIBRARY_PATH|PYTHON(PATH|HOME|USERBASE|NOUSERSITE)|"
    r"MLFLOW_(ALLOW_FILE_STORE|(ENABLE_)?WORKSPACES?)"
)
_FOR_A_SERVER = (
    r"MLFLOW_(?!TRACKING_URI|REGISTRY_URI|RUN_|EXPERIMENT_|ACTIVE_).*|(?i:\w+_proxy)|"
    r"\w+_CA_BUNDLE|SSL_CERT_\w+|NETRC|KRB5\w+"
)
_IN_A_WORKING_COPY = re.compile(r".*/(?:copies/|\.ecosched-)[0-9a-f]{16}/files(/.*)")
_BY_SCHEME = {"databricks": "DATABRICKS_", "arn": "AWS_", "azureml": "AZURE", "postgresql": "PG"}


def local_store(uri: str) -> tuple[str, str] | None:
    """The path of a store that is a file or a folder, and its address from the folder above."""
    if database := re.match(r"(sqlite[^:]*:///)([^?]+)", uri):
        path = database[2] if os.path.exists(database[2]) else unquote(database[2])
        return os.path.abspath(path), database[1] + os.path.basename(database[2])
    if uri.startswith("file:"):
        uri = unquote(re.sub("^file:(//(localhost)?(?=/))?", "", uri))
    elif re.match(r"[\w+.-]+:|databricks(-uc)?$", uri):
        return None
    path = os.path.abspath(uri or "mlruns")
    return path, "./" + os.path.basename(path)


def _store(uri: str) -> dict[str, Any]:
    """The variables are read now, since a script may have set its own token."""
    local, wanted = local_store(uri), [_FOR_ANY_STORE]
    if not local:
        wanted += [_FOR_A_SERVER, *(f"{v}.*" for k, v in _BY_SCHEME.items() if uri.startswith(k))]
        wanted += ["AWS_.*"] * ("MLFLOW_TRACKING_AWS_SIGV4" in os.environ)
    environment = {
        name: os.path.abspath(value) if value and name.endswith("_CERT_PATH") else value
        for name, value in os.environ.items()
        if re.fullmatch("|".join(wanted), name)
    }
    return {
        "uri": local[1] if local else uri,
        "path": local and local[0],
        "python": sys.executable,
        "host": os.uname().nodename,
        "environment": environment,
    }


class Notes:
    """Adds a line to the file for each run, the first time that this process logs to it."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._seen: set[str] = set()

    def add(self, uri: object, run_id: str, created: bool = False, parent: Any = None) -> None:
        if run_id not in self._seen:
            self._seen.add(run_id)
            note = {"id": run_id, "created": created, "parent": parent, "store": _store(str(uri))}
            file = os.open(self._path, os.O_WRONLY | os.O_APPEND)
            try:
                os.write(file, json.dumps(note).encode() + b"\n")
            finally:
                os.close(file)


_listening: list[Notes] = []


def _observe(client_class: Any, name: str) -> None:
    original = getattr(client_class, name)

    @functools.wraps(original)
    def observed(client: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(client, *args, **kwargs)
        with suppress(Exception):
            for notes in _listening:
                if name == "create_run":
                    parent = result.data.tags.get("mlflow.parentRunId")
                    notes.add(client.tracking_uri, result.info.run_id, True, parent)
                else:
                    notes.add(client.tracking_uri, args[0] if args else kwargs["run_id"])
        return result

    setattr(client_class, name, observed)


@functools.lru_cache(maxsize=None)
def _observe_logging() -> None:
    """Both `mlflow.log_metric` and `MlflowClient` go through this class."""
    client_class = sys.modules["mlflow.tracking._tracking_service.client"].TrackingServiceClient
    for name in ("create_run", *_LOGGING):
        _observe(client_class, name)


def _keep_artifacts_in_the_project() -> None:
    """A database stores their folder's full path, and a snapshot's working copy is soon gone."""
    if not (in_copy := _IN_A_WORKING_COPY.fullmatch(os.getcwd())):
        return
    registry_class = sys.modules["mlflow.tracking._tracking_service.registry"].TrackingStoreRegistry
    get_store, usual = registry_class.get_store, os.path.join(in_copy[1], "mlruns")

    def in_project(registry: Any, store_uri: Any = None, artifact_uri: Any = None) -> Any:
        return get_store(registry, store_uri, artifact_uri or usual)

    registry_class.get_store = in_project


def attach(folder: str) -> None:
    """Once a full run has imported MLflow."""
    _keep_artifacts_in_the_project()
    if os.path.exists(os.path.join(folder, NOTES)):
        _observe_logging()
        _listening.append(Notes(os.path.join(folder, NOTES)))


class Block:
    """The same for the length of a `track()` block, whose program has no hook."""

    def __init__(self, folder: str) -> None:
        self._notes = Notes(os.path.join(folder, NOTES))
        with suppress(Exception):
            _observe_logging()
            _listening.append(self._notes)
            self._add(sys.modules["mlflow"].active_run())

    def close(self) -> None:
        with suppress(Exception):
            if self._notes in _listening:
                _listening.remove(self._notes)
            else:  # MLflow was first imported inside the block
                self._add(sys.modules["mlflow"].last_active_run())

    def _add(self, run: Any) -> None:
        if run:
            self._notes.add(sys.modules["mlflow"].get_tracking_uri(), run.info.run_id)
