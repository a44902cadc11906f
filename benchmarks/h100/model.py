"""Folders with a shape, by default Llama-3.1-8B's, and no weights: speed needs only the shape."""

import json
from collections.abc import Sequence
from itertools import islice, product
from pathlib import Path
from string import ascii_lowercase
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

VOCAB_SIZE = 128_256
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131_072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500_000.0,
    "rope_scaling": {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
    "eos_token_id": VOCAB_SIZE - 1,
    "torch_dtype": "bfloat16",
}
_EOS = "<|end|>"


def save_model(folder: Path, config: dict[str, Any] = CONFIG, special: Sequence[str] = ()) -> Path:
    """Every id decodes to text, so the router does the work that a real tokenizer gives it. The
    last ids are `special`, and then the end of a text."""
    _save_config(folder, config)
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    words = ("Ġ" + "".join(letters) for letters in product(ascii_lowercase, repeat=4))
    vocab_size = config.get("text_config", config)["vocab_size"]
    pieces = [*alphabet, *islice(words, vocab_size - len(alphabet) - len(special) - 1)]
    tokenizer = Tokenizer(models.BPE({piece: id for id, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([*special, _EOS])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": _EOS}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def save_draft(folder: Path) -> Path:
    """An EAGLE-3 draft of the usual size for this model."""
    _save_config(folder, CONFIG | {"num_hidden_layers": 1, "draft_vocab_size": 32_000})
    return folder


def _save_config(folder: Path, config: dict[str, object]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
