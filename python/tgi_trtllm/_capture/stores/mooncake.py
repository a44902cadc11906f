"""A Mooncake store, with the keys and the raw bfloat16 that TorchSpec reads."""

import os
import socket
import threading
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from urllib.parse import urlsplit

import torch

from tgi_trtllm._capture.formats import raw_bytes, split_states
from tgi_trtllm._capture.rows import TokenizedRow
from tgi_trtllm._capture.sample import Sample
from tgi_trtllm._capture.spec import MOONCAKE, Spec
from tgi_trtllm._errors import UserError

_BUFFER_BYTES = 2**30
_CONNECT_SECONDS = 10


class Mooncake:
    def __init__(self, spec: Spec) -> None:
        host, port, self._prefix = _parse(spec.output)
        try:
            from mooncake.store import MooncakeDistributedStore, ReplicateConfig
        except ImportError as error:
            raise UserError(
                f"Cannot import Mooncake ({error}). Run `pip install mooncake-transfer-engine`, "
                "and install libibverbs."
            ) from error
        self._spec = spec
        self._lock = threading.Lock()
        self._placement = ReplicateConfig()
        # A full store then refuses a sample, where it would have evicted an earlier one.
        self._placement.with_hard_pin = True
        self._store = MooncakeDistributedStore()
        variable = os.environ.get
        own_address = _address_towards(host, port)
        status = self._store.setup(
            variable("MOONCAKE_LOCAL_HOSTNAME", own_address),
            _either("MOONCAKE_TE_META_DATA_SERVER", "MOONCAKE_METADATA_SERVER") or "P2PHANDSHAKE",
            0,  # Samples in memory that this process lent to the store would end with it.
            _buffer_bytes(),
            variable("MOONCAKE_PROTOCOL", "tcp"),
            _either("MOONCAKE_DEVICE", "MOONCAKE_DEVICE_NAME"),
            f"{host}:{port}",
        )
        if status:
            raise UserError(
                f"Cannot join the Mooncake store at {host}:{port} (status {status}). Check "
                "MOONCAKE_PROTOCOL, MOONCAKE_DEVICE and MOONCAKE_TE_META_DATA_SERVER."
            )

    def claim(self) -> AbstractContextManager[None]:
        return nullcontext()

    def names(self, row: int) -> tuple[str, ...]:
        suffixes = ("hs", *["lhs"] * self._spec.final_layer, "mask", "ids")
        return tuple(f"{self._prefix}_{row}_{suffix}" for suffix in suffixes)

    def holds(self, row: TokenizedRow) -> bool:
        names = self.names(row.number)
        if len(self._present(names)) < len(names):
            return False
        *_, mask, ids = names
        with self._lock:
            stored = self._store.get(mask), self._store.get(ids)
        return stored == (row.loss_mask.tobytes(), row.ids.tobytes())

    def discard(self, row: int) -> None:
        self._remove(self.names(row)[::-1])

    def clear_if_sampleless(self) -> bool:
        """The keys under a prefix cannot be listed."""
        return False

    def put(self, sample: Sample) -> None:
        """The ids go last, so a reader that sees them has the whole sample."""
        row = sample.row
        states = [part.bfloat16() for part in split_states(self._spec, sample) if part is not None]
        tensors = [*states, torch.tensor(row.loss_mask), torch.tensor(row.ids)]
        for key, tensor in zip(self.names(row.number), tensors, strict=True):
            self._put(key, raw_bytes(tensor))

    def get_record(self, name: str) -> bytes | None:
        return self._store.get(self.record_name(name)) or None

    def put_record(self, name: str, content: bytes) -> None:
        key = self.record_name(name)
        self._remove([key])
        self._put(key, memoryview(content))

    def record_name(self, name: str) -> str:
        return f"{self._prefix}_{name}"

    def close(self) -> None:
        self._store.close()

    def _present(self, keys: Sequence[str]) -> list[str]:
        found = self._store.batch_is_exist(list(keys))
        return [key for key, exists in zip(keys, found, strict=True) if exists == 1]

    def _remove(self, keys: Sequence[str]) -> None:
        """Needed before writing a key again, because a put never overwrites."""
        for key in self._present(keys):
            if status := self._store.remove(key, True):
                raise UserError(f"Mooncake did not let {key} be replaced (status {status}).")

    def _put(self, key: str, value: memoryview) -> None:
        # Each value is staged in the one local buffer.
        with self._lock:
            status = self._store.put(key, value, self._placement)
        if status:
            raise UserError(
                f"Mooncake refused the {value.nbytes} bytes of {key} (status {status}). Check that "
                "the store has room, and that they fit MOONCAKE_LOCAL_BUFFER_SIZE. Then run the "
                "same command again; it resumes."
            )


def _parse(url: str) -> tuple[str, int, str]:
    try:
        parts = urlsplit(url)
        if parts.hostname and parts.port and (prefix := parts.path.strip("/")):
            return parts.hostname, parts.port, prefix
    except ValueError:
        pass
    raise UserError(f"--output is {url}. Name the master and a prefix: {MOONCAKE}HOST:PORT/PREFIX.")


def _address_towards(host: str, port: int) -> str:
    """Also fails at once where Mooncake would retry for minutes."""
    try:
        with socket.create_connection((host, port), _CONNECT_SECONDS) as connection:
            return str(connection.getsockname()[0])
    except OSError as error:
        raise UserError(f"No Mooncake master answers at {host}:{port}: {error}.") from error


def _either(mooncakes: str, torchspecs: str) -> str:
    """TorchSpec exports the same setting under a name of its own."""
    return os.environ.get(mooncakes) or os.environ.get(torchspecs, "")


def _buffer_bytes() -> int:
    given = os.environ.get("MOONCAKE_LOCAL_BUFFER_SIZE", str(_BUFFER_BYTES))
    if not given.isdecimal():
        raise UserError(f"MOONCAKE_LOCAL_BUFFER_SIZE is {given!r}. Give a number of bytes.")
    return int(given)
