"""The flags of every command that can run on Ray."""

from typing import Annotated

from tgi_trtllm._cli.groups import Flag, FlagGroup
from tgi_trtllm._jobs.cluster import Replication

_FLAGS = (
    Flag("replicas", int, "Run so many engines on Ray, each on its own GPUs.", range=(1, 100_000)),
    # Ray's own nodes set RAY_ADDRESS, and that alone should not move a job off this process.
    Flag(
        "ray_address",
        str,
        "The cluster to join, or auto. Without it, one is started on this machine.",
        metavar="ADDRESS",
        reads_variable=False,
    ),
)
ReplicaFlags = Annotated[Replication, FlagGroup({"Ray": _FLAGS}, Replication)]
