"""xgrammar's C++ core, called as TensorRT-LLM calls it."""

import importlib.machinery
import importlib.metadata
import importlib.util
import json
import sys
from collections.abc import Sequence
from functools import cache
from typing import Any, TypedDict

XGRAMMAR_VERSION = "0.1.32"
"""The release inside the pinned TensorRT-LLM."""

_THREADS = 8


class TokenizerDescription(TypedDict):
    """The fields of `GuidedDecoding` in `backends/trtllm/src/config.rs`."""

    vocabulary: list[str]
    tokenizer_json: str
    eos_token_ids: list[int]


def unavailable() -> str | None:
    """Why grammars cannot be checked here, if they cannot."""
    try:
        found = importlib.metadata.version("xgrammar")
    except importlib.metadata.PackageNotFoundError:
        found = "none"
    if found == XGRAMMAR_VERSION:
        return None
    return f"checking them needs xgrammar {XGRAMMAR_VERSION}, and the one installed is {found}"


def describe_tokenizer(
    tokenizer_json: str, eos_token_ids: Sequence[int], size: int
) -> TokenizerDescription:
    tokenizer = json.loads(tokenizer_json)
    pieces = tokenizer["model"]["vocab"]
    if isinstance(pieces, list):  # Unigram: pairs of a piece and its score, in order.
        pieces = {piece: id for id, (piece, _) in enumerate(pieces)}
    spelling = {id: piece for piece, id in pieces.items()}
    for token in tokenizer.get("added_tokens") or ():
        # xgrammar would let a special token stand for its own text, which the answer then lacks.
        # It never allows an empty one.
        spelling[token["id"]] = "" if token.get("special") else token["content"]
    return TokenizerDescription(
        vocabulary=[spelling.get(id, "") for id in range(size)],
        tokenizer_json=tokenizer_json,
        eos_token_ids=[id for id in eos_token_ids if id < size],
    )


@cache
def _core() -> Any:
    """The extension alone: the package around it takes seconds to import PyTorch."""
    if loaded := sys.modules.get("xgrammar.xgrammar_bindings"):
        return loaded
    package = importlib.util.find_spec("xgrammar")
    folders = package.submodule_search_locations if package else []
    spec = importlib.machinery.PathFinder.find_spec("xgrammar_bindings", folders)
    if spec is None or spec.loader is None:
        raise ImportError(f"xgrammar {XGRAMMAR_VERSION} is not installed")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


class Compiler:
    def __init__(self, tokenizer: TokenizerDescription | None = None) -> None:
        """Without a tokenizer, its grammars can only match text."""
        core = _core()
        if tokenizer is None:
            info = core.TokenizerInfo([""], 0, 1, [0], False)
        else:
            found = core.TokenizerInfo._detect_metadata_from_hf(tokenizer["tokenizer_json"])
            metadata, vocabulary = json.loads(found), tokenizer["vocabulary"]
            info = core.TokenizerInfo(
                vocabulary,
                metadata["vocab_type"],
                len(vocabulary),
                tokenizer["eos_token_ids"],
                metadata["add_prefix_space"],
            )
        self.vocab_size: int = info.vocab_size
        self._compiler = core.GrammarCompiler(info, _THREADS if tokenizer else 1, False, -1)

    def compile(self, kind: str, source: str) -> Any:
        if kind == "regex":
            return self._compiler.compile_regex(source)
        if kind == "ebnf":
            return self._compiler.compile_grammar(source, "root")
        # The defaults of the C++ call: any whitespace, no indent or separators, strict mode.
        return self._compiler.compile_json_schema(source, True, None, None, True, None)


def matcher(grammar: Any, *, needs_stop_token: bool = True) -> Any:
    return _core().GrammarMatcher(grammar, None, not needs_stop_token, -1)


def matches(grammar: Any, text: str) -> bool:
    state = matcher(grammar, needs_stop_token=False)
    return bool(state.accept_string(text, False) and state.is_terminated())
