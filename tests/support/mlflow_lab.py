"""A real MLflow server on loopback, behind a gate that wants a token and notes each request."""

import os
import signal
import socket
import subprocess
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import requests
from support import loopback_guard
from support.user import ROOT, eventually

BIN = ROOT / ".venv-mlflow" / "bin"
TOKEN = "token-3f9a1c-secret"
# By default MLflow sends telemetry, and fetches a list of models.
QUIET = {"MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "true", "MLFLOW_MODEL_CATALOG_URI": ""}


class _Gate(BaseHTTPRequestHandler):
    def _pass_on(self):
        lab, body = self.server.lab, self.rfile.read(int(self.headers["Content-Length"] or 0))
        if self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self.send_error(401)
        if lab.rejects_figures and b"ecosched" in body:
            return self.send_error(503)
        if self.command != "GET" and "search" not in self.path:
            lab.writes.append(self.path)
        kind = {"Content-Type": self.headers["Content-Type"]}
        reply = requests.request(self.command, lab.direct + self.path, data=body, headers=kind)
        self.send_response(reply.status_code)
        self.send_header("Content-Length", len(reply.content))
        self.end_headers()
        self.wfile.write(reply.content)

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = _pass_on

    def log_message(self, *_):
        pass


class Lab:
    def __init__(self, direct, url):
        self.direct, self.url, self.writes, self.rejects_figures = direct, url, [], False

    def ask(self, path, **body):
        reply = requests.post(f"{self.direct}/api/2.0/mlflow/{path}", json=body)
        reply.raise_for_status()
        return reply.json()

    def is_up(self):
        with suppress(requests.ConnectionError):
            return requests.get(f"{self.direct}/health").ok

    def runs(self, experiment):
        """By name, each with its metrics and tags in one dict."""
        found = self.ask("runs/search", experiment_ids=[experiment]).get("runs", [])
        return {
            run["info"]["run_name"]: {
                each["key"]: each["value"]
                for kind in ("metrics", "tags")
                for each in run["data"].get(kind, [])
            }
            for run in found
        }


@contextmanager
def serving(folder):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    environment = {"PATH": f"{BIN}:/usr/bin:/bin", "HOME": str(folder), **QUIET}
    environment |= {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", **loopback_guard.environment()}
    server = subprocess.Popen(
        [BIN / "mlflow", "server", "--host=127.0.0.1", f"--port={port}", "--workers=1"],
        cwd=folder,
        env=environment,
        start_new_session=True,
    )
    try:
        with ThreadingHTTPServer(("127.0.0.1", 0), _Gate) as gate:
            lab = gate.lab = Lab(f"http://127.0.0.1:{port}", f"http://127.0.0.1:{gate.server_port}")
            eventually(lab.is_up, 300)
            threading.Thread(target=gate.serve_forever, args=(0.05,), daemon=True).start()
            yield lab
            gate.shutdown()
    finally:
        os.killpg(server.pid, signal.SIGKILL)
        server.wait()
