"""Whether a tokenizer is the one that an engine was built for."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tgi_trtllm._errors import UserError
from tgi_trtllm._model.files import read_json, read_json_if_present
from tgi_trtllm._model.tokenizer import load_tokenizer
from tgi_trtllm._scratch import digest
from tgi_trtllm._trt_engines.engine import TrtEngine
from tgi_trtllm._trt_engines.problems import Problem

_LEAST_COVERAGE = 0.9
"""Models pad their embeddings beyond the tokenizer, by a few percent at most."""


@dataclass(frozen=True)
class Vocabulary:
    size: int
    """One more than the highest id that text or the end of an answer needs. Other added tokens
    do not count: some tokenizers declare image tokens that the text model lacks."""
    size_with_added: int
    sha256: str
    """Of the ordinary tokens, so that a new chat template or special token does not change it."""

    @staticmethod
    def read(folder: Path, *, trust_remote_code: bool) -> "Vocabulary":
        config = read_json_if_present(folder / "tokenizer_config.json")
        if (folder / "tokenizer.json").exists():
            content = read_json(folder / "tokenizer.json")
        else:
            loaded = load_tokenizer(
                folder, config, str(folder), trust_remote_code=trust_remote_code
            )
            content = json.loads(loaded.json)
        try:
            return Vocabulary._of(content, config)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise UserError(
                f"{folder / 'tokenizer.json'} holds no vocabulary ({type(error).__name__}: "
                f"{error}). Copy it again, or name another with --tokenizer-name."
            ) from None

    @staticmethod
    def _of(content: dict[str, Any], config: dict[str, Any]) -> "Vocabulary":
        tokens = content["model"]["vocab"]
        if isinstance(tokens, list):  # Unigram lists each piece with its score.
            tokens = {piece: id for id, (piece, _) in enumerate(tokens)}
        added = {token["content"]: token["id"] for token in content.get("added_tokens", [])}
        eos = config.get("eos_token")
        eos = eos.get("content") if isinstance(eos, dict) else eos
        size = 1 + max([*tokens.values(), added.get(eos, 0)])
        special = set(added.values())
        ordinary = {text: id for text, id in tokens.items() if id not in special}
        return Vocabulary(size, max([size, *(id + 1 for id in special)]), digest(ordinary))


def tokenizer_problems(
    engine: TrtEngine, folder: Path, *, trust_remote_code: bool
) -> list[Problem]:
    vocabulary = Vocabulary.read(folder, trust_remote_code=trust_remote_code)
    manifest = engine.manifest
    own = manifest is not None and vocabulary.sha256 == manifest.vocabulary_sha256
    too_few = not own and vocabulary.size_with_added < _LEAST_COVERAGE * engine.vocab_size
    if vocabulary.size > engine.vocab_size or too_few:
        fault = f"has {vocabulary.size_with_added} tokens, and the engine {engine.vocab_size}"
    elif manifest and not own:
        fault = "numbers its tokens otherwise than the one that the engine was built with"
    else:
        return []
    if manifest:
        hint = "Leave out --tokenizer-name, or name the tokenizer of " + manifest.options.model_id
    else:
        hint = "Pass the model that the engine was built from as --tokenizer-name"
    return [Problem(f"The tokenizer in {folder} {fault}. {hint}.")]
