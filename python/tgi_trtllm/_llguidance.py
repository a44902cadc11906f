"""JSON Schemas and regular expressions as token masks, with llguidance."""

import json
import math
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cache, lru_cache
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from numpy.typing import NDArray

from tgi_trtllm._contract import Grammar
from tgi_trtllm._schema import SchemaError, is_misread, plain_schema

# One optional space after a separator. Free whitespace lets a weak model pad for ever.
# A schema may not ask for the keywords that cannot be enforced to be skipped.
_JSON_STYLE: Any = {
    "whitespace_flexible": False,
    "item_separator": ", ?",
    "key_separator": ": ?",
    "lenient": False,
}
_COMPILED_GRAMMARS = 128
_MAX_OPTIONAL_RUN = 480
"""Each property that may come next is four items to llguidance's parser, which gives up in the
middle of an answer at 2,000. Raising that would let one mask take seconds."""
_MAX_FORCED_BYTES = 2000
"""llguidance works out all the text that a grammar forces next, so as to tokenize it as the model
expects. For `(a{1000}){1000}` that takes seconds."""
_COUNT = re.compile(r'(\))?\{(\d{1,9})[,}]|"min(?:Length|Items)": ?(\d{1,9})')


class GrammarError(Exception):
    pass


class Grammars:
    """Compiles grammars for one tokenizer. Any thread may call it."""

    def __init__(self, tokenizer_json: str, eos_token_ids: Sequence[int], vocab_size: int) -> None:
        self._eos_token_ids = [token for token in eos_token_ids if token < vocab_size]
        self._vocab_size = vocab_size
        self._compiled = lru_cache(_COMPILED_GRAMMARS)(self._compile)
        # Indexing the vocabulary holds the GIL, so it cannot wait until streams are running.
        self._tokenizer: LLTokenizer | None = None
        self._unusable = "the model has no end-of-sequence token to end a grammar with"
        if self._eos_token_ids:
            try:
                self._tokenizer = LLTokenizer(tokenizer_json, eos_token=self._eos_token_ids[0])
            except ValueError as error:
                self._unusable = f"grammars do not work with this model's tokenizer: {error}"

    def check(self, grammar: Grammar) -> str | None:
        """Why the grammar cannot be enforced, or None."""
        try:
            self.start(grammar).mask()
        except GrammarError as error:
            return str(error)
        return None

    def translate(self, grammar: Grammar) -> Grammar | str:
        """What another user of llguidance must be given to enforce the grammar, or why none can."""
        return self.check(grammar) or self._compiled(grammar)[0]

    def start(self, grammar: Grammar) -> "Matcher":
        _, matcher = self._compiled(grammar)
        return Matcher(matcher.deep_copy(), self._eos_token_ids, self._vocab_size)

    def _compile(self, grammar: Grammar) -> tuple[Grammar, LLMatcher]:
        """A schema is rewritten only if llguidance refuses it, or would not enforce it."""
        if grammar.kind == "regex" or self._tokenizer is None:
            return grammar, self._matcher(grammar)
        with suppress(GrammarError, ValueError, RecursionError):
            json.loads(grammar.source, object_hook=_refuse_misread)
            return grammar, self._matcher(grammar)
        try:
            plain = Grammar("json_schema", plain_schema(grammar.source))
        except SchemaError as error:
            raise GrammarError(str(error)) from error
        return plain, self._matcher(plain)

    def _matcher(self, grammar: Grammar) -> LLMatcher:
        if self._tokenizer is None:
            raise GrammarError(self._unusable)
        try:
            if grammar.kind == "regex":
                source = LLMatcher.grammar_from_regex(grammar.source)
            else:
                json.loads(grammar.source, object_hook=_refuse_long_optional_runs)
                source = LLMatcher.grammar_from_json_schema(grammar.source, overrides=_json_style())
            if _longest_repetition(grammar.source) > _MAX_FORCED_BYTES:
                source = _without_forcing(source)
            matcher = LLMatcher(self._tokenizer, source, log_level=0)
        except (ValueError, RecursionError) as error:
            raise GrammarError(str(error)) from error
        _raise_if_broken(matcher)
        return matcher


class Matcher:
    """One sequence's place in its grammar."""

    def __init__(self, matcher: LLMatcher, eos_token_ids: list[int], vocab_size: int) -> None:
        self._matcher = matcher
        self._eos_token_ids = eos_token_ids
        self._words = -(-vocab_size // 32)

    def accept(self, token: int) -> None:
        if token not in self._eos_token_ids:
            self._matcher.consume_token(token)

    def mask(self) -> NDArray[np.int32]:
        allowed = np.frombuffer(self._matcher.compute_bitmask(), dtype=np.uint32)[: self._words]
        _raise_if_broken(self._matcher)
        # A model may have more logits than its tokenizer has tokens.
        mask = np.zeros(self._words, dtype=np.uint32)
        mask[: len(allowed)] = allowed
        complete = self._matcher.is_accepting()
        for token in self._eos_token_ids:
            word, bit = token // 32, np.uint32(1 << token % 32)
            mask[word] = mask[word] | bit if complete else mask[word] & ~bit
        return mask.view(np.int32)


@cache
def _json_style() -> Any:
    """Early releases, such as the one in NVIDIA's image, take the separators as plain text."""
    tokenizer = LLTokenizer("byte")
    source = LLMatcher.grammar_from_json_schema('{"type": "array"}', overrides=_JSON_STYLE)
    if LLMatcher(tokenizer, source, log_level=0).consume_tokens(tokenizer.tokenize_str("[1,2]")):
        return _JSON_STYLE
    return _JSON_STYLE | {"item_separator": ", ", "key_separator": ": "}


def _longest_repetition(source: str) -> int:
    """Roughly, and rather too high: every repeated group is taken to hold all the others."""
    groups, single = [], 1
    for group, count, size in _COUNT.findall(source):
        if group or size:
            groups.append(int(count or size) or 1)
        else:
            single = max(single, int(count))
    return single * math.prod(sorted(groups)[-12:])


def _without_forcing(source: str) -> str:
    [grammar] = json.loads(source)["grammars"]
    rules = grammar.get("lark_grammar") or f"start: %json {json.dumps(grammar['json_schema'])}"
    return LLMatcher.grammar_from_lark(f'%llguidance {{"no_forcing": true}}\n{rules}')


def _refuse_misread(schema: dict[str, Any]) -> dict[str, Any]:
    if is_misread(schema):
        raise GrammarError
    return schema


def _refuse_long_optional_runs(schema: dict[str, Any]) -> dict[str, Any]:
    properties, required = schema.get("properties"), schema.get("required")
    if isinstance(properties, dict):
        needed = set(map(str, required)) if isinstance(required, list) else set()
        run = 0
        for name in properties:
            run = 0 if name in needed else run + 1
            if run > _MAX_OPTIONAL_RUN:
                raise GrammarError(
                    f"an object has over {_MAX_OPTIONAL_RUN} optional properties in a row. List "
                    "some in `required`, or group them in nested objects"
                )
    return schema


def _raise_if_broken(matcher: LLMatcher) -> None:
    if matcher.is_error():
        # What follows is the parser's state and the whole grammar.
        reason = matcher.get_error().split("\n<state>")[0].strip()
        raise GrammarError("no text fits it" if reason.startswith("NoExtension") else reason)
