import socket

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
