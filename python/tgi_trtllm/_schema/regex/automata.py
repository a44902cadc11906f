"""Questions about regular expressions, answered with Brzozowski's derivatives."""

from bisect import bisect_right
from collections.abc import Iterator
from itertools import pairwise

from tgi_trtllm._schema.limits import Budget, TooComplex
from tgi_trtllm._schema.regex import tree
from tgi_trtllm._schema.regex.parse import parse
from tgi_trtllm._schema.regex.tree import EMPTY, NOTHING, Op, Ranges, Regex

_MAX_STATES = 2000

Dfa = list[tuple[bool, dict[int, Ranges]]]
"""For each state, whether it accepts and the characters that lead to each other state. The first
is the start, and every state can reach one that accepts. With no states, nothing matches."""


class Automata:
    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._parsed: dict[str, Regex] = {}
        self._derivatives: dict[tuple[Regex, int], Regex] = {}
        self._empty: dict[Regex, bool] = {}

    def parse(self, pattern: str) -> Regex:
        if pattern not in self._parsed:
            self._budget.spend(4 * len(pattern) + 200 * pattern.lower().count("\\p"))
            self._parsed[pattern] = parse(pattern)
        return self._parsed[pattern]

    def matches(self, regex: Regex, text: str) -> bool:
        for char in text:
            if regex in (NOTHING, tree.ANYTHING):
                break
            regex = self._derive(regex, ord(char))
        return regex.nullable

    def is_empty(self, regex: Regex) -> bool:
        if regex.is_plain:
            return regex == NOTHING
        if regex not in self._empty:
            self._empty[regex] = not any(state.nullable for state, _ in self._explore(regex))
        return self._empty[regex]

    def dfa(self, regex: Regex) -> Dfa:
        """The minimal automaton."""
        states = {}
        for state, moves in self._explore(regex):
            states[state] = moves
            if len(states) > _MAX_STATES:
                raise TooComplex(f"the constraints on one value need over {_MAX_STATES} states")
        states.setdefault(NOTHING, [NOTHING] * len(states[regex]))
        numbers = {state: number for number, state in enumerate(states)}
        table = [[numbers[target] for target in moves] for moves in states.values()]
        groups = self._minimize(table, [int(state.nullable) for state in states])

        dead = groups[numbers[NOTHING]]
        live = {group: n for n, group in enumerate(g for g in dict.fromkeys(groups) if g != dead)}
        alphabet, dfa = _alphabet(regex), {}
        for state, row, group in zip(states, table, groups, strict=True):
            if group != dead and group not in dfa:
                edges: dict[int, list[tuple[int, int]]] = {}
                for ranges, target in zip(alphabet, row, strict=True):
                    if groups[target] != dead:
                        edges.setdefault(live[groups[target]], []).extend(ranges)
                dfa[group] = state.nullable, {to: tree.merged(on) for to, on in edges.items()}
        return list(dfa.values())

    def plain(self, regex: Regex) -> Regex:
        """The same language with no intersection or complement, by eliminating states."""
        if regex.is_plain:
            return regex
        dfa = self.dfa(regex)
        start, end = -1, -2
        edges: dict[int, dict[int, Regex]] = {start: {0: EMPTY} if dfa else {}}
        for state, (accepts, moves) in enumerate(dfa):
            edges[state] = {target: tree.chars(ranges) for target, ranges in moves.items()}
            edges[state] |= {end: EMPTY} if accepts else {}
        # From the far end, so that a chain of states nests and is not copied.
        for state in reversed(range(len(dfa))):
            leaving = edges.pop(state)
            loop = tree.repeat(leaving.pop(state, NOTHING))
            self._budget.spend(len(edges) // 16)
            for paths in edges.values():
                if (entering := paths.pop(state, None)) is not None:
                    for target, onward in leaving.items():
                        path = tree.concat(entering, loop, onward)
                        paths[target] = tree.union(paths.get(target, NOTHING), path)
                        self._budget.spend(1 + paths[target].size // 16)
        return edges[start].get(end, NOTHING)

    def _minimize(self, table: list[list[int]], groups: list[int]) -> list[int]:
        while True:
            self._budget.spend(len(table) // 2)
            seen: dict[tuple[int, ...], int] = {}
            rows = zip(groups, table, strict=True)
            finer = [seen.setdefault((g, *map(groups.__getitem__, r)), len(seen)) for g, r in rows]
            if len(seen) == len(set(groups)):
                return finer
            groups = finer

    def _explore(self, regex: Regex) -> Iterator[tuple[Regex, list[Regex]]]:
        """Each state, the start first, with where each class of characters leads from it."""
        self._budget.spend(regex.size)
        points = [ranges[0][0] for ranges in _alphabet(regex)]
        pending, seen = [regex], {regex}
        for state in pending:
            moves = [self._derive(state, point) for point in points]
            yield state, moves
            fresh = [target for target in dict.fromkeys(moves) if target not in seen]
            seen.update(fresh)
            pending += fresh

    def _derive(self, regex: Regex, point: int) -> Regex:
        """What is left to match after one character."""
        if regex.op is Op.CHARS:
            return EMPTY if _holds(regex.parts, point) else NOTHING
        self._budget.spend(1 + regex.size // 32)
        if (known := self._derivatives.get((regex, point))) is not None:
            return known
        parts = regex.parts
        if regex.op is Op.CONCAT:
            options = []
            for position, part in enumerate(parts):
                if (left := self._derive(part, point)) != NOTHING:
                    options.append(tree.concat(left, *parts[position + 1 :]))
                if not part.nullable:
                    break
            result = tree.union(*options)
        elif regex.op is Op.REPEAT:
            more = tree.repeat(parts[0], max(regex.low - 1, 0), regex.high - 1)
            result = tree.concat(self._derive(parts[0], point), more)
        elif regex.op is Op.COMPLEMENT:
            result = tree.complement(self._derive(parts[0], point))
        else:
            combine = tree.union if regex.op is Op.UNION else tree.intersect
            result = combine(*(self._derive(part, point) for part in parts))
        self._budget.spend(3 + len(parts) // 4)
        self._derivatives[regex, point] = result
        return result


def _holds(ranges: Ranges, point: int) -> bool:
    position = bisect_right(ranges, (point, 0x110000))
    return position > 0 and point <= ranges[position - 1][1]


def _alphabet(regex: Regex) -> list[Ranges]:
    """The classes of characters that the expression does not tell apart."""
    sets, pending = {tree.UNICODE: None}, [regex]
    for part in pending:
        if part.op is Op.CHARS:
            sets[part.parts] = None
        else:
            pending += part.parts
    # At each boundary, the sets that begin or end there, as bits.
    toggles: dict[int, int] = {}
    for bit, ranges in enumerate(sets):
        for low, high in ranges:
            for boundary in (low, high + 1):
                toggles[boundary] = toggles.get(boundary, 0) ^ 1 << bit
    classes: dict[int, list[tuple[int, int]]] = {}
    inside = 0
    for low, end in pairwise(sorted(toggles)):
        inside ^= toggles[low]
        if inside & 1:
            classes.setdefault(inside, []).append((low, end - 1))
    return [tuple(ranges) for ranges in classes.values()]
