"""`tgi-trtllm batch`."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from tgi_trtllm._cli.groups import flag_groups
from tgi_trtllm._cli.model_flags import ModelFlags
from tgi_trtllm._cli.replica_flags import ReplicaFlags
from tgi_trtllm._errors import UserError

_INTERRUPTED = 130


@flag_groups
def batch(
    source: Annotated[
        Path,
        typer.Option(
            "--input",
            "-i",
            metavar="FILE",
            help="OpenAI Batch JSONL; or JSONL, CSV or Parquet with a prompt or messages column.",
        ),
    ],
    target: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE", help=".jsonl, .csv, .tsv or .parquet.")
    ],
    options: ModelFlags,
    replication: ReplicaFlags,
    max_tokens: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="For rows that set none. Default: the context."),
    ] = None,
    temperature: Annotated[
        float | None, typer.Option(min=0, metavar="X", help="For rows that set none. 0 is greedy.")
    ] = None,
    sampling_params: Annotated[
        str, typer.Option(metavar="JSON", help='Further defaults, such as {"top_p": 0.9}.')
    ] = "{}",
    chat: Annotated[
        bool, typer.Option("--chat", help="Send each prompt as a user's message.")
    ] = False,
    prompt_column: Annotated[
        str | None, typer.Option(metavar="NAME", help="The column that holds the prompts.")
    ] = None,
    encoding: Annotated[
        str | None, typer.Option(metavar="NAME", help="The input's, if not UTF-8 or UTF-16.")
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Start afresh, and replace the output.")
    ] = False,
) -> None:
    """Answer every row of a file.

    The output has the input's rows, in their order. After a kill, the same command resumes.
    """
    from tgi_trtllm._batch.job import Batch, run

    defaults = _defaults(sampling_params, max_tokens=max_tokens, temperature=temperature)
    files = source.expanduser(), target.expanduser()
    job = Batch(*files, defaults, chat, encoding, overwrite, prompt_column)
    try:
        counts = run(job, options, replication)
    except KeyboardInterrupt:
        typer.echo("Stopped. Run the command again, without --overwrite, to resume.", err=True)
        raise typer.Exit(_INTERRUPTED) from None
    typer.echo(f"{counts.done:,} done, {counts.failed:,} failed: {target}")
    if not counts.done:
        raise typer.Exit(1)


def _defaults(text: str, **flags: object) -> dict[str, Any]:
    try:
        given = json.loads(text)
    except ValueError:
        given = None
    if not isinstance(given, dict):
        raise UserError(f"""--sampling-params takes JSON, as in '{{"top_p": 0.9}}', not {text}""")
    return given | {name: value for name, value in flags.items() if value is not None}
