"""A transformers model as a `CausalModel`."""

import inspect
import logging
from collections.abc import Mapping, Sequence, Set
from contextlib import ExitStack
from contextvars import ContextVar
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
from tgi_trtllm._embedded.models.transformers.fusion import Fusion, fusing
from tgi_trtllm._embedded.models.transformers.interface import (
    IMPLEMENTATION,
    attending_with,
    paged,
    setting,
)
from tgi_trtllm._embedded.models.transformers.self_check import (
    check_tokens,
    cross_talk,
    disagreement,
)

_log = logging.getLogger(__name__)

_TOLERANCES = {torch.float32: 2e-3, torch.float16: 0.05, torch.bfloat16: 0.2}
_LEAK_TOLERANCE = 0.01

_trunk_result: ContextVar[Any] = ContextVar("trunk result", default=None)


class TransformersModel:
    kernel_sizes: Set[int] = frozenset()
    unrounded_tokens: int | None = None
    recurrent: Sequence[Recurrent] = ()

    def __init__(self, model: Any, max_positions: int) -> None:
        """`model` has its own eager attention, which is the reference for the self-check."""
        self._model = model
        self._kind = model.config.model_type
        self._text = model.config.get_text_config()
        self._embedding: Tensor = model.get_input_embeddings().weight.detach()
        self.dtype = self._embedding.dtype
        tokens = check_tokens(len(self._embedding), max_positions, self._embedding.device)
        expected = self._answer_alone(tokens)
        self.vocab_size = min(len(self._embedding), expected.shape[-1])
        self._takes_cache_position = (
            "cache_position" in inspect.signature(self._trunk.forward).parameters
        )

        model.config._attn_implementation = IMPLEMENTATION
        probe = self._probe(tokens[0], max_positions)
        self.max_positions = probe.max_positions
        self.attention: Sequence[AttentionParams] = probe.layers
        self.depth = len(probe.layers)
        run_trunk = self._trunk.forward
        self._trunk.forward = lambda *args, **more: _trunk_result.get() or run_trunk(*args, **more)
        self._fuse(tokens, expected[..., : self.vocab_size])

    def embed(self, tokens: Tensor, batch: Batch) -> Tensor:
        return self._embedding.index_select(0, tokens)

    def forward(self, batch: Batch, aux_layers: Sequence[int] = ()) -> Forward:
        kept: dict[int, Tensor] = {}
        with ExitStack() as stack:
            stack.enter_context(attending_with(paged(iter(self.attention), batch)))
            stack.enter_context(fusing(batch if self.fused else None))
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
        result = self._trunk_output(last_hidden_state=states)
        with setting(_trunk_result, result), fusing(batch if self.fused else None):
            logits: Tensor = self._model(inputs_embeds=states, use_cache=False).logits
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
                positions = torch.arange(len(tokens), device=tokens.device)
                self.hidden_size = self._run_trunk(tokens, positions).shape[-1]
        except (AttributeError, TypeError, KeyError, ValueError) as error:
            cause = error  # Its own attention has met a `MaskRule`, or an unknown name.
        if cause or not probe.layers:
            reason = "its layers bypass transformers' attention interface"
            raise Unservable(self._kind, reason) from cause
        return probe

    def _fuse(self, tokens: Tensor, expected: Tensor) -> None:
        """Passes the self-check with our kernels, or else without them."""
        if not expected.isfinite().all():
            raise Unservable(
                self._kind,
                "its logits are not finite",
                "Check the weights, or use --dtype bfloat16 or float32.",
            )
        fusion = Fusion(self._model, self.dtype)
        self.fused: Mapping[str, int] = fusion.counts
        """How many modules of each kind run on our kernels."""
        try:
            fused_fault = self._fault(tokens, expected)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # The model's code may do anything with a module's result.
            fused_fault = f"it raised {error!r}"
        if fused_fault is None:
            self.kernel_sizes = frozenset(fusion.kernel_sizes)
            return
        self.fused = {}
        if fault := self._fault(tokens, expected):
            raise Unservable(
                self._kind,
                f"in the self-check {fault}, so something other than plain attention carries its "
                "context or its positions",
            )
        _log.warning("The model keeps transformers' slower kernels, since on ours %s", fused_fault)

    def _fault(self, tokens: Tensor, expected: Tensor) -> str | None:
        def logits_of(batch: Batch) -> Tensor:
            return self.logits(self.forward(batch).hidden, batch)

        error = disagreement(logits_of, self.attention, tokens, expected, self.dtype)
        if error > _TOLERANCES[self.dtype]:
            return f"its logits were {error:.1%} away from its own"
        if (leak := cross_talk(logits_of, self.attention, tokens, self.dtype)) > _LEAK_TOLERANCE:
            return f"one sequence moved the other's logits by {leak:.1%}"
        return None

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
