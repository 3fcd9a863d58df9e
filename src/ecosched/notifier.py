"""The process that delivers waiting notifications, in order and at most once each."""

import json
import logging
import os
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any

from ecosched import atomic, config, locks, units

COMMAND_LIMIT_S = 30
_WEBHOOK_LIMIT_S = 10
_log = logging.getLogger("ecosched.notifier")


def _run_command(command: str, message: dict[str, Any]) -> str | None:
    """The job's text reaches the shell only in variables and on stdin, never in the command."""
    job = message["job"]
    told = {
        "ECOSCHED_EVENT": message["event"],
        "ECOSCHED_MESSAGE": message["text"],
        "ECOSCHED_JOB_ID": str(job["id"]),
        "ECOSCHED_JOB_NAME": units.spelled_out(job["name"]),
        "ECOSCHED_OUTCOME": job["outcome"] or "",
    }
    inherited = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    child = subprocess.Popen(
        command, shell=True, stdin=subprocess.PIPE, env=inherited | told, start_new_session=True
    )
    try:
        child.communicate(json.dumps(message).encode() + b"\n", COMMAND_LIMIT_S)
    except subprocess.TimeoutExpired:
        os.killpg(child.pid, signal.SIGKILL)
        child.wait()
        return f"it was stopped after {COMMAND_LIMIT_S} s"
    return f"it exited with status {child.returncode}" if child.returncode else None


def _too_slow(*_: object) -> None:
    raise TimeoutError


def _post(url: str, message: dict[str, Any]) -> str | None:
    import html

    import requests

    # Chat services show `text`, and would read <!channel> in it as markup.
    body = message | {"text": html.escape(message["text"], quote=False)}
    signal.signal(signal.SIGALRM, _too_slow)  # a reply that drips never meets requests' timeout
    signal.alarm(_WEBHOOK_LIMIT_S)
    try:
        with requests.post(
            url, json=body, timeout=_WEBHOOK_LIMIT_S, allow_redirects=False, stream=True
        ) as reply:
            return None if reply.status_code < 300 else f"it answered {reply.status_code}"
    finally:
        signal.alarm(0)


def _deliver(letter: dict[str, Any], settings: config.Config) -> None:
    message = letter["message"]
    webhook = None if letter["offline"] else settings.notify_webhook
    ways = {"command": (_run_command, settings.notify_command), "webhook": (_post, webhook)}
    for name, (send, address) in ways.items():
        try:
            trouble = send(address, message) if address else None
        except Exception as error:
            trouble = type(error).__name__  # its text would hold the address, which is a secret
        if trouble:
            _log.error("notify_%s failed for '%s': %s", name, message["text"], trouble)


def main(outbox: str, config_file: str, lock: str) -> None:
    logging.basicConfig(format="%(asctime)s %(message)s")
    folder = Path(outbox)
    held: int | None = int(lock)
    while held is not None:
        while path := min(folder.glob("[0-9]*.json"), default=None):
            letter = atomic.read_json(path)
            path.unlink()
            if letter:
                _deliver(letter, config.load(Path(config_file)))
        os.close(held)
        # One that was left just now saw our lock and started nobody, so look once more.
        held = locks.try_lock(folder / "lock") if any(folder.glob("[0-9]*.json")) else None


if __name__ == "__main__":
    main(*sys.argv[1:])
