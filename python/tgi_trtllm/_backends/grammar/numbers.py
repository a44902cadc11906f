"""The JSON texts of a range of numbers, as a regular expression."""

import math
from decimal import Decimal
from fractions import Fraction

from tgi_trtllm._schema import SchemaError
from tgi_trtllm._schema.regex.tree import (
    ANYTHING,
    EMPTY,
    NOTHING,
    Regex,
    chars,
    complement,
    concat,
    intersect,
    literal,
    repeat,
    union,
)
from tgi_trtllm._schema.shapes import Number, exact

_MAX_LISTED = 400
_SAFE_DIGITS = 15
"""With more, a number near a bound that it may not reach could be rounded onto it."""


def _digit(low: int = 0, high: int = 9) -> Regex:
    return chars([(48 + low, 48 + high)] if low <= high else [])


_DIGITS, _POINT, _MINUS = repeat(_digit()), literal("."), literal("-")
_WHOLE = union(literal("0"), concat(_digit(1), _DIGITS))
_FRACTION = repeat(concat(_POINT, _digit(), _DIGITS), 0, 1)


def number_regex(form: Number) -> Regex:
    if form == Number():
        sign = repeat(union(literal("+"), _MINUS), 0, 1)
        exponent = concat(union(literal("e"), literal("E")), sign, repeat(_digit(), 1, 2))
        return concat(repeat(_MINUS, 0, 1), _WHOLE, _FRACTION, repeat(exponent, 0, 1))
    unsigned = _unsigned(form)
    if unsigned is None:
        return union(*(literal(_text(factor * (form.step or 1))) for factor in _few(form)))
    positive = (
        _from(form.low, form.low_is_open),
        complement(_from(form.high, not form.high_is_open)),
    )
    negative = (
        _from(-form.high, form.high_is_open),
        complement(_from(-form.low, not form.low_is_open)),
    )
    below_zero = intersect(unsigned, *negative, _from(0, True))
    return union(intersect(unsigned, *positive), concat(_MINUS, below_zero))


def _unsigned(form: Number) -> Regex | None:
    """The multiples of the step, if their last digits tell them."""
    if form.step is None:
        opened = [(form.low, form.low_is_open), (form.high, form.high_is_open)]
        bounds = [
            _text(exact(abs(bound))).partition(".")
            for bound, is_open in opened
            if is_open and bound
        ]
        places = [max(_SAFE_DIGITS - len(whole), len(fraction)) for whole, _, fraction in bounds]
        most = min(places, default=math.inf)
        return concat(_WHOLE, repeat(concat(_POINT, repeat(_digit(), 1, most)), 0, 1))
    if form.is_integer:
        step = int(form.step)
        places = [places for places in range(7) if 10**places % step == 0]
        if not places or 10 ** places[0] // step > _MAX_LISTED:
            return None
        ends = range(0, 10 ** places[0], step)
        long = union(*(literal(f"{end:0{places[0]}}" if places[0] else "") for end in ends))
        return union(concat(_digit(1), _DIGITS, long), *(literal(str(end)) for end in ends))
    if (1 / form.step).denominator != 1 or 1 / form.step > 10**_SAFE_DIGITS:
        return None
    places = [places for places in range(_SAFE_DIGITS + 1) if 10**places == 1 / form.step]
    if places:
        return concat(_WHOLE, repeat(concat(_POINT, repeat(_digit(), 1, places[0])), 0, 1))
    if 1 / form.step > _MAX_LISTED:
        return None
    ends = range(1, int(1 / form.step))
    tails = [".0", "", *(_text(end * form.step).removeprefix("0") for end in ends)]
    return concat(_WHOLE, union(*map(literal, tails)))


def _few(form: Number) -> range:
    if math.inf in (-form.low, form.high) or form.multiples()[_MAX_LISTED:]:
        raise SchemaError(
            f"`multipleOf` {_text(form.step or Fraction(1))} needs a `minimum` and a `maximum` "
            f"with at most {_MAX_LISTED} multiples between them"
        )
    return form.multiples()


def _from(bound: float, is_open: bool) -> Regex:
    """Among unsigned decimals, those above the bound, or on it unless it is open."""
    if bound < 0 or bound == math.inf:
        return ANYTHING if bound < 0 else NOTHING
    whole, _, fraction = _text(exact(abs(bound))).partition(".")
    # Built from the last digit: each choice is to exceed the bound here, or to equal it and go on.
    tail = concat(_DIGITS, _digit(1), _DIGITS) if is_open else _DIGITS
    for digit in map(int, reversed(fraction)):
        tail = union(concat(_digit(digit + 1), _DIGITS), concat(_digit(digit, digit), tail))
    tail = union(concat(_POINT, tail), NOTHING if is_open or fraction else EMPTY)
    for after, digit in enumerate(map(int, reversed(whole))):
        larger = concat(_digit(digit + 1), repeat(_digit(), after, after), _FRACTION)
        tail = union(larger, concat(_digit(digit, digit), tail))
    return union(tail, concat(repeat(_digit(), len(whole) + 1), _FRACTION))


def _text(number: Fraction | int) -> str:
    if number.denominator == 1:
        return str(number.numerator)
    return f"{Decimal(number.numerator) / number.denominator:f}"
