"""`tgi-trtllm inspect`."""

from pathlib import Path
from typing import TYPE_CHECKING

import click
from click.exceptions import Exit

from tgi_trtllm._cli.command import command, option
from tgi_trtllm._errors import UserError

if TYPE_CHECKING:
    from tgi_trtllm._trt_engines.engine import TrtEngine


@command()
@click.argument("folder")
@option(
    "--tokenizer-name", metavar="MODEL", help="A Hub id or folder, if the engine has no tokenizer."
)
def inspect(folder: str, tokenizer_name: str | None) -> None:
    """Say what an engine is, and whether it can run here.

    FOLDER is the engine's folder. The exit status is 0 if it can, and 1 if not.
    """
    from tgi_trtllm._backends.executor.adapter import find_adapter
    from tgi_trtllm._model.tokenizer import fetch_tokenizer
    from tgi_trtllm._trt_engines.checks import machine_problems
    from tgi_trtllm._trt_engines.engine import TrtEngine
    from tgi_trtllm._trt_engines.locate import find_engine, find_tokenizer
    from tgi_trtllm._trt_engines.problems import Problem, explain
    from tgi_trtllm._trt_engines.vocabulary import tokenizer_problems

    source = find_engine(folder)
    if source is None:
        raise UserError(
            f"{folder} holds no engine (config.json beside rank0.engine). Build one from a "
            "checkpoint with `tgi-trtllm build-engine`."
        )
    engine = TrtEngine.read(source.folder)
    problems = machine_problems(engine)
    tokenizer = None
    try:
        if tokenizer_name:
            tokenizer = fetch_tokenizer(tokenizer_name, None)
        else:
            tokenizer = find_tokenizer(engine.folder)
        problems += tokenizer_problems(engine, tokenizer, trust_remote_code=False)
    except UserError as error:
        problems.append(Problem(str(error)))
    try:
        find_adapter()
    except UserError as error:
        problems.append(Problem(str(error)))

    for label, value in _facts(engine, tokenizer).items():
        click.echo(f"{label:<14}{value}")
    if problems:
        click.echo(f"\nIt cannot run here.\n{explain(engine, folder, problems, tokenizer)}")
        raise Exit(1)
    unknown = "" if engine.manifest else ", if it was built for this GPU architecture"
    click.echo(f"\nIt can run here{unknown}.")


def _facts(engine: "TrtEngine", tokenizer: Path | None) -> dict[str, object]:
    manifest = engine.manifest
    recipe = manifest.options if manifest else None
    revision = f" at {recipe.revision}" if recipe and recipe.revision else ""
    size = sum(path.stat().st_size for path in engine.rank_files if path.is_file())
    features = {
        "chunked prompts": engine.paged_context,
        "prefix reuse": engine.block_reuse,
        f"{engine.max_draft_tokens} draft tokens": engine.max_draft_tokens > 0,
        f"LoRA adapters up to rank {engine.max_lora_rank}": engine.max_lora_rank > 0,
        "prompt log probabilities": engine.gather_context_logits,
    }
    return {
        "Folder": f"{engine.folder} ({size / 1e9:.1f} GB)",
        "Model": f"{recipe.model_id}{revision}" if recipe else "not recorded",
        "Architecture": f"{engine.architecture}, {engine.vocab_size} tokens in the vocabulary",
        "Precision": f"{engine.dtype}, weights {engine.quantization or 'not quantized'}, "
        f"cache {engine.kv_cache_quantization or 'not quantized'}",
        "Built by": f"TensorRT-LLM {engine.version}",
        "Built for": manifest.gpu if manifest else "not recorded",
        "GPUs": f"{engine.world_size} (tensor parallel {engine.tensor_parallel}, "
        f"pipeline parallel {engine.pipeline_parallel})",
        "Tokens": f"{engine.max_input_tokens} in a prompt, {engine.max_total_tokens} in all",
        "One step": f"{engine.max_batch_size} sequences, {engine.max_num_tokens} tokens",
        "Features": ", ".join(name for name, present in features.items() if present) or "none",
        "Tokenizer": tokenizer or "none",
    }
