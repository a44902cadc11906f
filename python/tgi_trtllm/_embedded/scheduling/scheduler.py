"""Continuous batching: running sequences decode, and chunked prefill fills the rest of a step."""

import time
from collections import OrderedDict

from tgi_trtllm._embedded.cache.groups import group_for
from tgi_trtllm._embedded.cache.manager import CacheManager, Hit
from tgi_trtllm._embedded.scheduling.admission import AdmissionEstimate
from tgi_trtllm._embedded.scheduling.schedule import Schedule, ScheduledChunk
from tgi_trtllm._embedded.scheduling.sequence import NO_SLOT, Sequence
from tgi_trtllm._embedded.step import Capacity

_MAX_HORIZON = 1024


class Scheduler:
    """First come, first served. When the cache is full, the newest sequence is preempted."""

    def __init__(self, capacity: Capacity) -> None:
        self.capacity = capacity
        groups = [group_for(window, capacity.drafts) for window in capacity.windows]
        self.cache = CacheManager(groups, capacity.pages, capacity.key_lookahead, capacity.states)
        self.waiting: OrderedDict[int, Sequence] = OrderedDict()
        self.running: dict[int, Sequence] = {}
        self.preemptions = 0
        self._free_slots = list(reversed(range(capacity.slots)))
        self._horizon = min(_MAX_HORIZON, capacity.pages // len(groups))
        self._last_chunks: list[ScheduledChunk] = []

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
        schedule, capacity, preemptions = Schedule(drafts), self.capacity, self.preemptions
        # A long chunk leaves many pages behind a window, which others may be about to need.
        for sequence, _, end in self._last_chunks:
            if sequence.slot != NO_SLOT:
                self.cache.snapshot(sequence.allocation, end)
                self.cache.trim(sequence.allocation, sequence.committed)
        prefilling = self._schedule_decodes(schedule)
        # Drafts take no room from prompts, which are therefore cut as in plain decoding.
        room = capacity.max_batched_tokens - len(schedule.speculating) - len(schedule.decoding)
        for sequence in prefilling:
            if room > 0:
                room -= self._schedule_chunk(schedule, sequence, room)
        # A victim's last step may be in flight. Its result is dropped because it has no slot.
        if self.preemptions == preemptions:
            self._admit(schedule, room)
        if schedule.speculating and (
            schedule.tokens > capacity.max_speculative_tokens
            or (schedule.chunks and not capacity.speculates_beside_prefill)
        ):
            schedule.drop_drafts()
        schedule.chunks.sort(key=lambda chunk: chunk.size)
        schedule.new_pages, self._last_chunks = self.cache.take_new_pages(), schedule.chunks
        if self.cache.states and schedule.tokens:
            schedule.state_copies = self.cache.states.take_copies()
        return schedule

    def _schedule_decodes(self, schedule: Schedule) -> list[Sequence]:
        """Returns the sequences that are still in prefill, each with room for one more token."""
        prefilling = []
        max_length, drafts = self.capacity.max_length, schedule.drafts
        if len(self.running) * (1 + drafts) > self.capacity.max_speculative_tokens:
            drafts = 0
        for sequence in list(self.running.values()):
            if sequence.slot == NO_SLOT:
                break
            if sequence.num_computed < sequence.prefill_end:
                if not self._grow(sequence, sequence.num_computed + 1):
                    break
                prefilling.append(sequence)
                continue
            known, in_flight = len(sequence.tokens), sequence.in_flight
            reach = known + in_flight
            ends_in_flight = in_flight and known + 1 >= sequence.limit
            if ends_in_flight or sequence.paused or reach > max_length:
                continue
            extra = 0 if sequence.constrained or reach + drafts > max_length else drafts
            needed = reach + extra
            if needed > sequence.allocation.length and not self._grow(sequence, needed):
                break
            sequence.in_flight += 1 + extra
            (schedule.speculating if extra else schedule.decoding).append(sequence)
        return prefilling

    def _grow(self, sequence: Sequence, length: int) -> bool:
        """False if the sequence itself had to be preempted."""
        cache = self.cache
        cache.trim(sequence.allocation, sequence.committed)
        while cache.pages_missing(sequence.allocation, length) > cache.pool.free:
            _, victim = self.running.popitem()
            self._free(victim)
            self.waiting[victim.id] = victim
            self.waiting.move_to_end(victim.id, last=False)
            self.preemptions += 1
            if victim is sequence:
                return False
        cache.extend(sequence.allocation, length)
        return True

    def _admit(self, schedule: Schedule, room: int) -> None:
        estimate = AdmissionEstimate(self.cache, self.running.values(), self._horizon)
        while room > 0 and self.waiting and self._free_slots:
            sequence = next(iter(self.waiting.values()))
            if sequence.paused:
                return
            # Scoring a prompt needs every position's logits, and sampling needs the last's.
            reusable = 0 if sequence.scores_prompt else len(sequence.tokens) - 1
            hit = self.cache.lookup(sequence.allocation, reusable)
            if self.running and not estimate.admits(sequence, hit):
                return
            self.running[sequence.id] = self.waiting.pop(sequence.id)
            self._start(sequence, hit)
            schedule.admit(sequence)
            room -= self._schedule_chunk(schedule, sequence, room)

    def _start(self, sequence: Sequence, hit: Hit) -> None:
        sequence.slot = self._free_slots.pop()
        sequence.num_computed, sequence.prefill_end = hit.tokens, len(sequence.tokens)
        self.cache.admit(sequence.allocation, sequence.slot, hit)
        if sequence.prefill and sequence.prefill.queued_seconds is None:
            sequence.prefill.cached_tokens = hit.tokens
            sequence.prefill.queued_seconds = time.monotonic() - sequence.arrived

    def _schedule_chunk(self, schedule: Schedule, sequence: Sequence, room: int) -> int:
        start, allocation = sequence.num_computed, sequence.allocation
        stop = min(start + room, sequence.prefill_end, *allocation.snapshots)
        end = self.cache.affordable(allocation, stop)
        self.cache.extend(allocation, end)
        schedule.chunks.append(chunk := ScheduledChunk(sequence, start, end))
        sequence.num_computed = end
        if chunk.is_last:
            sequence.in_flight = 1
        # Each layer stores every token before it attends, so even this step may share these pages.
        self.cache.cache_pages(allocation, end)
        return chunk.size

    def _free(self, sequence: Sequence) -> None:
        self.cache.cache_pages(sequence.allocation, sequence.committed)
        self.cache.release(sequence.allocation)
        self._free_slots.append(sequence.slot)
        sequence.slot, sequence.in_flight = NO_SLOT, 0
