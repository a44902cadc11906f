"""The flags of every command that can run on Ray."""

import click

from tgi_trtllm._cli.command import option

replicas = option(
    "--replicas",
    type=click.IntRange(1, 100_000),
    metavar="N",
    envvar="REPLICAS",
    section="Ray",
    help="Run so many engines on Ray, each on its own GPUs.",
)
# It has no variable: Ray's own nodes set RAY_ADDRESS, which alone should not move a job to Ray.
ray_address = option(
    "--ray-address",
    metavar="ADDRESS",
    section="Ray",
    help="The cluster to join, or `auto`. Without it, one is started on this machine.",
)
