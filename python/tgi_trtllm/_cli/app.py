"""Joins the commands, and turns a user's mistake into one plain message."""

import os
import signal
import sys
from pathlib import Path
from typing import Any

import click

from tgi_trtllm import __version__
from tgi_trtllm._cli import logs
from tgi_trtllm._cli.batch import batch
from tgi_trtllm._cli.bench import bench
from tgi_trtllm._cli.build_engine import build_engine
from tgi_trtllm._cli.capture import capture
from tgi_trtllm._cli.chat import chat
from tgi_trtllm._cli.download import download
from tgi_trtllm._cli.inspect import inspect
from tgi_trtllm._cli.self_check import self_check
from tgi_trtllm._cli.serve import serve
from tgi_trtllm._errors import UserError
from tgi_trtllm._options import RUNTIME_FLAGS


class _Group(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt:  # click would exit with 1, which means a mistake.
            ctx.exit(128 + signal.SIGINT)


@click.group(
    cls=_Group,
    commands=[serve, chat, download, batch, build_engine, inspect, bench, capture, self_check],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
@click.version_option(__version__, "--version", "-V", message="tgi-trtllm %(version)s")
def app() -> None:
    """Serve large language models with TGI's and OpenAI's APIs.

    Flags without a command mean `serve`:

    \b
        tgi-trtllm --model-id HuggingFaceTB/SmolLM2-135M-Instruct
    """


def main() -> None:
    logs.to_terminal()
    try:
        app(_with_command(sys.argv[1:]), prog_name="tgi-trtllm")
    except UserError as error:
        logs.report(error)
        sys.exit(1)


def _with_command(arguments: list[str]) -> list[str]:
    """TGI has no commands, and its command lines must keep working."""
    if not arguments:
        has_model = any(map(os.environ.get, RUNTIME_FLAGS["model_id"].variables))
        return ["serve"] if has_model else ["--help"]
    first = arguments[0]
    if first in app.commands or first in ("-h", "--help", "-V", "--version"):
        return arguments
    is_model = "/" in first or Path(first).is_dir()
    return ["serve", *arguments] if first.startswith("-") or is_model else arguments
