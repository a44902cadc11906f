"""click's commands and options, with headings in the help and options made from `Flag`s."""

import re
from collections.abc import Callable, Iterable, Sequence
from decimal import Decimal
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import click

from tgi_trtllm._options import Flag, flag_name
from tgi_trtllm._options.flag import SIZES

F = TypeVar("F", bound=Callable[..., Any])

PATH = click.Path(readable=False, path_type=Path)
"""Whoever opens the file reports what is wrong with it."""
COUNT = click.IntRange(min=1)
_METAVARS = {int: "N", float: "X", Path: "FILE"}


class Option(click.Option):
    """Keeps its help as Markdown too, for the tables in docs/options.md."""

    def __init__(
        self,
        names: Sequence[str],
        *,
        help: str = "",
        section: str = "Options",
        default_text: str | None = None,
        **settings: Any,
    ) -> None:
        self.section, self.markdown = section, help
        default = settings.get("default", False if settings.get("is_flag") else None)
        self.default_text = default_text or _describe(default)
        if self.default_text not in (None, "off"):
            help += f"  [default: {self.default_text}]"
        super().__init__(names, help=help.replace("`", ""), **settings)

    def resolve_envvar_value(self, ctx: click.Context) -> str | None:
        """`Option`'s own, in click 8.2.1, turns a switch on at any text, even "false"."""
        return click.Parameter.resolve_envvar_value(self, ctx)


class Command(click.Command):
    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections: dict[str, list[tuple[str, str]]] = {}
        for parameter in self.get_params(ctx):
            if isinstance(parameter, click.Option) and (record := parameter.get_help_record(ctx)):
                sections.setdefault(getattr(parameter, "section", "Options"), []).append(record)
        for heading, records in sections.items():
            with formatter.section(heading):
                formatter.write_dl(records, col_max=36)


command = partial(click.command, cls=Command)
option = partial(click.option, cls=Option)
api_key_option = option(
    "--api-key",
    metavar="KEY",
    envvar="API_KEY",
    default_text="`API_KEY`",
    help="The server's bearer token.",
)
"""For the commands that call a running server."""


def options(flags: Iterable[Flag]) -> Callable[[F], F]:
    """Gives a command one keyword for each flag. It is None if a flag with a value is not set."""

    def decorate(function: F) -> F:
        for flag in reversed(list(flags)):
            function = _option(flag)(function)
        return function

    return decorate


def _option(flag: Flag) -> Callable[[F], F]:
    name, help = flag_name(flag.name), flag.help
    settings: dict[str, Any]
    if flag.type is bool and not flag.parse:
        if flag.default:
            name += f"/--no-{name[2:]}"
        settings = {"is_flag": True, "default": flag.default}
    else:
        settings = {
            "type": flag.type if flag.type in (int, float) and not flag.parse else str,
            "multiple": flag.type is list,
            "metavar": flag.metavar or ("NAME" if flag.choices else _METAVARS.get(flag.type)),
        }
    if flag.type is int and flag.section == SIZES:
        settings["type"] = _size
    if parse := flag.parse:
        settings["callback"] = lambda _context, _option, text: None if text is None else parse(text)
    if flag.choices:
        help += f" One of {', '.join(f'`{choice}`' for choice in flag.choices)}."
    return option(
        flag.name,
        name,
        *flag.other_names,
        help=help,
        hidden=not help,
        section=flag.section,
        default_text=flag.default_text or _describe(flag.default),
        envvar=flag.variables or None,
        **settings,
    )


def _size(text: str) -> int:
    """A count, which may have vLLM's suffixes: `32k` is 32,000 and `32K` is 32,768."""
    if scaled := re.fullmatch(r"(\d+(?:\.\d+)?)([kmg])|(\d+)([KMG])", text.strip()):
        number, suffix = filter(None, scaled.groups())
        base = 1000 if suffix.islower() else 1024
        return int(Decimal(number) * base ** ("kmg".index(suffix.lower()) + 1))
    try:
        return int(text)
    except ValueError:
        raise click.BadParameter(f"{text!r} is not a size such as 8192, 8K or 25.6k.") from None


def _describe(default: Any) -> str | None:
    if isinstance(default, bool):
        return "on" if default else "off"
    if isinstance(default, int | float):
        return str(default).removesuffix(".0")
    return f"`{default}`" if default else None
