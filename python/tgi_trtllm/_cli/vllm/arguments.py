"""Reads a command line as vLLM does: with underscores, lists, dotted keys and `--config`."""

import json
import os
import re
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import click

from tgi_trtllm._cli.vllm.flags import OTHER_NAMES, SEVERAL, SWITCH
from tgi_trtllm._errors import UserError
from tgi_trtllm._options import RUNTIME_FLAGS

_MODEL_FLAGS = ("--model", "--model-id")
_SHORTEST_ABBREVIATION = len("--max-model")


@dataclass
class Argument:
    name: str
    """In full, and with dashes."""
    values: list[str] = field(default_factory=list)
    is_on: bool = True
    """False for the negative form of a switch."""
    negative_name: str | None = None


@dataclass
class CommandLine:
    arguments: list[Argument] = field(default_factory=list)
    """In rising precedence."""
    unknown: list[str] = field(default_factory=list)
    """Left for click, which reads `-p80` and reports the rest."""
    positional: list[str] = field(default_factory=list)


class Reader:
    def __init__(self, takes: Mapping[str, str]) -> None:
        """`takes` has every flag's name, and says how many values follow it."""
        self._takes = takes

    def read(self, words: list[str]) -> CommandLine:
        line = self._split(deque(words))
        names_model = line.positional or _models(line.arguments)
        typed = list(line.arguments)
        files = [each.values[0] for each in typed if each.name == "--config"]
        line.arguments[:0] = [
            argument
            for file in files
            for argument in self._from_file(Path(file).expanduser())
            if not (names_model and argument.name in _MODEL_FLAGS)
        ]
        # vLLM wants the model first. Here it may also follow a flag that takes a list.
        variables = map(os.environ.get, RUNTIME_FLAGS["model_id"].variables)
        named = _models(line.arguments) + list(filter(None, variables))
        for argument in reversed(typed):
            if len(argument.values) > 1 and not line.positional:
                repeats_model = argument.name == "--api-key" and argument.values[-1] in named
                line.positional = [argument.values.pop()] if repeats_model or not named else []
        return line

    def _split(self, words: deque[str]) -> CommandLine:
        line = CommandLine()
        objects: dict[str, dict[str, Any]] = {}
        while words and (word := words.popleft()) != "--":
            if not word.startswith("-"):
                line.positional.append(word)
                continue
            head, equals, attached = re.sub(r"^-O(?=\d)", "-O=", word).partition("=")
            spelling, _, path = head.partition(".")
            if (argument := self._find(spelling)) is None:
                line.unknown.append(word)
                continue
            if equals and self._takes[argument.name] == SWITCH and argument.name != "--help":
                raise click.BadOptionUsage(head, f"Option '{head}' does not take a value.")
            argument.values = [attached] if equals else self._take_values(argument.name, words)
            if path and argument.values:
                keys = objects.setdefault(argument.name, {})
                _set_key(keys, path, argument.values[0])
                argument.values = [json.dumps(keys)]
            line.arguments.append(argument)
        line.positional += words
        return line

    def _take_values(self, name: str, words: deque[str]) -> list[str]:
        takes = self._takes[name]
        # Alone, --hf-token means the token that is stored.
        is_bare = name == "--hf-token" and (not words or words[0].startswith("-"))
        if takes == SWITCH or is_bare:
            return []
        if not words:
            raise click.BadOptionUsage(name, f"Option '{name}' requires an argument.")
        values = [words.popleft()]
        while takes == SEVERAL and words and not words[0].startswith("-"):
            values.append(words.popleft())
        return values

    def _find(self, spelling: str) -> Argument | None:
        name = spelling.replace("_", "-")
        name = OTHER_NAMES.get(name, name)
        if name in self._takes:
            return Argument(name)
        prefix, _, rest = name.removeprefix("--").partition("-")
        opposite = {"no": "--", "enable": "--disable-", "disable": "--enable-"}.get(prefix)
        if opposite and self._takes.get(opposite + rest) == SWITCH:
            return Argument(opposite + rest, is_on=False, negative_name=name)
        # argparse takes the start of a name, and recipes have --tensor-parallel.
        longer = [other for other in self._takes if other.startswith(name)]
        is_clear = len(longer) == 1 and len(name) >= _SHORTEST_ABBREVIATION
        return Argument(longer[0]) if is_clear else None

    def _from_file(self, path: Path) -> Iterator[Argument]:
        from tgi_trtllm._backends.llmapi.options_file import parse_options_file

        settings = parse_options_file(path) or {}
        if not isinstance(settings, dict):
            raise UserError(f"{path} must map flags to their values, as in `max-model-len: 8192`.")
        for key, value in settings.items():
            argument = self._find(f"--{key}")
            if argument is None or argument.name == "--config":
                raise UserError(f"{path} sets `{key}`, which is not a flag that it can set.")
            if value is None or value == []:
                continue
            takes = self._takes[argument.name]
            if takes == SWITCH:
                if not isinstance(value, bool):
                    raise UserError(f"`{key}` in {path} must be true or false, not {value!r}.")
                argument.is_on = argument.is_on == value
            else:
                items = value if isinstance(value, list) else [value]
                argument.values = [_as_text(item) for item in items]
            yield argument


def _models(arguments: list[Argument]) -> list[str]:
    return [argument.values[0] for argument in arguments if argument.name in _MODEL_FLAGS]


def _as_text(value: Any) -> str:
    """YAML reads `revision: 2025-01-31` as a date."""
    return json.dumps(value, default=str) if isinstance(value, dict | bool) else str(value)


def _set_key(target: dict[str, Any], path: str, text: str) -> None:
    """`a.b` sets a key inside `a`, and `a+` adds to the list there."""
    *outer, last = path.removesuffix("+").split(".")
    for key in outer:
        if not isinstance(target.get(key), dict):
            target[key] = {}
        target = target[key]
    if path.endswith("+"):
        earlier = target.get(last)
        target[last] = (earlier if isinstance(earlier, list) else []) + text.split(",")
        return
    target[last] = text
    with suppress(ValueError):
        target[last] = json.loads(text)
