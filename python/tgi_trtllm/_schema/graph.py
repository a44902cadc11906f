"""A whole schema as a graph of shapes, with everything that has no values cut away."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice, permutations

from tgi_trtllm._schema.document import Document, Keywords
from tgi_trtllm._schema.excluding import Excluder
from tgi_trtllm._schema.limits import Budget, SchemaError
from tgi_trtllm._schema.matching import Matcher
from tgi_trtllm._schema.records import records
from tgi_trtllm._schema.regex.automata import Automata
from tgi_trtllm._schema.shapes import (
    NEVER,
    Array,
    Constant,
    Node,
    Number,
    Object,
    Record,
    String,
    kind_of,
)

Form = Constant | Number | String | Array | Record

_MAX_UNIQUE_ARRAYS = 400
_LARGEST = 9 * 10**18


@dataclass(frozen=True)
class Graph:
    root: Node
    forms: dict[Node, list[Form]]
    """For each node that has values. Any other that a form names is `NEVER`."""
    automata: Automata


def reduce_schema(source: str) -> Graph:
    try:
        return _Reducer(Document(source)).graph()
    except RecursionError:
        raise SchemaError("it nests too deeply, or is defined by itself") from None


class _Reducer:
    def __init__(self, document: Document) -> None:
        self._matcher = Matcher(document, Budget())
        self._excluder = Excluder(self._matcher)

    def graph(self) -> Graph:
        root = self._matcher.node(self._matcher.document.root)
        forms: dict[Node, list[Form]] = {}
        pending = [root]
        for node in pending:
            self._matcher.budget.spend()
            if node not in forms:
                forms[node] = list(self._forms(node))
                pending += (child for form in forms[node] for child in children(form))

        # Upwards from the leaves, since a node may need itself.
        inhabited: set[Node] = set()
        while True:
            before = len(inhabited)
            for node in reversed(forms):
                if node not in inhabited:
                    self._matcher.budget.spend(1 + len(forms[node]))
                    if any(_pruned(form, inhabited) for form in forms[node]):
                        inhabited.add(node)
            if len(inhabited) == before:
                break
        if root not in inhabited:
            raise SchemaError("no value fits it")
        pruned = {n: [p for f in forms[n] if (p := _pruned(f, inhabited))] for n in forms}
        return Graph(root, {n: f for n, f in pruned.items() if f}, self._matcher.automata)

    def _forms(self, node: Node) -> Iterator[Form]:
        shapes = self._excluder.shapes(node)
        # Whoever lists properties and names no type means an object.
        objects = [shape for shape in shapes if isinstance(shape, Object)]
        if any(shape.names for shape in objects) and len(set(map(kind_of, shapes))) >= 6:
            shapes = [*objects]
        for shape in shapes:
            if isinstance(shape, Object):
                yield from records(shape, self._matcher, self._excluder)
            elif isinstance(shape, Array) and shape.unique_by:
                yield from self._unique(shape, shape.unique_by)
            elif isinstance(shape, Number):
                yield _clamped(shape)
            else:
                yield shape

    def _unique(self, shape: Array, schema: Keywords) -> Iterator[Array]:
        """A grammar has no memory, so it can only list the arrays."""
        if min(shape.most, len(shape.prefix) if shape.items == NEVER else 2) < 2:
            yield shape
            return
        options = self._excluder.shapes(shape.items)
        items = [Keywords(const=each.value) for each in options if isinstance(each, Constant)]
        arrays: list[Array] = []
        if not shape.prefix and len(items) == len(options):
            for length in range(shape.least, int(min(shape.most, len(items))) + 1):
                for each in islice(
                    permutations(items, length), _MAX_UNIQUE_ARRAYS + 1 - len(arrays)
                ):
                    arrays.append(
                        Array(tuple(map(self._matcher.node, each)), NEVER, length, length)
                    )
            if len(arrays) <= _MAX_UNIQUE_ARRAYS:
                yield from arrays
                return
        raise SchemaError(
            f"{schema.place}: `uniqueItems` works only on an `enum` of a few values; leave it out, "
            "and drop repeated items in the client"
        )


def _clamped(shape: Number) -> Number:
    """A bound such as the largest float would take hundreds of digits to enforce."""
    if shape.low < _LARGEST < shape.high < math.inf:
        shape = shape.below(_LARGEST, False)
    if -math.inf < shape.low < -_LARGEST < shape.high:
        shape = shape.above(-_LARGEST, False)
    return shape


def children(form: Form) -> list[Node]:
    if isinstance(form, Array):
        return [*form.prefix, form.items]
    if isinstance(form, Record):
        return [*form.properties.values(), *(node for _, node in form.patterns), form.rest]
    return []


def _pruned(form: Form, inhabited: set[Node]) -> Form | None:
    def kept(node: Node) -> Node:
        return node if node in inhabited else NEVER

    if isinstance(form, Array):
        nodes = [*map(kept, children(form))]
        most = min(form.most, nodes.index(NEVER)) if NEVER in nodes else form.most
        if most <= len(form.prefix):
            form = Array(form.prefix[: int(most)], NEVER, form.least, most)
        return form if form.least <= most else None
    if isinstance(form, Record):
        if not all(form.properties[name] in inhabited for name in form.required):
            return None
        patterns = [(regex, kept(node)) for regex, node in form.patterns]
        if form.least and all(node == NEVER for _, node in [*patterns, (None, kept(form.rest))]):
            return None
        properties = {name: kept(node) for name, node in form.properties.items()}
        return replace(form, properties=properties, patterns=patterns, rest=kept(form.rest))
    return form
