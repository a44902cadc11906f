"""What comes before the router: building the engine, and for several ranks the supervisor.

    supervisor ── mpirun ─┬─ rank 0: the same command again, which serves
                          └─ ranks 1 to N: `follower`

`mpirun` kills its ranks a second after it gets SIGTERM, which leaves no time to drain. So it runs
in a session of its own, and the supervisor passes signals to the leader alone.
"""

import contextlib
import logging
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from tgi_trtllm._backends.executor import ranks
from tgi_trtllm._backends.executor.adapter import find_adapter
from tgi_trtllm._errors import UserError
from tgi_trtllm._model.model import Model
from tgi_trtllm._options import BackendOptions
from tgi_trtllm._trt_engines.build_cache import cached_engine
from tgi_trtllm._trt_engines.checks import check_engine
from tgi_trtllm._trt_engines.engine import TrtEngine

logger = logging.getLogger(__name__)

# As variables, so that an operator can override them and another Open MPI can ignore them.
_MPI_DEFAULTS = {
    # One machine, so no ssh is needed.
    "OMPI_MCA_plm": "isolated",
    # The leader skips MPI_Finalize when it is stopped while loading, and that is no failure.
    "OMPI_MCA_orte_allowed_exit_without_sync": "1",
}


def prepare(model: Model, options: BackendOptions) -> Model:
    """Builds a checkpoint's engine, once. An engine is returned as it is."""
    if model.kind == "checkpoint":
        find_adapter()  # Now, and not after a long build.
    return cached_engine(model, options)


def count_ranks(model: Model) -> int:
    return TrtEngine.read(model.folder).world_size


def run_ranks(model: Model, options: BackendOptions) -> int | None:
    world_size = count_ranks(model)
    if ranks.is_leader():
        ranks.report_to_supervisor(world_size)
        return None
    if int(os.environ.get("OMPI_COMM_WORLD_SIZE", "1")) > 1:
        raise UserError("Start this command once, without mpirun: it starts the ranks itself.")
    if world_size == 1:
        return None
    check_engine(model, options)
    find_adapter()
    logger.info("Starting %d ranks", world_size)
    with tempfile.TemporaryDirectory(prefix="tgi-trtllm-ranks-") as folder:
        return _supervise(_mpirun_command(world_size), Path(folder), world_size)


def _mpirun_command(world_size: int) -> list[str]:
    mpirun = shutil.which("mpirun")
    if mpirun is None:
        raise UserError(
            f"This engine runs as {world_size} MPI ranks, and mpirun is not on PATH. Use this "
            "project's image, or install the Open MPI that TensorRT-LLM was built with."
        )
    return [
        mpirun,
        # Containers run as root, and may have fewer cores than GPUs.
        *("--allow-run-as-root", "--oversubscribe"),
        # Otherwise each rank is pinned to one core, and the whole router with the leader.
        *("--bind-to", "none"),
        *("-n", "1", sys.executable, *sys.orig_argv[1:]),
        *(":", "-n", str(world_size - 1), sys.executable, "-m", f"{__package__}.follower"),
    ]


def _supervise(command: list[str], folder: Path, world_size: int) -> int:
    leader = ranks.Leader(folder, world_size)
    environment = {**_MPI_DEFAULTS, **os.environ, ranks.FOLDER_VARIABLE: str(folder)}
    mpirun: subprocess.Popen[bytes] | None = None
    stopped_early = False

    def pass_on(number: int, _frame: object) -> None:
        nonlocal stopped_early
        if pid := leader.pid():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)
            return
        stopped_early = True
        if mpirun is not None:
            mpirun.terminate()

    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, pass_on)
    mpirun = subprocess.Popen(
        command, env=environment, stdin=subprocess.DEVNULL, start_new_session=True
    )
    if stopped_early:
        mpirun.terminate()
    status = mpirun.wait()
    if stopped_early:
        return 0
    return status if status >= 0 else 128 - status
