"""Which of a sequence's pages each kind of layer needs. Pages are counted from its start."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import inf
from typing import Protocol

from tgi_trtllm._embedded.cache.specs import PAGE_SIZE, pages_for


class CacheGroup(Protocol):
    def first_needed(self, position: int) -> int:
        """The first page that a query at this position, or a later one, reads."""

    def longest_hit(self, is_cached: Callable[[int], bool], at_most: int) -> int:
        """The most pages of a prefix that prefill can skip."""

    def reserved(self, prompt_length: int) -> int:
        """How many tokens of a prompt get their pages at admission. The rest do chunk by chunk."""

    def pages_held(self, length: int) -> int:
        """The most pages that a sequence needs while it decodes up to this length."""

    @property
    def full_length(self) -> float:
        """From this length on, a sequence frees a page for each that it takes."""


class FullGroup:
    full_length = inf

    def first_needed(self, position: int) -> int:
        return 0

    def longest_hit(self, is_cached: Callable[[int], bool], at_most: int) -> int:
        return next((index for index in range(at_most) if not is_cached(index)), at_most)

    def reserved(self, prompt_length: int) -> int:
        return prompt_length

    def pages_held(self, length: int) -> int:
        return pages_for(length)


@dataclass(frozen=True)
class WindowGroup:
    """Sliding-window attention, which gives back the pages behind its window."""

    window: int
    lead: int
    """The most tokens that are scheduled beyond the last one known: two steps, with drafts."""

    @property
    def full_length(self) -> int:
        # The window may start and end inside a page.
        return (pages_for(self.window + self.lead - 1) + 1) * PAGE_SIZE

    def first_needed(self, position: int) -> int:
        return max(position + 1 - self.window, 0) // PAGE_SIZE

    def longest_hit(self, is_cached: Callable[[int], bool], at_most: int) -> int:
        """Only the window before the first new token has to be cached."""
        hit = index = at_most
        while index > self.first_needed(hit * PAGE_SIZE):
            index -= 1
            if not is_cached(index):
                hit = index
        return hit

    def reserved(self, prompt_length: int) -> int:
        return 0

    def pages_held(self, length: int) -> int:
        return pages_for(min(length, self.full_length))


def group_for(window: int | None, drafts: int) -> CacheGroup:
    return FullGroup() if window is None else WindowGroup(window, lead=2 * (1 + drafts))


def longest_sequence(groups: Sequence[CacheGroup], pages: int, at_most: int) -> int:
    """The length up to which a sequence that runs alone always finds its pages."""

    def pages_held(length: int) -> int:
        return sum(group.pages_held(length) for group in groups)

    return bisect_right(range(at_most + 1), pages, key=pages_held) - 1
