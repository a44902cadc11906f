"""Writes a reduced schema with only the keywords that llguidance enforces."""

import json
import math
import re
from typing import Any

from tgi_trtllm._schema.graph import Form, Graph, children, reduce_schema
from tgi_trtllm._schema.limits import SchemaError
from tgi_trtllm._schema.regex import tree
from tgi_trtllm._schema.regex.tree import ANYTHING, Op, Regex
from tgi_trtllm._schema.shapes import ANY, NEVER, Array, Constant, Node, Number, Record, String

_MAX_LEVELS = 300
"""llguidance recurses through references, and about a thousand overflow a thread's stack."""
_NUDGE = 1e-9
_EXCLUDES_AN_ESCAPE = re.compile(r'\[\^(?:[^]\\"]|\\[^\\"]){0,50}(?:"|\\["\\])')


def plain_schema(source: str) -> str:
    graph = reduce_schema(source)
    try:
        _check_depth(graph, graph.root, {ANY, NEVER}, _MAX_LEVELS)
        return json.dumps(_Writer(graph).write())
    except RecursionError:
        raise SchemaError("a pattern nests too deeply") from None


def _check_depth(graph: Graph, node: Node, seen: set[Node], room: int) -> None:
    if not room:
        raise SchemaError(f"with its parts combined, it nests over {_MAX_LEVELS} levels")
    seen.add(node)
    for form in graph.forms[node]:
        for child in children(form):
            if child not in seen:
                _check_depth(graph, child, seen, room - 1)


class _Writer:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._names: dict[Node, str] = {}
        self._pending: list[Node] = []
        self._patterns: dict[Regex, str] = {}

    def write(self) -> Any:
        root = self._reference(self._graph.root)
        definitions = {self._names[node]: self._define(node) for node in self._pending}
        return {"$defs": definitions, **root}

    def _reference(self, node: Node) -> Any:
        if node in (ANY, NEVER):
            return {} if node == ANY else False
        if node not in self._names:
            self._names[node] = str(len(self._names))
            self._pending.append(node)
        return {"$ref": f"#/$defs/{self._names[node]}"}

    def _define(self, node: Node) -> Any:
        forms = self._graph.forms[node]
        values = [form.value for form in forms if isinstance(form, Constant)]
        options = [self._form(form) for form in forms if not isinstance(form, Constant)]
        options += [{"enum": values}] if values else []
        return options[0] if len(options) == 1 else {"anyOf": options}

    def _form(self, form: Form) -> dict[str, Any]:
        if isinstance(form, Number):
            return _number(form)
        if isinstance(form, String):
            parts = form.regex.parts if form.regex.op is Op.INTERSECT else [form.regex]
            patterns = [{"pattern": self._pattern(part)} for part in parts if part != ANYTHING]
            return {
                "type": "string",
                **_sizes(form, "Length"),
                **({"allOf": patterns} if patterns else {}),
            }
        if isinstance(form, Array):
            return {
                "type": "array",
                "prefixItems": list(map(self._reference, form.prefix)),
                "items": self._reference(form.items),
                **_sizes(form, "Items"),
            }
        return self._record(form) if isinstance(form, Record) else {"const": form.value}

    def _record(self, form: Record) -> dict[str, Any]:
        patterns = {}
        for regex, node in form.patterns:
            # In a schema, a pattern also applies to the listed names that it matches.
            taken = [name for name in form.properties if self._graph.automata.matches(regex, name)]
            regex = tree.intersect(regex, tree.complement(tree.union(*map(tree.literal, taken))))
            if not self._graph.automata.is_empty(regex):
                patterns[self._pattern(regex)] = self._reference(node)
        return {
            "type": "object",
            "properties": {name: self._reference(node) for name, node in form.properties.items()},
            "required": [name for name in form.properties if name in form.required],
            "patternProperties": patterns,
            "additionalProperties": self._reference(form.rest),
            **_sizes(form, "Properties"),
        }

    def _pattern(self, regex: Regex) -> str:
        if regex not in self._patterns:
            self._patterns[regex] = f"^{_text(self._graph.automata.plain(regex))}$"
        return self._patterns[regex]


def is_misread(schema: dict[str, Any]) -> bool:
    """Whether llguidance would accept these keywords, and let a value through that breaks them."""
    patterns = [schema.get("pattern")]
    patterns += names if isinstance(names := schema.get("patternProperties"), dict) else ()
    if any(isinstance(each, str) and _EXCLUDES_AN_ESCAPE.search(each) for each in patterns):
        return True
    bounds = [schema.get(name) for name in ("minimum", "maximum")]
    excluded = [schema.get(name) for name in ("exclusiveMinimum", "exclusiveMaximum")]
    numbers = [bound for bound in bounds + excluded if isinstance(bound, int | float)]
    numbers = [number for number in numbers if not isinstance(number, bool)]
    return excluded != [None, None] and len(numbers) > 1 and max(numbers) < min(numbers) + 1


def _number(form: Number) -> dict[str, Any]:
    # llguidance allows 0 in a range from above 0 to 0.5.
    if not form.is_integer and _NUDGE < form.high - form.low < 1:
        form = form.above(form.low + _NUDGE * form.low_is_open, False)
        form = form.below(form.high - _NUDGE * form.high_is_open, False)
    schema: dict[str, Any] = {"type": "integer" if form.is_integer else "number"}
    if form.low > -math.inf:
        schema["exclusiveMinimum" if form.low_is_open else "minimum"] = form.low
    if form.high < math.inf:
        schema["exclusiveMaximum" if form.high_is_open else "maximum"] = form.high
    if form.step and form.step != 1:
        schema["multipleOf"] = int(form.step) if form.is_integer else float(form.step)
    return schema


def _sizes(form: String | Array | Record, of: str) -> dict[str, Any]:
    sizes = {f"min{of}": form.least, f"max{of}": form.most}
    return {key: size for key, size in sizes.items() if size < math.inf and (size or "max" in key)}


def _text(regex: Regex) -> str:
    if regex.op is Op.CHARS:
        ranges = regex.parts
        # llguidance lets a class with all the control characters match `\"` and `\\` too.
        if not all(any(low <= point <= high for low, high in ranges) for point in b'"\\'):
            ranges = tree.inverted([*tree.inverted(ranges), (0, 0)])
        text = "".join(_char(a) if a == b else f"{_char(a)}-{_char(b)}" for a, b in ranges)
        return f"[{text}]" if text else r"[^\s\S]"
    parts = list(map(_text, regex.parts))
    if regex.op is Op.REPEAT:
        part = parts[0] if regex.parts[0].op in (Op.CHARS, Op.UNION) else f"({parts[0]})"
        return f"{part}{{{regex.low},{'' if regex.high == math.inf else regex.high}}}"
    return "".join(parts) if regex.op is Op.CONCAT else f"({'|'.join(parts)})"


def _char(point: int) -> str:
    return chr(point) if point < 128 and chr(point).isalnum() else f"\\x{{{point:x}}}"
