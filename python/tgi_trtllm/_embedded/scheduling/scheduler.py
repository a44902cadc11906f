"""Continuous batching: running sequences decode, and prompts fill the rest of each step."""

import time
from collections import OrderedDict
from dataclasses import dataclass

from tgi_trtllm._embedded.cache.pages import PagePool
from tgi_trtllm._embedded.cache.specs import PAGE_SIZE
from tgi_trtllm._embedded.scheduling.admission import AdmissionEstimate
from tgi_trtllm._embedded.scheduling.schedule import Chunk, Schedule
from tgi_trtllm._embedded.scheduling.sequence import NO_SLOT, Sequence

_MAX_HORIZON = 1024


@dataclass(frozen=True)
class Capacity:
    slots: int
    max_batched_tokens: int
    """At least `slots`, so that every running sequence can decode in every step."""
    pages: int
    max_length: int
    """At most what the pages hold, so that the oldest sequence can always go on."""
    max_speculative_tokens: int = 0
    """The largest step that may check drafts, its prompt chunks included. At most
    `max_batched_tokens`."""
    min_prompt_rows: int = 0
    """A step that reads a prompt is padded to at least this size."""


class Scheduler:
    """First come, first served. When the cache is full, the newest sequence gives way."""

    def __init__(self, capacity: Capacity) -> None:
        self.capacity = capacity
        self.pool = PagePool(capacity.pages)
        self.waiting: OrderedDict[int, Sequence] = OrderedDict()
        self.running: dict[int, Sequence] = {}
        self.preemptions = 0
        self._free_slots = list(reversed(range(capacity.slots)))
        self._horizon = min(_MAX_HORIZON, capacity.pages)

    def add(self, sequence: Sequence) -> None:
        self.waiting[sequence.id] = sequence

    def remove(self, id: int) -> None:
        """Ends a sequence wherever it is, if it still is anywhere."""
        if id in self.running:
            self._free(self.running.pop(id))
        else:
            self.waiting.pop(id, None)

    def schedule(self, drafts: int = 0) -> Schedule:
        """Plans the next step. The one before may still be running on the device."""
        plan = Schedule(width=1 + drafts, min_prompt_rows=self.capacity.min_prompt_rows)
        preemptions = self.preemptions
        reading = self._plan_decodes(plan)
        # Drafts take no room from prompts, which are therefore cut as in plain decoding.
        room = self.capacity.max_batched_tokens - len(plan.speculating) - len(plan.decoding)
        for sequence in reading:
            if room > 0 and sequence.slot != NO_SLOT:
                room -= self._plan_chunk(plan, sequence, room)
        # A victim's last step may be in flight. Its result is dropped because it has no slot.
        if self.preemptions == preemptions:
            self._admit(plan, room)
        if plan.speculating and plan.padded_rows > self.capacity.max_speculative_tokens:
            plan.drop_drafts()
        plan.chunks.sort(key=lambda chunk: chunk.size)
        return plan

    def _plan_decodes(self, plan: Schedule) -> list[Sequence]:
        """Returns the sequences that are still reading their prompt."""
        reading = []
        max_length, drafts = self.capacity.max_length, plan.width - 1
        if len(self.running) * plan.width > self.capacity.max_speculative_tokens:
            drafts = 0
        for sequence in list(self.running.values()):
            if sequence.slot == NO_SLOT:
                break
            if sequence.num_computed < sequence.prefill_end:
                reading.append(sequence)
                continue
            known, ahead = len(sequence.tokens), sequence.in_flight
            reach = known + ahead
            ends_in_flight = ahead and known + 1 >= sequence.limit
            if ends_in_flight or sequence.paused or reach > max_length:
                continue
            extra = drafts if sequence.speculates and reach + drafts <= max_length else 0
            if reach + extra > len(sequence.pages) * PAGE_SIZE and not self._grow(
                plan, sequence, reach + extra
            ):
                break
            sequence.in_flight += 1 + extra
            (plan.speculating if extra else plan.decoding).append(sequence)
        return reading

    def _grow(self, plan: Schedule, sequence: Sequence, length: int) -> bool:
        """False if the sequence itself had to give way."""
        while _pages_for(length) - len(sequence.pages) > self.pool.free:
            _, victim = self.running.popitem()
            self._free(victim)
            self.waiting[victim.id] = victim
            self.waiting.move_to_end(victim.id, last=False)
            self.preemptions += 1
            if victim is sequence:
                return False
        self._allocate(plan, sequence, length)
        return True

    def _admit(self, plan: Schedule, room: int) -> None:
        forecast = None
        while room > 0 and self.waiting and self._free_slots:
            sequence = next(iter(self.waiting.values()))
            if sequence.paused:
                return
            length = len(sequence.tokens)
            cached = self._cached_prefix(sequence)
            owned = _pages_for(length) - len(cached)
            free = self.pool.free - owned - self.pool.unheld(cached)
            if self.running:
                forecast = forecast or AdmissionEstimate(self.running.values(), self._horizon)
                if free < 0 or not forecast.admits(sequence, owned, free):
                    return
            self.running[sequence.id] = self.waiting.pop(sequence.id)
            self._start(plan, sequence, cached)
            room -= self._plan_chunk(plan, sequence, room)

    def _cached_prefix(self, sequence: Sequence) -> list[int]:
        # Scoring a prompt needs every position's logits, and drawing a token needs the last's.
        if not sequence.reuses or (sequence.prefill and sequence.request.prompt_logprobs):
            return []
        return self.pool.find(sequence.page_keys(0, (len(sequence.tokens) - 1) // PAGE_SIZE))

    def _start(self, plan: Schedule, sequence: Sequence, cached: list[int]) -> None:
        sequence.slot = self._free_slots.pop()
        sequence.pages = cached
        sequence.shared = sequence.published = len(cached)
        sequence.num_computed, sequence.prefill_end = len(cached) * PAGE_SIZE, len(sequence.tokens)
        self.pool.share(cached)
        plan.admitted.append(sequence)
        plan.new_pages += [(sequence.slot, index, page) for index, page in enumerate(cached)]
        self._allocate(plan, sequence, sequence.prefill_end)
        if sequence.prefill and sequence.prefill.queued_seconds is None:
            sequence.prefill.cached_tokens = sequence.num_computed
            sequence.prefill.queued_seconds = time.monotonic() - sequence.arrived

    def _allocate(self, plan: Schedule, sequence: Sequence, length: int) -> None:
        for index in range(len(sequence.pages), _pages_for(length)):
            sequence.pages.append(self.pool.allocate())
            plan.new_pages.append((sequence.slot, index, sequence.pages[index]))

    def _plan_chunk(self, plan: Schedule, sequence: Sequence, room: int) -> int:
        chunk = Chunk(
            sequence, sequence.num_computed, min(sequence.num_computed + room, sequence.prefill_end)
        )
        plan.chunks.append(chunk)
        sequence.num_computed = chunk.end
        if chunk.is_last:
            sequence.in_flight = 1
        # Each layer stores every row before it attends, so even this step may share these pages.
        self._cache_pages(sequence, chunk.end)
        return chunk.size

    def _cache_pages(self, sequence: Sequence, computed: int) -> None:
        if sequence.reuses:
            start, end = sequence.published, computed // PAGE_SIZE
            for index, key in enumerate(sequence.page_keys(start, end), start):
                self.pool.publish(sequence.pages[index], key)
            sequence.published = max(start, end)

    def _free(self, sequence: Sequence) -> None:
        if sequence.num_computed == sequence.prefill_end:
            # The newest token has been sampled but not read.
            self._cache_pages(sequence, len(sequence.tokens) - 1)
        self.pool.release(sequence.pages)
        self._free_slots.append(sequence.slot)
        sequence.slot, sequence.pages, sequence.in_flight = NO_SLOT, [], 0


def _pages_for(length: int) -> int:
    return -(-length // PAGE_SIZE)
