"""The prefix cache's host tier: which entries are in host memory, and the copies to and from it.

An entry is stored as soon as it has been computed, so evicting it from the device costs nothing.
The worker makes all copies in order, on one stream beside the model's. A host entry may therefore
be found, or reused, as soon as its copy has been planned.
"""

from collections import OrderedDict, deque
from collections.abc import Hashable

from tgi_trtllm._embedded.step import HostCopy, HostKind, Transfer


class HostTier:
    """Each step's copies are one transfer. Transfers are numbered from 1."""

    def __init__(self, pages: int, states: int) -> None:
        self.sizes: dict[HostKind, int] = {"page": pages, "state": states}
        self.entries: dict[HostKind, OrderedDict[Hashable, int]] = {
            kind: OrderedDict() for kind in self.sizes
        }
        """The least recently used comes first."""
        self.restored_pages = 0
        self.planned = 1
        """The transfer that new copies join."""
        self.finished = 0
        self._copies: list[HostCopy] = []
        self._wait_for = 0
        self._unfinished: deque[Transfer] = deque()
        self._last_use: dict[tuple[HostKind, int], int] = {}
        """The last unfinished transfer that reads or writes each entry on the device."""

    @property
    def is_copying(self) -> bool:
        return bool(self._unfinished)

    def store(self, kind: HostKind, key: Hashable, entry: int) -> None:
        """If it is there already, this only keeps it longer."""
        entries = self.entries[kind]
        if key in entries:
            entries.move_to_end(key)
        elif size := self.sizes[kind]:
            entries[key] = len(entries) if len(entries) < size else entries.popitem(last=False)[1]
            self._plan(HostCopy(kind, True, entry, entries[key]))

    def restore(self, kind: HostKind, key: Hashable, entry: int) -> None:
        self.entries[kind].move_to_end(key)
        self.restored_pages += kind == "page"
        self._plan(HostCopy(kind, False, entry, self.entries[kind][key]))

    def overwrite(self, kind: HostKind, entry: int) -> None:
        """The model is about to write this entry, so it must wait for any copy of what was there.
        That is rare, since the entries that are reused are the oldest."""
        self._wait_for = max(self._wait_for, self._last_use.get((kind, entry), 0))

    def take_transfer(self) -> Transfer | None:
        if not (self._copies or self._wait_for):
            return None
        transfer = Transfer(self.planned, self._copies, self._wait_for)
        self._unfinished.append(transfer)
        self.planned, self._copies, self._wait_for = self.planned + 1, [], 0
        return transfer

    def finish(self, number: int) -> None:
        """The worker has made this transfer, and so all before it."""
        self.finished = number
        while self._unfinished and self._unfinished[0].number <= number:
            for copy in self._unfinished.popleft().copies:
                if 0 < self._last_use.get(place := (copy.kind, copy.on_device), 0) <= number:
                    del self._last_use[place]

    def _plan(self, copy: HostCopy) -> None:
        self._copies.append(copy)
        self._last_use[copy.kind, copy.on_device] = self.planned
