"""A transformers model as a `CausalModel`."""

import inspect
from collections.abc import Sequence, Set
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from tgi_trtllm._embedded.cache.specs import Recurrent
from tgi_trtllm._embedded.kernels.attention.params import AttentionParams
from tgi_trtllm._embedded.kernels.batch import Batch
from tgi_trtllm._embedded.models.base import Forward
from tgi_trtllm._embedded.models.transformers import Unservable
from tgi_trtllm._embedded.models.transformers.attention_probe import AttentionProbe
from tgi_trtllm._embedded.models.transformers.interface import (
    IMPLEMENTATION,
    attending_with,
    paged,
)
from tgi_trtllm._embedded.models.transformers.self_check import (
    check_tokens,
    cross_talk,
    disagreement,
)

_TOLERANCES = {torch.float32: 2e-3, torch.float16: 0.05, torch.bfloat16: 0.2}
_LEAK_TOLERANCE = 0.01


class TransformersModel:
    capturable = False
    kernel_sizes: Set[int] = frozenset()
    unrounded_tokens: int | None = None
    recurrent: Sequence[Recurrent] = ()

    def __init__(self, model: Any, max_positions: int) -> None:
        """`model` has its own eager attention, which is the reference for the self-check."""
        self._model = model
        self._kind = model.config.model_type
        self._text = model.config.get_text_config()
        self.embedding: Tensor = model.get_input_embeddings().weight.detach()
        tokens = check_tokens(len(self.embedding), max_positions, self.embedding.device)
        expected = self._answer_alone(tokens)
        self.vocab_size = min(len(self.embedding), expected.shape[-1])
        self._takes_cache_position = (
            "cache_position" in inspect.signature(self._trunk.forward).parameters
        )

        model.config._attn_implementation = IMPLEMENTATION
        probe = self._probe(tokens[0], max_positions)
        self.max_positions = probe.max_positions
        self.attention: Sequence[AttentionParams] = probe.layers
        self.depth = len(probe.layers)
        self._require_agreement(tokens, expected[..., : self.vocab_size])

    def forward(self, batch: Batch, aux_layers: Sequence[int] = ()) -> Forward:
        kept: dict[int, Tensor] = {}
        with ExitStack() as stack:
            stack.enter_context(attending_with(paged(iter(self.attention), batch)))
            layers = self._layers() if aux_layers else []
            for layer in aux_layers:
                if layer < len(layers):
                    hook = partial(_keep_input, kept, layer)
                    stack.enter_context(
                        layers[layer].register_forward_pre_hook(hook, with_kwargs=True)
                    )
                elif layer == len(layers):
                    hook = partial(_keep_output, kept, layer)
                    stack.enter_context(layers[-1].register_forward_hook(hook))
            hidden = kept[len(layers) + 1] = self._run_trunk(batch.tokens, batch.positions)
        if any(kept[layer].shape != hidden.shape for layer in aux_layers):
            raise self._no_stream()
        states = [kept[layer].to(hidden.dtype) for layer in aux_layers]
        return Forward(hidden, torch.stack(states, dim=1) if aux_layers else None)

    def logits(self, hidden: Tensor, batch: Batch) -> Tensor:
        """Models cap, scale and project in their outermost `forward`, each in its own way. So that
        runs, around a trunk that just returns these states."""
        states = hidden[None]
        self._trunk.forward = lambda *_, **__: self._trunk_output(last_hidden_state=states)
        try:
            logits: Tensor = self._model(inputs_embeds=states, use_cache=False).logits
        finally:
            del self._trunk.forward
        return logits[0, :, : self.vocab_size].contiguous()

    def _run_trunk(self, tokens: Tensor, positions: Tensor) -> Tensor:
        output = self._trunk(
            input_ids=tokens[None],
            # Without a mask, transformers looks for padding and packing, and waits for the device.
            attention_mask=torch.ones_like(tokens[None]),
            position_ids=positions[None],
            use_cache=False,
            **({"cache_position": positions} if self._takes_cache_position else {}),
        )
        hidden: Tensor = output.last_hidden_state[0]
        return hidden

    def _answer_alone(self, tokens: Tensor) -> Tensor:
        """The model's own logits. Also finds the trunk: the inner model that returns last."""

        def note(module: Any, _: Any, output: Any) -> None:
            self._trunk, self._trunk_output = module, type(output)

        with ExitStack() as stack:
            for module in self._model.modules():
                if isinstance(module, PreTrainedModel) and module is not self._model:
                    stack.enter_context(module.register_forward_hook(note))
            rows = [self._model(input_ids=row[None], use_cache=True).logits for row in tokens]
        if not hasattr(self, "_trunk"):
            raise Unservable(self._kind, "its layers cannot be run apart from its head")
        return torch.cat(rows)

    def _probe(self, tokens: Tensor, max_positions: int) -> AttentionProbe:
        probe = AttentionProbe(
            self._kind, max_positions, getattr(self._text, "sliding_window", None)
        )
        cause = None
        try:
            with attending_with(probe):
                self._run_trunk(tokens, torch.arange(len(tokens), device=tokens.device))
        except (AttributeError, TypeError, KeyError, ValueError) as error:
            cause = error  # Its own attention has met a `MaskRule`, or an unknown name.
        if cause or not probe.layers:
            reason = "its layers bypass transformers' attention interface"
            raise Unservable(self._kind, reason) from cause
        return probe

    def _require_agreement(self, tokens: Tensor, expected: Tensor) -> None:
        def logits_of(batch: Batch) -> Tensor:
            return self.logits(self.forward(batch).hidden, batch)

        dtype = self.embedding.dtype
        if not expected.isfinite().all():
            raise Unservable(
                self._kind,
                "its logits are not finite",
                "Check the weights, or use --dtype bfloat16 or float32.",
            )
        error = disagreement(logits_of, self.attention, tokens, expected, dtype)
        if error > _TOLERANCES[dtype]:
            fault = f"its logits were {error:.1%} away from its own"
        elif (leak := cross_talk(logits_of, self.attention, tokens, dtype)) > _LEAK_TOLERANCE:
            fault = f"one sequence moved the other's logits by {leak:.1%}"
        else:
            return
        raise Unservable(
            self._kind,
            f"in the self-check {fault}, so something other than plain attention carries its "
            "context or its positions",
        )

    def _layers(self) -> Any:
        for module in self._model.get_decoder().modules():
            if isinstance(module, torch.nn.ModuleList) and len(module) == len(self.attention):
                return module
        raise self._no_stream()

    def _no_stream(self) -> Unservable:
        reason = "it has no single residual stream to read between its layers"
        return Unservable(self._kind, reason, "It works without a draft model or capture.")


def _keep_input(kept: dict[int, Tensor], layer: int, _: Any, args: Any, keywords: Any) -> None:
    kept[layer] = (args[0] if args else keywords["hidden_states"]).squeeze(0).clone()


def _keep_output(kept: dict[int, Tensor], layer: int, _: Any, __: Any, output: Any) -> None:
    kept[layer] = (output if isinstance(output, Tensor) else output[0]).squeeze(0).clone()
