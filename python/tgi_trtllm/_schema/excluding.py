"""The values of a shape that fail a schema, as `not`, `if` and `oneOf` need.

A value fails by breaking any one keyword, so each keyword offers ways out. Keeping only some of
them is safe. Those that make the model write a property that it was not asked for come last.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from tgi_trtllm._schema.document import Keywords, types_of
from tgi_trtllm._schema.formats import FORMATS
from tgi_trtllm._schema.limits import SchemaError, TooComplex
from tgi_trtllm._schema.matching import Branch, Matcher, bounds, dependencies, item_schemas
from tgi_trtllm._schema.regex import tree
from tgi_trtllm._schema.shapes import (
    NEVER,
    SIZE_KEYWORDS,
    Array,
    Constant,
    Node,
    Number,
    Object,
    Shape,
    String,
    both,
    sized,
)

_MAX_WAYS = 16
"""For one shape. They overlap, and a grammar's parser follows all of them at once."""

_Way = Shape | SchemaError
"""An error stands for values that fail, but that no shape describes."""


class Excluder:
    def __init__(self, matcher: Matcher) -> None:
        self._matcher = matcher
        self._shapes: dict[Node, list[Shape] | SchemaError | None] = {}

    def shapes(self, node: Node) -> list[Shape]:
        """Every value of these is one of the node's."""
        if self._shapes.get(node) is None:
            self._shapes[node] = None
            try:
                self._shapes[node] = self._settle(self._matcher.branches(node))
            except TooComplex:
                raise
            except SchemaError as error:
                self._shapes[node] = error
        if isinstance(known := self._shapes[node], SchemaError):
            raise known
        return known or []

    def _settle(self, branches: list[Branch]) -> list[Shape]:
        settled = []
        for shape, excluded in branches:
            shapes = [shape] if self._matcher.is_possible(shape) else []
            for schema, who in excluded:
                shapes = self._exclude(shapes, schema, who)
            settled += shapes
        return list(dict.fromkeys(settled))

    def _exclude(self, shapes: list[Shape], schema: Any, who: str) -> list[Shape]:
        if isinstance(schema := self._matcher.document.read(schema), bool):
            return [] if schema else shapes
        ways = [way for shape in shapes for way in self._ways(shape, schema, who)]
        left = list(dict.fromkeys(way for way in ways if not isinstance(way, SchemaError)))
        # An option may lose some of its values in silence, but not all of them.
        if not left and ways and isinstance(ways[0], SchemaError):
            raise ways[0]
        return left if any(isinstance(s, Number) for s in left) else left[:_MAX_WAYS]

    def _ways(self, shape: Shape, schema: Keywords, who: str) -> list[_Way]:
        matcher = self._matcher
        if not any(matcher.is_possible(s) for s, _ in matcher.match([(shape, ())], schema)):
            return [shape]
        ways = [*self._by_type(shape, schema, who), *self._by_combination(shape, schema, who)]
        ways = [way for way in ways if isinstance(way, SchemaError) or matcher.is_possible(way)]
        if not isinstance(shape, Object):
            return ways
        objects = [way for way in ways if isinstance(way, Object)]
        listed = {*shape.names, *shape.required}
        natural = [way for way in objects if way.required <= listed]
        for way in natural:
            added = way.narrowed[len(shape.narrowed) :]
            if way == replace(shape, narrowed=way.narrowed) and listed.isdisjoint(dict(added)):
                return [way]  # It loses only properties that the shape does not list.
        return [*(natural or objects[:1] or ways)]

    def _by_combination(self, shape: Shape, schema: Keywords, who: str) -> Iterator[_Way]:
        # Each case is the schemas to match, and those to fail.
        cases: list[tuple[list[Any], list[Any]]] = [([], [s]) for s in schema.get("allOf", ())]
        cases += [([], schema[keyword]) for keyword in ("anyOf", "oneOf") if keyword in schema]
        if "$ref" in schema:
            cases.append(([], [self._matcher.document.target(schema)]))
        if "not" in schema:
            cases.append(([schema["not"]], []))
        if "if" in schema:
            cases.append(([schema["if"]], [schema.get("then", True)]))
            cases.append(([], [schema["if"], schema.get("else", True)]))
        if isinstance(shape, Array | Object):
            cases += [([], others) for _, others in self._matcher.values(schema)]
        if isinstance(shape, Object):
            cases += [([Keywords(required=[name])], [then]) for name, then in dependencies(schema)]
        if len(options := schema.get("oneOf", ())) == 2:
            cases.append((options, []))
        for matched, failed in cases:
            branches: list[Branch] = [(shape, tuple((each, who) for each in failed))]
            try:
                for each in matched:
                    branches = self._matcher.match(branches, each)
                yield from self._settle(branches)
            except TooComplex:
                raise
            except SchemaError as error:
                yield error

    def _by_type(self, shape: Shape, schema: Keywords, who: str) -> Iterator[_Way]:
        if isinstance(shape, Constant):
            return
        unsupported: list[str] = []
        if isinstance(shape, Number):
            yield from self._numbers(shape, schema)
            if "number" not in types_of(schema) and not shape.is_integer:
                unsupported.append("type")
            unsupported += schema.keys() & {"multipleOf"}
        else:
            of = SIZE_KEYWORDS[type(shape)]
            if f"min{of}" in schema:
                yield sized(shape, most=schema[f"min{of}"] - 1)
            if f"max{of}" in schema:
                yield sized(shape, least=schema[f"max{of}"] + 1)
        if isinstance(shape, String):
            yield from self._strings(shape, schema)
            own = FORMATS.get(schema.get("format", ""))
            if (
                own
                and tree.intersect(shape.regex, self._matcher.pattern(schema, own)) != shape.regex
            ):
                unsupported.append("format")
        elif isinstance(shape, Array):
            yield from self._arrays(shape, schema)
            if schema.get("uniqueItems") and not shape.unique_by:
                unsupported.append("uniqueItems")
        elif isinstance(shape, Object):
            yield from self._objects(shape, schema)
            unsupported += sorted(schema.keys() & {"propertyNames", "unevaluatedProperties"})
            if schema not in shape.sources:
                unsupported += sorted(schema.keys() & {"patternProperties", "additionalProperties"})
        for keyword in unsupported:
            need = f"needs values that break `{keyword}` at {schema.place}"
            yield SchemaError(f"{who} {need}, which is not supported")

    def _numbers(self, shape: Number, schema: Keywords) -> Iterator[Number]:
        for is_low, bound, is_open in bounds(schema):
            yield (shape.below if is_low else shape.above)(bound, not is_open)
        for scalars, _ in self._matcher.values(schema):
            numbers = (c.value for c in scalars if c.kind != "boolean")
            rest = shape
            for value in sorted(value for value in numbers if isinstance(value, int | float)):
                yield rest.below(value, True)
                rest = rest.above(value, True)
            yield rest

    def _strings(self, shape: String, schema: Keywords) -> Iterator[String]:
        regexes = [self._matcher.pattern(schema, schema["pattern"])] if "pattern" in schema else []
        for scalars, _ in self._matcher.values(schema):
            texts = [each.value for each in scalars if isinstance(each.value, str)]
            regexes.append(tree.union(*map(tree.literal, texts)))
        for regex in regexes:
            yield replace(shape, regex=tree.intersect(shape.regex, tree.complement(regex)))

    def _arrays(self, shape: Array, schema: Keywords) -> Iterator[_Way]:
        # Whether an item counts as evaluated depends on other keywords.
        given, rest = item_schemas(Keywords(schema, unevaluatedItems=True))
        for position, item in enumerate([*given, rest]):
            prefix = [shape.item(n) for n in range(max(position + 1, len(shape.prefix)))]
            prefix[position] = both(prefix[position], self._matcher.node(item, False))
            way = sized(replace(shape, prefix=tuple(prefix)), least=position + 1)
            yield from self._if_any(prefix[position], way)

    def _objects(self, shape: Object, schema: Keywords) -> Iterator[_Way]:
        for name in schema.get("required", ()):
            yield shape.narrowing(name, NEVER)
        names = [*shape.names, *sorted(shape.required), *schema.get("properties", ())]
        for name in dict.fromkeys(names):
            for each in self._matcher.property_schemas(schema, name):
                if (failing := self._matcher.node(each, False)) != NEVER:
                    way = shape.requiring(name).narrowing(name, failing)
                    yield from self._if_any(self._matcher.property(way, name), way)

    def _if_any(self, node: Node, way: Shape) -> Iterator[_Way]:
        """The way, if the node that it needs has values."""
        is_under_way = node in self._shapes and self._shapes[node] is None
        is_absurd = any((schema, not wanted) in node for schema, wanted in node)
        try:
            if not is_absurd and (is_under_way or self.shapes(node)):
                yield way
        except TooComplex:
            raise
        except SchemaError as error:
            yield error
