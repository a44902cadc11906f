"""Copies between host and device that queue behind the device's work rather than wait for it."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


def staged(array: NDArray[Any], device: torch.device) -> Tensor:
    """The array in memory that the device can read while the host goes on."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory() if device.type == "cuda" else tensor


def upload(values: Any, device: torch.device, dtype: Any = np.int64) -> Tensor:
    return staged(np.asarray(values, dtype=dtype), device).to(device, non_blocking=True)


def download(tensor: Tensor) -> NDArray[Any]:
    """The result is valid once an `Event` made afterwards has been passed."""
    return tensor.to("cpu", non_blocking=True).numpy()


class Event:
    """Marks the work that has been queued so far."""

    def __init__(self, device: torch.device) -> None:
        self._event = torch.cuda.Event() if device.type == "cuda" else None
        if self._event is not None:
            self._event.record()

    def wait(self) -> None:
        if self._event is not None:
            self._event.synchronize()
