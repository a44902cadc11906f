"""Learns a model's attention layers from what they ask for in one forward pass."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from tgi_trtllm._embedded.kernels.attention.params import AttentionParams
from tgi_trtllm._embedded.models.transformers import Unservable
from tgi_trtllm._embedded.models.transformers.interface import AttentionCall, MaskRule

_HARMLESS_TENSORS = {"position_ids", "cache_position"}
_FEATURES = {"s_aux": "attention sinks", "alibi": "ALiBi position biases"}


@dataclass
class AttentionProbe:
    """An attention handler that computes nothing."""

    model_type: str
    max_positions: int
    configured_window: int | None
    layers: list[AttentionParams] = field(default_factory=list)

    def __call__(self, call: AttentionCall) -> Tensor:
        for name, value in call.options.items():
            if isinstance(value, Tensor) and name not in _HARMLESS_TENSORS:
                feature = _FEATURES.get(name, f"a further input to attention ({name})")
                raise Unservable(self.model_type, f"it uses {feature}")
        _, heads, tokens, key_size = call.queries.shape
        value_size = call.values.shape[-1]
        if call.keys.shape[2] != tokens or call.keys.shape[:3] != call.values.shape[:3]:
            raise Unservable(self.model_type, "it attends to more than its tokens")
        size = max(key_size, value_size)
        scale = call.options.get("scaling")
        layer = AttentionParams(
            layer=len(self.layers),
            heads=heads,
            kv_heads=call.keys.shape[1],
            head_dim=size + size % 2,
            scale=float(key_size**-0.5 if scale is None else scale),
            window=self._window(call) or None,
            softcap=float(call.options.get("softcap") or 0),
        )
        self.layers.append(layer)
        return call.values.new_zeros(1, tokens, heads, value_size)

    def _window(self, call: AttentionCall) -> int:
        """The mask decides, as it does in the model's own attention."""
        if isinstance(call.mask, MaskRule):
            return self._window_of(call.mask, call.queries.device)
        if not getattr(call.module, "is_causal", True):
            raise Unservable(self.model_type, "its attention is bidirectional")
        if "sliding_window" not in call.options and self.configured_window:
            # It builds its own masks, so which layers slide is unknown. Within the first window
            # that makes no difference.
            self.max_positions = min(self.max_positions, self.configured_window)
        return call.options.get("sliding_window") or 0

    def _window_of(self, rule: MaskRule, device: torch.device) -> int:
        last, window = self.max_positions - 1, rule.local_size or 0
        keys = torch.arange(last + 1, device=device)
        for query in keys[[0, min(window, last), min(window + 1, last), last // 2, last]]:
            seen = rule.sees(keys[0], keys[0], query, keys).expand_as(keys)
            if seen[keys > query].any():
                raise Unservable(self.model_type, "its attention is bidirectional")
            if not torch.equal(seen, (keys <= query) & (query - keys < (window or last + 1))):
                raise Unservable(self.model_type, "it uses chunked or sparse attention")
        return window if window <= last else 0
