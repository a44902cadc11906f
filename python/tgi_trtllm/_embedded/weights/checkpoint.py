"""Where tensors come from: a folder's files, or a random generator."""

import zlib
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from tgi_trtllm._errors import UserError
from tgi_trtllm._model.weights import weight_files

RANDOM_EMBEDDING_GAIN = 2048
"""Random attention makes a sequence's tokens alike, so they would all choose the same experts and
flatter a benchmark. An embedding that outweighs the layers keeps the routing even."""


class Checkpoint(Mapping[str, Tensor]):
    """A folder's tensors by name. Each is read when it is asked for."""

    def __init__(self, folder: Path, *, allow_pickle: bool = False) -> None:
        self._readers: dict[str, Callable[[], Tensor]] = {}
        for file in weight_files(folder, allow_pickles=allow_pickle):
            (self._add_pickle if file.suffix == ".bin" else self._add_safetensors)(file)

    def _add_safetensors(self, file: Path) -> None:
        try:
            reader = safe_open(file, framework="pt")
        except (OSError, SafetensorError) as error:
            raise _damaged(file, str(error)) from error
        names = reader.keys()
        self._readers |= {name: partial(reader.get_tensor, name) for name in names}

    def _add_pickle(self, file: Path) -> None:
        try:
            tensors = dict(torch.load(file, map_location="cpu", weights_only=True))
        except Exception as error:  # Unpickling a damaged file may raise anything.
            raise _damaged(file, type(error).__name__) from error
        self._readers |= {name: partial(tensors.__getitem__, name) for name in tensors}

    def __getitem__(self, name: str) -> Tensor:
        return self._readers[name]()

    def __contains__(self, name: object) -> bool:
        return name in self._readers

    def __iter__(self) -> Iterator[str]:
        return iter(self._readers)

    def __len__(self) -> int:
        return len(self._readers)


def _damaged(file: Path, cause: str) -> UserError:
    return UserError(
        f"Cannot read the weights in {file} ({cause}). Download or copy the file again; in a git "
        "clone, run `git lfs pull`."
    )


def random_tensor(
    name: str, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> Tensor:
    """What transformers would start training from. The name is the seed."""
    if len(shape) == 1 and name.endswith((".weight", "scale", "scalar")):
        return torch.ones(shape, dtype=dtype, device=device)
    if name.endswith("e_score_correction_bias"):  # Any other would favour some experts.
        return torch.zeros(shape, dtype=dtype, device=device)
    generator = torch.Generator(device).manual_seed(zlib.crc32(name.encode()))
    if dtype == torch.uint8:
        return torch.empty(shape, dtype=dtype, device=device).random_(generator=generator)
    return torch.empty(shape, dtype=dtype, device=device).normal_(std=0.02, generator=generator)
