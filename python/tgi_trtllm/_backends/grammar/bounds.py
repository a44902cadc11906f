"""Whether xgrammar keeps numbers within their bounds.

It turns a range into a regular expression over digits, and often a wrong one: integers from 5 to
120 include 121, and numbers from 0 to 1 include 1.5. Such an expression can only go wrong where a
digit departs from a bound's or the length changes, so those numbers are tried on it.
"""

import json
import operator
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

from tgi_trtllm._backends.grammar.xgrammar import Compiler, matches

BOUNDS = {
    "minimum": operator.ge,
    "exclusiveMinimum": operator.gt,
    "maximum": operator.le,
    "exclusiveMaximum": operator.lt,
}
# As many as xgrammar writes.
_DECIMALS = 6


def bounds_fault(kind: str, schema: dict[str, Any]) -> str | None:
    bounds = {key: schema[key] for key in BOUNDS if key in schema}
    if not bounds:
        return None
    grammar = Compiler().compile("json_schema", json.dumps({"type": kind, **bounds}))
    limits = [(BOUNDS[key], Decimal(str(value))) for key, value in bounds.items()]
    candidates = {text for _, limit in limits for text in _near(limit, kind == "number")}
    for text in sorted(candidates, key=lambda text: (len(text), text)):
        if not all(holds(Decimal(text), limit) for holds, limit in limits) and matches(
            grammar, text
        ):
            return f"xgrammar would allow {text} despite {json.dumps(bounds)}"
    return None


def _near(limit: Decimal, fractions: bool) -> Iterator[str]:
    whole, _, decimals = f"{abs(limit):.{_DECIMALS}f}".partition(".")
    lengths = range(1, len(whole) + 3)
    wholes = {str(int(digits)) for digits in _departures(whole)}
    wholes |= {digit + fill * (n - 1) for n in lengths for digit in "19" for fill in "09"}
    wholes.add("0")
    texts = set(wholes)
    if fractions:
        texts |= {f"{digits}.{tail}" for digits in wholes for tail in ("0", "5", "9" * _DECIMALS)}
        texts |= {f"{whole}.{tail.rstrip('0') or '0'}" for tail in _departures(decimals)}
    for text in texts:
        yield from (text, f"-{text}")


def _departures(digits: str) -> Iterator[str]:
    """The same up to some position, any digit there, and all 0 or all 9 after it."""
    for position in range(len(digits)):
        for digit in "0123456789":
            for fill in "09":
                yield digits[:position] + digit + fill * (len(digits) - position - 1)
