"""`tgi-trtllm capture`."""

from pathlib import Path
from typing import Any

import click
from click.exceptions import Exit

from tgi_trtllm._capture.result import RESULT
from tgi_trtllm._capture.spec import FORMATS, MOONCAKE
from tgi_trtllm._cli import replica_flags
from tgi_trtllm._cli.command import PATH, command, option, options
from tgi_trtllm._cli.model_flags import MODEL_FLAGS, runtime_options
from tgi_trtllm._cli.server_flags import SERVER_FLAGS
from tgi_trtllm._errors import UserError
from tgi_trtllm._jobs.cluster import Replication

_SOME_ROWS_SKIPPED = 3


@command()
@option(
    "--input",
    type=PATH,
    required=True,
    metavar="FILE",
    help="JSONL, CSV or Parquet with a prompt, messages or input_ids column.",
)
@option(
    "--output", required=True, metavar="PLACE", help=f"A folder, or {MOONCAKE}HOST:PORT/PREFIX."
)
@option("--format", metavar="NAME", help=f"One of {', '.join(FORMATS)}; the first by default.")
@option(
    "--layers",
    metavar="N,N,N",
    default_text="2, L/2 and L-3",
    help="Keep the states that enter these.",
)
@option("--final-layer/--no-final-layer", default=True, help="Also keep the last layer's output.")
@options([*MODEL_FLAGS.values(), SERVER_FLAGS["watchdog_timeout"]])
@replica_flags.replicas
@replica_flags.ray_address
def capture(
    input: Path,
    output: str,
    format: str | None,
    layers: str | None,
    final_layer: bool,
    replicas: int | None,
    ray_address: str | None,
    **values: Any,
) -> None:
    """Save a model's hidden states, to train a draft model from.

    A rerun resumes. The exit status is 3 if some rows could not be captured.
    """
    asked, replication = runtime_options(values), Replication(replicas, ray_address)
    numbers = _numbers(layers)

    from tgi_trtllm._capture.job import run_capture

    result = run_capture(
        asked,
        input,
        output,
        format=format,
        layers=numbers,
        final_layer=final_layer,
        replication=replication,
    )
    samples = result.samples
    click.echo(
        f"{len(samples)} rows of {sum(sample.tokens for sample in samples)} tokens are in "
        f"{result.output} ({sum(sample.resumed for sample in samples)} from an earlier run), and "
        f"{len(result.skipped)} were skipped. {RESULT} lists them."
    )
    if result.skipped:
        raise Exit(_SOME_ROWS_SKIPPED)


def _numbers(layers: str | None) -> list[int] | None:
    try:
        return None if layers is None else [int(layer) for layer in layers.split(",")]
    except ValueError:
        raise UserError(f"--layers takes numbers such as 2,16,29, not {layers!r}.") from None
