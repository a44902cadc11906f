"""Draws every row in one kernel, then redraws the few whose request changes the logits."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tgi_trtllm._contract import Request
from tgi_trtllm._embedded.kernels.operands import SamplerInput, SamplerOutput, locate
from tgi_trtllm._embedded.kernels.reference import Kernels, truncate
from tgi_trtllm._embedded.scheduling.schedule import Schedule
from tgi_trtllm._embedded.scheduling.sequence import Sequence
from tgi_trtllm._embedded.worker.state import State
from tgi_trtllm._embedded.worker.transfer import upload

UPCAST_ROWS = 128
"""Rows of logits that are upcast to float32 at a time, which bounds the memory for that."""
_EXTREME = 1e30
"""Bans a token, yet leaves it drawable if a grammar allows nothing else."""
_FOREVER = 2**62
_SPARE_COLUMNS = 16
"""After the vocabulary, where writes that mean nothing can go. Rows stay aligned."""


class _Offsets(NamedTuple):
    """Amounts that are added to a request's logits while the position is below `until`."""

    tokens: NDArray[np.int64]
    amounts: NDArray[np.float32]
    until: NDArray[np.int64]

    @staticmethod
    def of(request: Request) -> "_Offsets":
        entries = [(token, bias, _FOREVER) for token, bias in request.logit_bias]
        if request.min_new_tokens:
            until = len(request.prompt) + request.min_new_tokens - 1
            entries += [(token, -_EXTREME, until) for token in request.stop_token_ids]
        tokens, amounts, untils = zip(*entries, strict=True) if entries else ((), (), ())
        return _Offsets(
            np.array(tokens, np.int64), np.array(amounts, np.float32), np.array(untils, np.int64)
        )


class Sampler:
    def __init__(self, kernels: Kernels, state: State) -> None:
        self._kernels = kernels
        self._state = state
        self._device = state.device
        self._offsets: dict[int, _Offsets] = {}

    def apply(self, plan: Schedule) -> None:
        for sequence in plan.admitted:
            if sequence.adjusted:
                self._offsets[sequence.slot] = _Offsets.of(sequence.request)

    def draw(
        self,
        logits: Tensor,
        owners: list[Sequence],
        slots: Tensor,
        positions: Tensor,
        masks: dict[int, NDArray[np.int32]],
    ) -> SamplerOutput:
        """Log probabilities are always those of the unchanged logits."""
        state = self._state
        draw = SamplerInput(state.options[slots], state.seeds[slots], positions)
        sampled = self._kernels.draw(logits, draw)
        adjusted = [
            row
            for row, owner in enumerate(owners)
            if owner.adjusted and owner.slot in self._offsets
        ]
        for start in range(0, len(adjusted), UPCAST_ROWS):
            rows = adjusted[start : start + UPCAST_ROWS]
            which = upload(rows, self._device)
            their_draw = SamplerInput(*(field[which] for field in draw))
            their_owners = [owners[row] for row in rows]
            scores = self._adjust(logits[which], their_owners, slots[which], their_draw, masks)
            tokens = self._kernels.draw(scores, their_draw).tokens
            sampled.tokens[which] = tokens
            sampled.logprobs[which] = logits[which, tokens].float() - sampled.normalizers[which]
        return sampled

    def _adjust(
        self,
        logits: Tensor,
        owners: list[Sequence],
        slots: Tensor,
        draw: SamplerInput,
        masks: dict[int, NDArray[np.int32]],
    ) -> Tensor:
        size = logits.shape[1]
        padded = logits.new_zeros(len(logits), size + _SPARE_COLUMNS, dtype=torch.float32)
        scores = padded[:, :size].copy_(logits)
        self._add_offsets(scores, owners, draw.positions)
        self._penalize(padded, owners, slots, draw.positions)
        if rows := [row for row, owner in enumerate(owners) if owner.id in masks]:
            which = upload(rows, self._device)
            words = upload([masks[owners[row].id] for row in rows], self._device, np.int32)
            bits = torch.arange(32, dtype=torch.int32, device=self._device)
            banned = ((words[:, :, None] >> bits) & 1).flatten(1)[:, :size] == 0
            scores[which] = scores[which].masked_fill_(banned, -torch.inf)
        self._keep_typical(scores, owners, draw.options)
        return scores

    def _add_offsets(self, scores: Tensor, owners: list[Sequence], positions: Tensor) -> None:
        offsets = [self._offsets[owner.slot] for owner in owners]
        counts = [len(one.tokens) for one in offsets]
        if any(counts):
            rows = upload(np.repeat(np.arange(len(owners)), counts), self._device)
            tokens, amounts, until = (
                upload(np.concatenate(parts), self._device, parts[0].dtype)
                for parts in zip(*offsets, strict=True)
            )
            scores.index_put_((rows, tokens), amounts * (positions[rows] < until), accumulate=True)

    def _penalize(
        self, padded: Tensor, owners: list[Sequence], slots: Tensor, positions: Tensor
    ) -> None:
        samplings = [owner.request.sampling for owner in owners]
        penalties = [
            (s.repetition_penalty, s.presence_penalty, s.frequency_penalty) for s in samplings
        ]
        if all(penalty == (1, 0, 0) for penalty in penalties):
            return
        device, spare = self._device, padded.shape[1] - 1
        repetition, presence, frequency = upload(penalties, device, np.float32).split(1, dim=1)
        prompt_lengths = upload([[len(owner.request.prompt)] for owner in owners], device)
        longest = max(len(owner.tokens) + owner.in_flight for owner in owners)
        steps = torch.arange(longest, device=device)
        last = positions[:, None]
        # Beyond its end a row repeats its last token, which only counting would notice.
        seen = self._state.history[locate(self._state.table, slots[:, None], steps.minimum(last))]
        generated = seen.masked_fill((steps < prompt_lengths) | (steps > last), spare)

        before = padded.gather(1, seen)
        after = torch.where(before < 0, before * repetition, before / repetition)
        padded.scatter_(1, seen, after.clamp_(-_EXTREME, _EXTREME))
        padded.scatter_(1, generated, padded.gather(1, generated) - presence)
        padded.scatter_add_(1, generated, -frequency.expand_as(generated))

    def _keep_typical(self, scores: Tensor, owners: list[Sequence], options: Tensor) -> None:
        """Typical-p comes after the other filters, so for its rows they are all applied here."""
        masses = {
            row: sampling.typical_p
            for row, owner in enumerate(owners)
            if (sampling := owner.request.sampling).typical_p < 1 and sampling.temperature > 0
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
