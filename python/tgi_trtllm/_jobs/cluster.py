"""Starts or joins a Ray cluster, and says what one engine needs of it."""

import logging
import os
import secrets
import site
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from tgi_trtllm._errors import UserError
from tgi_trtllm._jobs.reaper import reaping
from tgi_trtllm._options import RuntimeOptions

logger = logging.getLogger(__name__)

_LOCAL_OBJECT_STORE_BYTES = 256 << 20


class Replication(NamedTuple):
    """With neither, the engine runs in this process."""

    replicas: int | None = None
    ray_address: str | None = None

    @property
    def on_ray(self) -> bool:
        return self.replicas is not None or self.ray_address is not None


def require_ray() -> None:
    if find_spec("ray") is None:
        raise UserError("This needs Ray, the `ray` extra: pip install 'ray[data]'")


def gpus_for(options: RuntimeOptions) -> int:
    """For one engine. Ray sets CUDA_VISIBLE_DEVICES to them before the actor's code runs."""
    import ray

    from tgi_trtllm._backends.select import possible_backends

    backend = options.backend_options
    devices = {device for one in possible_backends(options.backend) for device in one.devices}
    if "cuda" not in devices or backend.device == "cpu":
        return 0
    if backend.device not in (None, "cuda"):
        raise UserError(
            f"Ray chooses the GPUs, so the device cannot be {backend.device}: use cuda."
        )
    may_use_cpu = "cpu" in devices and backend.device is None
    if may_use_cpu and ray.is_initialized() and not ray.cluster_resources().get("GPU"):
        logger.warning(
            "The Ray cluster has no GPU, so the engines run on CPUs. "
            "To wait for an autoscaler's GPUs instead, set the device to cuda."
        )
        return 0
    return backend.num_shard or 1


@contextmanager
def cluster(
    options: RuntimeOptions, replicas: int, address: str | None
) -> Iterator[dict[str, Any]]:
    """Connects for the duration, and gives the Ray options of one replica."""
    require_ray()
    if address is None:
        # Read on import. The second makes Ray use the loopback address.
        os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
        # Ray would keep its token in the home folder, and not all of this cluster shares one.
        os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex())
    import ray

    with ExitStack() as stack:
        if address is None:
            home = Path(tempfile.mkdtemp(prefix="tgi-trtllm-ray-"))
            stack.enter_context(reaping(home))
            stack.callback(ray.shutdown)
            yield _start_local(options, replicas, home)
            return
        stack.callback(ray.shutdown)
        try:
            ray.init(address, ignore_reinit_error=True, logging_level=logging.WARNING)
        except (ConnectionError, ValueError, ImportError) as error:
            raise UserError(f"Cannot join the Ray cluster at {address}: {error}") from None
        yield {"num_cpus": 1, "num_gpus": gpus_for(options)}


def _start_local(options: RuntimeOptions, replicas: int, scratch_home: Path) -> dict[str, Any]:
    import ray

    # Even with reporting off, Ray asks the clouds' metadata services where it runs, unless its
    # home folder holds this file. The engines get the real one back, for their caches.
    home = str(Path.home())
    (scratch_home / "ray_bootstrap_config.yaml").write_text("{}")
    os.environ.setdefault("PYTHONUSERBASE", site.getuserbase())
    os.environ["HOME"] = str(scratch_home)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    cpus = max((cores or 1) // replicas, 1)
    try:
        # Declaring a CPU for every replica, however few there are, lets them all start.
        ray.init(
            "local",
            num_cpus=cpus * replicas,
            object_store_memory=_LOCAL_OBJECT_STORE_BYTES,
            include_dashboard=False,
            logging_level=logging.WARNING,
        )
    except Exception as error:  # Ray raises the bare class.
        raise UserError(f"The local Ray cluster did not start: {error}") from None
    finally:
        os.environ["HOME"] = home
    gpus, present = gpus_for(options), int(ray.cluster_resources().get("GPU", 0))
    if gpus * replicas > present:
        raise UserError(
            f"--replicas {replicas} needs {gpus * replicas} GPUs, and this machine shows "
            f"{present}. Ask for fewer, or name a cluster with --ray-address."
        )
    return {"num_cpus": cpus, "num_gpus": gpus, "runtime_env": {"env_vars": {"HOME": home}}}
