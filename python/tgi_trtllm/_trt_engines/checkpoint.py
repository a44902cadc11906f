"""A Hugging Face checkpoint, as TensorRT-LLM needs to see it."""

import codecs
import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from tgi_trtllm._errors import UserError
from tgi_trtllm._model.model import Model, setting
from tgi_trtllm._model.rope import for_transformers_4
from tgi_trtllm._trt_engines.release import installed_version

_BYTE_ORDER_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_UNSCALED_ROPE = ("su", "longrope", "llama3", "yarn")
"""With these, `max_position_embeddings` is already the extended length."""


def context_length(model: Model) -> int | None:
    length = setting(model, "max_position_embeddings", "n_positions", "seq_length", "max_seq_len")
    rope = setting(model, "rope_scaling", "rope_parameters") or {}
    kind = rope.get("type", rope.get("rope_type"))
    factor = 1 if kind in _UNSCALED_ROPE else rope.get("factor", 1)
    return math.ceil(float(length * factor)) if length else None


@contextmanager
def readable_checkpoint(model: Model, dtype: str | None = None) -> Iterator[Path]:
    """The checkpoint's folder, or links to its files beside a `config.json` that was mended.

    TensorRT-LLM reads no byte-order mark. And where transformers 5 wrote `rope_parameters`,
    transformers 4 takes the default RoPE base without a word, which spoils every answer. Its
    PyTorch runtime takes `dtype` from this file alone, whatever its argument says.
    """
    older = (installed_version("transformers") or "").startswith("4.")
    config = for_transformers_4(model.config) if older else model.config
    if config is None:
        raise UserError(
            "This config.json gives RoPE parameters as only transformers 5 reads them, and "
            "TensorRT-LLM runs on transformers 4 here. Use the config.json of the model that this "
            "one was trained from, or --backend embedded."
        )
    if dtype and dtype != setting(model, "dtype", "torch_dtype"):
        typed = {"dtype": dtype, "torch_dtype": dtype}
        config = config | typed
        if config.get("text_config"):
            config["text_config"] = config["text_config"] | typed
    marked = (model.folder / "config.json").read_bytes().startswith(_BYTE_ORDER_MARKS)
    if config == model.config and not marked:
        yield model.folder
        return
    with TemporaryDirectory(prefix="tgi-trtllm-") as folder:
        for path in model.folder.absolute().iterdir():
            if path.name != "config.json":
                Path(folder, path.name).symlink_to(path)
        Path(folder, "config.json").write_text(json.dumps(config))
        yield Path(folder)
