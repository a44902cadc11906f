"""Tensor parallelism: which share of a weight a rank holds, and how partial results are summed."""

from dataclasses import dataclass

import torch
from torch import Tensor, distributed

from tgi_trtllm._errors import UserError


@dataclass(frozen=True)
class Parallel:
    """One rank of `torch.distributed`'s default group. At size 1 no group is needed."""

    rank: int = 0
    size: int = 1

    def share(
        self, name: str, length: int, unit: int = 1, *, what: str = "", replicates: bool = False
    ) -> slice:
        """This rank's part of `length`, in whole units. With `replicates`, several ranks may hold
        the same unit, as they must when there are fewer KV heads than ranks."""
        units = length // unit
        if units % self.size and not (replicates and self.size % units == 0):
            what = what or ("heads" if unit > 1 else "channels")
            raise UserError(
                f"{name} has {units} {what}, which {self.size} ranks cannot share equally. Use a "
                "--num-shard that divides them."
            )
        first = self.rank * units // self.size
        return slice(first * unit, (first + max(units // self.size, 1)) * unit)

    def all_reduce(self, partial: Tensor) -> Tensor:
        """Sums over the ranks, in place."""
        if self.size > 1:
            distributed.all_reduce(partial)
        return partial

    def least(self, value: int, device: torch.device) -> int:
        if self.size == 1:
            return value
        values = torch.tensor(value, device=device)
        distributed.all_reduce(values, distributed.ReduceOp.MIN)
        return int(values)


ONE_RANK = Parallel()
