"""`tgi-trtllm capture`."""

from pathlib import Path
from typing import Annotated

import typer

from tgi_trtllm._capture.result import RESULT
from tgi_trtllm._capture.spec import FORMATS, MOONCAKE
from tgi_trtllm._cli.groups import flag_groups
from tgi_trtllm._cli.model_flags import ModelFlags
from tgi_trtllm._cli.replica_flags import ReplicaFlags
from tgi_trtllm._errors import UserError

_SOME_ROWS_SKIPPED = 3


@flag_groups
def capture(
    input: Annotated[
        Path,
        typer.Option(metavar="FILE", help="JSON Lines, each with prompt, messages or input_ids."),
    ],
    output: Annotated[
        str, typer.Option(metavar="PLACE", help=f"A folder, or {MOONCAKE}HOST:PORT/PREFIX.")
    ],
    options: ModelFlags,
    replication: ReplicaFlags,
    format: Annotated[
        str | None,
        typer.Option(metavar="NAME", help=f"One of {', '.join(FORMATS)}; the first by default."),
    ] = None,
    layers: Annotated[
        str | None,
        typer.Option(
            metavar="N,N,N", help="Keep the states that enter these; by default 2, L/2 and L-3."
        ),
    ] = None,
    final_layer: Annotated[bool, typer.Option(help="Also keep the last layer's output.")] = True,
) -> None:
    """Save a model's hidden states, to train a draft model from.

    A rerun resumes. The exit status is 3 if some rows could not be captured.
    """
    numbers = _numbers(layers)
    from tgi_trtllm._capture.job import run_capture

    result = run_capture(
        options,
        input,
        output,
        format=format,
        layers=numbers,
        final_layer=final_layer,
        replication=replication,
    )
    samples = result.samples
    typer.echo(
        f"{len(samples)} rows of {sum(sample.tokens for sample in samples)} tokens are in "
        f"{result.output} ({sum(sample.resumed for sample in samples)} from an earlier run), and "
        f"{len(result.skipped)} were skipped. {RESULT} lists them."
    )
    if result.skipped:
        raise typer.Exit(_SOME_ROWS_SKIPPED)


def _numbers(layers: str | None) -> list[int] | None:
    try:
        return None if layers is None else [int(layer) for layer in layers.split(",")]
    except ValueError:
        raise UserError(f"--layers takes numbers such as 2,16,29, not {layers!r}.") from None
