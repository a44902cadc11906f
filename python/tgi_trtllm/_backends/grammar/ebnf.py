"""Writes a JSON Schema as a grammar in xgrammar's EBNF.

xgrammar's own conversion drops many keywords in silence, lets numbers out of their ranges, and
does not escape what a pattern matches.
"""

import json
import math
from collections.abc import Callable, Iterator

from tgi_trtllm._backends.grammar.numbers import number_regex
from tgi_trtllm._backends.grammar.strings import string_regex
from tgi_trtllm._schema import Graph, SchemaError, reduce_schema
from tgi_trtllm._schema.graph import Form
from tgi_trtllm._schema.limits import TooComplex
from tgi_trtllm._schema.regex import tree
from tgi_trtllm._schema.regex.tree import ANYTHING, UNICODE, Op, Ranges, Regex
from tgi_trtllm._schema.shapes import NEVER, Array, Constant, Node, Number, Record

# One optional space after a separator. Free whitespace lets a weak model pad for ever.
_COMMA, _COLON, _QUOTE = '"," " "?', '":" " "?', r'"\""'
_ESCAPED = tree.merged([(0, 0x1F), (0x22, 0x22), (0x5C, 0x5C)])
_HEX = "[0-9a-fA-F]"
# A surrogate is valid only in a pair.
_ANY_ESCAPE = [
    r'["\\/bfnrt]',
    f'"u" [0-9a-cefA-CEF] {_HEX} {_HEX} {_HEX}',
    f'"u" [dD] [0-7] {_HEX} {_HEX}',
    rf'"u" [dD] [89abAB] {_HEX} {_HEX} "\\u" [dD] [c-fC-F] {_HEX} {_HEX}',
]
_MAX_POSITIONS = 8
_MAX_POSITIONS_OF_FREE_TEXT = 500
_MAX_SCANS = 16
_FEW_CHARACTERS = 16
"""A state that allows no more rules out most of the vocabulary at its first byte."""
_NAME_STATES = 16
"""Telling other names from the listed ones takes a state for each of their characters."""


def schema_ebnf(source: str) -> str:
    return _Writer(reduce_schema(source)).write()


class _Writer:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._rules: list[str] = []
        self._names: dict[object, str] = {}
        self._pending: list[Node] = []

    def write(self) -> str:
        self._rules.append(f"root ::= {self._node(self._graph.root)}")
        for node in self._pending:
            options = " | ".join(map(self._form, self._graph.forms[node]))
            self._rules.append(f"{self._names['node', node]} ::= {options}")
        return "\n".join(self._rules)

    def _name(self, key: object) -> str:
        return self._names.setdefault(key, f"r{len(self._names)}")

    def _rule(self, body: str) -> str:
        """Equal rules are one, since xgrammar compiles each."""
        if body not in self._names:
            self._rules.append(f"{self._name(body)} ::= {body}")
        return self._names[body]

    def _node(self, node: Node) -> str:
        forms = self._graph.forms[node]
        if not any(isinstance(form, Array | Record) for form in forms):
            return self._rule(" | ".join(map(self._form, forms)))
        if ("node", node) not in self._names:
            self._pending.append(node)
        return self._name(("node", node))

    def _form(self, form: Form) -> str:
        if isinstance(form, Constant):
            return _literal(json.dumps(form.value, ensure_ascii=False))
        if isinstance(form, Number):
            return self._automaton(number_regex(form), lambda ranges: [_class(ranges)], '""')
        if isinstance(form, Array):
            return self._array(form)
        if isinstance(form, Record):
            return self._object(form)
        return self._string(string_regex(form, self._graph.automata))

    def _array(self, form: Array) -> str:
        items = [self._node(node) for node in form.prefix]
        if form.items != NEVER and not items:
            items = [self._node(form.items)]
        body = ""
        if form.items != NEVER:
            more = f"({_COMMA} {self._node(form.items)})"
            body = _repeated(more, max(form.least - len(items), 0), form.most - len(items))
        for position, item in reversed(list(enumerate(items))):
            body = f"{_COMMA if position else ''} {item} {body}"
            if position >= form.least:
                body = f"{self._rule(body)}?"
        return f'"[" {body} "]"'

    def _object(self, form: Record) -> str:
        # What follows a place, if no property came before it and if one did.
        first = later = '""'
        if other := self._other_property(form):
            count = len(form.required)
            least, most = max(form.least - count, 0), form.most - count
            if most:
                more = f"({_COMMA} {other})"
                some = f"{other} {_repeated(more, max(least - 1, 0), most - 1)}"
                first = self._rule(some if least else f'"" | {some}')
                later = self._rule(_repeated(more, least, most))
        firsts = [first]
        for name, node in reversed(form.properties.items()):
            if node == NEVER:
                continue
            member = f"{_literal(json.dumps(name, ensure_ascii=False))} {_COLON} {self._node(node)}"
            if name in form.required:
                firsts, later = [f"{member} {later}"], self._rule(f"{_COMMA} {member} {later}")
            else:
                member = self._rule(f"{member} {later}")
                firsts, later = [member, *firsts], self._rule(f"{_COMMA} {member} | {later}")
        return f'"{{" ({" | ".join(firsts)}) "}}"'

    def _other_property(self, form: Record) -> str | None:
        regions = list(form.patterns)
        if form.least or not form.is_open_by_default:
            regions.append((tree.complement(tree.union(*(r for r, _ in regions))), form.rest))
        automata, options = self._graph.automata, []
        for regex, node in regions:
            if node != NEVER:
                listed = [name for name in form.properties if automata.matches(regex, name)]
                regex = tree.intersect(regex, tree.complement(_like(listed)))
                if not automata.is_empty(regex):
                    options.append(f"{self._string(regex)} {_COLON} {self._node(node)}")
        if form.least and not options:
            raise SchemaError("`minProperties` asks for more names than an object may have")
        return self._rule(" | ".join(options)) if options else None

    def _string(self, regex: Regex) -> str:
        """An automaton gives quick masks, but compiling scans the vocabulary for each state."""
        if not regex.is_plain or _positions(regex) <= _MAX_POSITIONS or self._is_free_text(regex):
            return f"{_QUOTE} {self._automaton(regex, self._characters, _QUOTE)}"
        *parts, last = regex.parts if regex.op is Op.CONCAT else [regex]
        if last.op is Op.REPEAT and last.parts[0] == tree.ANY_CHAR and last.high == math.inf:
            last = tree.repeat(tree.ANY_CHAR, last.low, last.low)
            end = self._automaton(ANYTHING, self._characters, _QUOTE)
        else:
            end = _QUOTE
        return self._rule(f"{_QUOTE} {self._inside(tree.concat(*parts, last))} {end}")

    def _is_free_text(self, regex: Regex) -> bool:
        """Runs of any length that may hold quotes, such as a patch's lines, between fixed words.
        Only an automaton allows their escapes, and few of its states need a scan."""
        repeats = list(_repeats(regex))
        if (
            _positions(regex) > _MAX_POSITIONS_OF_FREE_TEXT
            or any(each.low > 1 or 1 < each.high < math.inf for each in repeats)
            or not any(each.high > 1 and _has_quote(each.parts[0]) for each in repeats)
        ):
            return False
        try:
            dfa = self._graph.automata.dfa(regex)
        except TooComplex:
            return False
        sizes = (sum(b - a + 1 for on in moves.values() for a, b in on) for _, moves in dfa)
        return sum(size > _FEW_CHARACTERS for size in sizes) <= _MAX_SCANS

    def _inside(self, regex: Regex) -> str:
        if regex.op is Op.CHARS:
            return f"({' | '.join(self._characters(regex.parts))})"
        if regex.op is Op.REPEAT:
            [part] = regex.parts
            # Repeating anything but a class makes a mask take milliseconds, so no escapes.
            raw = _unescaped(part.parts) if part.op is Op.CHARS else ()
            item = _class(raw) if raw else f"({self._inside(part)})"
            return _repeated(item, regex.low, regex.high)
        parts = list(map(self._inside, regex.parts))
        return (" ".join(parts) or '""') if regex.op is Op.CONCAT else f"({' | '.join(parts)})"

    def _automaton(self, regex: Regex, spell: Callable[[Ranges], list[str]], end: str) -> str:
        if (regex, end, 0) not in self._names:
            dfa = self._graph.automata.dfa(regex)
            if not dfa:
                raise SchemaError("the constraints on one of its values contradict each other")
            names = [self._name((regex, end, state)) for state in range(len(dfa))]
            for name, (accepts, moves) in zip(names, dfa, strict=True):
                # xgrammar compiles `rule ::= [class] rule` without scanning the vocabulary.
                options = [f"{way} {names[to]}" for to, on in moves.items() for way in spell(on)]
                self._rules.append(f"{name} ::= {' | '.join([end] * accepts + options)}")
        return self._names[regex, end, 0]

    def _characters(self, ranges: Ranges) -> list[str]:
        """The ways in which a JSON string holds one of them."""
        if not ranges:
            raise SchemaError("one of its patterns matches nothing")
        raw = _unescaped(ranges)
        points = [n for low, high in ranges for n in range(low, min(high, 0x5C) + 1)]
        escapes = [json.dumps(chr(n))[2:-1] for n in points if n < 0x20 or n in (0x22, 0x5C)]
        if not escapes:
            return [_class(raw)]
        options = _ANY_ESCAPE if ranges == UNICODE else map(_literal, escapes)
        escape = f'"\\\\" {self._rule(" | ".join(options))}'
        return [_class(raw), escape] if raw else [escape]


def _unescaped(ranges: Ranges) -> Ranges:
    return tree.inverted([*tree.inverted(ranges), *_ESCAPED])


def _repeats(regex: Regex) -> Iterator[Regex]:
    if regex.op is Op.REPEAT:
        yield regex
    if regex.op is not Op.CHARS:
        for part in regex.parts:
            yield from _repeats(part)


def _has_quote(regex: Regex) -> bool:
    return regex.op is Op.CHARS and any(low <= ord('"') <= high for low, high in regex.parts)


def _positions(regex: Regex) -> float:
    """The characters of the expression, with its counted repetitions written out."""
    if regex.op is Op.CHARS:
        return 1
    count = max(regex.low + 1 if regex.high == math.inf else regex.high, 1)
    return count * sum(map(_positions, regex.parts))


def _like(names: list[str]) -> Regex:
    """The names, or if they are many, everything that begins as one of them does."""
    length = max(map(len, names), default=0)
    while length > 1 and sum(map(len, {name[:length] for name in names})) > _NAME_STATES:
        length = min(length - 1, _NAME_STATES)
    cut = (
        tree.concat(tree.literal(n[:length]), ANYTHING if n[length:] else tree.EMPTY) for n in names
    )
    return tree.union(*cut)


def _repeated(item: str, least: int, most: float) -> str:
    if most == math.inf:
        return f"{item}{{{least},}}" if least else f"{item}*"
    return f"{item}{{{least},{int(most)}}}" if most else '""'


def _class(ranges: Ranges) -> str:
    excluded = tree.inverted(ranges)
    # xgrammar can exclude only ASCII characters.
    negated = excluded and excluded[-1][1] < 0x80
    spans = (
        _char(a) if a == b else f"{_char(a)}-{_char(b)}"
        for a, b in (excluded if negated else ranges)
    )
    return f"[{'^' if negated else ''}{''.join(spans)}]"


def _literal(text: str) -> str:
    return f'"{"".join(_char(ord(char)) for char in text)}"'


def _char(point: int) -> str:
    if point < 0x80 and chr(point).isalnum():
        return chr(point)
    return f"\\u{point:04x}" if point <= 0xFFFF else f"\\U{point:08x}"
