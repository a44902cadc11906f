"""The scheduler and the allocator under random arrivals, cancels and preemption, with no model.

A fake device writes each row's whole prefix into its cache location. So a page that is shared by
mistake, freed early or evicted while held shows up as a sequence reading another's prefix.
"""

import random
from collections import Counter

import pytest

from tgi_trtllm._contract import Request
from tgi_trtllm._embedded.cache.specs import PAGE_SIZE
from tgi_trtllm._embedded.scheduling.scheduler import Capacity, Scheduler
from tgi_trtllm._embedded.scheduling.sequence import NO_SLOT, Sequence


def next_token(tokens):
    return hash(tuple(tokens)) % 3


class Device:
    def __init__(self, rng):
        self.rng, self.table, self.cache, self.tokens = rng, {}, {}, {}

    def run(self, plan):
        """Returns each sequence that drew, its new tokens, and the rows that it was given."""
        self.table |= {(slot, index): page for slot, index, page in plan.new_pages}
        work = [(one, plan.width) for one in plan.speculating] + [(one, 1) for one in plan.decoding]
        for sequence, start, end in plan.chunks:
            self.tokens[sequence.slot] = list(sequence.tokens[:end])
            self.store(sequence.slot, self.tokens[sequence.slot], start)
        sampled = [
            (chunk.sequence, self.draw(chunk.sequence.slot), 1)
            for chunk in plan.chunks
            if chunk.is_last
        ]
        for sequence, width in work:
            tokens, new = self.tokens[sequence.slot], []
            self.store(sequence.slot, [*tokens, *[-1] * (width - 1)], len(tokens) - 1)
            for _ in range(self.rng.randint(1, width)):
                self.store(sequence.slot, tokens, len(tokens) - 1)
                new += self.draw(sequence.slot)
            sampled.append((sequence, new, width))
        return sampled

    def store(self, slot, tokens, start):
        for position in range(start, len(tokens)):
            self.cache[self.location(slot, position)] = tuple(tokens[: position + 1])

    def draw(self, slot):
        tokens = self.tokens[slot]
        for position in range(len(tokens)):
            assert self.cache[self.location(slot, position)] == tuple(tokens[: position + 1])
        tokens.append(next_token(tokens))
        return tokens[-1:]

    def location(self, slot, position):
        return self.table[slot, position // PAGE_SIZE], position % PAGE_SIZE


def audit(scheduler):
    pool, running = scheduler.pool, scheduler.running.values()
    held = Counter(page for sequence in running for page in sequence.pages)
    free = [*pool._blank, *pool._reusable]
    assert sorted([*held, *free]) == list(range(1, pool.size + 1))
    assert all(pool._holders[page] == held[page] for page in range(1, pool.size + 1))
    slots = [sequence.slot for sequence in running] + scheduler._free_slots
    assert sorted(slots) == list(range(scheduler.capacity.slots))


@pytest.mark.parametrize("overlap", [False, True])
def test_every_sequence_reads_its_own_prefix_and_every_page_comes_back(overlap):
    totals = sum((simulate(random.Random(seed), overlap) for seed in range(40)), Counter())
    assert min(totals[what] for what in ("finished", "cancelled", "preempted", "reused")) > 50
    assert totals["speculated beside a prompt"] > 0


def simulate(rng, overlap):
    pages = rng.randint(5, 16)
    rows = rng.randint(5, 50)
    capacity = Capacity(5, rows, pages, max_length=80, max_speculative_tokens=rng.randint(4, rows))
    scheduler, device, totals = Scheduler(capacity), Device(rng), Counter()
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
            live[request.id] = Sequence(request, reuses=rng.random() < 0.8)
            scheduler.add(live[request.id])
        if live and rng.random() < 0.02:
            scheduler.remove(live.pop(rng.choice(list(live))).id)
            totals["cancelled"] += 1
        plan = scheduler.schedule(drafts=rng.choice([0, 0, 3]))
        assert plan.rows <= (capacity.max_speculative_tokens if plan.speculating else rows)
        totals["speculated beside a prompt"] += bool(plan.speculating and plan.chunks)
        totals["reused"] += sum(sequence.shared for sequence in plan.admitted)
        sampled = device.run(plan)
        deliver(in_flight if overlap else sampled)
        in_flight = sampled
        audit(scheduler)
        if not arrivals and not live:
            break
    assert not live, "a sequence starved"
    assert scheduler.pool.free == pages
    return totals + Counter(preempted=scheduler.preemptions)


def test_known_lengths_are_admitted_so_that_none_is_preempted():
    scheduler = Scheduler(Capacity(slots=64, max_batched_tokens=512, pages=400, max_length=400))
    for id in range(100):
        scheduler.add(Sequence(Request(id, [id] * 160, 160), reuses=True))
    most_at_once = 0
    while scheduler.running or scheduler.waiting:
        plan = scheduler.schedule()
        most_at_once = max(most_at_once, len(scheduler.running))
        for sequence in (*plan.decoding, *(one.sequence for one in plan.chunks if one.is_last)):
            sequence.in_flight = 0
            sequence.tokens.append(0)
            if len(sequence.tokens) == sequence.limit:
                scheduler.remove(sequence.id)
    assert scheduler.preemptions == 0
    assert most_at_once >= 400 * PAGE_SIZE // 320
