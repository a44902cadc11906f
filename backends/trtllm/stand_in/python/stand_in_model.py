"""Draws the stand-in Executor's tokens from the embedded engine, by the Executor's own rules."""

from collections import Counter
from pathlib import Path

import numpy as np

from tgi_trtllm._backends.grammar import xgrammar
from tgi_trtllm._contract import Request, Sampling
from tgi_trtllm._embedded.engine import Engine
from tgi_trtllm._options import BackendOptions

BANNED = -1e9


class Constraint:
    """As in the Executor, a token reaches the matcher only when the next mask is wanted, and a mask
    after EOS throws."""

    def __init__(self, grammar, vocab_size):
        self._matcher = xgrammar.matcher(grammar)
        self._words = -(-vocab_size // 32)
        self._drawn = []

    def accept(self, token):
        self._drawn.append(token)

    def mask(self):
        while self._drawn:
            self._matcher.accept_token(self._drawn.pop(0), False)
        mask = np.empty(self._words, np.int32)
        self._matcher.fill_next_token_bitmask(mask, 0, False)
        return mask


class Model:
    def __init__(self, checkpoint, batch_size, seq_len, step_tokens, kv_tokens, reuse, guided):
        options = BackendOptions(
            device="cpu",
            max_batch_size=batch_size,
            max_total_tokens=seq_len,
            max_batch_prefill_tokens=step_tokens,
            max_batch_total_tokens=kv_tokens,
            prefix_caching=reuse,
        )
        self._engine = Engine.load(Path(checkpoint), options)
        self._cached = {}
        if guided:
            vocabulary, tokenizer_json, stops = guided
            self._compiler = xgrammar.Compiler(
                {"vocabulary": vocabulary, "tokenizer_json": tokenizer_json, "eos_token_ids": stops}
            )

    def add(self, id, given):
        """Runs inside the forward pass, so a grammar that does not compile fails the batch."""
        constraint = None
        if given["guide"]:
            grammar = self._compiler.compile(*given["guide"])
            constraint = Constraint(grammar, self._engine.limits.vocab_size)
        # The Executor subtracts these two after the temperature has divided the logits.
        frequency = given["frequency_penalty"] * given["temperature"]
        presence = given["presence_penalty"] * given["temperature"]
        bias = Counter(given["bias"])
        # And it counts the prompt too, but for the part that it is told to ignore.
        for token, count in Counter(given["prompt"][given["prompt_ignore_length"] :]).items():
            bias[token] -= presence + frequency * count
        for [token] in given["bad_words"]:
            bias[token] = BANNED
        filters = {name: given[name] for name in ("temperature", "top_k", "top_p", "min_p", "seed")}
        request = Request(
            id,
            given["prompt"],
            given["max_tokens"],
            min_new_tokens=given["min_tokens"],
            stop_token_ids=[given["end_id"]] if given["end_id"] >= 0 else [],
            sampling=Sampling(
                **({} if given["greedy"] else filters),
                repetition_penalty=given["repetition_penalty"],
                frequency_penalty=frequency,
                presence_penalty=presence,
            ),
            logit_bias=[(token, value) for token, value in bias.items() if value],
            logprobs=True,
            cache_namespace=given["salt"],
        )
        self._engine.add(request, constraint=constraint)
        self._cached[id] = 0

    def remove(self, id):
        if self._cached.pop(id, None) is not None:
            self._engine.cancel(id)

    def forward(self):
        draws = []
        for update in self._engine.step().as_updates():
            if update.id not in self._cached:
                continue
            if update.end == "failed":
                raise RuntimeError(update.error)
            if update.prefill:
                self._cached[update.id] = update.prefill.cached_tokens
            draws += [(update.id, t.id, t.logprob, self._cached[update.id]) for t in update.tokens]
        return draws
