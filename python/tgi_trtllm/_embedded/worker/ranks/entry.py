"""Where a follower's process begins. It ties its life to the leader's before any slow import."""

import ctypes
import logging
import os
import signal
import sys
from multiprocessing.connection import Connection

_PR_SET_PDEATHSIG = 1


def main(rank: int, descriptor: int, leader: int) -> None:
    # A terminal or a supervisor signals every process, and the leader needs its ranks to drain.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    # Unlike a closed connection, this also ends a rank that is stopped or inside a collective.
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    # A compiler that Triton starts must not keep the connection open after this process's death.
    os.set_inheritable(descriptor, False)
    logging.disable(logging.WARNING)  # The leader says the same.
    if os.getppid() == leader:
        from tgi_trtllm._embedded.worker.ranks.follower import Follower

        Follower(rank, Connection(descriptor)).run()
    os._exit(0)
