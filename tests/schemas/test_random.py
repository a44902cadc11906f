"""Random schemas, patterns and ranges, judged by `jsonschema` and `re`."""

import itertools
import os
import re
from fractions import Fraction
from random import Random

from jsonschema import Draft202012Validator

from tests.schemas.engines import needs_xgrammar, on_both_engines, with_xgrammar
from tgi_trtllm._schema import SchemaError

EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", 100))
SCALARS = [None, True, False, 0, 1, 2, -1, 1.5, "", "a", "b", "ab", "é"]
FEW = [None, 1, 2, "a", "b", [], {}]
VALUES = [
    *SCALARS,
    *(list(items) for length in range(3) for items in itertools.product(FEW, repeat=length)),
    *({name: value} for name in ("a", "b", "ab") for value in FEW),
    *(
        dict(zip(names, values, strict=True))
        for names in ("ab", "ba", "ac")
        for values in itertools.product(FEW[:4], repeat=2)
    ),
    {},
]
TYPES = ["null", "boolean", "integer", "number", "string", "array", "object"]


def random_schema(random, depth):
    def inner():
        return random_schema(random, depth - 1)

    def names():
        return random.sample("ab", random.randint(1, 2))

    simple = [
        lambda: {"type": random.choice(TYPES)},
        lambda: {"type": random.sample(TYPES, 3)},
        lambda: {"enum": random.sample(SCALARS, 4) + random.sample(VALUES, 1)},
        lambda: {"required": names()},
        lambda: {"pattern": random.choice(["^a", "b$", "^$", "[^a]"])},
        lambda: {
            random.choice(["minimum", "exclusiveMaximum", "multipleOf"]): random.randint(1, 2)
        },
        lambda: {
            random.choice(["min", "max"])
            + random.choice(["Length", "Items", "Properties"]): random.randint(0, 2)
        },
        lambda: {"dependentRequired": {"a": ["b"]}},
        lambda: {"uniqueItems": True, "items": {"enum": [1, 2, "a"]}},
    ]
    single = ["not", "items", "additionalProperties", "propertyNames", "unevaluatedProperties"]
    nested = [
        lambda: {random.choice(single): inner()},
        lambda: {"not": inner()},
        lambda: {random.choice(["allOf", "anyOf", "prefixItems"]): [inner(), inner()]},
        lambda: {"oneOf": [inner() for _ in range(random.randint(2, 3))]},
        lambda: {"properties": {name: inner() for name in names()}},
        lambda: {"properties": {"a": {"$ref": "#"}}},
        lambda: {"patternProperties": {pattern: inner() for pattern in ("^a", "b$")}},
        lambda: {"if": inner(), "then": inner(), "else": inner()},
        lambda: {"dependentSchemas": {"b": inner()}},
    ]
    if random.random() < 0.05:
        return random.random() < 0.5
    makers = random.choices(simple + nested * 2 * (depth > 0), k=random.randint(1, 2 + (depth > 1)))
    return {key: value for make in makers for key, value in make().items()}


@on_both_engines
def test_no_grammar_allows_what_its_schema_forbids(engine):
    allowed = 0
    for seed in range(EXAMPLES):
        schema = random_schema(Random(seed), 2 + seed % 2)
        try:
            allows = engine(schema)
        except SchemaError:
            continue
        validator = Draft202012Validator(schema)
        for value in filter(allows, VALUES):
            assert validator.is_valid(value), (schema, value)
            allowed += 1
    assert allowed > 20 * EXAMPLES


def random_pattern(random, depth):
    def piece():
        if depth and random.random() < 0.4:
            opener = random.choice(["(", "(?:", "(?=", "(?!"])
            count = random.choice(["", "?", "*"]) if opener in ("(", "(?:") else ""
            return f"{opener}{random_pattern(random, depth - 1)}){count}"
        if random.random() < 0.25:
            return random.choice("^$")
        atom = random.choice(["a", "é", ".", '[^a"]', r"\S", r"[\\a-c]", r"[^\u00e9]", '"'])
        return atom + random.choice(["", "", "*", "+", "?", "{2}", "{0,9}"])

    options = range(random.choice([1, 1, 2]))
    return "|".join("".join(piece() for _ in range(random.randint(1, 3))) for _ in options)


@on_both_engines
def test_a_pattern_matches_as_in_python(engine):
    texts = ["".join(chars) for n in range(4) for chars in itertools.product('aé"🐳', repeat=n)]
    for seed in range(EXAMPLES):
        pattern = random_pattern(Random(seed), 2)
        matching = [text for text in texts if re.search(pattern, text)]
        try:
            allowed = list(filter(engine({"type": "string", "pattern": pattern}), texts))
        except SchemaError as error:
            assert not matching or "repeated group" in str(error), pattern
            continue
        # For xgrammar, a long repetition may hold no escape.
        assert set(allowed) <= set(matching), pattern
        assert all(text in allowed for text in matching if '"' not in text), pattern


@needs_xgrammar
def test_a_range_holds_exactly_its_numbers():
    edges = [-120, -10.5, -1, -0.25, 0, 0.05, 1, 5, 9.99, 10, 57, 120, 1000]
    numbers = sorted({round(e + d, 3) for e in edges for d in (0, 0.001, -0.001, 0.5, 1, -1, 10)})
    numbers = [int(number) if number == int(number) else number for number in numbers]
    for seed in range(EXAMPLES):
        random = Random(seed)
        keywords = (
            random.choice(["minimum", "exclusiveMinimum"]),
            random.choice(["maximum", "exclusiveMaximum"]),
        )
        bounds = list(zip(keywords, sorted(random.sample(edges, 2)), strict=True))
        schema = dict(random.sample(bounds, random.randint(1, 2)))
        steps = [None, None, 1, 2, 5, 20, 0.01, 0.25] + [3, 1.5] * (len(schema) == 2)
        step = random.choice(steps)
        expected = [
            number
            for number in filter(Draft202012Validator(schema).is_valid, numbers)
            if not step or Fraction(str(number)) % Fraction(str(step)) == 0
        ]
        schema |= {"type": "number"} | ({"multipleOf": step} if step else {})
        try:
            assert list(filter(with_xgrammar(schema), numbers)) == expected, schema
        except SchemaError as error:
            assert not expected or "multiples between" in str(error), schema
