"""Experts of one layer that differ in format, as when a quantizer leaves some of them out. The
fused kernels take one format, so each format gets a matmul of its own."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from tgi_trtllm._embedded.kernels.dispatch import Gpu
from tgi_trtllm._embedded.kernels.lora import project_experts
from tgi_trtllm._embedded.kernels.lora.operands import NONE
from tgi_trtllm._embedded.kernels.operands import Glu, Weight


class Bank(NamedTuple):
    """The experts whose module is in one format."""

    weight: Weight
    places: Tensor
    """int32 [experts + 1]: where each is in `weight`, or `NONE`. The last stands for padding."""

    @staticmethod
    def of(weight: Weight, members: list[int], experts: int, device: torch.device) -> "Bank":
        places = torch.full((experts + 1,), NONE, dtype=torch.int32)
        places[members] = torch.arange(len(members), dtype=torch.int32)
        return Bank(weight, places.to(device))


@dataclass(frozen=True, slots=True)
class MixedStack:
    modules: tuple[tuple[Bank, ...], ...]
    """Those that read one input, whose results lie side by side."""

    def project(self, gpu: Gpu | None, x: Tensor, chosen: Tensor, bias: Tensor | None) -> Tensor:
        """As `project_experts`, with finite rows for padding."""
        results = []
        for banks in self.modules:
            result = x.new_zeros(())
            for weight, places in banks:
                own = places[chosen]
                projected = project_experts(gpu, x, own, weight, None)
                result = torch.where(own.view(-1, 1) == NONE, result, projected)
            results.append(result)
        y = torch.cat(results, dim=1)
        return y if bias is None else y.add_(bias[chosen.flatten()])


@dataclass(frozen=True, slots=True)
class MixedExperts:
    """The fields are those of `Experts`."""

    gate_up: MixedStack
    down: MixedStack
    glu: Glu
    gate_up_bias: Tensor | None = None
    down_bias: Tensor | None = None
