"""Joins the commands, and turns a user's mistake into one plain message."""

import os
import sys
from collections.abc import Container
from pathlib import Path
from typing import Annotated

import typer

from tgi_trtllm import __version__
from tgi_trtllm._cli import logs
from tgi_trtllm._cli.batch import batch
from tgi_trtllm._cli.bench import bench
from tgi_trtllm._cli.build_engine import build_engine
from tgi_trtllm._cli.capture import capture
from tgi_trtllm._cli.groups import SectionedCommand
from tgi_trtllm._cli.inspect import inspect
from tgi_trtllm._cli.model_flags import MODEL_ID
from tgi_trtllm._cli.serve import serve
from tgi_trtllm._errors import UserError

# Plain help, because importing rich would double the time that --help takes.
app = typer.Typer(
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
app.command(cls=SectionedCommand)(serve)
app.command(cls=SectionedCommand)(batch)
app.command(cls=SectionedCommand)(build_engine)
app.command()(inspect)
app.command(cls=SectionedCommand)(bench)
app.command(cls=SectionedCommand)(capture)


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(f"tgi-trtllm {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool,
        typer.Option(
            "--version", "-V", callback=_print_version, is_eager=True, help="Show the version."
        ),
    ] = False,
) -> None:
    """Serve large language models with TGI's and OpenAI's APIs.

    Flags without a command mean `serve`:

    \b
        tgi-trtllm --model-id HuggingFaceTB/SmolLM2-135M-Instruct
    """


def main() -> None:
    logs.to_terminal()
    group = typer.main.get_group(app)
    try:
        group(_with_command(sys.argv[1:], group.commands), prog_name="tgi-trtllm")
    except UserError as error:
        logs.report(error)
        sys.exit(1)


def _with_command(arguments: list[str], commands: Container[str]) -> list[str]:
    """TGI has no commands, and its command lines must keep working."""
    if not arguments:
        return ["serve"] if any(map(os.environ.get, MODEL_ID.variables)) else ["--help"]
    first = arguments[0]
    if first in commands or first in ("-h", "--help", "-V", "--version"):
        return arguments
    is_model = "/" in first or Path(first).is_dir()
    return ["serve", *arguments] if first.startswith("-") or is_model else arguments
