"""What the device remembers about each running sequence.

A step's input is the step before's output, and under speculation so is its position. Both stay
here, which lets the host queue a step before it has seen the last one's result.
"""

import numpy as np
import torch
from torch import Tensor

from tgi_trtllm._contract import Sampling
from tgi_trtllm._embedded.cache.specs import CacheLayout, pages_for
from tgi_trtllm._embedded.config import EngineConfig
from tgi_trtllm._embedded.kernels.batch import Batch, KvCache
from tgi_trtllm._embedded.kernels.prepare_inputs import prepare_inputs
from tgi_trtllm._embedded.kernels.prepare_inputs.reference import PLACEHOLDER_ID, Tables
from tgi_trtllm._embedded.kernels.states import RecurrentStates
from tgi_trtllm._embedded.step import Capacity, StepInput
from tgi_trtllm._embedded.worker.batch import Shape
from tgi_trtllm._embedded.worker.transfer import upload

_TEMPERATURES = (1e-6, 1e6)
"""Beyond these, sampling is greedy or uniform all the same, and float32 would overflow."""


class DeviceState:
    def __init__(self, layout: CacheLayout, capacity: Capacity, config: EngineConfig) -> None:
        self.device, self.gpu = config.device, config.gpu
        self.padding_slot = capacity.slots
        """The slot of padding tokens. All its pages are the scratch page."""
        slots = capacity.slots + 1

        def zeros(*shape: int, dtype: torch.dtype = torch.int64) -> Tensor:
            return torch.zeros(shape, dtype=dtype, device=self.device)

        table_shape = slots, pages_for(capacity.max_length)
        self.cache = KvCache(layout, capacity.pages, table_shape, config.cache_dtype, self.device)
        self._rope_shifts = [0] * slots
        if capacity.images and capacity.images.patches_per_side:
            self.cache.rope_shifts = zeros(slots)
        self.recurrent = None
        if layout.recurrent:
            self.recurrent = RecurrentStates(
                layout.recurrent, capacity.states, slots, capacity.drafts, config.dtype, self.device
            )
        self.history = zeros(slots, capacity.max_length, dtype=torch.int32)
        """Each sequence's tokens, for penalties and n-grams. They outlast a window's pages."""
        self.last_position = zeros(slots)
        """The position of the newest token, which has been sampled but not computed."""
        self.next_tokens = zeros(slots, 1 + capacity.drafts)
        """That token, then the drafts that may follow it."""
        self.options = zeros(slots, 4, dtype=torch.float32)
        self.seeds = zeros(slots)

    def apply(self, step: StepInput) -> None:
        """Takes in the step's new pages and sequences."""
        device = self.device
        if len(step.new_pages):
            entries = upload(self.cache.table_entries(step.new_pages), device)
            tables, slots, indexes, pages = entries.unbind(dim=1)
            self.cache.block_tables[tables, slots, indexes] = pages.int()
        if self.recurrent:
            _apply_to_states(self.recurrent, step, device)
        if (shifts := self.cache.rope_shifts) is not None:
            for chunk in step.chunks:
                if chunk.rope_shift != self._rope_shifts[chunk.slot]:
                    self._rope_shifts[chunk.slot] = chunk.rope_shift
                    shifts[chunk.slot].fill_(chunk.rope_shift)
        if not step.admitted:
            return
        slots = upload([setup.slot for setup in step.admitted], device)
        samplings = [setup.sampling for setup in step.admitted]
        seeds = np.array([sampling.seed for sampling in samplings], dtype=np.uint64)
        self.seeds[slots] = upload(seeds.view(np.int64), device)
        self.options[slots] = upload(list(map(_options, samplings)), device, np.float32)
        for setup in step.admitted:
            if cached := len(setup.cached_tokens):
                self.history[setup.slot, :cached] = upload(setup.cached_tokens, device, np.int32)

    def batch(self, packed: Tensor, shape: Shape, *, round_activations: bool = False) -> Batch:
        """Completes what the host packed with what only the device knows."""
        split_size, given, slots, offsets, decode_tiles, prefill_tiles = shape.unpack(packed)
        tables = Tables(self.last_position, self.next_tokens, self.history, self.cache)
        tokens, positions, slot_mappings = prepare_inputs(self.gpu, given, slots, offsets, tables)
        recurrent = None
        if states := self.recurrent:
            decodes = given == PLACEHOLDER_ID
            recurrent = states, states.begin(slots, decodes, self.last_position[slots])
        return Batch(
            gpu=self.gpu,
            cache=self.cache,
            tokens=tokens,
            slots=slots,
            positions=positions,
            slot_mappings=slot_mappings,
            padding_slot=self.padding_slot,
            decode_tiles=decode_tiles.view(-1, 2),
            decode_tiled_tokens=shape.decode_tiled_tokens,
            kv_splits=shape.kv_splits,
            split_size=split_size,
            prefill_tiles=prefill_tiles.view(-1, 3) if shape.prefill_tiles else None,
            round_activations=round_activations,
            recurrent=recurrent,
        )

    def advance(self, slots: Tensor, positions: Tensor, tokens: Tensor) -> None:
        """Records the tokens that were sampled after these positions."""
        self.last_position[slots] = positions + 1
        self.next_tokens[:, 0][slots] = tokens


def _apply_to_states(states: RecurrentStates, step: StepInput, device: torch.device) -> None:
    for source, target in step.state_copies:
        states.copy(source, target)
    if step.admitted:
        slots, entries = upload([(one.slot, one.state) for one in step.admitted], device).T
        states.entries[slots] = entries
    if step.chunks:
        ends = [(chunk.slot, chunk.start + len(chunk.tokens)) for chunk in step.chunks]
        slots, positions = upload(ends, device).T
        states.positions[slots] = positions


def _options(sampling: Sampling) -> tuple[float, float, float, float]:
    coldest, hottest = _TEMPERATURES
    temperature = sampling.temperature and min(max(sampling.temperature, coldest), hottest)
    return temperature, min(sampling.top_k, 2**24), sampling.top_p, sampling.min_p
