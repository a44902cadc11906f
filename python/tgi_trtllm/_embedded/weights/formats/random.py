"""Random weights in the format that a config declares."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from tgi_trtllm._embedded.kernels.operands import FP8, BlockScaled, Encoding
from tgi_trtllm._embedded.weights.blocks import whole_row
from tgi_trtllm._embedded.weights.checkpoint import random_tensor
from tgi_trtllm._embedded.weights.formats.fp4 import MXFP4_BLOCK, NVFP4_BLOCK
from tgi_trtllm._embedded.weights.formats.fp8 import EightBitFormat
from tgi_trtllm._embedded.weights.tensors import Tensors, spellings
from tgi_trtllm._errors import UserError


@dataclass(frozen=True)
class RandomFormat(EightBitFormat):
    encoding: Encoding = "fp8"
    targets: re.Pattern[str] | None = None
    """None is every module."""
    ignored: re.Pattern[str] | None = None

    def stores(self, tensors: Tensors, name: str) -> bool:
        names = spellings(name.removesuffix(".weight"))
        is_target = self.targets is None or any(map(self.targets.match, names))
        is_ignored = self.ignored is not None and any(map(self.ignored.match, names))
        return self.keeps and is_target and not is_ignored

    def read(self, tensors: Tensors, name: str, shape: tuple[int, ...]) -> BlockScaled:
        return random_weight(tensors, name, shape, self.encoding, self.block)


def modules_pattern(modules: Iterable[str]) -> re.Pattern[str] | None:
    """Each is a regular expression after `re:`, or else whole parts of a name, with wildcards."""
    patterns = [
        one.removeprefix("re:")
        if one.startswith("re:")
        else r"(.*\.)?" + re.escape(one).replace(r"\*", ".*") + r"(\.|$)"
        for one in map(str, modules)
    ]
    try:
        return re.compile("|".join(f"(?:{one})" for one in patterns)) if patterns else None
    except re.error as error:
        raise UserError(
            f"The quantization settings name modules by a malformed expression ({error}). Restore "
            "the config.json that came with the weights."
        ) from error


def random_weight(
    tensors: Tensors,
    name: str,
    shape: tuple[int, ...],
    encoding: Encoding,
    block: tuple[int, int] | None = None,
) -> BlockScaled:
    """With about the spread of a dense random weight."""
    *experts, rows, columns = shape
    fixed = {"mxfp4": (1, MXFP4_BLOCK), "nvfp4": (1, NVFP4_BLOCK)}
    height, width = block = fixed.get(encoding) or block or (1, whole_row(columns))

    def blocks(value: float, dtype: torch.dtype) -> Tensor:
        size = *experts, -(-rows // height), -(-columns // width)
        return torch.full(size, value, dtype=dtype, device=tensors.device)

    if encoding in ("fp8", "int8"):
        values = random_tensor(name, shape, tensors.dtype, tensors.device).mul_(2**10)
        dtype = FP8 if encoding == "fp8" else torch.int8
        return BlockScaled(values.to(dtype), blocks(2**-10, torch.float32), block)
    values = random_tensor(name, (*experts, rows, columns // 2), torch.uint8, tensors.device)
    if encoding == "mxfp4":
        return BlockScaled(values, blocks(127 - 7, torch.uint8), block)
    if encoding == "nvfp4":
        row_scales = torch.full((*experts, rows, 1), 2**-7, device=tensors.device)
        return BlockScaled(values, blocks(1, FP8), block, row_scales=row_scales)
    # Codes have a mean of 7.5. One zero for all would bias every output alike.
    zeros = (
        7
        + random_tensor(f"{name}.zeros", blocks(0, torch.uint8).shape, torch.uint8, values.device)
        % 2
    )
    return BlockScaled(values, blocks(2**-8, torch.float16), block, zeros)
