"""A family's view of transformers' config. It notes which settings the family has looked at."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from tgi_trtllm._embedded.layers.attention import AttentionSpec
from tgi_trtllm._embedded.layers.mlp import MlpSpec
from tgi_trtllm._embedded.layers.rope import ROPE_KEYS, ROPE_TYPES, Rope
from tgi_trtllm._embedded.models.decoder import BlockSpec, DecoderSpec
from tgi_trtllm._errors import UserError
from tgi_trtllm._model.config import ModelConfig, incomplete_rope, require_size
from tgi_trtllm._model.context import static_length


class NotNative(Exception):
    """The config asks for something that the native layers do not compute. It says what."""


class ConfigReader:
    """Keys are named as in the family's `modeling_*.py`, and have transformers' defaults."""

    def __init__(self, config: ModelConfig) -> None:
        self._config = config
        self.read: set[str] = set()

    def get(self, key: str) -> Any:
        self.read.add(key)
        return self._config.settings.get(key)

    def flag(self, key: str) -> bool:
        return bool(self.get(key))

    def size(self, key: str, default: int | None = None) -> int:
        """A positive whole number. `default` stands in for null."""
        value = self.get(key)
        return require_size(key, default if value is None else value)

    def require(self, key: str, *computed: object) -> None:
        """Leaves the model to transformers unless the setting has one of these values."""
        if (value := self.get(key)) not in computed:
            raise NotNative(f"{key} is {value!r}")

    @property
    def layers(self) -> int:
        return self.size("num_hidden_layers")

    def per_layer(self, key: str) -> list[Any]:
        values = self.get(key)
        if not isinstance(values, list) or len(values) < self.layers:
            raise UserError(
                f'config.json needs "{key}" to have an entry for each of its {self.layers} layers. '
                "Restore the file that came with the weights."
            )
        return values[: self.layers]

    def window(self) -> int | None:
        return None if self.get("sliding_window") is None else self.size("sliding_window")

    def windows(self) -> list[int | None]:
        """Each layer's, from `layer_types`."""
        by_type = {"full_attention": None, "sliding_attention": self.window()}
        types = self.per_layer("layer_types")
        if others := set(types) - by_type.keys():
            raise NotNative(f"layer_types has {min(others)}")
        return [by_type[kind] for kind in types]

    def attention(self, *, rope: bool = True, **features: Any) -> AttentionSpec:
        """The config's heads and RoPE. `features` are further fields of the spec."""
        heads = self.size("num_attention_heads")
        kv_heads = self.size("num_key_value_heads", heads)
        if heads % kv_heads:
            raise UserError(
                f"config.json has {heads} attention heads, which its {kv_heads} key-value heads do "
                "not divide. Restore the file that came with the weights."
            )
        rotation = self._rope if rope else None
        return replace(AttentionSpec(heads, kv_heads, self._head_dim, rotation), **features)

    def mlp(self, *, bias: bool = False) -> MlpSpec:
        return MlpSpec(self.size("intermediate_size"), bias)

    def decoder(self, blocks: Sequence[BlockSpec]) -> DecoderSpec:
        self.require("hidden_act", "silu", "swish")
        stated = self.size("max_position_embeddings")
        return DecoderSpec(
            vocab_size=self.size("vocab_size"),
            hidden_size=self.size("hidden_size"),
            norm_eps=float(self.get("rms_norm_eps")),
            max_positions=static_length(self._config.settings) or stated,
            tied=self.flag("tie_word_embeddings"),
            blocks=blocks,
        )

    @property
    def _head_dim(self) -> int:
        return self.size("head_dim", self.size("hidden_size") // self.size("num_attention_heads"))

    @cached_property
    def _rope(self) -> Rope:
        parameters = self.get("rope_parameters")
        self.read |= {f"rope_parameters.{key}" for key in ROPE_KEYS}
        if parameters["rope_type"] not in ROPE_TYPES:
            raise NotNative(f"rope_type is {parameters['rope_type']!r}")
        try:
            return Rope.read(parameters, self._head_dim, self.size("max_position_embeddings"))
        except (KeyError, TypeError, ValueError) as error:
            raise incomplete_rope(error) from error
