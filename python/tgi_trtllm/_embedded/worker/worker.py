"""Queues a step on the device in two halves: the forward pass, then sampling from it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tgi_trtllm._contract import Adapter
from tgi_trtllm._embedded.cache.specs import CacheLayout
from tgi_trtllm._embedded.config import EngineConfig
from tgi_trtllm._embedded.kernels.batch import Batch
from tgi_trtllm._embedded.models.base import CausalModel, Forward
from tgi_trtllm._embedded.parallel import ONE_RANK, Parallel
from tgi_trtllm._embedded.step import Capacity, PrefillChunk, SampleInput, StepInput, StepOutput
from tgi_trtllm._embedded.worker.adapters import LORA_SIZES, AdapterStore, Reach
from tgi_trtllm._embedded.worker.batch import BatchPacker, Shape
from tgi_trtllm._embedded.worker.capture import StateCollector
from tgi_trtllm._embedded.worker.drafters.base import Drafter, DraftRunner
from tgi_trtllm._embedded.worker.drafters.deferred import DeferredUpdates
from tgi_trtllm._embedded.worker.graphs import Graphs, early_stop_sizes
from tgi_trtllm._embedded.worker.host_cache import HostCache
from tgi_trtllm._embedded.worker.images import ImageEncoder
from tgi_trtllm._embedded.worker.logprobs import score_chunk, top_logprobs
from tgi_trtllm._embedded.worker.sampler import SampledRows, Sampler
from tgi_trtllm._embedded.worker.state import DeviceState
from tgi_trtllm._embedded.worker.transfer import Event, download, upload
from tgi_trtllm._errors import UserError

_LONG_STEP = 0.25
"""With this share of the most attention that a step may have, the GPU takes longer over it than the
host takes to launch it."""
_NEARLY_FULL = 15 / 16
_ROUNDED_GRAPHS = (32, 64, 128)
"""They are few, since each lengthens the start."""


class _Launched(NamedTuple):
    step: StepInput
    batch: Batch
    forward: Forward


class _Extras(NamedTuple):
    """How a step differs from plain text. Each has graphs of its own, so that text pays nothing."""

    reach: Reach | None = None
    images: bool = False
    stops_early: bool = False
    rounds: bool = False
    """It has prefill, and is so small that its activations would otherwise not be rounded."""


class _Sampled(NamedTuple):
    chosen: slice | Tensor
    """The batch's tokens that were sampled from."""
    tokens: Tensor
    newest: slice | Tensor
    """Each sequence's last accepted entry of `tokens`."""


class Worker:
    """A `StepRunner` with the model, or one rank's share of it, in this process."""

    def __init__(
        self,
        model: CausalModel,
        drafter: Drafter | None,
        layout: CacheLayout,
        capacity: Capacity,
        config: EngineConfig,
        adapters: AdapterStore | None = None,
        images: ImageEncoder | None = None,
        parallel: Parallel = ONE_RANK,
    ) -> None:
        self.capacity, self.model = capacity, model
        self._device = device = config.device
        self._aux_layers = drafter.aux_layers if drafter else config.aux_layers
        self._state = state = DeviceState(layout, capacity, config)
        self._packer = packer = BatchPacker(model.attention, config.processors, state.padding_slot)
        packer.agree(parallel)
        self._parallel = parallel
        self._long_step = parallel.least(int(min(capacity.max_attention_pairs * _LONG_STEP, 2**53)))
        self._sampler = Sampler(state)
        self._top_n = np.zeros(capacity.slots, np.int64)
        self._collector = (
            StateCollector(device) if config.aux_layers and not parallel.rank else None
        )
        graph_sizes = config.graph_sizes
        self._adapters, self.images = adapters, images
        self._failed_images: Mapping[bytes, str] = {}
        self._graphs: dict[_Extras, Graphs[tuple[Batch, Forward]]] = {}
        if (sizes := early_stop_sizes(model, self._aux_layers, config)) is not None:
            self._record(sizes, _Extras(stops_early=True))
        for reach in (None, *(adapters.reaches if adapters else ())):
            self._record(graph_sizes, _Extras(reach))
            if limit := model.unrounded_tokens:
                small = [size for size in graph_sizes if size in _ROUNDED_GRAPHS and size <= limit]
                self._record(small, _Extras(reach, rounds=True))
            if images:
                self._record(images.graph_sizes, _Extras(reach, images=True))
        self._drafts = drafter and DraftRunner(drafter, state, packer, graph_sizes, capacity)
        self._draft_cache = DeferredUpdates(drafter) if drafter else None
        # It comes last, since only `close` frees its memory.
        self._host_cache = HostCache(state, capacity) if capacity.host_pages else None
        self._launched: _Launched
        self._output: tuple[StepOutput, Event]

    @torch.inference_mode()
    def forward(self, step: StepInput) -> None:
        if self.images and step.has_images:
            # The tower needs nothing of what follows, and runs while the host prepares it.
            self._failed_images = self.images.encode(step)
        if self._draft_cache:
            self._draft_cache.apply(step)
        if self._host_cache and (transfer := step.transfer):
            self._host_cache.hold_model_for(transfer.wait_for)
            self._state.apply(step)
            self._host_cache.start(transfer)
            self._host_cache.hold_model_for(transfer.wait_for)
        else:
            self._state.apply(step)
        self._sampler.apply(step)
        for setup in step.admitted:
            self._top_n[setup.slot] = setup.top_n
        if self._collector:
            self._collector.apply(step)
        if self._adapters:
            self._adapters.apply(step)
        if not (len(step.decode_slots) or step.chunks):
            return
        if self._drafts and step.speculating:
            self._drafts.propose(step)
        # How much of a prompt was cached must not decide whether the rest is rounded. So prefill
        # always rounds, and takes no graph that was recorded without rounding.
        has_images = step.has_images
        unrounded = (self.model.unrounded_tokens or 0) if step.chunks and not has_images else 0
        graphs = self._graphs[_Extras(images=has_images)]
        graph_sizes = graphs.sizes_for(max(step.tokens, unrounded + 1))
        if unrounded:
            graph_sizes = [*self._graphs[_Extras(rounds=True)].sizes_for(step.tokens), *graph_sizes]
        # These graphs take every token through the last block, which a long step need not.
        is_long = not graph_sizes or step.attention_pairs >= self._long_step
        if stops := is_long and self._may_stop_early(step):
            full = self._graphs[_Extras(stops_early=True)].sizes_for(step.tokens)
            graph_sizes = [size for size in full if step.tokens >= _NEARLY_FULL * size]
        values, shape, fits_graph = self._packer.pack(step, graph_sizes, mostly_prefill=stops)
        reach = self._adapters.pack(step, shape.tokens) if self._adapters else None
        if self.images and has_images:
            self.images.pack(step, shape.tokens)
        if self.images and step.tower_slice:
            self.images.advance(step.tower_slice)
        extras = _Extras(reach, has_images, stops, rounds=shape.tokens <= unrounded)
        if fits_graph:
            batch, forward = self._graphs[extras].replay(values, shape.tokens)
        else:
            batch, forward = self._run(self._upload(step, values, shape), extras)
        if forward.finish:
            self._finish(step, forward.finish)
        self._launched = _Launched(step, batch, forward)

    @torch.inference_mode()
    def sample(self, sample: SampleInput) -> None:
        launched, output = self._launched, StepOutput(failed_images=self._failed_images)
        self._failed_images = {}
        del self._launched  # Its memory is needed for the next step.
        sampled = self._sample(launched, sample, output)
        self._update_draft_cache(launched, sampled)
        aux_states, logits_of = launched.forward.aux_states, partial(self._logits, launched)
        for index, (chunk, where) in enumerate(_chunks(launched.step)):
            if chunk.scores:
                top_n = int(self._top_n[chunk.slot])
                output.prompt_scores += score_chunk(index, chunk, where.start, logits_of, top_n)
            if self._collector and aux_states is not None:
                states = self._collector.take(chunk, aux_states[where])
                if states is not None:
                    output.hidden_states[index] = states
        self._output = output, Event(self._device)

    def collect(self) -> StepOutput:
        output, event = self._output
        event.wait()
        if self._collector and output.hidden_states:
            self._collector.wait()
        return output

    def finished_transfer(self) -> int:
        return self._host_cache.finished() if self._host_cache else 0

    def catch_up_with_transfer(self, number: int) -> None:
        """Later steps wait for it, as the scheduler has seen another rank's finish."""
        if self._host_cache and self._host_cache.finished() < number:
            self._host_cache.hold_model_for(number)

    def load_adapter(self, adapter: Adapter) -> None:
        if self._adapters is None:
            raise UserError("This engine has no room for adapters. Start it with --enable-lora.")
        self._adapters.load(adapter)

    def drop_adapter(self, id: int) -> None:
        if self._adapters:
            self._adapters.drop(id)

    def close(self) -> None:
        """NCCL cannot shut down while a graph has its kernels."""
        self._graphs, self._drafts = {}, None
        if self._host_cache:
            self._host_cache.close()

    def _may_stop_early(self, step: StepInput) -> bool:
        """Whether most of its tokens have no use past the model's last cache write."""
        needs_all = any(chunk.scores or chunk.images for chunk in step.chunks)
        samples_few = 2 * (step.decode_tokens + len(step.chunks)) < step.tokens
        return _Extras(stops_early=True) in self._graphs and samples_few and not needs_all

    def _finish(self, step: StepInput, finish: Callable[[Tensor, Batch], None]) -> None:
        """Takes the tokens that are sampled from through the rest of the model."""
        rows, _ = _sampled_rows(step, SampleInput())
        last_tokens = [
            PrefillChunk(chunk.slot, chunk.start + len(chunk.tokens) - 1, chunk.tokens[-1:])
            for chunk in step.chunks
            if chunk.next_token is None
        ]
        if len(rows):
            values, shape, _ = self._packer.pack(replace(step, chunks=last_tokens), ())
            finish(upload(rows, self._device), self._upload(step, values, shape))

    def _upload(self, step: StepInput, values: NDArray[np.int64], shape: Shape) -> Batch:
        return self._batch(upload(values, self._device), shape, prefills=bool(step.chunks))

    def _batch(self, packed: Tensor, shape: Shape, *, prefills: bool) -> Batch:
        """Where a model has several formats that round, they all do so in the same steps."""
        limit = self.model.unrounded_tokens
        rounds = limit is not None and (prefills or shape.tokens > limit)
        return self._state.batch(packed, shape, round_activations=rounds)

    def _record(self, sizes: Sequence[int], extras: _Extras) -> None:
        padded = partial(Shape.padded, mostly_prefill=extras.stops_early)

        def run(packed: Tensor, size: int) -> tuple[Batch, Forward]:
            prefills = extras.rounds or extras.images
            return self._run(self._batch(packed, padded(size), prefills=prefills), extras)

        def blank(size: int) -> NDArray[np.int64]:
            return padded(size).blank(self._state.padding_slot)

        if extras.reach and not (sizes or extras.images) and self._device.type == "cuda":
            # Warm-up has no adapter, so without graphs nothing else would compile these kernels.
            for size in {*self.capacity.kernel_sizes, *LORA_SIZES}:
                if size <= self.capacity.max_batched_tokens:
                    run(upload(blank(size), self._device), size)
        may_wait = self.capacity.model_implementation != "native"
        beside = next(iter(self._graphs.values()), None)
        self._graphs[extras] = Graphs(run, blank, sizes, self._device, beside, may_wait=may_wait)

    def _run(self, batch: Batch, extras: _Extras) -> tuple[Batch, Forward]:
        if self._adapters and extras.reach:
            batch.adapters = self._adapters.for_batch(len(batch.tokens), extras.reach)
        if self.images and extras.images:
            batch.images = self.images.for_batch(batch)
        batch.stops_early = extras.stops_early
        return batch, self.model.forward(batch, self._aux_layers)

    def _logits(self, launched: _Launched, rows: slice | Tensor) -> Tensor:
        batch = self._adapters.for_head(launched.batch, rows) if self._adapters else launched.batch
        return self.model.logits(launched.forward.hidden[rows], batch)

    def _sample(
        self, launched: _Launched, sample: SampleInput, output: StepOutput
    ) -> _Sampled | None:
        step, batch, _ = launched
        indexes, rows = _sampled_rows(step, sample)
        if not (count := len(indexes)):
            return None
        chosen = slice(count) if indexes[-1] == count - 1 else upload(indexes, self._device)
        slots, positions = batch.slots[chosen], batch.positions[chosen]
        logits = self._logits(launched, chosen)
        sampled = None
        if self._parallel.rank == 0:
            sampled = self._sampler.sample(logits, rows, slots, positions, sample.masks)
        tokens = self._parallel.broadcast(sampled.tokens if sampled else slots.new_empty(count))

        newest: slice | Tensor = slice(None)
        if step.speculating:
            accepted, newest = _verify(step, batch.tokens, tokens)
            output.accepted = download(accepted)
        self._state.advance(slots[newest], positions[newest], tokens[newest])
        if sampled is None:
            return _Sampled(chosen, tokens, newest)
        output.tokens, output.logprobs = download(sampled.tokens), download(sampled.logprobs)
        top_n = self._top_n[rows.slots]
        if len(asking := top_n.nonzero()[0]):
            which = slice(None) if len(asking) == count else upload(asking, self._device)
            top = top_logprobs(logits[which], sampled.normalizers[which], int(top_n.max()))
            output.top = asking.tolist(), top
        return _Sampled(chosen, tokens, newest)

    def _update_draft_cache(self, launched: _Launched, sampled: _Sampled | None) -> None:
        """Shows a draft model each token's auxiliary states, and the token that follows it."""
        step, batch, (_, states, _) = launched
        if self._draft_cache is None or states is None or not (sampled or step.chunks):
            return
        if sampled and self._draft_cache.defer(step, batch, states, sampled.tokens):
            return
        following = batch.tokens.roll(-1)
        for chunk, where in _chunks(step):
            if chunk.next_token is not None:
                following[where.stop - 1].fill_(chunk.next_token)
        newest = None
        if sampled:
            following[sampled.chosen] = sampled.tokens
            indexes = torch.arange(len(following), device=self._device)
            newest = indexes[sampled.chosen][sampled.newest]
        self._draft_cache.observe(batch, states, following, newest)


def _chunks(step: StepInput) -> Iterator[tuple[PrefillChunk, slice]]:
    """Each, and where it lies in the batch."""
    end = step.decode_tokens
    for chunk in step.chunks:
        yield chunk, slice(end, end := end + len(chunk.tokens))


def _sampled_rows(step: StepInput, sample: SampleInput) -> tuple[NDArray[np.int64], SampledRows]:
    """Which of the batch's tokens are sampled from, and whose they are."""
    table = np.empty((3, step.decode_tokens), np.int64)
    table[0] = np.arange(step.decode_tokens)
    table[1] = step.for_each_decode_token(step.decode_slots)
    table[2] = step.for_each_decode_token(step.decode_lengths)
    last_tokens = [
        (where.stop - 1, chunk.slot, chunk.start + len(chunk.tokens))
        for chunk, where in _chunks(step)
        if chunk.next_token is None
    ]
    if last_tokens:
        table = np.concatenate([table, np.transpose(last_tokens)], axis=1)
    if sample.skipped:
        table = np.delete(table, np.add(sample.skipped, step.speculative_tokens), axis=1)
    return table[0], SampledRows(table[1], table[2])


def _verify(step: StepInput, inputs: Tensor, sampled: Tensor) -> tuple[Tensor, Tensor]:
    """How many drafts of each speculating sequence are right, and every sequence's last good entry.

    A draft is right if it is the very token sampled at its position, so the output is exactly that
    of plain decoding, sampled or not.
    """
    drafted, each = step.speculative_tokens, 1 + step.drafts
    agree = sampled[:drafted].view(-1, each)[:, :-1] == inputs[:drafted].view(-1, each)[:, 1:]
    accepted = agree.cumprod(dim=1).sum(dim=1)
    newest = torch.arange(0, drafted, each, device=sampled.device) + accepted
    if drafted < len(sampled):
        newest = torch.cat([newest, torch.arange(drafted, len(sampled), device=sampled.device)])
    return accepted, newest
