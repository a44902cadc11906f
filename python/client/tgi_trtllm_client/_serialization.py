"""Dataclasses to and from JSON, through pydantic.

They are the standard library's, so building one checks nothing: the server judges requests.
"""

import builtins
import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

from pydantic import ConfigDict, TypeAdapter

T = TypeVar("T")


@dataclass(kw_only=True)
class Record:
    """Has the methods of pydantic's models that code for `text-generation` calls."""

    # A caller's subclass may add a field of any type.
    __pydantic_config__ = ConfigDict(arbitrary_types_allowed=True)

    def model_dump(self, **options: Any) -> builtins.dict[str, Any]:
        """Takes the options of pydantic's `model_dump`. A field that is None counts as unset."""
        if options.pop("exclude_unset", False):
            options["exclude_none"] = True
        options.setdefault("warnings", False)
        fields: builtins.dict[str, Any] = _adapter(type(self)).dump_python(self, **options)
        return fields

    def model_dump_json(self, *, indent: int | None = None, **options: Any) -> str:
        return json.dumps(self.model_dump(**options), indent=indent)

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
    decoded: T = _adapter(kind).validate_python(value)
    return decoded


_adapter: Any = cache(TypeAdapter)
