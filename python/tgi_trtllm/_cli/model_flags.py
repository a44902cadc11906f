"""The flags of every command that runs a model."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from tgi_trtllm._errors import UserError
from tgi_trtllm._options import RUNTIME_FLAGS, Flag, RuntimeOptions, checked, flags_of
from tgi_trtllm._options.flag import ADAPTERS, BACKEND, IMAGES, MODEL, SIZES


def _parse_sharded(text: str) -> bool:
    if text.lower() not in ("true", "false"):
        raise UserError(f"--sharded must be true or false, not {text!r}.")
    return text.lower() == "true"


@dataclass(frozen=True)
class _CommandOnly:
    """TGI's flags that are not keywords of `LLM`."""

    huggingface_hub_cache: Annotated[
        Path | None,
        Flag(
            "Where downloads are kept.",
            MODEL,
            "FOLDER",
            default_text="the Hub library's",
            aliases=["--download-dir"],
        ),
    ] = None
    sharded: Annotated[
        bool | None,
        Flag(
            "`true` sets `--num-shard` to the number of visible GPUs.",
            BACKEND,
            metavar="BOOL",
            parse=_parse_sharded,
        ),
    ] = None


MODEL_FLAGS = {
    name: flag
    for section in (MODEL, BACKEND, SIZES, ADAPTERS, IMAGES)
    for name, flag in (RUNTIME_FLAGS | flags_of(_CommandOnly)).items()
    if flag.section == section
}


def name_model(argument: str | None, values: dict[str, Any]) -> None:
    """Takes a command's argument as its --model-id."""
    if argument is not None:
        if values["model_id"] not in (None, argument):
            has_adapters = bool(values.get("lora_adapters"))
            hint = " Separate the entries of --lora-adapters with commas." * has_adapters
            raise UserError(f"Two models are named: {values['model_id']} and {argument}.{hint}")
        values["model_id"] = argument


def runtime_options(values: Mapping[str, Any]) -> RuntimeOptions:
    """Reads `MODEL_FLAGS` from a command's values."""
    keywords = {name: values.get(name) for name in RUNTIME_FLAGS}
    if (model_id := keywords.pop("model_id")) is None:
        raise UserError("Name a model, as in --model-id HuggingFaceTB/SmolLM2-135M-Instruct")
    own = _CommandOnly(**checked(flags_of(_CommandOnly), values))
    # huggingface-hub reads its variables on import, which has not happened yet.
    if own.huggingface_hub_cache is not None:
        os.environ["HF_HUB_CACHE"] = str(own.huggingface_hub_cache)
    for old_name in ("HUGGING_FACE_HUB_TOKEN", "HF_API_TOKEN"):
        if os.environ.get(old_name) and not os.environ.get("HF_TOKEN"):
            os.environ["HF_TOKEN"] = os.environ[old_name]
    keywords["num_shard"] = _num_shard(own.sharded, keywords["num_shard"])
    return RuntimeOptions.of(model_id, **keywords)


def _num_shard(sharded: bool | None, num_shard: int | None) -> int | None:
    if sharded is None:
        return num_shard
    if num_shard is not None:
        if sharded != (num_shard > 1):
            given = str(sharded).lower()
            raise UserError(f"--sharded {given} contradicts --num-shard {num_shard}. Give one.")
        return num_shard
    if not sharded:
        return 1
    from tgi_trtllm._gpus import visible_gpus

    count = len(visible_gpus())
    if count < 2:
        raise UserError(f"--sharded true needs two or more GPUs, and {count} can be seen.")
    return count
