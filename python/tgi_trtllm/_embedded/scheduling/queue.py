"""The sequences that wait for admission."""

from bisect import bisect_left, insort
from collections.abc import Iterator
from operator import attrgetter

from tgi_trtllm._embedded.scheduling.sequence import Sequence

BY_RANK = attrgetter("rank")


class WaitingQueue:
    """In order of rank."""

    def __init__(self) -> None:
        self._order: list[Sequence] = []
        self._by_id: dict[int, Sequence] = {}

    def __len__(self) -> int:
        return len(self._order)

    def __iter__(self) -> Iterator[Sequence]:
        return iter(self._order)

    def __getitem__(self, index: int) -> Sequence:
        return self._order[index]

    def add(self, sequence: Sequence) -> None:
        self._by_id[sequence.id] = sequence
        insort(self._order, sequence, key=BY_RANK)

    def remove(self, id: int) -> None:
        if sequence := self._by_id.pop(id, None):
            del self._order[bisect_left(self._order, sequence.rank, key=BY_RANK)]
