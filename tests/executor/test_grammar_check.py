"""What may reach xgrammar 0.1.32, judged against that release itself."""

import itertools
import json
import re
from typing import Literal

import jsonschema
import numpy as np
import psutil
import pydantic
import pytest

from tests.executor.stand_in import ROOT
from tests.support.models import model_folder
from tgi_trtllm._backends.grammar import XGrammarCheck, xgrammar
from tgi_trtllm._backends.grammar import check as check_module
from tgi_trtllm._backends.grammar.bounds import bounds_fault
from tgi_trtllm._backends.grammar.helper import grammar_fault
from tgi_trtllm._contract import Grammar

pytestmark = pytest.mark.skipif(bool(xgrammar.unavailable()), reason="needs xgrammar 0.1.32")

INTEGER, STRING = {"type": "integer"}, {"type": "string"}


def fault(grammar):
    kind = "regex" if isinstance(grammar, str) else "json_schema"
    return grammar_fault(
        xgrammar.Compiler(), kind, grammar if kind == "regex" else json.dumps(grammar)
    )


def allows(schema, text):
    return xgrammar.matches(xgrammar.Compiler().compile("json_schema", json.dumps(schema)), text)


def having(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


@pytest.mark.parametrize(
    "grammar",
    [r"\p{L}", "(?i)a", "a(?=b)", "(", having(a=False), {**INTEGER, "minimum": 0.5}, {"enum": []}],
)
def test_what_would_throw_in_the_forward_pass_is_refused(grammar):
    assert fault(grammar).startswith("xgrammar cannot compile it: ")


@pytest.mark.parametrize(
    ("schema", "invalid", "named"),
    [
        ({**INTEGER, "multipleOf": 5}, 7, "multipleOf"),
        (having(a={"items": {**INTEGER, "multipleOf": 5}}), {"a": [7]}, "#/properties/a/items"),
        ({"$ref": "#/$defs/a", "$defs": {"a": {**INTEGER, "multipleOf": 5}}}, 7, "#/$defs/a"),
        ({**INTEGER, "minimum": 5, "maximum": 120}, 121, "121"),
        ({"type": "number", "minimum": 0, "maximum": 1}, 1.5, "maximum"),
        ({"type": ["integer", "null"], "exclusiveMinimum": 0, "minimum": 5}, 1, "minimum"),
        ({"minimum": 3}, 1, "without a `type`"),
        ({"type": "array", "items": INTEGER, "uniqueItems": True}, [1, 1], "uniqueItems"),
        ({"type": "array", "items": INTEGER, "contains": {"const": 2}}, [1], "contains"),
        ({**INTEGER, "not": {"const": 1}}, 1, "not"),
        ({**INTEGER, "if": {"const": 1}, "then": False}, 1, "if"),
        ({"allOf": [INTEGER, {"minimum": 3}]}, "a", "allOf"),
        ({"oneOf": [INTEGER, {"type": "number"}]}, 1, "oneOf"),
        ({**INTEGER, "anyOf": [{}]}, "a", "`type` beside `anyOf`"),
        ({"$ref": "#/$defs/a", "$defs": {"a": INTEGER}, "minimum": 3}, 1, "beside `$ref`"),
        ({"$ref": "#a", "$defs": {"a": {"$anchor": "a", **INTEGER}}}, "a", "$ref"),
        ({**STRING, "enum": ["a", 1]}, 1, "`type` beside `enum`"),
        ({"type": "object", "required": ["a"]}, {}, "`a` is required"),
        ({"properties": {"a": INTEGER}, "additionalProperties": True}, {"a": "x"}, "optional"),
        ({**having(b=INTEGER), "propertyNames": {"pattern": "^[a-z]$"}}, {"a": 1}, "propertyNames"),
        ({**having(a=INTEGER), "dependentRequired": {"a": ["b"]}}, {"a": 1}, "dependentRequired"),
        ({**STRING, "pattern": "^a+$", "maxLength": 2}, "aaa", "maxLength"),
        ({**STRING, "format": "date", "maxLength": 2}, "2020-01-01", "maxLength"),
        (
            having(a=having(title=INTEGER), b=having(title=STRING)),
            {"a": {"title": 1}, "b": {"title": 1}},
            "#/properties/b: xgrammar takes it for #/properties/a",
        ),
    ],
)
def test_what_xgrammar_would_not_enforce_is_refused(schema, invalid, named):
    assert not jsonschema.Draft202012Validator(schema).is_valid(invalid)
    assert allows(schema, json.dumps(invalid))
    assert named in fault(schema)


@pytest.mark.parametrize(("pattern", "broken"), [("^.+$", '"a"b"'), ("a|b", '"a'), (r"\S", '"\\"')])
def test_a_pattern_that_would_break_the_json_is_refused(pattern, broken):
    assert allows({**STRING, "pattern": pattern}, broken)
    assert fault({**STRING, "pattern": pattern}).startswith("#/pattern: ")


@pytest.mark.parametrize(
    ("pattern", "wrong"), [(r"\Aa", "Aa"), ("[^é]", "é"), (r"[^\u00e9]", "é"), ("[a&&b]", "&")]
)
def test_a_regex_that_xgrammar_misreads_is_refused(pattern, wrong):
    assert xgrammar.matches(xgrammar.Compiler().compile("regex", pattern), wrong)
    assert "xgrammar" in fault(pattern)


def test_no_range_that_passes_lets_a_number_through():
    edges = [-1000, -120, -11, -1, 0, 1, 3, 9, 10, 57, 100, 120, 999]
    ranges = [{"minimum": low, "maximum": high} for low, high in itertools.combinations(edges, 2)]
    keywords = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
    ranges += [{keyword: edge} for keyword in keywords for edge in edges]
    passed = 0
    for kind, bounds in itertools.product(("integer", "number"), ranges):
        if bounds_fault(kind, bounds) is None:
            passed += 1
            grammar = xgrammar.Compiler().compile(
                "json_schema", json.dumps({"type": kind, **bounds})
            )
            numbers = (
                range(-1100, 1100) if kind == "integer" else np.arange(-1100, 1100, 0.75).tolist()
            )
            validator = jsonschema.Draft202012Validator(bounds)
            allowed = (n for n in numbers if xgrammar.matches(grammar, str(n)))
            assert all(map(validator.is_valid, allowed)), (kind, bounds)
    assert passed > 20


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    lives: int = pydantic.Field(ge=1, le=9)


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    friends: list["Dog"] = []


class Owner(pydantic.BaseModel):
    name: str = pydantic.Field(max_length=20, description="In full")
    code: str = pydantic.Field(pattern=r"^(A|B)\d{3}$")
    age: int | None = pydantic.Field(ge=0)
    pet: Cat | Dog = pydantic.Field(discriminator="kind")
    scores: dict[str, float]


@pytest.mark.parametrize(
    "grammar",
    [
        Owner.model_json_schema(),
        {"type": "object"},
        {},
        {"type": ["string", "null"], "enum": ["a", None]},
        {"type": "object", "anyOf": [having(a=INTEGER), having(b=STRING)]},
        # A keyword's name is harmless as the name of a property.
        having(multipleOf=INTEGER, pattern={**STRING, "format": "uuid"}),
        having(a=having(title=STRING), b=having(title={**STRING, "description": "Short"})),
        r"(yes|no), \d+\.\d{2} [^,\n]*\-é",
    ],
)
def test_what_people_send_passes(grammar):
    assert fault(grammar) is None


@pytest.fixture(scope="module")
def tokenizer_json():
    return (model_folder() / "tokenizer.json").read_text()


def test_a_special_token_cannot_stand_for_its_text(tokenizer_json):
    tokenizer = xgrammar.describe_tokenizer(tokenizer_json, [2], 49152 + 32)
    grammar = xgrammar.Compiler(tokenizer).compile("regex", "[^a]*")
    mask = np.empty(49152 // 32 + 1, np.int32)
    xgrammar.matcher(grammar).fill_next_token_bitmask(mask, 0, False)
    allowed = np.unpackbits(mask.view(np.uint8), bitorder="little")
    # <|endoftext|>, the EOS token, "!", and padding beyond the tokenizer.
    assert allowed[[0, 2, 17, 49152]].tolist() == [0, 1, 1, 0]


def test_the_check_outlives_a_slow_grammar_and_a_dead_helper(tokenizer_json, monkeypatch):
    before = set(psutil.Process().children())
    with XGrammarCheck(tokenizer_json, [2], 49152) as check:
        assert check(Grammar("regex", "a+")) is None
        [helper] = set(psutil.Process().children()) - before
        helper.suspend()
        with monkeypatch.context() as patch:
            patch.setattr(check_module, "COMPILE_SECONDS", 0.1)
            assert "more than 0.1 s" in check(Grammar("regex", "b+"))
        assert check(Grammar("regex", "b+")) is None
        [helper] = set(psutil.Process().children()) - before
        helper.kill()
        assert check(Grammar("regex", "a+")) is None
        check(Grammar("regex", "c+"))  # It may find the helper dead, or dying.
        assert "Unicode" in check(Grammar("regex", r"\p{L}"))
    assert set(psutil.Process().children()) == before


def test_the_tests_install_the_release_that_is_pinned():
    project = (ROOT / "pyproject.toml").read_text()
    assert re.findall(r"xgrammar==([\d.]+)", project) == [xgrammar.XGRAMMAR_VERSION]
