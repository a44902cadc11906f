"""`tgi-trtllm batch`."""

import json
from pathlib import Path
from typing import Any

import click
from click.exceptions import Exit

from tgi_trtllm._cli import replica_flags
from tgi_trtllm._cli.command import COUNT, PATH, command, option, options
from tgi_trtllm._cli.model_flags import MODEL_FLAGS, runtime_options
from tgi_trtllm._cli.server_flags import SERVER_FLAGS
from tgi_trtllm._errors import UserError
from tgi_trtllm._jobs.cluster import Replication

_INTERRUPTED = 130


@command()
@option(
    "--input",
    "-i",
    "source",
    type=PATH,
    required=True,
    metavar="FILE",
    help="OpenAI Batch JSONL; or JSONL, CSV or Parquet with a prompt or messages column.",
)
@option(
    "--output",
    "-o",
    "target",
    type=PATH,
    required=True,
    metavar="FILE",
    help=".jsonl, .csv, .tsv or .parquet.",
)
@option(
    "--max-tokens",
    type=COUNT,
    metavar="N",
    default_text="the context",
    help="For rows that set none.",
)
@option(
    "--temperature",
    type=click.FloatRange(min=0),
    metavar="X",
    help="For rows that set none. 0 is greedy.",
)
@option(
    "--sampling-params",
    default="{}",
    metavar="JSON",
    help='Further defaults, such as `{"top_p": 0.9}`.',
)
@option("--chat", is_flag=True, help="Send each prompt as a user's message.")
@option("--prompt-column", metavar="NAME", help="The column that holds the prompts.")
@option("--encoding", metavar="NAME", help="The input's, if not UTF-8 or UTF-16.")
@option("--overwrite", is_flag=True, help="Start afresh, and replace the output.")
@options([*MODEL_FLAGS.values(), SERVER_FLAGS["watchdog_timeout"]])
@replica_flags.replicas
@replica_flags.ray_address
def batch(
    source: Path,
    target: Path,
    max_tokens: int | None,
    temperature: float | None,
    sampling_params: str,
    chat: bool,
    prompt_column: str | None,
    encoding: str | None,
    overwrite: bool,
    replicas: int | None,
    ray_address: str | None,
    **values: Any,
) -> None:
    """Answer every row of a file.

    The output has the input's rows, in their order. After a kill, the same command resumes.
    """
    asked, replication = runtime_options(values), Replication(replicas, ray_address)

    from tgi_trtllm._batch.job import BatchJob, run

    defaults = _defaults(sampling_params, max_tokens=max_tokens, temperature=temperature)
    files = source.expanduser(), target.expanduser()
    job = BatchJob(*files, defaults, chat, encoding, overwrite, prompt_column)
    try:
        counts = run(job, asked, replication)
    except KeyboardInterrupt:
        click.echo("Stopped. Run the command again, without --overwrite, to resume.", err=True)
        raise Exit(_INTERRUPTED) from None
    click.echo(f"{counts.done:,} done, {counts.failed:,} failed: {target}")
    if not counts.done:
        raise Exit(1)


def _defaults(text: str, **flags: object) -> dict[str, Any]:
    try:
        given = json.loads(text)
    except ValueError:
        given = None
    if not isinstance(given, dict):
        raise UserError(f"""--sampling-params takes JSON, as in '{{"top_p": 0.9}}', not {text}""")
    return given | {name: value for name, value in flags.items() if value is not None}
