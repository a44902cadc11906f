"""Works out which names an object may have, and what each holds."""

import math
from collections.abc import Iterator
from dataclasses import replace

from tgi_trtllm._schema.excluding import Excluder
from tgi_trtllm._schema.matching import Matcher
from tgi_trtllm._schema.regex import tree
from tgi_trtllm._schema.regex.tree import ANYTHING, Regex
from tgi_trtllm._schema.shapes import ANY, NEVER, Constant, Node, Object, Record, String, both


def records(shape: Object, matcher: Matcher, excluder: Excluder) -> list[Record]:
    forbidden = [name for name, _ in shape.narrowed]
    names = dict.fromkeys([*shape.names, *sorted(shape.required), *forbidden])
    properties = {name: matcher.property(shape, name) for name in names}
    patterns = [(regex, _value(shape, own, matcher)) for regex, own in _regions(shape, matcher)]
    rest = _value(shape, set(), matcher)

    rules = [source["propertyNames"] for source in shape.sources if "propertyNames" in source]
    listed, allowed = _names(rules, matcher, excluder)
    if allowed != ANYTHING:
        properties |= {name: matcher.property(shape, name) for name in listed}
        for name in properties.keys() - set(listed):
            if not matcher.automata.matches(allowed, name):
                properties[name] = NEVER
        unmatched = tree.complement(tree.union(*(regex for regex, _ in patterns)))
        patterns = [(tree.intersect(r, allowed), n) for r, n in [*patterns, (unmatched, rest)]]
        patterns = [each for each in patterns if not matcher.automata.is_empty(each[0])]
        rest = NEVER

    is_silent = not any("additionalProperties" in source for source in shape.sources)
    lists_some = any(s.get("properties") or s.get("patternProperties") for s in shape.sources)
    record = Record(properties, shape.required, patterns, rest, is_silent and lists_some)
    return list(_counted(record, shape.least, shape.most, matcher))


def _regions(shape: Object, matcher: Matcher) -> list[tuple[Regex, set[str]]]:
    """Splits the names that match any pattern by which of the patterns they match."""
    regions: list[tuple[Regex, set[str]]] = []
    patterns = {p: s for s in shape.sources for p in s.get("patternProperties", ())}
    for pattern, source in patterns.items():
        regex = alone = matcher.pattern(source, pattern)
        split = []
        for region, own in regions:
            if matcher.automata.is_empty(shared := tree.intersect(region, regex)):
                split.append((region, own))
            else:
                apart = tree.intersect(region, tree.complement(regex))
                split += [(shared, own | {pattern}), (apart, own)]
                alone = tree.intersect(alone, tree.complement(region))
        split.append((alone, {pattern}))
        regions = [region for region in split if not matcher.automata.is_empty(region[0])]
    return regions


def _value(shape: Object, matched: set[str], matcher: Matcher) -> Node:
    """What a property holds whose name is not listed, and matches just these patterns."""
    node = ANY
    for source in shape.sources:
        own = [s for p, s in source.get("patternProperties", {}).items() if p in matched]
        for schema in own or [source.get("additionalProperties", True)]:
            node = both(node, matcher.node(schema))
    return node


def _names(rules: list[object], matcher: Matcher, excluder: Excluder) -> tuple[list[str], Regex]:
    """What `propertyNames` allows: the names that it lists, and the others."""
    listed, others = [], []
    for shape in excluder.shapes(both(ANY, sum(map(matcher.node, rules), ANY))):
        if isinstance(shape, String):
            sized = tree.repeat(tree.ANY_CHAR, shape.least, shape.most)
            others.append(tree.intersect(shape.regex, sized))
        elif isinstance(shape, Constant) and isinstance(shape.value, str):
            listed.append(shape.value)
    return listed, tree.union(*others)


def _counted(record: Record, least: int, most: float, matcher: Matcher) -> Iterator[Record]:
    """Decides optional properties one by one, until the bounds hold or concern only other names."""
    pending = [record]
    while pending:
        record = pending.pop()
        properties, required = record.properties, record.required
        matcher.budget.spend(1 + len(properties) // 2)
        optional = [n for n, node in properties.items() if n not in required and node != NEVER]
        has_others = record.rest != NEVER or any(node != NEVER for _, node in record.patterns)
        listed = len(required) + len(optional)
        if len(required) > most or (listed < least and not has_others):
            continue
        if not optional:
            yield replace(record, least=least if least > listed else 0, most=most)
        elif len(required) >= least and most == math.inf:
            yield record
        elif len(required) >= least and listed <= most and not record.patterns:
            yield replace(record, rest=NEVER)
        elif len(required) == most:
            pending.append(replace(record, properties=properties | dict.fromkeys(optional, NEVER)))
        else:
            pending.append(replace(record, properties=properties | {optional[0]: NEVER}))
            pending.append(replace(record, required=required | {optional[0]}))
