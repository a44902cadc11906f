"""A process that ends what a job's own Ray cluster leaves behind, even if the job is killed.

The kernel ends Ray's main processes with the job. But the raylet's agents then try to report its
death to a control service that died with it, and hang.
"""

import os
import select
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_LOOK_SECONDS = 1


@contextmanager
def reaping(scratch: Path) -> Iterator[None]:
    """Leaving the block or dying closes the reaper's input. It then deletes `scratch` too."""
    command = [sys.executable, __file__, str(os.getpid()), str(scratch)]
    # A session of its own keeps Ctrl-C from it.
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True):
        yield


def _reap(job_id: int, scratch: str) -> None:
    import psutil

    started = set()
    # Once the job is dead, its descendants can no longer be told from other processes.
    while not select.select([sys.stdin], [], [], _LOOK_SECONDS)[0]:
        with suppress(psutil.Error):
            for child in psutil.Process(job_id).children():
                if child.name() == "raylet":
                    started.update(child.children(recursive=True))
    for process in started:
        with suppress(psutil.Error):  # psutil refuses an id that another process has taken since.
            process.kill()
    shutil.rmtree(scratch, ignore_errors=True)


if __name__ == "__main__":
    _reap(int(sys.argv[1]), sys.argv[2])
