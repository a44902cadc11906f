"""Folds a string's limits on length into its regular expression."""

import math

from tgi_trtllm._schema.regex import tree
from tgi_trtllm._schema.regex.automata import Automata
from tgi_trtllm._schema.regex.tree import ANY_CHAR, NOTHING, Op, Regex, lengths
from tgi_trtllm._schema.shapes import String

_MAX_COUNTED = 32
"""Counting multiplies the states of an automaton, and xgrammar scans the vocabulary for each."""


def string_regex(form: String, automata: Automata) -> Regex:
    regex, (shortest, longest) = form.regex, lengths(form.regex)
    if regex.op is Op.REPEAT and regex.parts[0].op is Op.CHARS:
        return tree.repeat(regex.parts[0], max(regex.low, form.least), min(regex.high, form.most))
    if longest > form.most <= _MAX_COUNTED:
        return tree.intersect(regex, tree.repeat(ANY_CHAR, form.least, form.most))
    if shortest < form.least:
        regex = tree.intersect(regex, tree.repeat(ANY_CHAR, form.least))
    return _within(automata.plain(regex), int(form.most)) if longest > form.most else regex


def _within(regex: Regex, most: int) -> Regex:
    """Some of the matches, with none too long: the parts that can grow share the room."""
    shortest, longest = lengths(regex)
    if longest <= most or shortest > most:
        return regex if longest <= most else NOTHING
    if regex.op is Op.UNION:
        return tree.union(*(_within(part, most) for part in regex.parts))
    if regex.op is Op.REPEAT:
        [part] = regex.parts
        least, size = lengths(part)
        count = most // size if size <= most else math.isqrt(most // max(int(least), 1)) // 2
        count = int(min(regex.high, max(regex.low, count, 1)))
        return tree.repeat(_within(part, most // count), regex.low, count)
    parts, spare = list(regex.parts), most - int(shortest)
    spans = list(map(lengths, parts))
    # Those that need least go first, and leave what they do not use to the others.
    order = sorted(range(len(parts)), key=lambda n: spans[n][1] - spans[n][0])
    for done, n in enumerate(order):
        parts[n] = _within(parts[n], int(spans[n][0]) + spare // (len(parts) - done))
        spare -= max(int(lengths(parts[n])[1] - spans[n][0]), 0)
    return tree.concat(*parts)
