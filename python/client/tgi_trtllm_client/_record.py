"""Dataclasses to and from JSON."""

import builtins
import dataclasses
import json
from collections.abc import Callable, Mapping
from enum import Enum
from functools import cache
from types import NoneType, UnionType
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

T = TypeVar("T")


@dataclasses.dataclass(kw_only=True)
class Record:
    """Has the methods of pydantic's models that code for `text-generation` calls."""

    def model_dump(self) -> builtins.dict[str, Any]:
        return dataclasses.asdict(self)

    def model_dump_json(self, *, indent: int | None = None) -> str:
        return json.dumps(self.model_dump(), indent=indent)

    dict = model_dump
    json = model_dump_json


def encode(value: Any) -> Any:
    """Unset fields of a record are left out; a null in the caller's own data is kept."""
    if isinstance(value, Record):
        return encode({name: item for name, item in vars(value).items() if item is not None})
    if isinstance(value, Mapping):
        return {name: encode(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [encode(item) for item in value]
    return value


def decode(kind: type[T], value: Any) -> T:
    """Fields that `kind` does not have are dropped, so that newer servers keep working."""
    decoded: T = _decoder(kind)(value)  # type: ignore[arg-type]
    return decoded


@cache
def _decoder(kind: Any) -> Callable[[Any], Any]:
    if get_origin(kind) is UnionType:
        present = _decoder(next(each for each in get_args(kind) if each is not NoneType))
        return lambda value: None if value is None else present(value)
    if get_origin(kind) is list:
        item = _decoder(get_args(kind)[0])
        return lambda values: [item(value) for value in values]
    if get_origin(kind) is None and isinstance(kind, type):
        if issubclass(kind, Enum):
            return kind
        if issubclass(kind, Record):
            fields = {name: _decoder(hint) for name, hint in get_type_hints(kind).items()}
            return lambda value: kind(
                **{name: read(value[name]) for name, read in fields.items() if name in value}
            )
    return lambda value: value
