"""How a flag is declared: as the annotation of a dataclass field.

    max_batch_size: Annotated[int | None, Flag("Sequences in one step.", SIZES)] = None

That gives `--max-batch-size`, `MAX_BATCH_SIZE`, `LLM(max_batch_size=...)`, the check of the value,
and the row in docs/options.md.
"""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import MISSING, dataclass, field, fields, replace
from numbers import Integral, Real
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from tgi_trtllm._errors import UserError

MODEL, BACKEND, SIZES, ADAPTERS, IMAGES = "Model", "Backend", "Sizes", "LoRA adapters", "Images"
"""The sections that every command with a model has."""

LARGEST_COUNT = 2**31 - 1
_BOOLEANS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(
    ("false", "no", "off", "0", ""), False
)


@dataclass(frozen=True)
class Flag:
    help: str
    """For `--help` and the docs, so backticks mark code. Empty hides the flag."""
    section: str = "Options"
    metavar: str | None = None
    default_text: str | None = None
    """Describes a default that is not a constant, such as "the model's"."""

    aliases: Sequence[str] = ()
    other_variables: Sequence[str] = ()
    """Read, in this order, if the variable of the flag's own name is unset or empty."""
    reads_variable: bool = True
    vllm_keyword: str | None = None
    """Also a name of the flag, unless that is a switch. `LLM` refuses it, and suggests its own."""

    minimum: int | None = None
    """Without one, a number must be positive."""
    maximum: int = LARGEST_COUNT
    synonyms: Mapping[str, str | None] = field(default_factory=dict)
    """Other spellings of values. None stands for the default."""
    parse: Callable[[str], Any] | None = None
    """Converts the text of the flag or variable, if that is not a plain `type`."""

    # `flags_of` takes these from the field.
    name: str = ""
    type: Any = str
    """`bool`, `int`, `float`, `str`, `Path`, or `list` for a flag that can be repeated."""
    choices: Sequence[str] = ()
    default: Any = None

    @property
    def other_names(self) -> list[str]:
        is_alias = self.vllm_keyword and self.type is not bool
        return [*self.aliases, *([flag_name(str(self.vllm_keyword))] if is_alias else [])]

    @property
    def variables(self) -> list[str]:
        """As in TGI, a flag is also the environment variable of the same name."""
        return [self.name.upper(), *self.other_variables] if self.reads_variable else []

    def check(self, value: Any) -> Any:
        """Returns the value as the field holds it, or None for the default."""
        if isinstance(value, str):
            value = self.synonyms.get(value, value)
        if value is None or self.type is list:
            return value
        if self.type is bool:
            return self._boolean(value)
        if self.type in (int, float):
            return self._number(value)
        if self.metavar == "JSON" and isinstance(value, dict):
            return json.dumps(value)
        if not isinstance(value, str | os.PathLike):
            raise self._error("a path" if self.type is Path else "a string", value)
        if self.choices and value not in self.choices:
            raise self._error(f"one of {', '.join(self.choices)}", value)
        return Path(value).expanduser() if self.type is Path else os.fspath(value)

    def _boolean(self, value: Any) -> bool:
        """Python's own truth would make `trust_remote_code="false"` true."""
        parsed = _BOOLEANS.get(value.lower()) if isinstance(value, str) else value
        if parsed not in (True, False):
            raise self._error("true or false", value)
        return bool(parsed)

    def _number(self, value: Any) -> Any:
        lowest = self.minimum or 0
        if isinstance(value, Integral if self.type is int else Real):
            number = self.type(value)
            if lowest <= number <= self.maximum and (number or self.minimum == 0):
                return number
        if self.type is int:
            lowest = 1 if self.minimum is None else lowest
            raise self._error(f"a whole number from {lowest} to {self.maximum:,}", value)
        least = "more than 0" if self.minimum is None else f"{lowest} or more"
        raise self._error(f"{least} and at most {self.maximum:,}", value)

    def _error(self, expected: str, value: Any) -> UserError:
        return UserError(f"{flag_name(self.name)} must be {expected}, not {value!r}.")


def flag_name(field: str) -> str:
    return "--" + field.replace("_", "-")


def json_object(name: str, text: str | None) -> dict[str, Any]:
    """The value of the flag `name`, which is empty if it is not given."""
    try:
        value = json.loads("{}" if text is None else text)
    except ValueError as error:
        raise UserError(f"{name} is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise UserError(f"{name} must be a JSON object, such as '{{\"name\": 1}}'.")
    return value


def flags_of(options: type) -> dict[str, Flag]:
    """The flags that a dataclass declares, by field name."""
    flags = {}
    for each in fields(options):
        if get_origin(each.type) is not Annotated:
            continue
        hint, flag = get_args(each.type)
        members = get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)
        literals = [member for member in members if get_origin(member) is Literal]
        choices = [choice for literal in literals for choice in get_args(literal)]
        flags[each.name] = replace(
            flag,
            name=each.name,
            type=str if choices else next(m for m in members if m is not NoneType),
            choices=choices,
            default=None if each.default is MISSING else each.default,
        )
    return flags


def checked(flags: Mapping[str, Flag], values: Mapping[str, Any]) -> dict[str, Any]:
    """Those of `values` that belong to `flags` and are set."""
    results = {name: flag.check(values.get(name)) for name, flag in flags.items()}
    return {name: value for name, value in results.items() if value is not None}
