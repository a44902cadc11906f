"""Flags that are declared once, in a table, and reach a command as one value."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, get_args, get_origin

import typer
from typer.core import TyperCommand

from tgi_trtllm._options import flag_name

_METAVARS = {int: "N", float: "X", str: "TEXT"}


@dataclass(frozen=True)
class Flag:
    """As in TGI, each flag is also the environment variable of the same name."""

    name: str
    type: Any
    help: str
    """Empty hides the flag."""
    default: Any = None
    metavar: str | None = None
    aliases: Sequence[str] = ()
    other_variables: Sequence[str] = ()
    reads_variable: bool = True
    range: tuple[int, int] | tuple[None, None] = (None, None)

    @property
    def variables(self) -> list[str]:
        return [self.name.upper(), *self.other_variables] if self.reads_variable else []

    def parameter(self, section: str) -> inspect.Parameter:
        flag = flag_name(self.name)
        option = typer.Option(
            f"{flag}/--no-{flag[2:]}" if self.default is True else flag,
            *self.aliases,
            help=self.help,
            hidden=not self.help,
            metavar=self.metavar or _METAVARS.get(self.type),
            envvar=self.variables or None,
            show_envvar=False,
            show_default=self.default not in (None, False),
            min=self.range[0],
            max=self.range[1],
            rich_help_panel=section,
        )
        return inspect.Parameter(
            self.name,
            inspect.Parameter.KEYWORD_ONLY,
            default=self.default,
            annotation=Annotated[self.type | None, option],
        )


@dataclass(frozen=True, eq=False)
class FlagGroup:
    """Marks a parameter, as in `Annotated[Result, FlagGroup(...)]`."""

    sections: Mapping[str, Sequence[Flag]]
    build: Callable[..., Any]
    """Takes every flag as a keyword, and returns the parameter's value."""

    @property
    def flags(self) -> list[Flag]:
        return [flag for flags in self.sections.values() for flag in flags]


def flag_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Shows typer the flags of each group in place of the parameter that the group fills."""
    groups: dict[str, FlagGroup] = {}
    parameters = []
    for name, parameter in inspect.signature(command).parameters.items():
        marks = get_args(parameter.annotation)
        if get_origin(parameter.annotation) is Annotated and isinstance(marks[1], FlagGroup):
            groups[name] = marks[1]
            for section, flags in marks[1].sections.items():
                parameters += [flag.parameter(section) for flag in flags]
        else:
            parameters.append(parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY))

    @functools.wraps(command)
    def with_flags(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = group.build(**{flag.name: values.pop(flag.name) for flag in group.flags})
        command(**values)

    with_flags.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    with_flags.__annotations__ = {p.name: p.annotation for p in parameters}
    return with_flags


class SectionedCommand(TyperCommand):
    """Plain help with the flags under headings, which typer itself offers only through rich."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = {}
        for parameter in self.get_params(ctx):
            if record := parameter.get_help_record(ctx):
                heading = getattr(parameter, "rich_help_panel", None) or "Options"
                sections.setdefault(heading, []).append(record)
        for heading, records in sections.items():
            with formatter.section(heading):
                formatter.write_dl(records, col_max=36)
