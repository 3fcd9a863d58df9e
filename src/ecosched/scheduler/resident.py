"""The daemon as a service runs it: it takes over from any other, and stays while idle."""

import os
import sys
import time
from pathlib import Path

from ecosched import atomic, locks
from ecosched.home import Home
from ecosched.scheduler import daemon, daemon_control

_OTHER_HOST_POLL_S = 60.0


def main(state: str, config: str) -> None:
    home = Home(Path(state), Path(config))
    atomic.make_private_dir(home.state)
    while (lock := daemon_control.take_lock(home)) is None:
        if daemon_control.find(home):
            daemon_control.stop(home)
        else:  # login nodes share a home, and each starts this service
            time.sleep(_OTHER_HOST_POLL_S)
    daemon_control.announce(home, os.getpid())
    with open(home.daemon_log, "ab", opener=atomic.private_opener) as log:
        os.dup2(log.fileno(), 2)
    with locks.holding(home.service_lock):
        daemon.run(home, lock, resident=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
