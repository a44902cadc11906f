"""gpt-oss's experts in MXFP4: FP4 (E2M1) values, with a power of two for every 32 inputs."""

import torch

from tgi_trtllm._embedded.kernels.operands import BlockScaled
from tgi_trtllm._embedded.weights.tensors import ALL, Part, Tensors

BLOCK = 32
_RANDOM_EXPONENT = 127 - 7
"""Gives random values about the spread of other random weights."""


def read(
    tensors: Tensors, name: str, shape: tuple[int, int, int], rows: slice, columns: slice
) -> BlockScaled:
    """`shape` is experts, outputs and inputs. `columns` has whole blocks."""
    experts, outputs, inputs = shape
    blocks = experts, outputs, inputs // BLOCK
    slices = ALL, rows, slice(columns.start // BLOCK, columns.stop // BLOCK)
    values = tensors.read(Part(f"{name}_blocks", (*blocks, BLOCK // 2), slices), torch.uint8)
    scales = tensors.read(Part(f"{name}_scales", blocks, slices), torch.uint8)
    if tensors.saved is None:
        scales.fill_(_RANDOM_EXPONENT)
    return BlockScaled(values.flatten(2), scales, (1, BLOCK))
