"""Reads a schema's `pattern`, which is in ECMAScript's syntax and may match anywhere."""

import math
import re
import sys
import unicodedata
from collections.abc import Callable, Iterable
from functools import cache, lru_cache, reduce
from itertools import groupby
from typing import NamedTuple, cast

from tgi_trtllm._schema.limits import SchemaError
from tgi_trtllm._schema.regex import tree
from tgi_trtllm._schema.regex.tree import ANYTHING, EMPTY, NOTHING, Ranges, Regex

_SPACES = "\t\n\v\f\r \xa0\u1680\u2028\u2029\u202f\u205f\u3000\ufeff"
_CLASSES: dict[str, Ranges] = {
    "d": ((48, 57),),
    "w": ((48, 57), (65, 90), (95, 95), (97, 122)),
    "s": (*((ord(char), ord(char)) for char in _SPACES), (0x2000, 0x200A)),
}
_DOT = tree.chars(tree.inverted([(10, 10), (13, 13), (0x2028, 0x2029)]))
_CONTROLS = {"t": 9, "n": 10, "v": 11, "f": 12, "r": 13, "0": 0}
_QUANTIFIER = re.compile(r"(?:([*+?])|\{(\d{1,9})(,(\d{0,9}))?\})\??")
_GROUP = re.compile(r"\((?:\?(?:([=!])|:|P?<\w+>))?")
_CODE_POINT = re.compile(r"(?:x([\da-fA-F]{2})|u([\da-fA-F]{4})|[ux]\{([\da-fA-F]{1,6})\})")
_CATEGORY = re.compile(r"[pP]\{([A-Z][a-z]?)\}")


class _Rest(NamedTuple):
    """What may follow a place in the pattern, if that place is the string's start and if not."""

    at_start: Regex
    later: Regex


_Piece = Regex | Callable[[_Rest], _Rest]
"""A piece with an anchor or a lookahead has no meaning alone, so it is put before its rest."""
_ANY_REST = _Rest(ANYTHING, ANYTHING)


def parse(pattern: str) -> Regex:
    """The whole strings in which the pattern finds a match."""
    parser = _Parser(pattern)
    piece = parser.alternatives()
    if parser.at < len(pattern):
        raise SchemaError("the pattern closes a group that it did not open")
    at_start, later = _before(_ANY_REST, piece)
    if at_start == later:
        return tree.concat(ANYTHING, later)
    return tree.union(at_start, tree.concat(tree.ANY_CHAR, ANYTHING, later))


def _before(rest: _Rest, piece: _Piece) -> _Rest:
    if not isinstance(piece, Regex):
        return piece(rest)
    later = tree.concat(piece, rest.later)
    if not piece.nullable or rest.at_start == rest.later:
        return _Rest(later, later)
    takes_text = tree.intersect(piece, tree.complement(EMPTY))
    return _Rest(tree.union(rest.at_start, tree.concat(takes_text, rest.later)), later)


def _sequence(pieces: list[_Piece]) -> _Piece:
    joined: list[_Piece] = []
    for is_plain, group in groupby(pieces, lambda piece: isinstance(piece, Regex)):
        run = list(group)
        joined += [tree.concat(*cast(Iterable[Regex], run))] if is_plain else run
    if len(joined) < 2:
        return joined[0] if joined else EMPTY
    return lambda rest: reduce(_before, reversed(joined), rest)


def _either(options: list[_Piece]) -> _Piece:
    plain = [option for option in options if isinstance(option, Regex)]
    if len(plain) == len(options):
        return tree.union(*plain)

    def before(rest: _Rest) -> _Rest:
        at_start, later = zip(*(_before(rest, option) for option in options), strict=True)
        return _Rest(tree.union(*at_start), tree.union(*later))

    return before


def _start(rest: _Rest) -> _Rest:
    return _Rest(rest.at_start, NOTHING)


def _end(rest: _Rest) -> _Rest:
    return _Rest(*(tree.intersect(each, EMPTY) for each in rest))


def _lookahead(piece: _Piece, negative: bool) -> _Piece:
    ahead = [tree.complement(each) if negative else each for each in _before(_ANY_REST, piece)]
    return lambda rest: _Rest(*map(tree.intersect, rest, ahead))


class _Parser:
    def __init__(self, pattern: str) -> None:
        self._pattern = pattern
        self.at = 0

    def alternatives(self) -> _Piece:
        options: list[list[_Piece]] = [[]]
        while not self._sees(")") and self.at < len(self._pattern):
            if self._takes("|"):
                options.append([])
            else:
                options[-1].append(self._quantified(self._atom()))
        return _either([_sequence(pieces) for pieces in options])

    def _quantified(self, piece: _Piece) -> _Piece:
        if not (found := self._match(_QUANTIFIER)):
            return piece
        sign, least, comma, most = found.groups()
        if sign:
            low, high = int(sign == "+"), 1 if sign == "?" else math.inf
        else:
            low, high = int(least), (int(most) if most else math.inf) if comma else int(least)
        if isinstance(piece, Regex):
            return tree.repeat(piece, low, high)
        if high != 1:
            raise SchemaError("an anchor or a lookahead in a repeated group is not supported")
        return piece if low else _either([piece, EMPTY])

    def _atom(self) -> _Piece:
        if group := self._match(_GROUP):
            if self._sees("?"):
                raise SchemaError("lookbehinds and flags are not supported")
            inner = self.alternatives()
            if not self._takes(")"):
                raise SchemaError("the pattern has an unclosed group")
            return _lookahead(inner, group[1] == "!") if group[1] else inner
        if self._match(_QUANTIFIER):
            raise SchemaError("the pattern has a quantifier with nothing to repeat")
        fixed: dict[str, _Piece] = {"^": _start, "$": _end, ".": _DOT}
        for sign, piece in fixed.items():
            if self._takes(sign):
                return piece
        return tree.chars(self._class() if self._takes("[") else self._member())

    def _class(self) -> Ranges:
        negated = self._takes("^")
        ranges: list[tuple[int, int]] = []
        while not self._takes("]"):
            if self._sees("[:"):
                raise SchemaError("POSIX classes such as [[:alpha:]] are not supported")
            members = self._member()
            if _is_one(members) and not self._sees("-]") and self._takes("-"):
                last = self._member()
                if not _is_one(last):
                    members = (*members, (45, 45), *last)
                elif last < members:
                    raise SchemaError("the pattern has a range that ends before it begins")
                else:
                    members = ((members[0][0], last[0][0]),)
            ranges += members
        return tree.inverted(ranges) if negated else tuple(ranges)

    def _member(self) -> Ranges:
        """One character, or an escape that stands for a class."""
        if not self._takes("\\"):
            point = ord(self._next())
        elif found := self._match(_CODE_POINT):
            point = min(int(found[found.lastindex or 0], 16), sys.maxunicode)
        elif found := self._match(_CATEGORY):
            ranges = _category(found[1])
            return tree.inverted(ranges) if found[0][0] == "P" else ranges
        elif (char := self._next()).lower() in _CLASSES:
            return _CLASSES[char] if char.islower() else tree.inverted(_CLASSES[char.lower()])
        elif char.isascii() and char.isalnum() and char not in _CONTROLS:
            raise SchemaError(f"the escape \\{char} is not supported")
        else:
            point = _CONTROLS.get(char, ord(char))
        return ((point, point),)

    def _next(self) -> str:
        if self.at == len(self._pattern):
            raise SchemaError("the pattern ends inside a class or an escape")
        self.at += 1
        return self._pattern[self.at - 1]

    def _sees(self, text: str) -> bool:
        return self._pattern.startswith(text, self.at)

    def _takes(self, text: str) -> bool:
        found = self._sees(text)
        self.at += len(text) * found
        return found

    def _match(self, syntax: re.Pattern[str]) -> re.Match[str] | None:
        if found := syntax.match(self._pattern, self.at):
            self.at = found.end()
        return found


def _is_one(ranges: Ranges) -> bool:
    return len(ranges) == 1 and ranges[0][0] == ranges[0][1]


@cache
def _categories() -> list[tuple[str, int, int]]:
    runs, start = [], 0
    for name, run in groupby(unicodedata.category(chr(n)) for n in range(sys.maxunicode + 1)):
        end = start + sum(1 for _ in run)
        runs.append((name, start, end - 1))
        start = end
    return runs


@lru_cache(64)
def _category(name: str) -> Ranges:
    ranges = tree.merged(run[1:] for run in _categories() if run[0].startswith(name))
    if not ranges:
        raise SchemaError(f"\\p{{{name}}} is no general category of Unicode")
    return ranges
