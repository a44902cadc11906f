"""The cache of processed images keeps to its size, and knows what requests still hold."""

from concurrent.futures import Future

import numpy as np
import pytest

from tgi_trtllm._images.cache import ImageCache
from tgi_trtllm._images.workers import Processed


def load(cache, name, started):
    """The inputs of an image of 100 bytes."""

    def start():
        started.append(name)
        future = Future()
        future.set_result(Processed(name.encode(), {"pixels": np.zeros(100, np.uint8)}, "", 1, 1))
        return future

    return cache.get(name.encode(), start).result().inputs


def test_the_least_recently_used_goes_first():
    cache, started = ImageCache(250), []
    for name in "abacab":
        load(cache, name, started)
    assert (started, cache.trim()) == (list("abcb"), 200)


def test_what_a_request_holds_counts_until_it_lets_go():
    cache = ImageCache(0)
    held = [load(cache, name, []) for name in "ab"]
    assert cache.trim() == 200
    held.pop()
    assert cache.trim() == 100


def test_requests_share_a_run_and_a_failure_is_not_kept():
    cache, run = ImageCache(250), Future()
    assert cache.get(b"a", lambda: run) is cache.get(b"a", pytest.fail)
    run.set_exception(OSError())
    assert cache.get(b"a", Future) is not run
