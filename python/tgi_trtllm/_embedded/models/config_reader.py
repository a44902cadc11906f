"""A family's view of transformers' config. It notes which settings the family has looked at."""

from collections.abc import Sequence
from dataclasses import replace
from math import inf
from typing import Any

from tgi_trtllm._embedded.layers.attention import AttentionSpec
from tgi_trtllm._embedded.layers.mlp import MlpSpec
from tgi_trtllm._embedded.layers.moe import MoeSpec
from tgi_trtllm._embedded.layers.rope import ROPE_KEYS, ROPE_TYPES, Rope
from tgi_trtllm._embedded.layers.sandwich import SandwichSpec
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
        self._ropes: dict[tuple[int, str], Rope] = {}

    def get(self, key: str) -> Any:
        self.read.add(key)
        return self._config.settings.get(key)

    def flag(self, key: str) -> bool:
        return bool(self.get(key))

    def size(self, key: str, default: int | None = None) -> int:
        """A positive whole number. `default` stands in for null."""
        value = self.get(key)
        return require_size(key, default if value is None else value)

    def factor(self, key: str) -> float:
        """A positive number. Any other value leaves the model to transformers."""
        if not isinstance(value := self.get(key), int | float) or not 0 < value < inf:
            raise NotNative(f"{key} is {value!r}")
        return float(value)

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

    def heads(self, queries: str, keys: str) -> tuple[int, int]:
        """Two counts of heads, the second of which divides the first."""
        heads = self.size(queries)
        if heads % (kv_heads := self.size(keys, heads)):
            raise UserError(
                f"config.json has {heads} attention heads, which its {kv_heads} key-value heads do "
                "not divide. Restore the file that came with the weights."
            )
        return heads, kv_heads

    def attention(self, *, rope: Rope | bool = True, **features: Any) -> AttentionSpec:
        """The config's heads and RoPE. `features` are further fields of the spec."""
        heads, kv_heads = self.heads("num_attention_heads", "num_key_value_heads")
        rotation = self.rope(self.head_dim) if rope is True else rope or None
        return replace(AttentionSpec(heads, kv_heads, self.head_dim, rotation), **features)

    def rope_setting(self, key: str) -> Any:
        self.read.add(f"rope_parameters.{key}")
        return self.get("rope_parameters").get(key)

    def rope(self, channels: int, parameters: dict[str, Any] | None = None) -> Rope:
        """Over this many of a head's channels. Equal ones are one object, and share a table."""
        self.read |= {f"rope_parameters.{key}" for key in ROPE_KEYS}
        parameters = parameters or self.get("rope_parameters")
        if (key := (channels, repr(parameters))) in self._ropes:
            return self._ropes[key]
        if parameters["rope_type"] not in ROPE_TYPES:
            raise NotNative(f"rope_type is {parameters['rope_type']!r}")
        try:
            rope = Rope.read(parameters, channels, self.size("max_position_embeddings"))
        except (KeyError, TypeError, ValueError) as error:
            raise incomplete_rope(error) from error
        return self._ropes.setdefault(key, rope)

    def mlp(self, **features: Any) -> MlpSpec:
        return MlpSpec(self.size("intermediate_size"), **features)

    def moe(self, experts: str, top_k: str, intermediate_size: str, **features: Any) -> MoeSpec:
        """Takes the keys of the three sizes."""
        spec = MoeSpec(self.size(experts), self.size(top_k), self.size(intermediate_size))
        if spec.top_k > spec.experts:
            raise UserError(
                f"config.json gives each token {spec.top_k} of {spec.experts} experts. Restore the "
                "file that came with the weights."
            )
        return replace(spec, **features)

    def decoder(self, blocks: Sequence[BlockSpec | SandwichSpec], **features: Any) -> DecoderSpec:
        """Unless the builder has read `hidden_act` itself, that must be SiLU."""
        if "hidden_act" not in self.read:
            self.require("hidden_act", "silu", "swish")
        stated = self.size("max_position_embeddings")
        return DecoderSpec(
            vocab_size=self.size("vocab_size"),
            hidden_size=self.size("hidden_size"),
            norm_eps=float(self.get("rms_norm_eps")),
            max_positions=static_length(self._config.settings) or stated,
            tied=self.flag("tie_word_embeddings"),
            blocks=blocks,
            **features,
        )

    @property
    def head_dim(self) -> int:
        return self.size("head_dim", self.size("hidden_size") // self.size("num_attention_heads"))
