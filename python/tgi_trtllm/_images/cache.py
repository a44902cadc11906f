"""Processed images by the digest of their files, and the memory that they take."""

import threading
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable
from concurrent.futures import Future

from tgi_trtllm._images.workers import Processed


class ImageCache:
    """Its size counts every image that is still in memory, also those that only requests hold."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._entries: OrderedDict[bytes, Processed] = OrderedDict()
        self._under_way: dict[bytes, Future[Processed]] = {}
        self._lock = threading.RLock()
        self._bytes = 0
        # A finalizer may run in any thread at any time, so it takes no lock.
        self._freed: deque[int] = deque()

    def get(self, digest: bytes, start: Callable[[], Future[Processed]]) -> Future[Processed]:
        """Requests that bring the same new image at once share one run of `start`."""
        with self._lock:
            if digest in self._entries:
                self._entries.move_to_end(digest)
                found: Future[Processed] = Future()
                found.set_result(self._entries[digest])
                return found
            if (future := self._under_way.get(digest)) is None:
                future = self._under_way[digest] = start()
                future.add_done_callback(lambda done: self._keep(digest, done))
            return future

    def trim(self) -> int:
        """Drops the least recently used until the rest fit. Returns the bytes still in memory."""
        with self._lock:
            while True:
                while self._freed:
                    self._bytes -= self._freed.popleft()
                if self._bytes <= self._max_bytes or not self._entries:
                    return self._bytes
                self._entries.popitem(last=False)

    def _keep(self, digest: bytes, done: Future[Processed]) -> None:
        with self._lock:
            del self._under_way[digest]
            if done.cancelled() or done.exception():
                return
            image = self._entries[digest] = done.result()
            for array in image.inputs.values():
                self._bytes += array.nbytes
                weakref.finalize(array, self._freed.append, array.nbytes).atexit = False
            self.trim()
