"""JSON Schemas that xgrammar compiles, but does not enforce in full.

It reads each schema by the first of a few keywords that it finds, and drops whatever else is there.
This follows the same order, and objects to any constraint that would be dropped. A grammar that is
stricter than its schema is fine: every answer is still valid.
"""

import itertools
import json
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from tgi_trtllm._backends.grammar.bounds import BOUNDS, bounds_fault
from tgi_trtllm._backends.grammar.regex import string_pattern_fault

Schema = dict[str, Any]

_NUMBER = {*BOUNDS, "multipleOf"}
_ARRAY = {"items", "prefixItems", "unevaluatedItems", "minItems", "maxItems"}
_OBJECT = {"properties", "required", "additionalProperties", "unevaluatedProperties"}
_OBJECT |= {"minProperties", "maxProperties"}
_CONSTRAINTS_BY_TYPE = {
    "integer": _NUMBER,
    "number": _NUMBER,
    "string": {"minLength", "maxLength", "pattern", "format"},
    "array": _ARRAY | {"uniqueItems", "contains"},
    "object": _OBJECT
    | {"patternProperties", "propertyNames"}
    | {"dependencies", "dependentRequired", "dependentSchemas"},
}
_ALTERNATIVES = ("$ref", "const", "enum", "anyOf", "oneOf", "allOf")
_ANY_TYPE = {*_ALTERNATIVES, "not", "if", "$dynamicRef", "$recursiveRef"}
_CONSTRAINTS = _ANY_TYPE.union({"type"}, *_CONSTRAINTS_BY_TYPE.values())
_FORMATS = {"date", "time", "date-time", "duration", "email", "ipv4", "ipv6", "hostname", "uuid"}
_FORMATS |= {"uri", "uri-reference", "uri-template", "json-pointer", "relative-json-pointer"}
_ANNOTATIONS = {"title", "default", "description", "examples", "deprecated", "readOnly"}
_ANNOTATIONS |= {"writeOnly", "$comment", "$schema"}
_TYPES = {
    type(None): {"null"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    str: {"string"},
    list: {"array"},
    dict: {"object"},
}


def schema_fault(root: Any) -> str | None:
    return next(_Reader(root).faults(root, "#"), None)


class _Reader:
    def __init__(self, root: Any) -> None:
        self._root = root
        self._followed = {"#"}
        self._seen: dict[str, tuple[str, object]] = {}

    def faults(self, schema: Any, at: str) -> Iterator[str]:
        if not isinstance(schema, dict):
            return
        yield from self._mistaken(schema, at)
        keyword = next((key for key in _ALTERNATIVES if key in schema), None)
        if keyword:
            enforced = {keyword, "type"} if self._implies_type(schema, keyword) else {keyword}
            yield from _dropped(schema, _CONSTRAINTS - enforced, at, f" beside `{keyword}`")
            yield from self._alternatives(schema, keyword, at)
        elif types := _types(schema) or _implied_types(schema):
            yield from _dropped(schema, _ANY_TYPE, at)
            for kind in sorted(types):
                yield from self._typed(schema, kind, at)
        else:
            yield from _dropped(schema, _CONSTRAINTS, at, " without a `type`")

    def _mistaken(self, schema: Schema, at: str) -> Iterator[str]:
        """xgrammar compiles equal schemas once. It compares them without annotations, and takes a
        property or a constant's key for one if it has such a name."""
        properties = schema.get("properties")
        named = properties.items() if isinstance(properties, dict) else ()
        overlooked = _values(schema), {n: _identity(s) for n, s in named if n in _ANNOTATIONS}
        first, expected = self._seen.setdefault(_identity(schema), (at, overlooked))
        if overlooked != expected:
            yield (
                f"{at}: xgrammar takes it for {first}, as they differ only under a name such as "
                "`title` or `description`; rename that, or add a property to one of them"
            )

    def _alternatives(self, schema: Schema, keyword: str, at: str) -> Iterator[str]:
        value = schema[keyword]
        if keyword == "$ref" and value not in self._followed:
            self._followed.add(value)
            if not value.startswith("#/"):
                yield f"{at}: xgrammar follows only a `$ref` that begins with #/"
            yield from self.faults(self._target(value), value)
        elif keyword.endswith("Of"):
            if keyword == "allOf" and len(value) > 1:
                yield f"{at}: xgrammar ignores an `allOf` of several schemas"
            pairs = itertools.combinations(value, 2)
            if keyword == "oneOf" and not all(self._disjoint(*pair) for pair in pairs):
                yield f"{at}: xgrammar reads `oneOf` as `anyOf`, and these options may overlap"
            for index, option in enumerate(value):
                yield from self.faults(option, f"{at}/{keyword}/{index}")

    def _typed(self, schema: Schema, kind: str, at: str) -> Iterator[str]:
        constraints = _CONSTRAINTS_BY_TYPE.get(kind, set())
        if kind == "string":
            yield from _string(schema, at)
        elif kind in ("integer", "number"):
            yield from _dropped(schema, {"multipleOf"}, at)
            if fault := bounds_fault(kind, schema):
                yield f"{at}: {fault}"
        elif kind == "array":
            yield from _dropped(schema, constraints - _ARRAY, at)
            for index, item in enumerate(schema.get("prefixItems", ())):
                yield from self.faults(item, f"{at}/prefixItems/{index}")
            for key in ("items", "unevaluatedItems"):
                yield from self.faults(schema.get(key), f"{at}/{key}")
        elif kind == "object":
            yield from _dropped(schema, constraints - _OBJECT, at)
            yield from self._object(schema, at)

    def _object(self, schema: Schema, at: str) -> Iterator[str]:
        properties, required = schema.get("properties", {}), set(schema.get("required", ()))
        for name in sorted(required - set(properties)):
            yield f"{at}: xgrammar ignores that `{name}` is required, as it is not in `properties`"
        for name, value in properties.items():
            yield from self.faults(value, f"{at}/properties/{name}")
        for key in ("additionalProperties", "unevaluatedProperties"):
            if schema.get(key, False) is not False and set(properties) - required:
                yield f"{at}: with `{key}`, xgrammar lets an optional property have any value"
            yield from self.faults(schema.get(key), f"{at}/{key}")

    def _target(self, reference: str) -> Any:
        target = self._root
        for part in reference.split("/")[1:]:
            target = target.get(unquote(part), {}) if isinstance(target, dict) else {}
        return target

    def _resolved(self, schema: Any) -> Schema:
        seen: set[str] = set()
        while isinstance(schema, dict) and schema.get("$ref", "") not in {"", *seen}:
            seen.add(schema["$ref"])
            schema = self._target(schema["$ref"])
        return schema if isinstance(schema, dict) else {}

    def _implies_type(self, schema: Schema, keyword: str) -> bool:
        """Whether `type` says nothing that the keyword does not."""
        allowed = _types(schema)
        if keyword in ("const", "enum"):
            return all(_TYPES[type(value)] & allowed for value in _values(schema) or ())
        options = [schema] if keyword == "$ref" else schema[keyword]
        types = [_types(self._resolved(option)) for option in options]
        return all(each and each <= allowed for each in types)

    def _disjoint(self, first: Any, second: Any) -> bool:
        """By type, by value, or by the value of a property that both require."""
        one, other = self._resolved(first), self._resolved(second)
        if _differ(one, other):
            return True
        shared = set(one.get("required", ())) & set(other.get("required", ()))
        tags = ([each.get("properties", {}).get(name) for each in (one, other)] for name in shared)
        return any(_differ(self._resolved(a), self._resolved(b)) for a, b in tags)


def _string(schema: Schema, at: str) -> Iterator[str]:
    if "format" in schema and schema["format"] not in _FORMATS:
        yield f"{at}: xgrammar ignores the format `{schema['format']}`"
    elif "format" in schema:
        yield from _dropped(schema, {"pattern", "minLength", "maxLength"}, at, " beside `format`")
    elif "pattern" in schema:
        yield from _dropped(schema, {"minLength", "maxLength"}, at, " beside `pattern`")
        if fault := string_pattern_fault(schema["pattern"]):
            yield f"{at}/pattern: {fault}"


def _dropped(schema: Schema, keywords: set[str], at: str, where: str = "") -> Iterator[str]:
    for keyword, value in schema.items():
        if keyword in keywords and (keyword, value) != ("uniqueItems", False):
            yield f"{at}: xgrammar does not enforce `{keyword}`{where}"


def _identity(schema: Any) -> str:
    def bare(members: Schema) -> Schema:
        return {name: value for name, value in members.items() if name not in _ANNOTATIONS}

    return json.dumps(json.loads(json.dumps(schema), object_hook=bare), sort_keys=True)


def _types(schema: Schema) -> set[str]:
    named = schema.get("type", [])
    return {named} if isinstance(named, str) else set(named)


def _implied_types(schema: Schema) -> set[str]:
    if schema.keys() & {"properties", "additionalProperties", "unevaluatedProperties"}:
        return {"object"}
    return {"array"} if schema.keys() & {"items", "prefixItems", "unevaluatedItems"} else set()


def _values(schema: Schema) -> list[Any] | None:
    return [schema["const"]] if "const" in schema else schema.get("enum")


def _differ(one: Schema, other: Schema) -> bool:
    ours, theirs = _values(one), _values(other)
    if ours is not None and theirs is not None:
        return not any(value in theirs for value in ours)
    first, second = (
        {kind.replace("integer", "number") for kind in _types(s)} for s in (one, other)
    )
    return bool(first and second) and first.isdisjoint(second)
