"""Which of the library's two grammar engines is used, and the check that goes with it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from tgi_trtllm import _llguidance as llguidance
from tgi_trtllm._backends.grammar import XGrammarCheck, xgrammar
from tgi_trtllm._backends.link import GrammarCheck
from tgi_trtllm._backends.llmapi.resumed_grammar import pack_vocabulary
from tgi_trtllm._model.files import read_json_if_present
from tgi_trtllm._model.model import Model


@dataclass(frozen=True)
class GuidedDecoding:
    tokenizer: Any
    """The library reads grammars through it, so it is the router's own."""
    engine: str | None = None
    check: GrammarCheck | None = None
    special_token_ids: Sequence[int] = ()
    """Special tokens, which the engine would take for their text although the answer omits it."""
    vocabulary: str | None = None
    """For a `ResumedGrammar`. llguidance has none: it may give up within an answer, and a logits
    processor has no way to fail a single request."""


@contextmanager
def open_grammars(
    model: Model, tokenizer_json: str, eos_token_ids: Sequence[int], vocab_size: int
) -> Iterator[GuidedDecoding]:
    from tokenizers import Tokenizer
    from transformers import PreTrainedTokenizerFast

    core = Tokenizer.from_str(tokenizer_json)
    # The library ends a grammar with one token. The tokenizer's is the one that a chat model uses.
    own = read_json_if_present(model.tokenizer_folder / "tokenizer_config.json").get("eos_token")
    own = own.get("content") if isinstance(own, dict) else own
    eos_ids = {core.id_to_token(id): id for id in eos_token_ids}
    eos_ids.pop(None, None)
    end = own if own in eos_ids else next(iter(eos_ids), None)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, eos_token=end)

    if end is None:
        yield GuidedDecoding(tokenizer)
    elif xgrammar.unavailable():
        # What other releases of xgrammar fail to enforce is not known. llguidance says so itself.
        check = llguidance.Grammars(tokenizer_json, [eos_ids[end]], vocab_size).translate
        yield GuidedDecoding(tokenizer, "llguidance", check)
    else:
        added = core.get_added_tokens_decoder().items()
        special = {id for id, token in added if token.special and id < vocab_size}
        with XGrammarCheck(tokenizer_json, [eos_ids[end]], vocab_size) as helper:
            banned, vocabulary = sorted(special - {eos_ids[end]}), pack_vocabulary(helper.tokenizer)
            yield GuidedDecoding(tokenizer, "xgrammar", helper, banned, vocabulary)
