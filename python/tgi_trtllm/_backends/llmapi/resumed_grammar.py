"""A grammar in the later segments of an answer.

The library's matcher always begins at the grammar's start, so from the second segment on our logits
processor runs one of its own. This is pickled to the library's worker with it.
"""

import json
from collections.abc import Iterable, Sequence
from functools import cache, cached_property, lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tgi_trtllm._backends.grammar import xgrammar
from tgi_trtllm._contract import Grammar

_COMPILED_GRAMMARS = 16


def pack_vocabulary(tokenizer: xgrammar.TokenizerDescription) -> str:
    """It travels with each segment, so it leaves out the merges, which xgrammar does not read."""
    rest = json.loads(tokenizer["tokenizer_json"]) | {"model": {}, "added_tokens": []}
    return json.dumps({**tokenizer, "tokenizer_json": json.dumps(rest)})


class ResumedGrammar:
    def __init__(self, vocabulary: str, grammar: Grammar, answer: Sequence[int]) -> None:
        self._vocabulary, self._grammar = vocabulary, grammar
        self._unread = list(answer)

    def accept(self, tokens: Iterable[int]) -> None:
        self._unread += tokens

    def forbidden(self, size: int) -> NDArray[np.bool_] | None:
        """For each of `size` logits. None once the grammar has ended, as in the library."""
        matcher, unread, self._unread = self._matcher, self._unread, []
        for token in unread:
            if not matcher.is_terminated():
                matcher.accept_token(token, False)
        if matcher.is_terminated():
            return None
        mask = np.empty(self._mask_words, np.int32)
        matcher.fill_next_token_bitmask(mask, 0, False)
        allowed = np.unpackbits(mask.view(np.uint8), count=size, bitorder="little")
        return ~allowed.view(np.bool_)

    @cached_property
    def _matcher(self) -> Any:
        return xgrammar.matcher(_compiled(self._vocabulary, self._grammar))

    @cached_property
    def _mask_words(self) -> int:
        return -(-_compiler(self._vocabulary).vocab_size // 32)


@cache
def _compiler(vocabulary: str) -> xgrammar.Compiler:
    return xgrammar.Compiler(json.loads(vocabulary))


@lru_cache(_COMPILED_GRAMMARS)
def _compiled(vocabulary: str, grammar: Grammar) -> Any:
    return _compiler(vocabulary).compile(grammar.kind, grammar.source)
