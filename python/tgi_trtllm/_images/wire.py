"""A message between the server and its helper: JSON, then named arrays. Neither end holds the GIL
while an array crosses.

Ends that take turns may share a window of memory. Arrays that fit cross there, where a socket would
wake each end a hundred times for an image.
"""

import json
import mmap
import os
import select
import socket
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from tempfile import TemporaryFile
from typing import Any

import numpy as np
from numpy.typing import NDArray

Arrays = Mapping[str, NDArray[Any]]
Window = NDArray[np.uint8]
_WINDOW_BYTES = 128 << 20
_ALIGNMENT = 64
_SLACK_BYTES = 8 * _ALIGNMENT
_TOUCHED_AT_ONCE = 2 << 20
_PIECES, _LEAST_PIECE_BYTES = 4, 512 << 10


@contextmanager
def new_window() -> Iterator[int]:
    """The descriptor of a file for both ends to map. It takes memory only as it is used."""
    with (
        os.fdopen(os.memfd_create("images")) if sys.platform == "linux" else TemporaryFile() as file
    ):
        os.ftruncate(file.fileno(), _WINDOW_BYTES)
        yield file.fileno()


def map_window(descriptor: int) -> Window:
    return np.frombuffer(mmap.mmap(descriptor, 0), np.uint8)


def send(
    connection: socket.socket,
    value: Any,
    arrays: Arrays | None = None,
    window: Window | None = None,
) -> None:
    layout, shared, streamed, used = [], [], [], 0
    for name, array in (arrays or {}).items():
        data, offset = _bytes_of(np.ascontiguousarray(array)), None
        start = used + -used % _ALIGNMENT
        if window is not None and start + len(data) <= len(window):
            offset, used = start, start + len(data)
            shared.append((offset, used, data))
        else:
            streamed.append(data)
        layout.append((name, array.dtype.str, array.shape, offset))
    header = json.dumps([value, layout, used]).encode()
    connection.sendall(len(header).to_bytes(4, "little") + header)
    if window is not None:
        for piece in _pieces(used):
            for start, end, data in shared:
                if (low := max(start, piece.start)) < (high := min(end, piece.stop)):
                    window[low:high] = data[low - start : high - start]
            connection.sendall(b".")
    for data in streamed:
        connection.sendall(data)


def receive(
    connection: socket.socket, window: Window | None = None, expected_bytes: int = 0
) -> tuple[Any, Arrays]:
    """Raises EOFError if the other end has gone."""
    room = _room_while_waiting(connection, min(expected_bytes + _SLACK_BYTES, _WINDOW_BYTES))
    length = _read(connection, "<u4", [1]).item()
    value, layout, used = json.loads(_read(connection, "u1", [length]).tobytes())
    if used > len(room):
        room = np.empty(used, np.uint8)
    room.resize(used, refcheck=False)
    if window is not None:
        for piece in _pieces(used):
            _read(connection, "u1", [1])
            room[piece] = window[piece]
    return value, {
        name: _read(connection, dtype, shape)
        if offset is None
        else np.ndarray(shape, dtype, room, offset)
        for name, dtype, shape, offset in layout
    }


def _pieces(size: int) -> list[slice]:
    """One end copies a piece out while the other copies the next one in."""
    step = max(-(-size // _PIECES), _LEAST_PIECE_BYTES)
    return [slice(start, min(start + step, size)) for start in range(0, size, step)]


def _room_while_waiting(connection: socket.socket, size: int) -> NDArray[np.uint8]:
    """In a virtual machine, the first touch of new memory can take as long as making the image."""
    room, arrival = np.empty(size, np.uint8), select.poll()
    arrival.register(connection, select.POLLIN)
    arrival.poll(1)  # Linux often wakes the other end on this core, which it must get first.
    for start in range(0, size, _TOUCHED_AT_ONCE):
        if arrival.poll(0):
            break
        room[start : start + _TOUCHED_AT_ONCE] = 0
    return room


def _read(connection: socket.socket, dtype: str, shape: list[int]) -> NDArray[Any]:
    array = np.empty(shape, dtype)
    rest = _bytes_of(array)
    while rest:
        if not (count := connection.recv_into(rest, 0, socket.MSG_WAITALL)):
            raise EOFError
        rest = rest[count:]
    return array


def _bytes_of(array: NDArray[Any]) -> memoryview:
    return array.reshape(-1).view(np.uint8).data
