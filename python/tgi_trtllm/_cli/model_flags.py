"""The flags of every command that runs a model."""

import os
from pathlib import Path
from typing import Annotated, Any

from tgi_trtllm._cli.groups import Flag, FlagGroup
from tgi_trtllm._errors import UserError
from tgi_trtllm._options import BACKENDS, DTYPES, RuntimeOptions

MODEL_ID = Flag(
    "model_id",
    str,
    "A Hub id, a checkpoint or engine folder, or the s3:// prefix of an engine.",
    metavar="MODEL",
    other_variables=["HF_MODEL_ID"],
)
_MODEL = (
    MODEL_ID,
    Flag("revision", str, "A branch, tag or commit.", other_variables=["HF_MODEL_REVISION"]),
    Flag("tokenizer_name", str, "A Hub id or folder, if not the model's.", metavar="MODEL"),
    Flag("tokenizer_config_path", Path, "Replaces tokenizer_config.json.", metavar="FILE"),
    Flag("chat_template", str, "A Jinja file, its text, or the name of one of the model's."),
    Flag(
        "trust_remote_code",
        bool,
        "Allow the model's own Python code and pickled weights.",
        default=False,
        other_variables=["HF_MODEL_TRUST_REMOTE_CODE"],
    ),
    Flag("random_weights", bool, "Run the config without weights, to measure speed.", False),
    Flag("huggingface_hub_cache", Path, "Where downloads are kept.", metavar="FOLDER"),
)
_BACKEND = (
    Flag("backend", str, f"One of {', '.join(BACKENDS)}.", "auto", metavar="NAME"),
    Flag("device", str, "For the embedded engine: cpu, cuda or cuda:N.", metavar="NAME"),
    Flag("dtype", str, f"One of {', '.join(DTYPES)}.", metavar="NAME"),
    Flag(
        "quantize",
        str,
        "Quantize the weights, such as fp8.",
        metavar="NAME",
        other_variables=["HF_MODEL_QUANTIZE"],
    ),
    Flag("kv_cache_dtype", str, "fp8 halves the KV cache.", metavar="NAME"),
    Flag("num_shard", int, "GPUs for tensor parallelism.", other_variables=["SM_NUM_GPUS"]),
    Flag("sharded", str, "true shards over every visible GPU.", metavar="BOOL"),
    Flag("speculate", int, "Draft tokens for each step: n-grams, or the draft model's."),
    Flag("draft_model_id", str, "An EAGLE-3 checkpoint: a Hub id or folder.", metavar="MODEL"),
    Flag("prefix_caching", bool, "Reuse the KV cache of shared prefixes.", True),
    Flag("cuda_graphs", str, "0 turns CUDA graphs off.", metavar="SIZES"),
    Flag("llmapi_options", Path, "YAML or JSON arguments for TensorRT-LLM's LLM.", metavar="FILE"),
    Flag("synthetic_step_seconds", float, "Pace the synthetic backend like a GPU."),
)
_SIZES = (
    Flag(
        "max_input_tokens",
        int,
        "The longest prompt.",
        aliases=["--max-input-length"],
        other_variables=["MAX_INPUT_LENGTH"],
    ),
    Flag("max_total_tokens", int, "The longest prompt and answer together."),
    Flag("max_batch_size", int, "Sequences in one step."),
    Flag("max_batch_prefill_tokens", int, "Tokens in one step."),
    Flag("max_batch_total_tokens", int, "The size of the KV cache, in tokens."),
    Flag("cuda_memory_fraction", float, "The share of the GPU's memory to fill."),
)


def runtime_options(
    model_id: str | None,
    huggingface_hub_cache: Path | None,
    sharded: str | None,
    num_shard: int | None,
    cuda_graphs: str | None,
    **keywords: Any,
) -> RuntimeOptions:
    if model_id is None:
        raise UserError("Name a model, as in --model-id HuggingFaceTB/SmolLM2-135M-Instruct")
    # huggingface-hub reads its variables on import, which has not happened yet.
    if huggingface_hub_cache is not None:
        os.environ["HF_HUB_CACHE"] = str(huggingface_hub_cache)
    for old_name in ("HUGGING_FACE_HUB_TOKEN", "HF_API_TOKEN"):
        if os.environ.get(old_name) and not os.environ.get("HF_TOKEN"):
            os.environ["HF_TOKEN"] = os.environ[old_name]
    return RuntimeOptions.of(
        model_id,
        num_shard=_shards(sharded, num_shard),
        cuda_graphs=_wants_graphs(cuda_graphs),
        **keywords,
    )


def _shards(sharded: str | None, num_shard: int | None) -> int | None:
    if sharded is None:
        return num_shard
    if sharded.lower() not in ("true", "false"):
        raise UserError(f"--sharded must be true or false, not {sharded!r}.")
    wanted = sharded.lower() == "true"
    if num_shard is not None:
        if wanted != (num_shard > 1):
            raise UserError(f"--sharded {sharded} contradicts --num-shard {num_shard}. Give one.")
        return num_shard
    if not wanted:
        return 1
    from tgi_trtllm._gpus import visible_gpus

    count = len(visible_gpus())
    if count < 2:
        raise UserError(f"--sharded true needs two or more GPUs, and {count} can be seen.")
    return count


def _wants_graphs(sizes: str | None) -> bool:
    """TGI takes the batch sizes to capture. Here the backend chooses them."""
    if sizes is None:
        return True
    try:
        return max(int(size) for size in sizes.split(",")) > 0
    except ValueError:
        raise UserError(f"--cuda-graphs takes 0, or sizes such as 1,2,4, not {sizes!r}.") from None


MODEL_SECTIONS = {"Model": _MODEL, "Backend": _BACKEND, "Sizes (default: the backend's)": _SIZES}
ModelFlags = Annotated[RuntimeOptions, FlagGroup(MODEL_SECTIONS, runtime_options)]
