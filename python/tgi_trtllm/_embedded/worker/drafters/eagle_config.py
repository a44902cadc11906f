"""Reads an EAGLE-3 draft's `config.json`, in the plain or the speculators format."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tgi_trtllm._embedded.models.config import DecoderConfig, is_native, read_config
from tgi_trtllm._errors import UserError
from tgi_trtllm._model.files import read_json


@dataclass(frozen=True)
class EagleConfig:
    decoder: DecoderConfig
    draft_vocab_size: int
    target_width: int
    taps: tuple[int, ...]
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
    layer.pop("auto_map", None)
    # Such a config may keep the family of the model that it was made from.
    if saved.get("architectures") == ["LlamaForCausalLMEagle3"]:
        layer["model_type"] = "llama"
    is_eagle3 = saved.get("speculators_model_type", "eagle3") == "eagle3"
    one_layer = layer.get("num_hidden_layers") == 1
    if not (
        is_eagle3 and one_layer and is_native(layer) and eagle.get("use_aux_hidden_state", True)
    ):
        raise UserError(
            f"{folder} is not an EAGLE-3 draft: one Llama-like layer that reads several of the "
            "model's hidden states. Give --draft-model-id such a draft, or omit it for n-grams."
        )
    decoder = read_config(layer)
    # speculators trains with a window even in a Llama layer, which otherwise has none.
    if layer.get("layer_types") == ["sliding_attention"] and layer.get("sliding_window"):
        decoder = replace(decoder, windows=(int(layer["sliding_window"]),))
    flags = ("norm_before_residual", "norm_before_fc", "fc_norm", "norm_output")
    return EagleConfig(
        decoder=decoder,
        draft_vocab_size=int(saved.get("draft_vocab_size") or decoder.vocab_size),
        target_width=int(saved.get("target_hidden_size") or decoder.width),
        taps=_taps(saved, eagle, target_layers),
        **{flag: bool(saved.get(flag, eagle.get(flag))) for flag in flags},
    )


def default_aux_layers(layers: int) -> tuple[int, ...]:
    """The states that EAGLE-3 reads unless its config says otherwise."""
    return tuple(sorted((2, layers // 2, layers - 3)))


def _taps(saved: dict[str, Any], eagle: dict[str, Any], layers: int) -> tuple[int, ...]:
    key = "eagle_aux_hidden_state_layer_ids"
    if saved.get(key):
        taps = tuple(sorted(map(int, saved[key])))
    elif eagle.get(key):
        # The trainers that write `eagle_config` name the layer that produced a state.
        taps = tuple(sorted(int(layer) + 1 for layer in eagle[key]))
    else:
        taps = default_aux_layers(layers)
    if taps[0] < 0 or taps[-1] > layers:
        raise UserError(
            f"The draft reads the states entering layers {list(taps)}, but the model has {layers} "
            "layers. Use a draft that was trained for this model."
        )
    return taps
