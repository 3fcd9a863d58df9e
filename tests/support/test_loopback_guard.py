"""The guard admits only 127.0.0.1 and ::1, so our own socket on 127.0.0.2 stands for the world."""

import socket
import subprocess
import sys
from contextlib import suppress

import pytest
from support import loopback_guard
from support.user import skip_outside_ci

PROBE = """
import socket, sys
host, port = sys.argv[1], int(sys.argv[2])
for attempt in (
    lambda: socket.socket().connect((host, port)),
    lambda: socket.socket(type=socket.SOCK_DGRAM).sendto(b"", (host, port)),
    lambda: socket.getaddrinfo(host, port),
):
    try:
        attempt()
        print("reached")
    except OSError:
        print("refused")
"""


def listening(host):
    """On TCP and UDP, at one port."""
    stream, datagrams = socket.socket(), socket.socket(type=socket.SOCK_DGRAM)
    try:
        stream.bind((host, 0))
    except OSError:
        skip_outside_ci(f"this system has no {host}")
    datagrams.bind(stream.getsockname())
    stream.listen()
    stream.setblocking(False)
    return stream, datagrams


@pytest.mark.parametrize(("host", "expected"), [("127.0.0.1", "reached"), ("127.0.0.2", "refused")])
def test_the_guard_holds_here_in_children_and_in_queued_jobs(
    user, capsys, monkeypatch, host, expected
):
    if not loopback_guard.environment():
        skip_outside_ci("guarding subprocesses needs Linux and a C compiler")
    stream, datagrams = listening(host)
    with stream, datagrams:
        address = [host, str(stream.getsockname()[1])]
        monkeypatch.setattr(sys, "argv", ["probe", *address])
        exec(PROBE, {})
        child = subprocess.check_output([sys.executable, "-I", "-c", PROBE, *address], text=True)
        user.write("probe.py", PROBE)
        job = user("submit", "--json", "--wait", "--now", "--duration=1s", "probe.py", *address)
        for printed in (capsys.readouterr().out, child, job.stderr):
            assert printed.split()[-3:] == [expected] * 3
        arrived = False
        with suppress(BlockingIOError):
            stream.accept()[0].close()
            arrived = True
        assert arrived == (expected == "reached")
