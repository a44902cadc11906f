"""A schema's text, read: where each part of it is, and what its references point to."""

import json
import math
import re
from typing import Any
from urllib.parse import unquote, urldefrag, urljoin

from tgi_trtllm._schema.limits import SchemaError

_ROOT_URI = "https://schema.invalid/root"
_OLD_DRAFT = re.compile(r"draft-0[3-7]")
_NUMBER, _SCHEMA = (int, float), (dict, bool)
_KINDS: dict[str, type | tuple[type, ...]] = {
    **dict.fromkeys(["$ref", "pattern", "format"], str),
    **dict.fromkeys(["allOf", "anyOf", "oneOf", "enum", "prefixItems", "required"], list),
    **dict.fromkeys(["properties", "patternProperties", "dependencies"], dict),
    **dict.fromkeys(["dependentRequired", "dependentSchemas"], dict),
    **dict.fromkeys(["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"], _NUMBER),
    **{end + of: int for end in ("min", "max") for of in ("Length", "Items", "Properties")},
    **dict.fromkeys(["not", "if", "then", "else", "propertyNames", "contains"], _SCHEMA),
    **dict.fromkeys(["additionalProperties", "unevaluatedProperties"], _SCHEMA),
    **dict.fromkeys(["additionalItems", "unevaluatedItems"], _SCHEMA),
    "items": (dict, bool, list),
    "multipleOf": _NUMBER,
    "type": (str, list),
    "uniqueItems": bool,
}
KEYWORDS = {*_KINDS, "const", "$dynamicRef", "$recursiveRef"}
"""Those that constrain. Any other is an annotation."""
TYPES = ("null", "boolean", "number", "integer", "string", "array", "object")


class Keywords(dict[str, Any]):
    """A JSON object that is told from others by identity, so that it can be a key."""

    __hash__ = object.__hash__  # type: ignore[assignment]
    __eq__ = object.__eq__
    __ne__ = object.__ne__

    place = "#"
    base = _ROOT_URI
    is_checked = False


Schema = Keywords | bool


def types_of(schema: Keywords) -> list[str]:
    named = schema.get("type", TYPES)
    return [named] if isinstance(named, str) else list(named)


class Document:
    def __init__(self, source: str) -> None:
        try:
            self.root = json.loads(source, object_hook=Keywords)
        except ValueError as error:
            raise SchemaError(f"it is not JSON: {error}") from None
        draft = self.root.get("$schema") if isinstance(self.root, dict) else None
        self._is_old = bool(_OLD_DRAFT.search(str(draft)))
        self._named = {_ROOT_URI: self.root}
        self._index(self.root, "#", _ROOT_URI)

    def read(self, schema: Any) -> Schema:
        """The schema, checked, or its target if it only refers to another."""
        followed = set()
        while isinstance(schema, Keywords):
            if not schema.is_checked:
                _check(schema)
                schema.is_checked = True
            # Up to draft 7, whatever stands beside `$ref` is ignored.
            if "$ref" not in schema or not (self._is_old or len(schema.keys() & KEYWORDS) == 1):
                return schema
            if schema in followed:
                raise SchemaError(f"{schema.place}: `$ref` leads back to itself")
            followed.add(schema)
            schema = self.target(schema)
        if not isinstance(schema, bool):
            raise SchemaError(f"{json.dumps(schema)[:40]} stands where a schema should")
        return schema

    def target(self, schema: Keywords) -> Any:
        reference = schema["$ref"]
        try:
            uri, fragment = _resolve(schema.base, reference)
            if fragment and not fragment.startswith("/"):
                return self._named[f"{uri}#{fragment}"]
            target = self._named[uri]
            for step in unquote(fragment).split("/")[1:]:
                step = step.replace("~1", "/").replace("~0", "~")
                target = target[int(step) if isinstance(target, list) else step]
        except (LookupError, TypeError, ValueError):
            problem = f"`$ref` points to {reference[:100]}, which is not in this schema"
            raise SchemaError(f"{schema.place}: {problem}") from None
        return target

    def _index(self, value: Any, place: str, base: str) -> None:
        if isinstance(value, Keywords):
            name = value.get("$id", value.get("id") if self._is_old else None)
            if isinstance(name, str):
                base, anchor = _resolve(base, name)
                self._named.setdefault(f"{base}#{anchor}" if anchor else base, value)
                self._named.setdefault(base, value)
            if isinstance(anchor := value.get("$anchor", ()), str):
                self._named.setdefault(f"{base}#{anchor}", value)
            value.place, value.base = place, base
        if isinstance(value, dict | list):
            for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
                if isinstance(inner, dict | list):
                    self._index(inner, f"{place}/{key}"[-200:], base)


def _resolve(base: str, reference: str) -> tuple[str, str]:
    if reference.startswith("#"):
        return base, reference[1:]
    try:
        uri, fragment = urldefrag(urljoin(base, reference))
    except ValueError:
        return reference, ""
    return uri[:2000], fragment


def _check(schema: Keywords) -> None:
    for keyword in schema.keys() & _KINDS.keys():
        value = schema[keyword]
        if isinstance(value, float) and value.is_integer() and _KINDS[keyword] is int:
            value = schema[keyword] = int(value)
        valid = isinstance(value, _KINDS[keyword])
        if valid and keyword == "type":
            valid = all(name in TYPES for name in types_of(schema))
        elif valid and keyword == "required":
            valid = all(isinstance(name, str) for name in value)
        elif valid and isinstance(value, _NUMBER):
            least = (
                5e-324 if keyword == "multipleOf" else 0 if _KINDS[keyword] is int else -math.inf
            )
            valid = value >= least and abs(value) < math.inf
        if not valid:
            shown = json.dumps(value)[:40]
            raise SchemaError(f"{schema.place}: {shown} is not a value for `{keyword}`")
