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


class _Processors(NamedTuple):
    """What changes one sequence's logits."""

    slot: int
    sampling: Sampling
    prompt_length: int
    biases: _Biases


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
                    setup.slot, setup.sampling, setup.prompt_length, _Biases.of(setup)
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
        or (setup.min_new_tokens and setup.stop_token_ids)
        or _penalties(setup.sampling) != _NO_PENALTIES
        or setup.sampling.typical_p < 1
    )
