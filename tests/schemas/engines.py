"""Both grammar engines, as a function from a schema to a test of JSON values."""

import json
from functools import cache

import pytest
from llguidance import LLMatcher, LLTokenizer

from tgi_trtllm._backends.grammar import xgrammar
from tgi_trtllm._backends.grammar.ebnf import schema_ebnf
from tgi_trtllm._schema import SchemaError, plain_schema


@cache
def _bytes():
    return LLTokenizer("byte")


def with_llguidance(schema):
    grammar = LLMatcher.grammar_from_json_schema(plain_schema(json.dumps(schema)))
    start = LLMatcher(_bytes(), grammar, log_level=0)
    if start.is_error():
        raise SchemaError(start.get_error())

    def allows(value):
        matcher, tokens = start.deep_copy(), _bytes().tokenize_str(_text(value))
        return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()

    return allows


def with_xgrammar(schema):
    grammar = xgrammar.Compiler().compile("ebnf", schema_ebnf(json.dumps(schema)))
    return lambda value: xgrammar.matches(grammar, _text(value))


def _text(value):
    return json.dumps(value, ensure_ascii=False)


needs_xgrammar = pytest.mark.skipif(bool(xgrammar.unavailable()), reason="needs xgrammar 0.1.32")
on_both_engines = pytest.mark.parametrize(
    "engine",
    [
        pytest.param(with_llguidance, id="llguidance"),
        pytest.param(with_xgrammar, id="xgrammar", marks=needs_xgrammar),
    ],
)
