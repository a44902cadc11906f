"""Continuous batching: running sequences decode, and chunked prefill fills the rest of a step."""

import time
from collections.abc import Mapping
from itertools import islice
from struct import pack

from tgi_trtllm._embedded.cache.groups import group_for
from tgi_trtllm._embedded.cache.host import HostTier
from tgi_trtllm._embedded.cache.manager import CacheManager, Hit
from tgi_trtllm._embedded.scheduling.adapters import AdapterSlots
from tgi_trtllm._embedded.scheduling.admission import AdmissionEstimate
from tgi_trtllm._embedded.scheduling.budget import Budget
from tgi_trtllm._embedded.scheduling.images import TowerPacer
from tgi_trtllm._embedded.scheduling.queue import BY_RANK, WaitingQueue
from tgi_trtllm._embedded.scheduling.schedule import Schedule, ScheduledChunk
from tgi_trtllm._embedded.scheduling.sequence import NO_SLOT, Sequence
from tgi_trtllm._embedded.step import Capacity

_MAX_HORIZON = 1024
_LOOK_AHEAD = 32
"""How far into the queue a step looks for sequences that may pass those before them."""


class Scheduler:
    """By priority, then first come, first served. When the cache is full, the last in that order is
    preempted."""

    def __init__(self, capacity: Capacity) -> None:
        self.capacity = capacity
        groups = [group_for(window, capacity.drafts) for window in capacity.windows]
        host = HostTier(capacity.host_pages, capacity.host_states) if capacity.host_pages else None
        self.cache = CacheManager(
            groups, capacity.pages, capacity.key_lookahead, capacity.states, host
        )
        self.waiting = WaitingQueue()
        self.running: dict[int, Sequence] = {}
        """In order of rank."""
        self.preemptions = 0
        self._free_slots = list(reversed(range(capacity.slots)))
        self._adapters = AdapterSlots(capacity.adapters)
        self._horizon = min(_MAX_HORIZON, capacity.pages // len(groups))
        self._last_chunks: list[ScheduledChunk] = []
        self._tower = TowerPacer(capacity)
        self._tower_failures = 0
        """Part of each image's key, so that no page that a failure spoiled is found again."""

    def add(self, sequence: Sequence) -> None:
        salt = pack("<Q", self._tower_failures)
        sequence.allocation.images = [span for one in sequence.images for span in one.spans(salt)]
        self.waiting.add(sequence)

    def spoiled(self, schedule: Schedule, failed: Mapping[bytes, str]) -> list[tuple[int, str]]:
        """The requests that computed an image on which the tower failed in this step, or may have
        shared its pages, each with the error. Others with that image stop reusing prefixes."""
        self._tower_failures += 1
        past_prefill, spoiled = {*schedule.decoding, *schedule.speculating}, []
        for sequence in (*self.running.values(), *self.waiting):
            if errors := [failed[one.key] for one in sequence.images if one.key in failed]:
                sequence.allocation.reuses = False
                if sequence.slot != NO_SLOT and sequence not in past_prefill:
                    spoiled.append((sequence.id, errors[0]))
        return spoiled

    def remove(self, id: int) -> None:
        """Ends a sequence wherever it is, if it still is anywhere."""
        if id in self.running:
            self._free(self.running.pop(id))
        else:
            self.waiting.remove(id)

    def schedule(self, drafts: int = 0) -> Schedule:
        """Plans the next step. The one before may still be running on the device."""
        schedule, capacity, preemptions = Schedule(drafts), self.capacity, self.preemptions
        # A long chunk leaves many pages behind a window, which others may be about to need.
        for sequence, _, end in self._last_chunks:
            if sequence.slot != NO_SLOT:
                self.cache.snapshot(sequence.allocation, end)
                self.cache.trim(sequence.allocation, sequence.committed)
        prefilling = self._schedule_decodes(schedule)
        # A victim's last step may be in flight. Its result is dropped because it has no slot.
        self._schedule_prefill(schedule, prefilling, admits=self.preemptions == preemptions)
        if schedule.speculating and (
            schedule.tokens > capacity.max_speculative_tokens
            or (schedule.chunks and not capacity.speculates_beside_prefill)
        ):
            schedule.drop_drafts()
        schedule.chunks.sort(key=lambda chunk: chunk.size)
        schedule.new_pages, self._last_chunks = self.cache.take_new_pages(), schedule.chunks
        schedule.adapter_swaps = self._adapters.take_swaps()
        if self.cache.states and (schedule.tokens or self.cache.host):
            schedule.state_copies = self.cache.states.take_copies()
        if self.cache.host:
            schedule.transfer = self.cache.host.take_transfer()
        return schedule

    def _schedule_decodes(self, schedule: Schedule) -> list[Sequence]:
        """Returns the sequences that are still in prefill, each with room for its least chunk."""
        prefilling = []
        max_length, drafts = self.capacity.max_length, schedule.drafts
        if len(self.running) * (1 + drafts) > self.capacity.max_speculative_tokens:
            drafts = 0
        for sequence in list(self.running.values()):
            if sequence.slot == NO_SLOT:
                break
            if sequence.num_computed < sequence.prefill_end:
                if sequence.allocation.restoring and not self.cache.finish_restoring(
                    sequence.allocation
                ):
                    continue
                if not self._grow(sequence, sequence.num_computed + sequence.least_chunk):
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
        self.cache.trim(sequence.allocation, sequence.committed)
        while not self.cache.try_extend(sequence.allocation, length):
            _, victim = self.running.popitem()
            self._free(victim)
            self.waiting.add(victim)
            self.preemptions += 1
            if victim is sequence:
                return False
        return True

    def _schedule_prefill(
        self, schedule: Schedule, prefilling: list[Sequence], *, admits: bool
    ) -> None:
        # Drafts take no room from prompts, which are therefore cut as in plain decoding.
        budget = Budget.of(self.capacity, len(schedule.speculating) + len(schedule.decoding))
        estimate = AdmissionEstimate(self.cache, self.running.values(), self._horizon)
        if prefilling and _lends(prefilling[0], budget):
            # A long prompt lends up to half of the step to those that would end sooner.
            lent = budget.half()
            for sequence in self._shorter(prefilling, admits=admits):
                if lent.tokens <= 0:
                    break
                if sequence.slot != NO_SLOT:
                    prefilling.remove(sequence)
                elif admits and self._has_adapter(sequence):
                    admits = self._admit(schedule, sequence, estimate)
                is_ready = sequence.slot != NO_SLOT and not sequence.allocation.restoring
                if is_ready and (chunk := self._schedule_chunk(schedule, sequence, lent)):
                    budget.reserve(chunk)
        for sequence in prefilling:
            if budget.tokens > 0:
                self._schedule_chunk(schedule, sequence, budget)
        passed = 0
        while admits and budget.tokens > 0 and passed < min(len(self.waiting), _LOOK_AHEAD):
            if not self._has_adapter(sequence := self.waiting[passed]):
                passed += 1
                continue
            admits = self._admit(schedule, sequence, estimate)
            if admits and not sequence.allocation.restoring:
                self._schedule_chunk(schedule, sequence, budget)

    def _has_adapter(self, sequence: Sequence) -> bool:
        return self._adapters.may_pass(sequence.request.adapter, self.waiting[0].request.adapter)

    def _shorter(self, prefilling: list[Sequence], *, admits: bool) -> list[Sequence]:
        """Those that may pass the first of `prefilling`: by priority, then the shortest first."""
        first = prefilling[0]

        def may_pass(sequence: Sequence, left: int) -> bool:
            if sequence.request.priority > first.request.priority:
                return left <= self.capacity.max_batched_tokens // 2
            return sequence.request.priority < first.request.priority or left < first.prefill_left

        passing = {one: one.prefill_left for one in prefilling if may_pass(one, one.prefill_left)}
        passed: Sequence | None = None
        for sequence in islice(self.waiting, _LOOK_AHEAD if admits and self._free_slots else 0):
            if passed and sequence.request.priority > passed.request.priority:
                break
            hit = self._lookup(sequence).tokens
            left = len(sequence.tokens) - hit
            # One that waits for a common prefix to be computed gets it for nothing.
            follows = any(
                self.cache.share_page(
                    sequence.allocation, one.allocation, max(hit, one.num_computed)
                )
                for one in prefilling
            )
            if may_pass(sequence, left) and not (follows or sequence.paused):
                passing[sequence] = left
            else:
                passed = sequence
        return sorted(passing, key=lambda one: (one.request.priority, passing[one]))

    def _lookup(self, sequence: Sequence) -> Hit:
        # Scoring a prompt needs every position's logits, and sampling needs the last's.
        reusable = 0 if sequence.scores_prompt else len(sequence.tokens) - 1
        return self.cache.lookup(sequence.allocation, reusable)

    def _admit(self, schedule: Schedule, sequence: Sequence, estimate: AdmissionEstimate) -> bool:
        if sequence.paused or not self._free_slots:
            return False
        hit = self._lookup(sequence)
        if self.cache.is_arriving(sequence.allocation, hit):
            return False
        if self.running and not estimate.admits(sequence, hit):
            return False
        self.waiting.remove(sequence.id)
        last = next(reversed(self.running.values()), sequence)
        self.running[sequence.id] = sequence
        if sequence.rank < last.rank:
            ranked = sorted(self.running.values(), key=BY_RANK)
            self.running.clear()
            self.running.update((one.id, one) for one in ranked)
        self._start(sequence, hit)
        schedule.admit(sequence, self._adapters.acquire(sequence.request.adapter))
        return True

    def _start(self, sequence: Sequence, hit: Hit) -> None:
        sequence.slot = self._free_slots.pop()
        sequence.num_computed, sequence.prefill_end = hit.tokens, len(sequence.tokens)
        sequence.encoded_images = 0
        self.cache.admit(sequence.allocation, sequence.slot, hit)
        if sequence.prefill and sequence.prefill.queued_seconds is None:
            sequence.prefill.cached_tokens = hit.tokens
            sequence.prefill.queued_seconds = time.monotonic() - sequence.arrived

    def _schedule_chunk(
        self, schedule: Schedule, sequence: Sequence, budget: Budget
    ) -> ScheduledChunk | None:
        """None if it has to wait for an image. Then nothing may pass it."""
        start, allocation = sequence.num_computed, sequence.allocation
        room = max(budget.room(start), min(sequence.least_chunk, budget.tokens))
        stop = min(start + room, sequence.prefill_end, *allocation.snapshots)
        end, _ = allocation.uncut(self.cache.affordable(allocation, stop))
        if sequence.images:
            end = self._pace_tower(schedule, sequence, end)
        if end == start:
            budget.tokens = 0
            return None
        self.cache.try_extend(allocation, end)
        schedule.chunks.append(chunk := ScheduledChunk(sequence, start, end))
        sequence.num_computed = end
        if chunk.is_last:
            sequence.in_flight = 1
        # Each layer stores every token before it attends, so even this step may share these pages.
        self.cache.cache_pages(allocation, end)
        budget.spend(chunk)
        return chunk

    def _pace_tower(self, schedule: Schedule, sequence: Sequence, end: int) -> int:
        """Where the chunk may end. Beside other sequences, a large image first gets steps in which
        the tower does a slice of its work."""
        start, new = sequence.num_computed, sequence.images[sequence.encoded_images :]
        if schedule.tokens and (image := self._tower.unready(new, start, end)):
            if image.image.start > start:
                end = image.image.start
            else:
                schedule.tower_slice = schedule.tower_slice or self._tower.slice(image)
                return start
        if end > start:
            sequence.encoded_images += sum(one.image.start < end for one in new)
        return end

    def _free(self, sequence: Sequence) -> None:
        self.cache.cache_pages(sequence.allocation, sequence.committed)
        self.cache.release(sequence.allocation)
        self._adapters.release(sequence.request.adapter)
        self._free_slots.append(sequence.slot)
        sequence.slot, sequence.in_flight = NO_SLOT, 0


def _lends(first: Sequence, budget: Budget) -> bool:
    """Whether the prompt needs further steps anyway, and can go on with half of this one."""
    is_long = first.prefill_left > budget.room(first.num_computed)
    return is_long and first.least_chunk <= budget.tokens - budget.half().tokens
