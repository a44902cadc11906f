"""Refuses a checkpoint whose decoder has tensors that loading did not read. Whatever they are for,
answers without them may be wrong."""

import re

from tgi_trtllm._embedded.layers.attention import AttentionSpec
from tgi_trtllm._embedded.models.decoder import DecoderSpec
from tgi_trtllm._embedded.weights.tensors import Tensors, is_for_activations, spellings
from tgi_trtllm._errors import UserError

_OUTSIDE_LAYERS = ("model.embed_tokens.", "model.norm.", "lm_head.")
_DERIVED = re.compile(r"\.rotary_emb\.|(\.weight|_proj)_shape$")
_ADDED = re.compile(r"(bias|zero_point)$")
"""Quantizers save these as zeros where the model has none."""


def refuse_unread(spec: DecoderSpec, tensors: Tensors) -> None:
    """Other parts of a checkpoint, such as a vision tower or a value head, are not its concern."""
    decoder = _spelled([*_OUTSIDE_LAYERS, "model.layers."])
    spare = _spelled(_spare_modules(spec, tensors))
    unread = [
        name
        for name in sorted((tensors.saved or {}).keys() - tensors.found)
        if name.startswith(decoder) and not (name.startswith(spare) or _is_inert(name, tensors))
    ]
    if unread:
        more = f" and {len(unread) - 1} more" * (len(unread) > 1)
        raise UserError(
            f"The checkpoint has tensors that config.json does not call for ({unread[0]}{more}), "
            "and answers without them may be wrong. Use the config.json that came with the "
            "weights, or save the model again with transformers."
        )


def _spare_modules(spec: DecoderSpec, tensors: Tensors) -> list[str]:
    """Those that are published with a model and are no part of its answers."""
    spare, layer = [], len(spec.blocks)
    # DeepSeek's multi-token prediction heads follow the last layer.
    while tensors.has_weight(f"model.layers.{layer}.eh_proj"):
        spare.append(f"model.layers.{layer}.")
        layer += 1
    for layer, block in enumerate(spec.blocks):
        if isinstance(block.mixer, AttentionSpec) and block.mixer.shares_cache is not None:
            spare += [f"model.layers.{layer}.self_attn.{which}_" for which in "kv"]
    return spare


def _is_inert(name: str, tensors: Tensors) -> bool:
    if _DERIVED.search(name) or is_for_activations(name):
        return True
    added = tensors.find(name) if _ADDED.search(name) else None
    return added is not None and not added.float().any()


def _spelled(prefixes: list[str]) -> tuple[str, ...]:
    return tuple(spelling for prefix in prefixes for spelling in spellings(prefix))
