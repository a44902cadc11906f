"""The values of a shape that match a schema."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from tgi_trtllm._schema.document import Document, Keywords, Schema, types_of
from tgi_trtllm._schema.formats import FORMATS
from tgi_trtllm._schema.limits import Budget, SchemaError, TooComplex
from tgi_trtllm._schema.regex import tree
from tgi_trtllm._schema.regex.automata import Automata
from tgi_trtllm._schema.regex.tree import Regex
from tgi_trtllm._schema.shapes import (
    ANY,
    EVERY_SHAPE,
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
    kind_of,
    sized,
)

Branch = tuple[Shape, tuple[tuple[Schema, str], ...]]
"""A shape, and the schemas that its values must still be kept from, each with who asks for that."""

_OF_PROPERTIES = {"properties", "patternProperties", "additionalProperties", "propertyNames"}
_DEPENDENCIES = ("dependencies", "dependentRequired", "dependentSchemas")


class Matcher:
    """Without its exclusions, a branch holds every value that matches, and perhaps more."""

    def __init__(self, document: Document, budget: Budget) -> None:
        self.document, self.budget = document, budget
        self.automata = Automata(budget)
        self._branches: dict[Node, list[Branch]] = {}
        self._possible: dict[Node, bool] = {}
        self._values: dict[Keywords, list[tuple[dict[Constant, None], list[Keywords]]]] = {}

    def node(self, schema: Any, matches: bool = True) -> Node:
        return both(ANY, ((self.document.read(schema), matches),))

    def branches(self, node: Node) -> list[Branch]:
        if node not in self._branches:
            excluded = tuple((s, f"{_place(s)}: its opposite") for s, wanted in node if not wanted)
            branches: list[Branch] = [(shape, excluded) for shape in EVERY_SHAPE]
            for schema in (schema for schema, wanted in node if wanted):
                branches = self.match(branches, schema)
            self._branches[node] = branches
        return self._branches[node]

    def match(self, branches: list[Branch], schema: Any) -> list[Branch]:
        if isinstance(schema := self.document.read(schema), bool):
            return branches if schema else []
        self.budget.spend(1 + len(schema) // 4)
        return list(dict.fromkeys(new for old in branches for new in self._match(old, schema)))

    def is_possible(self, shape: Shape) -> bool:
        """False only if the shape surely has no values."""
        self.budget.spend(1 + _size(shape) // 8)
        if isinstance(shape, Constant | Number):
            return isinstance(shape, Constant) or not shape.is_empty
        if shape.least > shape.most:
            return False
        if isinstance(shape, String):
            least, most = tree.lengths(shape.regex)
            fits = least <= shape.most and most >= shape.least
            return fits and not self.automata.is_empty(shape.regex)
        if isinstance(shape, Array):
            needed = [shape.item(n) for n in range(min(shape.least, len(shape.prefix) + 1))]
        elif len(shape.required) > shape.most:
            return False
        else:
            needed = [self.property(shape, name) for name in sorted(shape.required)]
        return all(map(self._has_values, needed))

    def property(self, shape: Object, name: str) -> Node:
        self.budget.spend(1 + len(shape.sources) + len(shape.narrowed) // 8)
        node = sum((node for narrowed, node in shape.narrowed if narrowed == name), ANY)
        for source in shape.sources:
            node += sum(map(self.node, self.property_schemas(source, name)), ANY)
        return both(ANY, node)

    def property_schemas(self, source: Keywords, name: str) -> list[Any]:
        found = [source["properties"][name]] if name in source.get("properties", ()) else []
        for pattern, schema in source.get("patternProperties", {}).items():
            if self.automata.matches(self.pattern(source, pattern), name):
                found.append(schema)
        return found or [source.get("additionalProperties", True)]

    def pattern(self, schema: Keywords, pattern: str) -> Regex:
        try:
            return self.automata.parse(pattern)
        except TooComplex:
            raise
        except SchemaError as error:
            raise SchemaError(f"{schema.place}: in the pattern {pattern[:60]}, {error}") from None

    def values(self, schema: Keywords) -> list[tuple[dict[Constant, None], list[Keywords]]]:
        """For `const` and for `enum`: the scalars, and a schema for each array or object."""
        if schema not in self._values:
            lists = [[schema["const"]]] if "const" in schema else []
            lists += [schema["enum"]] if "enum" in schema else []
            self._values[schema] = [
                (
                    dict.fromkeys(Constant.of(v) for v in values if not isinstance(v, list | dict)),
                    [_exactly(v) for v in values if isinstance(v, list | dict)],
                )
                for values in lists
            ]
        return self._values[schema]

    def _has_values(self, node: Node) -> bool:
        if node not in self._possible:
            self._possible[node] = True  # For a node that leads back to itself.
            self._possible[node] = any(self.is_possible(shape) for shape, _ in self.branches(node))
        return self._possible[node]

    def _match(self, branch: Branch, schema: Keywords) -> list[Branch]:
        shape, excluded = branch
        self.budget.spend(2 + len(schema) // 8 + (len(excluded) + _size(shape)) // 32)
        if "type" in schema:
            kind, allowed = kind_of(shape), types_of(schema)
            if kind not in allowed and not (kind == "integer" and "number" in allowed):
                if not (isinstance(shape, Number) and "integer" in allowed):
                    return []
                shape = shape.multiple_of(1)
        known = len(shape.sources) if isinstance(shape, Object) else 0
        branches = [(shape, excluded)]
        # In the order written, which is that of the properties in an answer.
        keywords = [*schema, "properties"] if "properties" not in schema else schema
        for keyword in keywords:
            if keyword == "properties":
                narrowed = ((self._narrow(s, schema), excluded) for s, excluded in branches)
                branches = [(s, excluded) for s, excluded in narrowed if s is not None]
            elif keyword in ("$ref", "allOf", "anyOf", "oneOf"):
                branches = self._combine(branches, schema, keyword)
            elif keyword in ("$dynamicRef", "$recursiveRef"):
                raise SchemaError(f"{schema.place}: `{keyword}` is not supported; use `$ref`")
        for scalars, others in self.values(schema):
            branches = [new for old in branches for new in self._among(old, scalars, others)]
        branches = self._conditions(branches, schema)
        if "unevaluatedProperties" in schema:
            branches = [(_close(s, known, schema), excluded) for s, excluded in branches]
        return branches

    def _combine(self, branches: list[Branch], schema: Keywords, keyword: str) -> list[Branch]:
        options = [self.document.target(schema)] if keyword == "$ref" else schema[keyword]
        if keyword in ("$ref", "allOf"):
            for option in options:
                branches = self.match(branches, option)
            return branches
        result = []
        for position, option in enumerate(options):
            matched = self.match(branches, option)
            if matched and keyword == "oneOf":
                others = options[:position] + options[position + 1 :]
                matched = self._excluding(matched, others, f"{schema.place}: `oneOf`")
            result += matched
        return result

    def _excluding(self, branches: list[Branch], schemas: list[Any], who: str) -> list[Branch]:
        self.budget.spend(len(branches) * len(schemas) // 4)
        more = tuple((self.document.read(schema), who) for schema in schemas)
        return [(shape, excluded + more) for shape, excluded in branches]

    def _conditions(self, branches: list[Branch], schema: Keywords) -> list[Branch]:
        if "not" in schema:
            branches = self._excluding(branches, [schema["not"]], f"{schema.place}: `not`")
        if "if" in schema and schema.keys() & {"then", "else"}:
            met = self.match(self.match(branches, schema["if"]), schema.get("then", True))
            unmet = self.match(branches, schema.get("else", True))
            branches = met + self._excluding(unmet, [schema["if"]], f"{schema.place}: `if`")
        for name, consequence in dependencies(schema):
            split: list[Branch] = []
            for shape, excluded in branches:
                if isinstance(shape, Object):
                    split.append((shape.narrowing(name, NEVER), excluded))
                    split += self.match([(shape.requiring(name), excluded)], consequence)
                else:
                    split.append((shape, excluded))
            branches = [branch for branch in split if self.is_possible(branch[0])]
        return branches

    def _among(
        self, branch: Branch, scalars: dict[Constant, None], others: list[Keywords]
    ) -> list[Branch]:
        shape, excluded = branch
        if isinstance(shape, Array | Object):
            return [new for other in others for new in self.match([branch], other)]
        if isinstance(shape, Constant):
            return [branch] if shape in scalars else []
        self.budget.spend(len(scalars))
        return [(value, excluded) for value in scalars if self._holds(shape, value)]

    def _holds(self, shape: Number | String, constant: Constant) -> bool:
        value = constant.value
        if isinstance(shape, String):
            if not isinstance(value, str) or not shape.least <= len(value) <= shape.most:
                return False
            return self.automata.matches(shape.regex, value)
        return isinstance(value, int | float) and constant.kind != "boolean" and shape.holds(value)

    def _narrow(self, shape: Shape, schema: Keywords) -> Shape | None:
        """Applies the keywords that concern the shape's type."""
        if isinstance(shape, Constant):
            if shape.kind in ("null", "boolean"):
                return shape
            allowed = self._narrow(String() if shape.kind == "string" else Number(), schema)
            holds = isinstance(allowed, Number | String) and self._holds(allowed, shape)
            return shape if holds else None
        if isinstance(shape, Number):
            for is_low, bound, is_open in bounds(schema):
                shape = (shape.above if is_low else shape.below)(bound, is_open)
            return shape.multiple_of(schema["multipleOf"]) if "multipleOf" in schema else shape
        of = SIZE_KEYWORDS[type(shape)]
        if f"min{of}" in schema or f"max{of}" in schema:
            shape = sized(shape, schema.get(f"min{of}", 0), schema.get(f"max{of}", math.inf))
        if isinstance(shape, String):
            patterns = schema.get("pattern"), FORMATS.get(schema.get("format", ""))
            regexes = [self.pattern(schema, pattern) for pattern in patterns if pattern]
            return replace(shape, regex=tree.intersect(shape.regex, *regexes)) if regexes else shape
        if isinstance(shape, Array):
            return self._narrow_array(shape, schema)
        if schema.keys() & _OF_PROPERTIES:
            names = tuple(dict.fromkeys([*shape.names, *schema.get("properties", ())]))
            self.budget.spend(len(names) // 16)
            shape = replace(shape, sources=(*shape.sources, schema), names=names)
        # A name that is only required is listed last, when all its sources are known.
        return replace(shape, required=shape.required.union(schema.get("required", ())))

    def _narrow_array(self, shape: Array, schema: Keywords) -> Array:
        if "contains" in schema:
            raise SchemaError(f"{schema.place}: `contains` is not supported")
        given, rest = item_schemas(schema)
        other = Array(tuple(map(self.node, given)), self.node(rest))
        positions = range(max(len(shape.prefix), len(other.prefix)))
        return replace(
            shape,
            prefix=tuple(both(shape.item(n), other.item(n)) for n in positions),
            items=both(shape.items, other.items),
            unique_by=schema if schema.get("uniqueItems") else shape.unique_by,
        )


def bounds(schema: Keywords) -> Iterator[tuple[bool, float, bool]]:
    """For each: whether it is the lower one, its value, and whether it excludes that."""
    for is_low, name in ((True, "Minimum"), (False, "Maximum")):
        # In draft 4 this is a flag on the other.
        exclusive = schema.get(f"exclusive{name}", False)
        if not isinstance(exclusive, bool):
            yield is_low, exclusive, True
        if name.lower() in schema:
            yield is_low, schema[name.lower()], exclusive is True


def item_schemas(schema: Keywords) -> tuple[list[Any], Any]:
    """Those of the first items, and that of the rest."""
    rest = schema.get("unevaluatedItems", True)
    if isinstance(schema.get("items"), list):
        return schema["items"], schema.get("additionalItems", rest)
    return schema.get("prefixItems", []), schema.get("items", rest)


def dependencies(schema: Keywords) -> Iterator[tuple[str, Any]]:
    """Each name, and the schema that an object with it must match."""
    for keyword in _DEPENDENCIES:
        for name, then in schema.get(keyword, {}).items():
            yield name, Keywords(required=then) if isinstance(then, list) else then


def _close(shape: Shape, known: int, schema: Keywords) -> Shape:
    """Applies `unevaluatedProperties`. The first `known` sources are from outside the schema."""
    if not isinstance(shape, Object):
        return shape
    own = shape.sources[known:]
    if any("additionalProperties" in source for source in own):
        return shape
    closing = Keywords(additionalProperties=schema["unevaluatedProperties"])
    for keyword in ("properties", "patternProperties"):
        closing[keyword] = {name: True for source in own for name in source.get(keyword, ())}
    return replace(shape, sources=(*shape.sources, closing))


def _exactly(value: Any) -> Keywords:
    if isinstance(value, list):
        items = list(map(_exactly, value))
        return Keywords(type="array", prefixItems=items, minItems=len(items), maxItems=len(items))
    if isinstance(value, dict):
        each = {name: _exactly(inner) for name, inner in value.items()}
        return Keywords(
            type="object", properties=each, required=[*each], additionalProperties=False
        )
    return Keywords(const=value)


def _size(shape: Shape) -> int:
    if isinstance(shape, Object):
        return len(shape.names) + len(shape.required) + len(shape.narrowed) + len(shape.sources)
    if isinstance(shape, Array):
        return 8 * len(shape.prefix)
    return shape.regex.size if isinstance(shape, String) else 0


def _place(schema: Schema) -> str:
    return schema.place if isinstance(schema, Keywords) else "#"
