"""Samples every row of logits in one kernel, then again the few whose request changes them."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tgi_trtllm._contract import Sampling
from tgi_trtllm._embedded.kernels.sample import sample
from tgi_trtllm._embedded.kernels.sample.reference import SamplerInput, SamplerOutput, truncate
from tgi_trtllm._embedded.step import SlotSetup, StepInput
from tgi_trtllm._embedded.worker.state import DeviceState
from tgi_trtllm._embedded.worker.transfer import upload

UPCAST_ROWS = 128
"""Rows of logits that are upcast to float32 at a time, which bounds the memory for that."""
_EXTREME = 1e30
"""Bans a token, yet lets it be sampled if a grammar allows nothing else."""
_FOREVER = 2**62
_SPARE_COLUMNS = 16
"""After the vocabulary, where writes that mean nothing can go. Rows stay aligned."""
_NO_PENALTIES = (1, 0, 0)


class SampledRows(NamedTuple):
    """What the host knows of each row of logits."""

    slots: NDArray[np.int64]
    lengths: NDArray[np.int64]
    """A bound on its sequence's length."""


class _Biases(NamedTuple):
    """Amounts that are added to a request's logits while the position is below `until`."""

    tokens: NDArray[np.int64]
    amounts: NDArray[np.float32]
    until: NDArray[np.int64]

    @staticmethod
    def of(setup: SlotSetup) -> "_Biases":
        entries = [(token, bias, _FOREVER) for token, bias in setup.logit_bias]
        if setup.min_new_tokens:
            until = setup.prompt_length + setup.min_new_tokens - 1
            entries += [(token, -_EXTREME, until) for token in setup.stop_token_ids]
        tokens, amounts, untils = zip(*entries, strict=True) if entries else ((), (), ())
        return _Biases(
            np.array(tokens, np.int64), np.array(amounts, np.float32), np.array(untils, np.int64)
        )


class _BadWords(NamedTuple):
    """A word's last token is banned after its others, which are listed flat."""

    last_tokens: NDArray[np.int64]
    others: NDArray[np.int64]
    """[tokens, 3]: the word's number, how far before the newest token it stands, and the token."""

    @staticmethod
    def of(setup: SlotSetup) -> "_BadWords":
        others = [
            (number, distance, token)
            for number, word in enumerate(setup.bad_words)
            for distance, token in enumerate(reversed(word[:-1]))
        ]
        last_tokens = np.array([word[-1] for word in setup.bad_words], np.int64)
        return _BadWords(last_tokens, np.array(others, np.int64).reshape(-1, 3))


class _Processors(NamedTuple):
    """What changes one sequence's logits."""

    slot: int
    sampling: Sampling
    prompt_length: int
    biases: _Biases
    bad_words: _BadWords
    allowed: NDArray[np.int64]
    """Empty allows every token."""


class Sampler:
    def __init__(self, state: DeviceState) -> None:
        self._state = state
        self._device = state.device
        self._processors: dict[int, _Processors] = {}
        self._is_processed = np.zeros(state.padding_slot, bool)

    def apply(self, step: StepInput) -> None:
        for setup in step.admitted:
            self._is_processed[setup.slot] = processed = _changes_logits(setup)
            if processed:
                self._processors[setup.slot] = _Processors(
                    setup.slot,
                    setup.sampling,
                    setup.prompt_length,
                    _Biases.of(setup),
                    _BadWords.of(setup),
                    np.array(setup.allowed_token_ids, np.int64),
                )

    def sample(
        self,
        logits: Tensor,
        rows: SampledRows,
        slots: Tensor,
        positions: Tensor,
        masks: Mapping[int, NDArray[np.int32]],
    ) -> SamplerOutput:
        """Log probabilities are always those of the unchanged logits."""
        state = self._state
        how = SamplerInput(state.options[slots], state.seeds[slots], positions)
        sampled = sample(state.gpu, logits, how)
        processed = self._is_processed[rows.slots].nonzero()[0]
        for start in range(0, len(processed), UPCAST_ROWS):
            some = processed[start : start + UPCAST_ROWS]
            which = upload(some, self._device)
            theirs = SamplerInput(*(field[which] for field in how))
            processors = [self._processors[slot] for slot in rows.slots[some].tolist()]
            size = logits.shape[1]
            padded = logits.new_zeros(len(some), size + _SPARE_COLUMNS, dtype=torch.float32)
            scores = padded[:, :size].copy_(logits[which])
            self._add_biases(scores, processors, theirs.positions)
            longest = min(int(rows.lengths[some].max()), state.history.shape[1])
            self._penalize(padded, processors, slots[which], theirs.positions, longest)
            self._ban_words(scores, processors, theirs.positions)
            self._keep_allowed(scores, processors)
            self._mask(scores, processors, masks)
            self._keep_typical(scores, processors, theirs.options)
            tokens = sample(state.gpu, scores, theirs).tokens
            sampled.tokens[which] = tokens
            sampled.logprobs[which] = logits[which, tokens].float() - sampled.normalizers[which]
        return sampled

    def _add_biases(self, scores: Tensor, processors: list[_Processors], positions: Tensor) -> None:
        biases = [one.biases for one in processors]
        counts = [len(one.tokens) for one in biases]
        if any(counts):
            rows = upload(np.repeat(np.arange(len(biases)), counts), self._device)
            tokens, amounts, until = (
                upload(np.concatenate(parts), self._device, parts[0].dtype)
                for parts in zip(*biases, strict=True)
            )
            scores.index_put_((rows, tokens), amounts * (positions[rows] < until), accumulate=True)

    def _penalize(
        self,
        padded: Tensor,
        processors: list[_Processors],
        slots: Tensor,
        positions: Tensor,
        longest: int,
    ) -> None:
        penalties = [_penalties(one.sampling) for one in processors]
        if all(penalty == _NO_PENALTIES for penalty in penalties):
            return
        device, spare = self._device, padded.shape[1] - 1
        repetition, presence, frequency = upload(penalties, device, np.float32).split(1, dim=1)
        prompt_lengths = upload([[one.prompt_length] for one in processors], device)
        steps, last = torch.arange(longest, device=device), positions[:, None]
        # Beyond its end a row repeats its last token, which only counting would notice.
        seen = self._state.history[slots[:, None], steps.minimum(last)].long()
        generated = seen.masked_fill((steps < prompt_lengths) | (steps > last), spare)

        before = padded.gather(1, seen)
        after = torch.where(before < 0, before * repetition, before / repetition)
        padded.scatter_(1, seen, after.clamp_(-_EXTREME, _EXTREME))
        padded.scatter_(1, generated, padded.gather(1, generated) - presence)
        padded.scatter_add_(1, generated, -frequency.expand_as(generated))

    def _ban_words(self, scores: Tensor, processors: list[_Processors], positions: Tensor) -> None:
        """As in vLLM, a word counts only if all of it would be in the answer."""
        counts = [len(one.bad_words.last_tokens) for one in processors]
        if not any(counts):
            return
        device, first_words = self._device, np.cumsum([0, *counts[:-1]])
        rows = upload(np.repeat(np.arange(len(counts)), counts), device)
        banned = torch.full(rows.shape, -_EXTREME, device=device)
        others = np.concatenate(
            [
                one.bad_words.others + np.array([first, 0, 0])
                for one, first in zip(processors, first_words, strict=True)
            ]
        )
        if len(others):
            words, distances, tokens = upload(others, device).unbind(dim=1)
            sequences = upload([(one.slot, one.prompt_length) for one in processors], device)
            slots, prompt_lengths = sequences[rows[words]].unbind(dim=1)
            at = positions[rows[words]] - distances
            differs = (at < prompt_lengths) | (self._state.history[slots, at.clamp(0)] != tokens)
            banned *= torch.zeros_like(banned).index_add_(0, words, differs.float()) == 0
        last_tokens = np.concatenate([one.bad_words.last_tokens for one in processors])
        scores.index_put_((rows, upload(last_tokens, device)), banned, accumulate=True)

    def _keep_allowed(self, scores: Tensor, processors: list[_Processors]) -> None:
        counts = np.array([len(one.allowed) for one in processors])
        if not counts.any():
            return
        rows = upload(np.repeat(np.arange(len(counts)), counts), self._device)
        tokens = upload(np.concatenate([one.allowed for one in processors]), self._device)
        kept = scores[rows, tokens]
        scores.index_fill_(0, upload(counts.nonzero()[0], self._device), -torch.inf)
        scores[rows, tokens] = kept

    def _mask(
        self, scores: Tensor, processors: list[_Processors], masks: Mapping[int, NDArray[np.int32]]
    ) -> None:
        by_row = {row: masks[one.slot] for row, one in enumerate(processors) if one.slot in masks}
        if not by_row:
            return
        which = upload(list(by_row), self._device)
        words = upload(list(by_row.values()), self._device, np.int32)
        bits = torch.arange(32, dtype=torch.int32, device=self._device)
        banned = ((words[:, :, None] >> bits) & 1).flatten(1)[:, : scores.shape[1]] == 0
        scores[which] = scores[which].masked_fill_(banned, -torch.inf)

    def _keep_typical(self, scores: Tensor, processors: list[_Processors], options: Tensor) -> None:
        """Typical-p comes after the other filters, so for its rows they are all applied here."""
        masses = {
            row: one.sampling.typical_p
            for row, one in enumerate(processors)
            if one.sampling.typical_p < 1 and one.sampling.temperature > 0
        }
        if not masses:
            return
        which = upload(list(masses), self._device)
        kept = truncate(scores[which], options[which])
        logprobs = kept.log_softmax(dim=-1)
        entropy = -(logprobs.exp() * logprobs).nansum(dim=-1, keepdim=True)
        surprise = (logprobs + entropy).abs()
        ranked, order = surprise.sort(dim=-1)
        covered = logprobs.gather(1, order).exp().cumsum(dim=-1)
        mass = upload(list(masses.values()), self._device, np.float32)[:, None]
        last = (covered < mass).sum(dim=-1, keepdim=True).clamp(max=kept.shape[1] - 1)
        scores[which] = kept.masked_fill_(surprise > ranked.gather(1, last), -torch.inf)
        options[which] = upload([1, 0, 1, 0], self._device, np.float32)


def _penalties(sampling: Sampling) -> tuple[float, float, float]:
    return sampling.repetition_penalty, sampling.presence_penalty, sampling.frequency_penalty


def _changes_logits(setup: SlotSetup) -> bool:
    return bool(
        setup.constrained
        or setup.logit_bias
        or setup.allowed_token_ids
        or setup.bad_words
        or (setup.min_new_tokens and setup.stop_token_ids)
        or _penalties(setup.sampling) != _NO_PENALTIES
        or setup.sampling.typical_p < 1
    )
