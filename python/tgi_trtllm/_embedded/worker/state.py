"""What the device remembers about each running sequence.

A step's input is the step before's output, and under speculation so is its position. Both stay
here, which lets the host queue a step before it has seen the last one's result.
"""

import numpy as np
import torch
from torch import Tensor

from tgi_trtllm._contract import Sampling
from tgi_trtllm._embedded.cache.specs import PAGE_SIZE
from tgi_trtllm._embedded.kernels.operands import Batch, locate
from tgi_trtllm._embedded.scheduling.schedule import Schedule
from tgi_trtllm._embedded.scheduling.scheduler import Capacity
from tgi_trtllm._embedded.worker.batch import PLACEHOLDER_ID, Shape
from tgi_trtllm._embedded.worker.transfer import upload

_TEMPERATURES = (1e-6, 1e6)
"""Beyond these, sampling is greedy or uniform all the same, and float32 would overflow."""


class State:
    def __init__(self, capacity: Capacity, drafts: int, device: torch.device) -> None:
        self.device = device
        self.padding_slot = capacity.slots
        """The slot of padding rows. All its pages are the scratch page."""
        slots = capacity.slots + 1

        def zeros(*shape: int, dtype: torch.dtype = torch.int64) -> Tensor:
            return torch.zeros(shape, dtype=dtype, device=device)

        self.table = zeros(slots, -(-capacity.max_length // PAGE_SIZE), dtype=torch.int32)
        self.history = zeros((capacity.pages + 1) * PAGE_SIZE)
        """The token at each location of the cache."""
        self.last_position = zeros(slots)
        """The position of the newest token, which has been sampled but not read."""
        self.next_tokens = zeros(slots, 1 + drafts)
        """That token, then the drafts that may follow it."""
        self.options = zeros(slots, 4, dtype=torch.float32)
        self.seeds = zeros(slots)

    def apply(self, plan: Schedule) -> None:
        """Takes in the plan's new pages and sequences."""
        if plan.new_pages:
            slots, indexes, pages = upload(plan.new_pages, self.device).unbind(dim=1)
            self.table[slots, indexes] = pages.int()
        if plan.admitted:
            slots = upload([sequence.slot for sequence in plan.admitted], self.device)
            samplings = [sequence.request.sampling for sequence in plan.admitted]
            seeds = np.array([sampling.seed for sampling in samplings], dtype=np.uint64)
            self.seeds[slots] = upload(seeds.view(np.int64), self.device)
            self.options[slots] = upload(list(map(_options, samplings)), self.device, np.float32)

    def batch(self, packed: Tensor, shape: Shape) -> Batch:
        """Completes what the host packed with what only the device knows."""
        split_size, given, slots, offsets, tiles, blocks = shape.unpack(packed)
        fed = given == PLACEHOLDER_ID
        positions = torch.addcmul(offsets, self.last_position[slots], fed)
        tokens = torch.where(fed, self.next_tokens[slots, offsets * fed], given)
        slot_mapping = locate(self.table, slots, positions)
        self.history[slot_mapping] = tokens
        return Batch(
            tokens=tokens,
            slots=slots,
            positions=positions,
            slot_mapping=slot_mapping,
            table=self.table,
            tiles=tiles.view(-1, 2),
            decode_tiled_tokens=shape.decode_tiled_tokens,
            splits=shape.splits,
            split_size=split_size,
            blocks=blocks.view(-1, 3) if shape.blocks else None,
        )

    def advance(self, slots: Tensor, positions: Tensor, tokens: Tensor) -> None:
        """Records the tokens that were sampled after these positions."""
        self.last_position[slots] = positions + 1
        self.next_tokens[:, 0][slots] = tokens


def _options(sampling: Sampling) -> tuple[float, float, float, float]:
    coldest, hottest = _TEMPERATURES
    temperature = sampling.temperature and min(max(sampling.temperature, coldest), hottest)
    return temperature, min(sampling.top_k, 2**24), sampling.top_p, sampling.min_p
