"""Who holds each page of the KV cache, and which pages hold a prefix worth reusing."""

from collections import OrderedDict
from collections.abc import Hashable, Iterable, Reversible

SCRATCH_PAGE = 0
"""Never allocated: padding tokens write here."""


class PagePool:
    """A page that nobody holds keeps its content, and can be found by its key, until it is needed
    for something else. The least recently released goes first."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._holders = [0] * (size + 1)
        self._blank = list(range(size, SCRATCH_PAGE, -1))
        self._reusable: OrderedDict[int, None] = OrderedDict()
        self.cached: dict[Hashable, int] = {}
        """The prefix cache: full pages by their key."""
        self._key_of: dict[int, Hashable] = {}

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._reusable)

    def allocate(self) -> int:
        """The caller has checked `free`."""
        if self._blank:
            page = self._blank.pop()
        else:
            page, _ = self._reusable.popitem(last=False)
            del self.cached[self._key_of.pop(page)]
        self._holders[page] = 1
        return page

    def unheld(self, pages: Iterable[int]) -> int:
        """How many of these would stop being free if they were shared."""
        return sum(page in self._reusable for page in pages)

    def share(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._reusable.pop(page, None)
            self._holders[page] += 1

    def cache(self, page: int, key: Hashable) -> None:
        """Lets others find a full page. If its content is there already, the older copy stays."""
        if key not in self.cached:
            self.cached[key] = page
            self._key_of[page] = key

    def release(self, pages: Reversible[int]) -> None:
        # Last page first, so that a prefix is evicted from its end.
        for page in reversed(pages):
            self._holders[page] -= 1
            if self._holders[page] > 0:
                continue
            if page in self._key_of:
                self._reusable[page] = None
            else:
                self._blank.append(page)
