import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tgi_trtllm._images.wire import receive, send


@pytest.mark.parametrize("expected_bytes", [0, 5 << 20])
def test_arrays_cross_in_the_window_if_they_fit_and_outlive_it(expected_bytes):
    arrays = {
        "odd": np.array([True, False, True]),
        "strided": np.arange(12, dtype=np.float32).reshape(3, 4).T,
        "too large": np.arange(100),
        "last": np.array([[1, 2]]),
    }
    window, (ours, theirs) = np.zeros(160, np.uint8), socket.socketpair()
    with ours, theirs:
        send(theirs, {"tokens": 3}, arrays, window)
        value, received = receive(ours, window, expected_bytes)
    assert window[64:112].tobytes() == arrays["strided"].tobytes()
    window[:] = 255
    assert value == {"tokens": 3}
    np.testing.assert_equal(received, arrays)


def test_large_arrays_are_read_while_they_are_written():
    sizes = {"a": 700_001, "empty": 0, "b": 3, "c": 2_500_000}
    window, (ours, theirs) = np.zeros(4 << 20, np.uint8), socket.socketpair()
    with ours, theirs, ThreadPoolExecutor(1) as thread:
        for random in map(np.random.default_rng, range(2)):
            arrays = {name: random.integers(256, size=n, dtype="u1") for name, n in sizes.items()}
            received = thread.submit(receive, ours, window)
            send(theirs, None, arrays, window)
            np.testing.assert_equal(received.result()[1], arrays)
