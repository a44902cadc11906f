"""Sets of JSON values of one type. A schema is a union of them."""

import math
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import TypeVar

from tgi_trtllm._schema.document import Keywords, Schema
from tgi_trtllm._schema.regex.tree import ANYTHING, Regex

Node = tuple[tuple[Schema, bool], ...]
"""The values that match each schema that is paired with True, and none that is paired with False.
Items and properties are left as nodes until they are needed, which lets schemas recurse."""

ANY: Node = ()
NEVER: Node = ((False, True),)


def both(one: Node, other: Node) -> Node:
    terms = tuple(term for term in dict.fromkeys(one + other) if term[0] is not term[1])
    return NEVER if any(isinstance(schema, bool) for schema, _ in terms) else terms


@dataclass(frozen=True)
class Constant:
    value: bool | int | float | str | None
    kind: str
    """Its type, which also keeps True from being equal to 1."""

    @staticmethod
    def of(value: bool | int | float | str | None) -> "Constant":
        if isinstance(value, float):
            return Constant(value, "integer" if value.is_integer() else "number")
        kinds = {type(None): "null", bool: "boolean", int: "integer", str: "string"}
        return Constant(value, kinds[type(value)])


@dataclass(frozen=True)
class Number:
    low: float = -math.inf
    high: float = math.inf
    low_is_open: bool = False
    high_is_open: bool = False
    step: Fraction | None = None
    """Every value is a multiple of it."""

    @property
    def is_integer(self) -> bool:
        return self.step is not None and self.step.denominator == 1

    @property
    def is_empty(self) -> bool:
        if self.step is not None and math.inf not in (-self.low, self.high):
            return not self.multiples()
        is_open = self.low_is_open or self.high_is_open
        return self.low > self.high or (self.low == self.high and is_open)

    def multiples(self) -> range:
        """The factors of `step` that lie between the bounds, of which there must be two."""
        low, high = (exact(bound) / (self.step or 1) for bound in (self.low, self.high))
        first = math.floor(low) + 1 if self.low_is_open else math.ceil(low)
        return range(first, math.ceil(high) if self.high_is_open else math.floor(high) + 1)

    def above(self, bound: float, is_open: bool) -> "Number":
        low, is_open = max((self.low, self.low_is_open), (bound, is_open))
        return replace(self, low=low, low_is_open=is_open)

    def below(self, bound: float, is_open: bool) -> "Number":
        high, is_closed = min((self.high, not self.high_is_open), (bound, not is_open))
        return replace(self, high=high, high_is_open=not is_closed)

    def multiple_of(self, factor: float) -> "Number":
        one, other = exact(factor), self.step or exact(factor)
        common = math.gcd(one.denominator, other.denominator)
        return replace(self, step=Fraction(math.lcm(one.numerator, other.numerator), common))

    def holds(self, value: float) -> bool:
        is_multiple = self.step is None or exact(value) % self.step == 0
        return (
            is_multiple
            and not replace(self, step=None).above(value, False).below(value, False).is_empty
        )


def exact(number: float) -> Fraction:
    """As it was written: 0.1 is a tenth."""
    return Fraction(str(number))


@dataclass(frozen=True)
class String:
    regex: Regex = ANYTHING
    least: int = 0
    most: float = math.inf


@dataclass(frozen=True)
class Array:
    prefix: tuple[Node, ...] = ()
    items: Node = ANY
    least: int = 0
    most: float = math.inf
    unique_by: Keywords | None = None
    """The schema that sets `uniqueItems`."""

    def item(self, position: int) -> Node:
        return self.prefix[position] if position < len(self.prefix) else self.items


@dataclass(frozen=True)
class Object:
    sources: tuple[Keywords, ...] = ()
    """The schemas that say what a property of some name holds."""
    names: tuple[str, ...] = ()
    """Those that are listed, in the order in which they are written."""
    required: frozenset[str] = frozenset()
    narrowed: tuple[tuple[str, Node], ...] = ()
    """What a property must hold, beyond what the sources say."""
    least: int = 0
    most: float = math.inf

    def requiring(self, *names: str) -> "Object":
        listed = tuple(dict.fromkeys(self.names + names))
        return replace(self, names=listed, required=self.required.union(names))

    def narrowing(self, name: str, node: Node) -> "Object":
        return replace(self, narrowed=(*self.narrowed, (name, node)))


@dataclass(frozen=True)
class Record:
    """An `Object`, worked out. If it has bounds, all its properties are required or forbidden."""

    properties: dict[str, Node]
    required: frozenset[str]
    patterns: list[tuple[Regex, Node]] = field(default_factory=list)
    """For names that are not in `properties`. No name matches two."""
    rest: Node = NEVER
    is_open_by_default: bool = False
    """The schema lists properties, and says nothing of others."""
    least: int = 0
    most: float = math.inf


Shape = Constant | Number | String | Array | Object
EVERY_SHAPE: list[Shape] = [
    *map(Constant.of, (None, True, False)),
    *(Number(), String(), Array(), Object()),
]


def kind_of(shape: Shape) -> str:
    if isinstance(shape, Constant):
        return shape.kind
    return (
        "integer"
        if isinstance(shape, Number) and shape.is_integer
        else type(shape).__name__.lower()
    )


Sized = TypeVar("Sized", bound=String | Array | Object)


def sized(shape: Sized, least: int = 0, most: float = math.inf) -> Sized:
    return replace(shape, least=max(shape.least, least), most=min(shape.most, most))


SIZE_KEYWORDS = {String: "Length", Array: "Items", Object: "Properties"}
