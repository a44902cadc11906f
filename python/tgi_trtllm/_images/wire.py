"""A message between the server and its helper: JSON, then named arrays. Neither end holds the GIL
while an array crosses."""

import json
import socket
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

Arrays = Mapping[str, NDArray[Any]]


def send(connection: socket.socket, value: Any, arrays: Arrays | None = None) -> None:
    arrays = arrays or {}
    layout = [(name, array.dtype.str, array.shape) for name, array in arrays.items()]
    header = json.dumps([value, layout]).encode()
    connection.sendall(len(header).to_bytes(4, "little") + header)
    for array in arrays.values():
        connection.sendall(_bytes_of(np.ascontiguousarray(array)))


def receive(connection: socket.socket) -> tuple[Any, Arrays]:
    """Raises EOFError if the other end has gone."""
    length = _read(connection, "<u4", [1]).item()
    value, layout = json.loads(_read(connection, "u1", [length]).tobytes())
    return value, {name: _read(connection, dtype, shape) for name, dtype, shape in layout}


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
