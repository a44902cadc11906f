"""Our entries in transformers' registries of attention and mask functions."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.nn import functional
from transformers import AttentionInterface, AttentionMaskInterface

from tgi_trtllm._embedded.kernels.attention import attend, store_kv
from tgi_trtllm._embedded.kernels.attention.params import AttentionParams
from tgi_trtllm._embedded.kernels.batch import Batch

IMPLEMENTATION = "tgi_trtllm"

_Value = TypeVar("_Value")


@dataclass(frozen=True)
class MaskRule:
    """Travels through the model in place of a mask, so that each layer shows which it was given."""

    sees: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
    """Takes indexes of the batch, the head, the query and the key."""
    local_size: int | None


class AttentionCall(NamedTuple):
    """What a layer asks for. The tensors are [1, heads, tokens, size]."""

    module: torch.nn.Module
    queries: Tensor
    keys: Tensor
    values: Tensor
    mask: MaskRule | Tensor | None
    options: dict[str, Any]


Handler = Callable[[AttentionCall], Tensor]
"""Returns [1, tokens, heads, size]."""

# Not every model hands keyword arguments down to its layers.
_handler: ContextVar[Handler] = ContextVar("attention handler")


@contextmanager
def setting(variable: ContextVar[_Value], value: _Value) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def attending_with(handler: Handler) -> AbstractContextManager[None]:
    return setting(_handler, handler)


def paged(layers: Iterator[AttentionParams], batch: Batch) -> Handler:
    """Each call takes the next layer's cache, since a module may attend more than once."""

    def handle(call: AttentionCall) -> Tensor:
        layer = next(layers)
        parts = [_pad(part[0].transpose(0, 1), layer.head_dim) for part in call[1:4]]
        qkv = torch.cat(parts, dim=1).flatten(1).to(call.values.dtype).contiguous()
        store_kv(batch.gpu, qkv, layer, batch)
        output = attend(batch.gpu, qkv, layer, batch).view(1, len(qkv), layer.heads, layer.head_dim)
        return output[..., : call.values.shape[-1]].contiguous()

    return handle


def _pad(heads: Any, size: int) -> Any:
    """The cache has one size for keys and values, and latent attention has two."""
    return heads if heads.shape[-1] == size else functional.pad(heads, (0, size - heads.shape[-1]))


def _attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: MaskRule | Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    return _handler.get()(AttentionCall(module, query, key, value, attention_mask, options)), None


def _mask(*, mask_function: Any, local_size: int | None = None, **_: Any) -> MaskRule:
    return MaskRule(mask_function, local_size)


AttentionInterface.register(IMPLEMENTATION, _attention)
AttentionMaskInterface.register(IMPLEMENTATION, _mask)
