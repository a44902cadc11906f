"""`tgi-trtllm chat`."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING

import click

from tgi_trtllm._cli import logs
from tgi_trtllm._cli.command import COUNT, api_key_option, command, option
from tgi_trtllm._errors import UserError

if TYPE_CHECKING:
    from tgi_trtllm._cli.conversation import Conversation

_GREETING = "/clear forgets the conversation, Ctrl-C stops an answer, and Ctrl-D leaves."


@command()
@click.argument("server", required=False, metavar="[URL]")
@option("--url", default="http://127.0.0.1:3000", metavar="URL", help="Another way to give URL.")
@option("--quick", "-q", metavar="TEXT", help="Send this one message, and exit.")
@option("--system-prompt", metavar="TEXT", help="The system message.")
@option("--max-tokens", type=COUNT, metavar="N", help="The longest answer.")
@option("--temperature", type=float, metavar="X", default_text="the server's", help="0 is greedy.")
@option(
    "--model",
    "--model-name",
    metavar="NAME",
    default_text="the first in `/v1/models`",
    help="The name to send.",
)
@api_key_option
def chat(
    server: str | None,
    url: str,
    quick: str | None,
    system_prompt: str | None,
    max_tokens: int | None,
    temperature: float | None,
    model: str | None,
    api_key: str | None,
) -> None:
    """Talk to a running server.

    URL is that of any OpenAI-compatible server. Each line of input is a message. Answers go to
    standard output as they are written, and reasoning to standard error.
    """
    from tgi_trtllm._bench.target import Target
    from tgi_trtllm._cli.conversation import SILENCE_SECONDS, Conversation

    target = Target(server or url, model, api_key, SILENCE_SECONDS)
    fields = {"max_tokens": max_tokens, "temperature": temperature}
    conversation = Conversation(target, system_prompt, fields)
    if quick is not None:
        _answer(conversation, quick)
    elif sys.stdin.isatty():
        _converse(conversation, target.model)
    else:
        for line in filter(None, map(str.strip, iter(sys.stdin.readline, ""))):
            _take(conversation, line)


def _converse(conversation: "Conversation", model: str) -> None:
    """At a terminal, neither Ctrl-C nor a refusal ends the conversation."""
    click.echo(f"Talking to {model}. {_GREETING}", err=True)
    for line in _typed_lines():
        try:
            _take(conversation, line)
        except UserError as error:
            logs.report(error)
        except KeyboardInterrupt:
            click.echo()


def _typed_lines() -> Iterator[str]:
    with suppress(ImportError):
        import readline  # noqa: F401 (It gives `input` line editing and a history.)
    with suppress(EOFError):
        while True:
            if line := input("> ").strip():
                yield line
    click.echo()


def _take(conversation: "Conversation", line: str) -> None:
    if line == "/clear":
        conversation.clear()
    else:
        _answer(conversation, line)


def _answer(conversation: "Conversation", message: str) -> None:
    is_reasoning = is_cut = False
    for piece in conversation.say(message):
        if piece.reasoning:
            click.secho(piece.reasoning, nl=False, err=True, dim=True)
        if piece.content and is_reasoning:
            click.echo(err=True)
        click.echo(piece.content, nl=False)
        is_reasoning = (is_reasoning or bool(piece.reasoning)) and not piece.content
        is_cut = is_cut or piece.finish_reason == "length"
    click.echo()
    if is_cut:
        click.secho("The answer reached its token limit.", err=True, dim=True)
