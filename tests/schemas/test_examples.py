"""What pydantic, zod and people write is enforced, or refused by name."""

import datetime
import enum
import json
from pathlib import Path
from typing import Annotated, Literal

import pydantic
import pytest
from jsonschema import Draft202012Validator
from pydantic import Field

from tests.schemas.engines import on_both_engines
from tgi_trtllm._schema import SchemaError, plain_schema

INTEGER, STRING = {"type": "integer"}, {"type": "string"}
UUID4 = "123e4567-e89b-42d3-a456-426614174000"
PATCH = r"^Begin\n([+-].*\n)+End$"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = Field(ge=1, le=9)


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"
    friends: list["Dog"] = []


class Colour(str, enum.Enum):
    RED = "red"
    BLUE = "blue"


@on_both_engines
@pytest.mark.parametrize(
    ("kind", "valid", "invalid"),
    [
        (pydantic.UUID4, UUID4, UUID4.replace("-42", "-12")),
        (Path, "/a b", 1),
        (bytes, "é", None),
        (pydantic.SecretStr, "a", []),
        (datetime.date, "2024-02-29", "2100-02-29"),
        (datetime.datetime, "2024-01-31T23:59:59.5+01:00", "2024-04-31T00:00:00Z"),
        (datetime.timedelta, "P1DT2H", "P"),
        (pydantic.HttpUrl, "https://example.com:8/a?b=c#d", "a b"),
        (pydantic.IPvAnyAddress, "::1", 1.5),
        (
            Annotated[Cat | Dog, Field(discriminator="kind")],
            {"kind": "dog", "friends": [{"kind": "dog"}]},
            {"kind": "cat", "lives": 10},
        ),
        (Annotated[float, Field(ge=0, le=1)], 0.25, 1.5),
        (Annotated[float, Field(gt=0)], 0.001, 0),
        (Annotated[int, Field(ge=0, le=120)], 120, 121),
        (Annotated[str, Field(pattern=r"^\S+@\S+$")], 'a"@b', "a @b"),
        (Annotated[str, Field(pattern=PATCH)], 'Begin\n-\tsay("\\n")\n+\nEnd', "Begin\nsay\nEnd"),
        (Annotated[str, Field(pattern="^[a-z][a-z0-9]*$", max_length=40)], "a" * 40, "a" * 41),
        (tuple[int, str], [1, "a"], [1]),
        (dict[Colour, int], {"blue": 1}, {"green": 1}),
        (Annotated[dict[str, int], Field(min_length=1, max_length=2)], {"a": 1}, {}),
    ],
)
def test_pydantics_types(engine, kind, valid, invalid):
    adapter = pydantic.TypeAdapter(kind)
    adapter.validate_json(json.dumps(valid))
    with pytest.raises(pydantic.ValidationError):
        adapter.validate_json(json.dumps(invalid))
    allows = engine(adapter.json_schema())
    assert allows(valid) and not allows(invalid)


def having(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


EITHER = {"properties": {"a": INTEGER, "b": INTEGER}}
ONE_NAME = [{"required": ["a"]}, {"required": ["b"]}]
CONDITION = {"if": {"properties": {"a": {"const": 1}}}, "then": {"required": ["b"]}}


@on_both_engines
@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        # Lookaheads, as in zod's e-mail addresses.
        ({**STRING, "pattern": r"^(?!\.)(?!.*\.\.)[a-z.]+@[a-z]+$"}, "a.b@c", "a..b@c"),
        ({**STRING, "pattern": r"^\p{Lu}+$", "format": "shout"}, "É", None),
        ({**STRING, "not": {"enum": ["a", "ab"]}}, "abc", "ab"),
        (
            {**EITHER, "oneOf": ONE_NAME},
            {"b": 1},
            {"a": 1, "b": 1},
        ),
        ({**EITHER, "dependentRequired": {"a": ["b"]}}, {"a": 1, "b": 2}, {"a": 1}),
        ({**EITHER, **CONDITION}, {"a": 2}, {"a": 1}),
        ({**EITHER, "minProperties": 1, "maxProperties": 1}, {"b": 1}, {"a": 1, "b": 1}),
        ({**EITHER, "additionalProperties": True}, {"a": 1, "c": "x"}, {"a": "x"}),
        ({"allOf": [EITHER], "unevaluatedProperties": False}, {"b": 1}, {"c": 1}),
        ({"patternProperties": {"^a": INTEGER, "b$": {"minimum": 2}}}, {"ab": 2}, {"ab": 1}),
        ({"items": {"enum": [1, 2, 3]}, "uniqueItems": True}, [3, 1], [3, 3]),
        ({"$ref": "#a", "$defs": {"a": {"$anchor": "a", **INTEGER}}, "minimum": 3}, 3, 2),
        ({"enum": [1, True, [1], {"a": None}], "not": {"const": 1}}, True, 1),
        ({"type": "number", "maximum": 1.7e308, "minimum": 0}, 10**18, -1),
        (
            having(a=having(title=INTEGER), b=having(title=STRING)),
            {"a": {"title": 1}, "b": {"title": "x"}},
            {"a": {"title": 1}, "b": {"title": 1}},
        ),
    ],
)
def test_keywords(engine, schema, valid, invalid):
    if invalid is not None:  # Python has no \p.
        validator = Draft202012Validator(schema)
        assert validator.is_valid(valid) and not validator.is_valid(invalid)
    allows = engine(schema)
    assert allows(valid) and not allows(invalid)


@pytest.mark.parametrize(
    ("schema", "named"),
    [
        (having(a={"items": STRING, "uniqueItems": True}), "#/properties/a: `uniqueItems`"),
        ({"contains": INTEGER}, "`contains`"),
        ({"oneOf": [INTEGER, {"type": "number"}]}, "#: `oneOf` needs values that break `type`"),
        ({"pattern": r"(a)\1"}, r"the escape \1"),
        ({"$ref": "https://example.com/a"}, "not in this schema"),
        ({"minLength": -1}, "`minLength`"),
        (having(a={"$ref": "#"}), "no value fits"),
        ({"allOf": [{"$ref": "#"}]}, "defined by itself"),
    ],
)
def test_a_refusal_names_its_cause(schema, named):
    with pytest.raises(SchemaError) as raised:
        plain_schema(json.dumps(schema))
    assert named in str(raised.value)


@pytest.mark.parametrize(
    "schema",
    [
        {"dependentRequired": {f"a{n}": [f"b{n}"] for n in range(60)}},
        {**STRING, "not": {"pattern": "a[ab]{60}$"}},
        {**STRING, "pattern": "a(?=b)" * 2000},
    ],
    ids=["alternatives", "states", "depth"],
)
def test_a_schema_that_would_take_years_is_refused(schema):
    with pytest.raises(SchemaError, match=r"too many ways|too large|states"):
        plain_schema(json.dumps(schema))


def test_short_cycles_that_combine_into_one_too_long_for_llguidances_stack_are_refused():
    cycles = {
        f"{length}-{n}": {"properties": {"next": {"$ref": f"#/$defs/{length}-{(n + 1) % length}"}}}
        for length in (31, 37)
        for n in range(length)
    }
    schema = {"$defs": cycles, "allOf": [{"$ref": "#/$defs/31-0"}, {"$ref": "#/$defs/37-0"}]}
    with pytest.raises(SchemaError, match="levels"):
        plain_schema(json.dumps(schema))
