"""Queues a step on the device in two halves: the forward pass, then drawing tokens from it."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tgi_trtllm._embedded.config import EngineConfig
from tgi_trtllm._embedded.kernels.operands import Batch, decode_tile_tokens
from tgi_trtllm._embedded.kernels.reference import Kernels
from tgi_trtllm._embedded.models.base import CausalModel, Forward
from tgi_trtllm._embedded.scheduling.schedule import Chunk, Schedule
from tgi_trtllm._embedded.scheduling.scheduler import Capacity
from tgi_trtllm._embedded.scheduling.sequence import NO_SLOT
from tgi_trtllm._embedded.worker.batch import Layout, Shape
from tgi_trtllm._embedded.worker.drafters.base import Drafter, Drafting
from tgi_trtllm._embedded.worker.drafters.deferred import DeferredUpdates
from tgi_trtllm._embedded.worker.graphs import Graphs
from tgi_trtllm._embedded.worker.outputs import PromptScores, Results, Top
from tgi_trtllm._embedded.worker.precompile import precompile
from tgi_trtllm._embedded.worker.sampler import UPCAST_ROWS, Sampler
from tgi_trtllm._embedded.worker.state import State
from tgi_trtllm._embedded.worker.transfer import Event, download, upload

_PROGRAMS_PER_PROCESSOR = 8

CaptureCallback = Callable[[Chunk, Tensor], None]
"""Takes a chunk's tapped states, [rows, taps, width], on the device. They are valid only for work
that it queues before it returns."""


class Launched(NamedTuple):
    plan: Schedule
    batch: Batch
    forward: Forward

    def chunk_rows(self) -> Iterator[tuple[Chunk, int]]:
        row = self.plan.decode_rows
        for chunk in self.plan.chunks:
            yield chunk, row
            row += chunk.size


class Worker:
    def __init__(
        self,
        model: CausalModel,
        drafter: Drafter | None,
        kernels: Kernels,
        capacity: Capacity,
        settings: EngineConfig,
    ) -> None:
        self.sinks: dict[int, CaptureCallback] = {}
        self._model = model
        self._deferred = DeferredUpdates(drafter) if drafter else None
        self._taps = drafter.taps if drafter else settings.taps
        self._device = device = settings.device
        self._state = state = State(capacity, settings.drafts, device)
        self._sampler = Sampler(kernels, state)
        programs = settings.processors * _PROGRAMS_PER_PROCESSOR
        self._layout = Layout(
            decode_tile_tokens=min(map(decode_tile_tokens, model.attention)),
            parallel_tiles=max(programs // model.attention[0].kv_heads, 1),
            padding_slot=state.padding_slot,
        )
        buckets = settings.graph_sizes if model.capturable else ()
        if buckets and device.type == "cuda":
            precompile(model, kernels, state)
        self._graphs = Graphs(
            lambda packed, rows: self._forward(packed, Shape.padded(rows)),
            lambda rows: Shape.padded(rows).blank(state.padding_slot),
            buckets,
            device,
        )
        self._drafting = drafter and Drafting(
            drafter, state, self._layout, buckets, capacity.max_speculative_tokens
        )

    def launch(self, plan: Schedule) -> Launched:
        if self._deferred:
            self._deferred.apply(plan)
        self._state.apply(plan)
        self._sampler.apply(plan)
        if self._drafting and plan.speculating:
            self._drafting.propose(plan.speculating)
        packed, shape, recorded = self._layout.pack(plan, self._graphs.sizes_for(plan.padded_rows))
        if recorded:
            return Launched(plan, *self._graphs.replay(packed, shape.rows))
        return Launched(plan, *self._forward(upload(packed, self._device), shape))

    def draw(self, launched: Launched, masks: dict[int, NDArray[np.int32]]) -> Results:
        """`masks` has the grammars' bitmasks by request id. A sequence that has paused or ended
        since the launch draws nothing, and so does not advance."""
        plan, _, forward = launched
        results = Results(plan.width, plan.speculating, [], read_prompts=bool(plan.chunks))
        drafted = len(plan.speculating) * plan.width
        rows = list(range(drafted))
        last_rows = [
            (row + chunk.size - 1, chunk.sequence)
            for chunk, row in launched.chunk_rows()
            if chunk.is_last
        ]
        for row, sequence in (*enumerate(plan.decoding, drafted), *last_rows):
            if sequence.paused or sequence.slot == NO_SLOT:
                sequence.in_flight = 0
            else:
                rows.append(row)
                results.plain.append(sequence)

        self._draw_rows(launched, rows, masks, results)
        for chunk, row in launched.chunk_rows():
            if chunk.sequence.request.prompt_logprobs and chunk.sequence.prefill:
                results.prompt_scores += self._score(chunk, forward.hidden[row:])
            if forward.taps is not None and (sink := self.sinks.get(chunk.sequence.id)):
                sink(chunk, forward.taps[row : row + chunk.size])
        results.event = Event(self._device)
        return results

    def _forward(self, packed: Tensor, shape: Shape) -> tuple[Batch, Forward]:
        batch = self._state.batch(packed, shape)
        return batch, self._model.forward(batch, self._taps)

    def _draw_rows(
        self,
        launched: Launched,
        rows: list[int],
        masks: dict[int, NDArray[np.int32]],
        results: Results,
    ) -> None:
        plan, batch, forward = launched
        if not rows:
            if plan.chunks:
                self._update_draft_cache(launched, None, None, None)
            return
        chosen = slice(len(rows)) if rows[-1] == len(rows) - 1 else upload(rows, self._device)
        slots, positions = batch.slots[chosen], batch.positions[chosen]
        owners = [sequence for sequence in plan.speculating for _ in range(plan.width)]
        owners += results.plain
        logits = self._model.logits(forward.hidden[chosen])
        sampled = self._sampler.draw(logits, owners, slots, positions, masks)

        kept: slice | Tensor = slice(None)
        if plan.speculating:
            accepted, kept = _verify(
                batch.tokens, sampled.tokens, len(plan.speculating), plan.width
            )
            results.accepted = download(accepted)
        self._state.advance(slots[kept], positions[kept], sampled.tokens[kept])
        results.tokens, results.logprobs = download(sampled.tokens), download(sampled.logprobs)
        if asking := [entry for entry, owner in enumerate(owners) if owner.request.top_n]:
            count = max(owners[entry].request.top_n for entry in asking)
            which = slice(None) if len(asking) == len(owners) else upload(asking, self._device)
            results.top = asking, Top.of(logits[which], sampled.normalizers[which], count)
        self._update_draft_cache(launched, chosen, sampled.tokens, kept)

    def _update_draft_cache(
        self,
        launched: Launched,
        chosen: slice | Tensor | None,
        sampled: Tensor | None,
        kept: slice | Tensor | None,
    ) -> None:
        """Shows a draft model each row's states and the token that follows it."""
        plan, batch, forward = launched
        if self._deferred is None or forward.taps is None:
            return
        if sampled is not None and self._deferred.defer(plan, batch, forward.taps, sampled):
            return
        following = batch.tokens.roll(-1)
        for chunk, row in launched.chunk_rows():
            if not chunk.is_last:
                following[row + chunk.size - 1].fill_(chunk.sequence.tokens[chunk.end])
        newest = None
        if sampled is not None:
            following[chosen] = sampled
            newest = torch.arange(len(following), device=self._device)[chosen][kept]
        self._deferred.observe(batch, forward.taps, following, newest)

    def _score(self, chunk: Chunk, hidden: Tensor) -> Iterator[PromptScores]:
        sequence = chunk.sequence
        scored_end = min(chunk.end, len(sequence.request.prompt) - 1)
        for start in range(chunk.start, scored_end, UPCAST_ROWS):
            end = min(start + UPCAST_ROWS, scored_end)
            logits = self._model.logits(hidden[start - chunk.start : end - chunk.start]).float()
            normalizers = logits.logsumexp(dim=-1)
            following = upload(sequence.tokens[start + 1 : end + 1], self._device)
            logprobs = logits.gather(1, following[:, None])[:, 0] - normalizers
            top = Top.of(logits, normalizers, sequence.request.top_n)
            yield PromptScores(Chunk(sequence, start, end), download(logprobs), top)


def _verify(inputs: Tensor, sampled: Tensor, sequences: int, width: int) -> tuple[Tensor, Tensor]:
    """How many drafts of each speculating sequence are right, and every sequence's last good entry.

    A draft is right if it is the very token sampled at its position, so the output is exactly that
    of plain decoding, sampled or not.
    """
    drafted = sequences * width
    agree = sampled[:drafted].view(-1, width)[:, :-1] == inputs[:drafted].view(-1, width)[:, 1:]
    accepted = agree.cumprod(dim=1).sum(dim=1)
    kept = torch.arange(0, drafted, width, device=sampled.device) + accepted
    if drafted < len(sampled):
        kept = torch.cat([kept, torch.arange(drafted, len(sampled), device=sampled.device)])
    return accepted, kept
