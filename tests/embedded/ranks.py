"""Followers that load one model after another, since starting them takes longer than a test."""

from contextlib import contextmanager
from dataclasses import replace

import torch

from tgi_trtllm._embedded.config import resolve
from tgi_trtllm._embedded.engine import Engine
from tgi_trtllm._embedded.worker.ranks.leader import Leader, Ranks
from tgi_trtllm._options import BackendOptions


class SharedRanks:
    """All are on one device."""

    def __init__(self, size, device="cpu"):
        self.size, self._device, self._ranks = size, device, None

    @contextmanager
    def __call__(self, folder, settings=None, **options):
        """Like `driving.load`."""
        config = resolve(BackendOptions(device=self._device, cuda_graphs=False, **options), {})
        config = replace(config, follower_devices=(config.device,) * (self.size - 1))
        config = replace(config, **{"draft_schedule": (True,)} | (settings or {}))
        self._ranks = self._ranks or Ranks(config)
        try:
            yield Engine(Leader(self._ranks, folder, config), config)
        except BaseException:
            self.close()  # They may be waiting in a collective.
            raise

    def close(self):
        if self._ranks:
            self._ranks.close()
        self._ranks = None


def matrix_bytes(value):
    """Counts all that each keeps allocated."""
    if isinstance(value, torch.Tensor):
        return value.untyped_storage().nbytes() if value.dim() > 1 else 0
    if isinstance(value, list):
        return sum(map(matrix_bytes, value))
    fields = getattr(value, "__dataclass_fields__", {}).keys() - {"rope"}
    return sum(matrix_bytes(getattr(value, name)) for name in fields)
