"""One sample's file, as each trainer reads it."""

import json
from pathlib import Path
from pickle import UnpicklingError
from typing import BinaryIO

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from tgi_trtllm._capture.rows import TokenizedRow
from tgi_trtllm._capture.sample import Sample
from tgi_trtllm._capture.spec import Spec

_NAMES = {
    "speculators": "hidden_states/hs_{}.safetensors",
    "specforge": "data_{}.ckpt",
    "modelopt": "data_{}.pt",
}
_DTYPES = {torch.int64: "I64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"}


def file_name(spec: Spec, row: int) -> str:
    return _NAMES[spec.format].format(row)


def write_sample(spec: Spec, sample: Sample, file: BinaryIO) -> None:
    ids = torch.tensor(sample.row.ids)
    if spec.format == "speculators":
        _write_safetensors({"token_ids": ids, "hidden_states": sample.states}, file)
        return
    tensors = {"input_ids": ids, "loss_mask": torch.tensor(sample.row.loss_mask)}
    inner, final = split_states(spec, sample)
    if spec.format == "specforge":
        tensors["aux_hidden_state"] = inner[None]
        tensors |= {} if final is None else {"hidden_state": final[None]}
    else:
        tensors["aux_hidden_states"] = inner
        tensors |= {} if final is None else {"hidden_states": final}
    torch.save(tensors, file)


def is_sample_of(spec: Spec, row: TokenizedRow, path: Path) -> bool:
    """Reads only the ids and the mask. speculators keeps the mask in its data set instead."""
    try:
        if spec.format == "speculators":
            with safe_open(path, "numpy") as file:
                return np.array_equal(file.get_tensor("token_ids"), row.ids)
        saved = torch.load(path, mmap=True, weights_only=True)
        pairs = ((saved["input_ids"], row.ids), (saved["loss_mask"], row.loss_mask))
        return all(np.array_equal(stored.numpy(), now) for stored, now in pairs)
    except (KeyError, RuntimeError, SafetensorError, UnpicklingError):
        return False


def split_states(spec: Spec, sample: Sample) -> tuple[Tensor, Tensor | None]:
    """[tokens, layers * width] and [tokens, width]. Copies, as a view would save all its base."""
    states, dense = sample.states, torch.contiguous_format
    inner = states[:, : len(spec.layers)].clone(memory_format=dense).flatten(1)
    return inner, states[:, -1].clone(memory_format=dense) if spec.final_layer else None


def raw_bytes(tensor: Tensor) -> memoryview:
    return tensor.contiguous().flatten().view(torch.uint8).numpy().data


def _write_safetensors(tensors: dict[str, Tensor], file: BinaryIO) -> None:
    """The library copies each tensor while it holds the GIL, which would stall the engine."""
    entries, offset = {}, 0
    for name, tensor in tensors.items():
        span = [offset, offset := offset + tensor.nbytes]
        entries[name] = {
            "dtype": _DTYPES[tensor.dtype],
            "shape": tensor.shape,
            "data_offsets": span,
        }
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    file.write(len(header).to_bytes(8, "little") + header)
    for tensor in tensors.values():
        file.write(raw_bytes(tensor))
