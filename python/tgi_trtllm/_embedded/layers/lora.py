"""Adapters on the weights that are not `Linear` layers: experts, MLA's absorbed projection,
the embedding and the head."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from tgi_trtllm._embedded.kernels.batch import Batch
from tgi_trtllm._embedded.kernels.lora import add_low_rank
from tgi_trtllm._embedded.kernels.lora.operands import BatchAdapters, Factors
from tgi_trtllm._embedded.kernels.norm_act import materialize
from tgi_trtllm._embedded.kernels.operands import Activations
from tgi_trtllm._embedded.weights.experts import ExpertNames
from tgi_trtllm._embedded.weights.linear import Linear
from tgi_trtllm._embedded.weights.lora import LoraBank
from tgi_trtllm._embedded.weights.peft import SavedAdapter, Update
from tgi_trtllm._embedded.weights.vocabulary import Embedding


@dataclass(frozen=True, slots=True)
class ExpertLora:
    gate_up: Factors
    down: Factors

    @staticmethod
    def reserve(
        bank: LoraBank,
        block: str,
        names: Sequence[ExpertNames],
        shape: tuple[int, int, int],
        share: slice,
    ) -> "ExpertLora":
        """`shape` is the experts, the hidden size and the intermediate size, of which this rank has
        `share`."""
        count, hidden, size = shape
        reader = _ExpertReader(block, names, count, hidden, size)
        reserve = partial(bank.reserve, members=(count, count), kind="experts")
        own = share.stop - share.start

        def gate_up(saved: SavedAdapter) -> list[Update | None]:
            if (update := reader.gate_up(saved)) is None:
                return [None]
            halves = torch.unflatten(update.b, 1, (2, size))
            return [Update(update.a, halves[:, :, share].flatten(1, 2))]

        def down(saved: SavedAdapter) -> list[Update | None]:
            return [(update := reader.down(saved)) and Update(update.a[..., share], update.b)]

        return ExpertLora(
            reserve(gate_up, [2 * own], hidden, merged=2), reserve(down, [hidden], own)
        )


@dataclass(frozen=True)
class _ExpertReader:
    """transformers 5 stacks a layer's experts in two parameters. In 4, each had its own modules."""

    block: str
    names: Sequence[ExpertNames]
    count: int
    hidden: int
    size: int

    def gate_up(self, saved: SavedAdapter) -> Update | None:
        size = self.size
        if update := self._stacked(saved, "gate_up_proj", 2 * size, self.hidden):
            if self.names[0].interleaved:
                return Update(update.a, torch.cat([update.b[:, 0::2], update.b[:, 1::2]], dim=1))
            return update
        gate, up = (self._separate(saved, which, size, self.hidden) for which in (0, 1))
        halves = [(half, rows) for half, rows in ((gate, (0, size)), (up, (size, 0))) if half]
        if not halves:
            return None
        # Side by side they are one update, whose B is block-diagonal.
        blocks = [torch.nn.functional.pad(half.b, (0, 0, *rows)) for half, rows in halves]
        return Update(torch.cat([half.a for half, _ in halves], dim=1), torch.cat(blocks, dim=2))

    def down(self, saved: SavedAdapter) -> Update | None:
        sides = self.hidden, self.size
        return self._stacked(saved, "down_proj", *sides) or self._separate(saved, 2, *sides)

    def _stacked(self, saved: SavedAdapter, which: str, outputs: int, inputs: int) -> Update | None:
        modules = [f"{self.block}.{one.experts}" for one in self.names]
        shape = self.count, outputs, inputs
        return saved.stacked(modules, which, shape, transposed=self.names[0].interleaved)

    def _separate(
        self, saved: SavedAdapter, which: int, outputs: int, inputs: int
    ) -> Update | None:
        updates = {}
        for expert in range(self.count):
            names = [f"{self.block}.{n.experts}.{expert}.{n.separate[which]}" for n in self.names]
            if update := saved.linear(names, outputs, inputs):
                updates[expert] = update
        if not updates:
            return None
        rank = max(len(update.a) for update in updates.values())
        a, b = torch.zeros(self.count, rank, inputs), torch.zeros(self.count, outputs, rank)
        for expert, update in updates.items():
            a[expert, : len(update.a)], b[expert, :, : len(update.a)] = update
        return Update(a, b)


class LatentLora(NamedTuple):
    """`kv_b_proj` is absorbed into each head's queries and results, and so is its update."""

    keys: Factors
    values: Factors

    @staticmethod
    def reserve(
        bank: LoraBank, name: str, heads: int, share: slice, latent: int, sizes: tuple[int, int]
    ) -> "LatentLora":
        """`sizes` are those of a head's unrotated key and of its value. This rank has `share` of
        the heads."""
        own = share.stop - share.start

        def read(saved: SavedAdapter, *, keys: bool) -> list[Update | None]:
            if (update := saved.linear([name], heads * sum(sizes), latent)) is None:
                return [None]
            by_head = torch.unflatten(update.b, 0, (heads, -1))[share]
            to_keys, to_values = by_head.split(list(sizes), dim=1)
            return [Update(to_keys.mT, update.a.T) if keys else Update(update.a, to_values)]

        return LatentLora(
            bank.reserve(partial(read, keys=True), [latent], sizes[0], members=(own, 1)),
            bank.reserve(partial(read, keys=False), [sizes[1]], latent, members=(1, own)),
        )


class EmbeddingLora(NamedTuple):
    factors: Factors
    """Whole on every rank."""

    @staticmethod
    def reserve(bank: LoraBank, base: Embedding, width: int) -> "EmbeddingLora":
        name, tokens = "model.embed_tokens", base.vocabulary.size

        def read(saved: SavedAdapter) -> list[Update | None]:
            _check_base(saved, name, base)
            return [saved.embedding(name, tokens, width)]

        return EmbeddingLora(bank.reserve(read, [width], tokens))

    def __call__(self, tokens: Tensor, on: BatchAdapters) -> Tensor:
        """What to add to their embeddings."""
        a, b = self.factors.a[:, 0], self.factors.b[:, 0]
        is_own = on.slots == torch.arange(len(a), device=a.device)[:, None, None]
        return torch.einsum("srt,shr->th", a.index_select(2, tokens) * is_own, b)


@dataclass(frozen=True)
class HeadLora(Linear):
    """It runs outside the graphs, on some of a batch's rows: see `BatchAdapters.head_rows`."""

    base: Linear
    factors: Factors

    @staticmethod
    def reserve(bank: LoraBank, base: Linear, weight: Embedding, width: int) -> "HeadLora":
        """Whole on every rank, as the logits of `base` are."""
        name, tokens = "lm_head", weight.vocabulary.size

        def read(saved: SavedAdapter) -> list[Update | None]:
            _check_base(saved, name, weight)
            return [saved.linear([name], tokens, width)]

        return HeadLora(base, bank.reserve(read, [tokens], width, kind="head"))

    def __call__(self, x: Activations, batch: Batch) -> Tensor:
        logits = self.base(x, batch)
        if not (batch.adapters and batch.adapters.head_rows):
            return logits
        x = materialize(batch.gpu, x)
        for slot, is_own in batch.adapters.head_rows.items():
            shrunk = (x @ self.factors.a[slot, 0].T).where(is_own[:, None], 0)
            logits.addmm_(shrunk.to(logits.dtype), self.factors.b[slot, 0].T.to(logits.dtype))
        return logits


def _check_base(saved: SavedAdapter, name: str, ours: Embedding) -> None:
    """Beside a quantized weight, the adapter's copy is left over."""
    if isinstance(ours.table, Tensor):
        saved.check_base(name, ours.table, ours.vocabulary.size, ours.vocabulary.share)


def multiply_heads(x: Tensor, weight: Tensor, factors: Factors | None, batch: Batch) -> Tensor:
    """[heads, tokens, inputs] times [heads, inputs, outputs], with the batch's adapters."""
    y = torch.bmm(x, weight)
    if factors and batch.adapters:
        tiles = batch.adapters.by_head(len(x))
        add_low_rank(
            batch.gpu, y.view(-1, y.shape[2]), x.contiguous().flatten(0, 1), factors, tiles
        )
    return y
