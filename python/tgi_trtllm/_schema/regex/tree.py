"""A regular expression as a value. The constructors simplify, so equal languages mostly compare
equal, which keeps an automaton of derivatives finite."""

import math
from collections.abc import Iterable
from enum import IntEnum
from typing import Any, NamedTuple

from tgi_trtllm._schema.limits import TooComplex

Ranges = tuple[tuple[int, int], ...]
"""Code points, as sorted and separate ranges that include both ends."""

UNICODE: Ranges = ((0, 0xD7FF), (0xE000, 0x10FFFF))
_MAX_SIZE = 200_000
_MAX_DEPTH = 300
"""Hashing a tuple recurses in C, with no check on the stack."""


class Op(IntEnum):
    CHARS = 0
    CONCAT = 1
    UNION = 2
    REPEAT = 3
    INTERSECT = 4
    COMPLEMENT = 5


class Regex(NamedTuple):
    op: Op
    parts: tuple[Any, ...]
    """`Ranges` for CHARS, and otherwise expressions."""
    low: int = 0
    high: float = 0
    nullable: bool = False
    size: int = 1
    depth: int = 1
    is_plain: bool = True
    """It holds no intersection or complement."""


def _make(op: Op, parts: Iterable[Regex], nullable: bool, low: int = 0, high: float = 0) -> Regex:
    parts = tuple(parts)
    size = 1 + sum(part.size for part in parts)
    depth = 1 + max((part.depth for part in parts), default=0)
    if size > _MAX_SIZE or depth > _MAX_DEPTH:
        raise TooComplex("a pattern is too large")
    is_plain = op < Op.INTERSECT and all(part.is_plain for part in parts)
    return Regex(op, parts, low, high, nullable, size, depth, is_plain)


def merged(ranges: Iterable[tuple[int, int]]) -> Ranges:
    result: list[tuple[int, int]] = []
    for low, high in sorted(ranges):
        if result and low <= result[-1][1] + 1:
            result[-1] = result[-1][0], max(high, result[-1][1])
        else:
            result.append((low, high))
    return tuple(result)


def inverted(ranges: Iterable[tuple[int, int]]) -> Ranges:
    taken = merged([(-1, -1), *ranges, (0xD800, 0xDFFF), (0x110000, 0x110000)])
    return tuple((taken[n][1] + 1, taken[n + 1][0] - 1) for n in range(len(taken) - 1))


def chars(ranges: Iterable[tuple[int, int]]) -> Regex:
    ranges = inverted(inverted(ranges))
    return Regex(Op.CHARS, ranges, size=1 + len(ranges) // 8)


NOTHING = chars(())
EMPTY = Regex(Op.CONCAT, (), nullable=True)
ANY_CHAR = chars(UNICODE)


def _flat(op: Op, parts: Iterable[Regex]) -> list[Regex]:
    return [inner for part in parts for inner in (part.parts if part.op is op else (part,))]


def concat(*parts: Regex) -> Regex:
    flat = _flat(Op.CONCAT, parts)
    if NOTHING in flat:
        return NOTHING
    return flat[0] if len(flat) == 1 else _make(Op.CONCAT, flat, all(p.nullable for p in flat))


def repeat(part: Regex, low: int = 0, high: float = math.inf) -> Regex:
    if low > high:
        return NOTHING
    if part == EMPTY or high == 0:
        return EMPTY
    if part == NOTHING:
        return NOTHING if low else EMPTY
    return (
        part if low == high == 1 else _make(Op.REPEAT, [part], not low or part.nullable, low, high)
    )


ANYTHING = repeat(ANY_CHAR)


def union(*parts: Regex) -> Regex:
    options = sorted(set(_flat(Op.UNION, parts)) - {NOTHING})
    if ANYTHING in options:
        return ANYTHING
    if len(options) < 2:
        return options[0] if options else NOTHING
    return _make(Op.UNION, options, any(option.nullable for option in options))


def intersect(*parts: Regex) -> Regex:
    each = sorted(set(_flat(Op.INTERSECT, parts)) - {ANYTHING})
    nullable = all(part.nullable for part in each)
    if NOTHING in each or EMPTY in each:
        return EMPTY if nullable else NOTHING
    if len(each) < 2:
        return each[0] if each else ANYTHING
    return _make(Op.INTERSECT, each, nullable)


def complement(part: Regex) -> Regex:
    if part in (NOTHING, ANYTHING):
        return ANYTHING if part == NOTHING else NOTHING
    if part.op is Op.COMPLEMENT:
        inner: Regex = part.parts[0]
        return inner
    return _make(Op.COMPLEMENT, [part], not part.nullable)


def literal(text: str) -> Regex:
    return concat(*(Regex(Op.CHARS, ((ord(char), ord(char)),)) for char in text))


def lengths(regex: Regex) -> tuple[float, float]:
    """No match is shorter than the first, or longer than the second."""
    if regex.op in (Op.CHARS, Op.COMPLEMENT):
        return (1, 1) if regex.op is Op.CHARS else (0, math.inf)
    spans = [lengths(part) for part in regex.parts]
    least, most = [span[0] for span in spans], [span[1] for span in spans]
    if regex.op is Op.CONCAT:
        return sum(least), sum(most)
    if regex.op is Op.REPEAT:
        return least[0] * regex.low, most[0] and most[0] * regex.high
    return (min(least), max(most)) if regex.op is Op.UNION else (max(least), min(most))
