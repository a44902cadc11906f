"""Reads an EAGLE-3 draft's `config.json`, in the plain or the speculators format."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tgi_trtllm._embedded.layers.attention import AttentionSpec
from tgi_trtllm._embedded.layers.mlp import MlpSpec
from tgi_trtllm._embedded.models.config_reader import NotNative
from tgi_trtllm._embedded.models.decoder import DecoderSpec
from tgi_trtllm._embedded.models.registry import native_spec
from tgi_trtllm._errors import UserError
from tgi_trtllm._model.files import read_json


@dataclass(frozen=True)
class EagleConfig:
    decoder: DecoderSpec
    attention: AttentionSpec
    mlp: MlpSpec
    draft_vocab_size: int
    target_hidden_size: int
    aux_layers: tuple[int, ...]
    """The target's layers whose incoming states it reads, in rising order."""
    norm_before_residual: bool
    norm_before_fc: bool
    fc_norm: bool
    norm_output: bool


def read_eagle_config(folder: Path, target_layers: int) -> EagleConfig:
    saved = read_json(folder / "config.json")
    try:
        return _read(saved, folder, target_layers)
    except (AttributeError, TypeError, ValueError) as error:
        raise UserError(
            f"The draft's config.json in {folder} is malformed ({error!r}). Restore the file that "
            "came with the weights."
        ) from error


def _read(saved: dict[str, Any], folder: Path, target_layers: int) -> EagleConfig:
    eagle = saved.get("eagle_config") or {}
    layer = {"model_type": "llama"} | (saved.get("transformer_layer_config") or saved)
    # Such a config may keep the family of the model that it was made from.
    if saved.get("architectures") == ["LlamaForCausalLMEagle3"]:
        layer["model_type"] = "llama"
    is_eagle3 = saved.get("speculators_model_type", "eagle3") == "eagle3"
    one_layer = layer.get("num_hidden_layers") == 1
    not_a_draft = UserError(
        f"{folder} is not an EAGLE-3 draft: one Llama-like layer that reads several of the "
        "model's hidden states. Give --draft-model-id such a draft, or omit it for n-grams."
    )
    if not (is_eagle3 and one_layer and eagle.get("use_aux_hidden_state", True)):
        raise not_a_draft
    try:
        decoder = native_spec(layer)
    except NotNative as error:
        raise not_a_draft from error
    attention, mlp = decoder.blocks[0].mixer, decoder.blocks[0].feed_forward
    if not isinstance(attention, AttentionSpec) or not isinstance(mlp, MlpSpec):
        raise not_a_draft
    # speculators trains with a window even in a Llama layer, which otherwise has none.
    if (layer.get("layer_types") or [])[:1] == ["sliding_attention"] and layer.get(
        "sliding_window"
    ):
        attention = replace(attention, window=int(layer["sliding_window"]))
    flags = ("norm_before_residual", "norm_before_fc", "fc_norm", "norm_output")
    return EagleConfig(
        decoder=decoder,
        attention=attention,
        mlp=mlp,
        draft_vocab_size=int(saved.get("draft_vocab_size") or decoder.vocab_size),
        target_hidden_size=int(saved.get("target_hidden_size") or decoder.hidden_size),
        aux_layers=_aux_layers(saved, eagle, target_layers),
        **{flag: bool(saved.get(flag, eagle.get(flag))) for flag in flags},
    )


def default_aux_layers(layers: int) -> tuple[int, ...]:
    """The states that EAGLE-3 reads unless its config says otherwise."""
    return tuple(sorted((2, layers // 2, layers - 3)))


def _aux_layers(saved: dict[str, Any], eagle: dict[str, Any], layers: int) -> tuple[int, ...]:
    key = "eagle_aux_hidden_state_layer_ids"
    if saved.get(key):
        aux_layers = tuple(sorted(map(int, saved[key])))
    elif eagle.get(key):
        # The trainers that write `eagle_config` name the layer that produced a state.
        aux_layers = tuple(sorted(int(layer) + 1 for layer in eagle[key]))
    else:
        aux_layers = default_aux_layers(layers)
    if aux_layers[0] < 0 or aux_layers[-1] > layers:
        raise UserError(
            f"The draft reads the states entering layers {list(aux_layers)}, but the model has "
            f"{layers} layers. Use a draft that was trained for this model."
        )
    return aux_layers
