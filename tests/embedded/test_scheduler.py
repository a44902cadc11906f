"""The scheduler and the allocator under random arrivals, cancels and preemption, with no model.

A fake device writes each token's whole prefix into its cache location. So a page that is shared by
mistake, freed early or evicted while held shows up as a sequence reading another's prefix.
"""

import random
from collections import Counter
from dataclasses import replace
from itertools import accumulate, count, pairwise, product
from math import inf

import pytest

from tgi_trtllm._contract import Request
from tgi_trtllm._embedded.cache.groups import group_for, longest_sequence
from tgi_trtllm._embedded.cache.specs import PAGE_SIZE
from tgi_trtllm._embedded.scheduling.scheduler import Scheduler
from tgi_trtllm._embedded.scheduling.sequence import NO_SLOT, Sequence
from tgi_trtllm._embedded.step import Capacity


def next_token(tokens):
    return hash(tuple(tokens)) % 3


class Device:
    """It sees only what a worker does."""

    def __init__(self, rng, windows):
        self.rng, self.windows, self.table, self.cache, self.tokens = rng, windows, {}, {}, {}
        self.host, self.transfers, self.finished = {}, [], 0

    def run(self, step):
        """Returns each slot that sampled, its new tokens, and how many it might have had."""
        if step.transfer:
            self.transfers.append(step.transfer)
            self.finish(step.transfer.wait_for)
        self.table |= {(group, slot, index): page for group, slot, index, page in step.new_pages}
        self.tokens |= {setup.slot: setup.cached_tokens.tolist() for setup in step.admitted}
        for chunk in step.chunks:
            assert len(self.tokens[chunk.slot]) == chunk.start and len(chunk.tokens)
            self.tokens[chunk.slot] += chunk.tokens.tolist()
            self.store(chunk.slot, self.tokens[chunk.slot], chunk.start)
        sampled = []
        for index, slot in enumerate(step.decode_slots.tolist()):
            width = 1 + step.drafts * (index < step.speculating)
            tokens, new = self.tokens[slot], []
            assert len(tokens) + width <= step.decode_lengths[index]
            self.store(slot, [*tokens, *[-1] * (width - 1)], len(tokens) - 1)
            for _ in range(self.rng.randint(1, width)):
                self.store(slot, tokens, len(tokens) - 1)
                self.attend(slot, len(tokens) - 1)
                new += self.sample(slot)
            sampled.append((slot, new, width))
        for chunk in step.chunks:
            self.attend(chunk.slot, chunk.start)
            if chunk.next_token is None:
                sampled.append((chunk.slot, self.sample(chunk.slot), 1))
        return sampled

    def finish(self, number):
        """Copies are made as late as they may be."""
        while self.transfers and self.transfers[0].number <= number:
            self.finished, copies, _ = self.transfers.pop(0)
            for (_, to_host, page, on_host), offset in product(copies, range(PAGE_SIZE)):
                if to_host:
                    self.host[on_host, offset] = self.cache[page, offset]
                else:
                    self.cache[page, offset] = self.host[on_host, offset]

    def store(self, slot, tokens, start):
        for group, position in product(range(len(self.windows)), range(start, len(tokens))):
            self.cache[self.location(group, slot, position)] = group, *tokens[: position + 1]

    def attend(self, slot, first_query):
        tokens = self.tokens[slot]
        for group, window in enumerate(self.windows):
            for position in range(max(first_query + 1 - window, 0) if window else 0, len(tokens)):
                entry = self.cache[self.location(group, slot, position)]
                assert entry == (group, *tokens[: position + 1])

    def sample(self, slot):
        self.tokens[slot].append(next_token(self.tokens[slot]))
        return self.tokens[slot][-1:]

    def location(self, group, slot, position):
        return self.table[group, slot, position // PAGE_SIZE], position % PAGE_SIZE


def audit(scheduler):
    pool, running = scheduler.cache.pool, scheduler.running.values()
    tables = [table for sequence in running for table in sequence.allocation.tables]
    held = Counter(page for table in tables for page in table.pages)
    free = [*pool._blank, *pool._reusable]
    assert sorted([*held, *free]) == list(range(1, pool.size + 1))
    assert all(pool._holders[page] == held[page] for page in range(1, pool.size + 1))
    for one in (sequence.allocation for sequence in running):
        assert one.owned == sum(table.end - max(table.first, one.shared) for table in one.tables)
    assert all(one.rank < after.rank for one, after in pairwise(running))
    slots = [sequence.slot for sequence in running] + scheduler._free_slots
    assert sorted(slots) == list(range(scheduler.capacity.slots))


@pytest.mark.parametrize("windows", [(None,), (20,), (None, 7), (33, None, 16)], ids=str)
@pytest.mark.parametrize("overlap", [False, True])
def test_every_sequence_reads_its_own_prefix_and_every_page_comes_back(overlap, windows):
    totals = sum((simulate(random.Random(seed), overlap, windows) for seed in range(40)), Counter())
    assert min(totals[what] for what in ("finished", "cancelled", "preempted", "reused")) > 50
    assert totals["speculated beside a prompt"] > 0


@pytest.mark.parametrize("windows", [(None,), (20,), (None, 7)], ids=str)
def test_so_it_does_with_a_host_tier_whose_copies_lag(windows):
    totals = sum(
        (simulate(random.Random(seed), True, windows, True) for seed in range(25)), Counter()
    )
    assert min(totals[what] for what in ("finished", "cancelled", "preempted", "restored")) > 50


def simulate(rng, overlap, windows, host_tier=False):
    groups = [group_for(window, drafts=3) for window in windows]
    fewest = next(pages for pages in range(99) if longest_sequence(groups, pages, 80) == 80)
    pages = rng.randint(fewest, 3 * fewest + 1)
    rows = rng.randint(5, 50)
    capacity = Capacity(5, rows, pages, 80, windows, rng.randint(0, 1), 3, rng.randint(4, rows))
    capacity = replace(capacity, max_attention_pairs=rng.choice([inf, 300]))
    if host_tier:
        capacity = replace(capacity, host_pages=rng.randint(1, 4 * pages))
    scheduler, device, totals = Scheduler(capacity), Device(rng, windows), Counter()
    stems = [[rng.randrange(3) for _ in range(60)] for _ in range(2)]
    arrivals, live, in_flight = list(range(25)), {}, []

    def deliver(sampled):
        for sequence, tokens, width in sampled:
            if sequence.slot == NO_SLOT:
                continue
            sequence.in_flight -= width
            for token in tokens[: sequence.limit - len(sequence.tokens)]:
                assert token == next_token(sequence.tokens)
                sequence.tokens.append(token)
            if len(sequence.tokens) == sequence.limit:
                scheduler.remove(live.pop(sequence.id).id)
                totals["finished"] += 1

    for _ in range(3000):
        while arrivals and rng.random() < 0.3:
            prompt = [*rng.choice(stems)[: rng.randrange(60)], rng.randrange(3)]
            request = Request(arrivals.pop(), prompt, rng.randint(1, 80 - len(prompt)))
            request = replace(request, priority=rng.choice([0, 0, 0, -1, 1]))
            live[request.id] = Sequence(request, reuses=rng.random() < 0.8)
            scheduler.add(live[request.id])
        if live and rng.random() < 0.02:
            scheduler.remove(live.pop(rng.choice(list(live))).id)
            totals["cancelled"] += 1
        if host := scheduler.cache.host:
            device.finish(rng.choice([0, 0, device.finished + 2, host.planned]))
            host.finish(device.finished)
            totals["restored"] = host.restored_pages
        schedule = scheduler.schedule(drafts=rng.choice([0, 0, 3]))
        assert schedule.tokens <= (
            capacity.max_speculative_tokens if schedule.speculating else rows
        )
        totals["speculated beside a prompt"] += bool(schedule.speculating and schedule.chunks)
        totals["reused"] += sum(
            len(setup.cached_tokens) // PAGE_SIZE for setup in schedule.admitted
        )
        by_slot = {sequence.slot: sequence for sequence in scheduler.running.values()}
        sampled = [(by_slot[slot], *rest) for slot, *rest in device.run(schedule.step_input())]
        deliver(in_flight if overlap else sampled)
        in_flight = sampled
        audit(scheduler)
        if not arrivals and not live:
            break
    assert not live, "a sequence starved"
    assert scheduler.cache.pool.free == pages
    return totals + Counter(preempted=scheduler.preemptions)


def test_known_lengths_are_admitted_so_that_none_is_preempted():
    scheduler = Scheduler(Capacity(slots=64, max_batched_tokens=512, pages=400, max_length=400))
    for id in range(100):
        scheduler.add(Sequence(Request(id, [id] * 160, 160), reuses=True))
    most_at_once = 0
    while scheduler.running or scheduler.waiting:
        schedule = scheduler.schedule()
        most_at_once = max(most_at_once, len(scheduler.running))
        for sequence in (
            *schedule.decoding,
            *(one.sequence for one in schedule.chunks if one.is_last),
        ):
            sequence.in_flight = 0
            sequence.tokens.append(0)
            if len(sequence.tokens) == sequence.limit:
                scheduler.remove(sequence.id)
    assert scheduler.preemptions == 0
    assert most_at_once >= 400 * PAGE_SIZE // 320


class Steps:
    """Runs a scheduler whose every answer is zeros, and notes each step's chunks."""

    def __init__(self, **capacity):
        defaults = {"slots": 8, "max_batched_tokens": 4096, "pages": 30_000, "max_length": 131_072}
        self.scheduler, self.started = Scheduler(Capacity(**defaults | capacity)), []

    def add(self, id, prompt, new_tokens=1, **fields):
        prompt = [id] * prompt if isinstance(prompt, int) else prompt
        self.scheduler.add(Sequence(Request(id, prompt, new_tokens, **fields), reuses=True))

    def step(self):
        schedule = self.scheduler.schedule()
        last = [one.sequence for one in schedule.chunks if one.is_last]
        self.started += [sequence.id for sequence in last]
        for sequence in schedule.decoding + last:
            sequence.in_flight = 0
            sequence.tokens.append(0)
            if len(sequence.tokens) == sequence.limit:
                self.scheduler.remove(sequence.id)
        return {chunk.sequence.id: chunk.size for chunk in schedule.chunks}

    def drain(self):
        steps = []
        while self.scheduler.running or self.scheduler.waiting:
            steps.append(self.step())
        return steps


def test_a_step_shrinks_as_its_context_grows():
    steps = Steps(max_attention_pairs=63e6)
    steps.add(1, 100_000)
    sizes = [step[1] for step in steps.drain()]
    assert sizes == sorted(sizes, reverse=True) and set(sizes[:-1]) == {4096, 3072, 2048, 1024}
    for size, end in zip(sizes, accumulate(sizes), strict=True):
        assert size <= 1024 or size * (end - size / 2) <= 63e6


def test_a_short_prompt_passes_long_ones_in_the_next_step():
    steps = Steps(max_attention_pairs=63e6)
    steps.add(1, 100_000)
    steps.add(2, 100_000)
    steps.add(3, 20_000)
    assert steps.step() == {1: 4096}
    assert steps.step() == {1: 2048, 3: 2048}
    steps.add(4, 16)
    assert steps.step() == {1: 2048, 3: 2032, 4: 16}
    steps.drain()
    assert steps.started == [4, 3, 1, 2]


def test_a_long_prompt_keeps_half_of_every_step():
    steps, ids = Steps(slots=64), count(2)
    steps.add(1, 50_000)
    while 1 not in steps.started:
        chunks = steps.step()
        assert chunks[1] >= 2048 or 1 in steps.started
        for _ in range(10):
            steps.add(next(ids), 500)
    assert len(steps.started) > 80


def test_prompts_of_one_length_are_not_interleaved():
    steps = Steps()
    for id in (1, 2):
        steps.add(id, 10_240)
    assert steps.drain() == [{1: 4096}, {1: 4096}, {1: 2048, 2: 2048}, {2: 4096}, {2: 4096}]


def test_a_common_prefix_is_still_computed_once():
    steps = Steps()
    steps.add(1, [7] * 16_000 + [1] * 30_000)
    steps.add(2, [7] * 16_000 + [2] * 100)
    assert sum(step.get(2, 0) for step in steps.drain()) == 100
    assert steps.started == [2, 1]


def test_priority_orders_admission_and_arrival_breaks_ties():
    steps = Steps(slots=1)
    for id, priority in enumerate([0, 5, -1, 0, -1]):
        steps.add(id, 10, 3, priority=priority)
    steps.drain()
    assert steps.started == [2, 4, 0, 3, 1]


def test_an_urgent_prompt_passes_a_long_one_however_long_it_is():
    steps = Steps()
    steps.add(1, 20_000)
    steps.step()
    steps.add(2, 30_000, priority=-1)
    steps.drain()
    assert steps.started == [2, 1]


@pytest.mark.parametrize(("priorities", "victim"), [((0, 0), 2), ((1, 0), 1), ((0, 1), 2)])
def test_the_least_urgent_is_preempted_and_else_the_newest(priorities, victim):
    steps = Steps(pages=20, max_length=320)
    for id, priority in enumerate(priorities, 1):
        steps.add(id, 10, 300, priority=priority)
        steps.step()
    while not steps.scheduler.preemptions:
        steps.step()
    assert [sequence.id for sequence in steps.scheduler.waiting] == [victim]


def test_an_adapter_gets_its_turn_and_does_not_hold_up_the_base_model():
    steps, ids = Steps(slots=64, adapters=2), count(10)
    for id in (1, 2, 3):
        steps.add(id, 10, 20, adapter=id)
    steps.add(4, 10)
    steps.step()
    assert steps.started == [1, 2, 4]
    for _ in range(21):
        steps.add(next(ids), 10, 20, adapter=1)
        steps.add(next(ids), 10, 20, adapter=2)
        steps.step()
    before = steps.started[: steps.started.index(3)]
    assert before == [1, 2, 4, *range(11, 48, 2)]
