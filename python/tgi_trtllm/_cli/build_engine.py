"""`tgi-trtllm build-engine`."""

import json
import logging
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tgi_trtllm._cli.groups import Flag, FlagGroup, flag_groups
from tgi_trtllm._cli.model_flags import runtime_options
from tgi_trtllm._errors import UserError

if TYPE_CHECKING:
    from tgi_trtllm._trt_engines.plan import BuildPlan

logger = logging.getLogger(__name__)

_SECTIONS = {
    "Model": (
        Flag("model_id", str, "A checkpoint: a Hub id or a folder.", metavar="MODEL"),
        Flag("revision", str, "A branch, tag or commit."),
        Flag("tokenizer_name", str, "A Hub id or folder, if not the model's.", metavar="MODEL"),
        Flag("trust_remote_code", bool, "Allow the model's own code and pickled weights.", False),
        Flag("huggingface_hub_cache", Path, "Where downloads are kept.", metavar="FOLDER"),
    ),
    "Precision": (
        Flag("dtype", str, "bfloat16 or float16. Default: the model's.", metavar="NAME"),
        Flag("quantize", str, "fp8, or awq for INT4 weights.", metavar="NAME"),
        Flag("kv_cache_dtype", str, "fp8 halves the KV cache.", metavar="NAME"),
        Flag(
            "calibration_dataset",
            str,
            "Texts to quantize by: a train.jsonl with a `text` field. Default: cnn_dailymail.",
            metavar="FOLDER",
        ),
    ),
    "GPUs": (
        Flag(
            "tensor_parallel_size",
            int,
            "GPUs that share each layer.",
            default=1,
            aliases=["--num-shard"],
            other_variables=["NUM_SHARD"],
        ),
        Flag("pipeline_parallel_size", int, "Stages of layers.", default=1),
    ),
    "Sizes (the most that `serve` can ask of the engine)": (
        Flag(
            "max_total_tokens",
            int,
            "Prompt and answer together. Default: the model's, up to 32768.",
        ),
        Flag("max_batch_size", int, "Sequences in one step. Default: 256."),
        Flag("max_batch_prefill_tokens", int, "Tokens in one step. Default: 8192."),
    ),
}


@flag_groups
def build_engine(
    flags: Annotated[dict[str, Any], FlagGroup(_SECTIONS, dict)],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FOLDER", help="A new or empty folder.")
    ],
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print the plan. Needs no GPU and no weights.")
    ] = False,
) -> None:
    """Build a TensorRT-LLM engine for this machine's GPUs."""
    # What `serve` also takes is checked, and its other spellings are understood, as there.
    own = {key: flags.pop(key) for key in ("calibration_dataset", "pipeline_parallel_size")}
    shards = flags.pop("tensor_parallel_size")
    options = runtime_options(**flags, num_shard=shards, sharded=None, cuda_graphs=None)
    source = options.model

    from tgi_trtllm._model.resolve import resolve_checkpoint
    from tgi_trtllm._trt_engines.build import build, is_built, manifest_for
    from tgi_trtllm._trt_engines.locate import holds_engine
    from tgi_trtllm._trt_engines.plan import make_plan
    from tgi_trtllm._trt_engines.recipe import Recipe
    from tgi_trtllm._trt_engines.release import require_pinned_release

    if not dry_run:
        require_pinned_release()
    if holds_engine(source.model_id, source.revision):
        raise UserError(f"{source.model_id} is no checkpoint. Give the Hub id or folder of one.")
    recipe = replace(Recipe.of(source, options.backend_options), **own)
    trust = recipe.trust_remote_code
    plan = make_plan(resolve_checkpoint(source, weights=False, trust_remote_code=trust), recipe)
    output = output.expanduser().absolute()
    if dry_run:
        _print_plan(plan, output)
        return

    for note in plan.notes:
        logger.info("%s", note)
    manifest = manifest_for(plan)
    if is_built(manifest, output):
        typer.echo(f"{output} holds this engine already.")
    else:
        resolve_checkpoint(source, weights=True, trust_remote_code=trust)
        build(plan, manifest, output)
        typer.echo(f"Built {output}.")
    typer.echo(f"Serve it with: tgi-trtllm --model-id {output}")


def _print_plan(plan: "BuildPlan", output: Path) -> None:
    from tgi_trtllm._trt_engines.build import is_built, manifest_for
    from tgi_trtllm._trt_engines.release import PINNED_VERSION, require_pinned_release

    typer.echo(f"With its defaults written out, the command is:\n  {plan.recipe.command(output)}")
    typer.echo(f"TensorRT-LLM {PINNED_VERSION}'s builder would be given:")
    for name, value in plan.arguments().items():
        typer.echo(f"  {name} = {json.dumps(value)}")
    for note in plan.notes:
        typer.echo(f"Note: {note}")
    try:
        require_pinned_release()
        manifest = manifest_for(plan)
        built = is_built(manifest, output)
    except UserError as error:
        typer.echo(f"On this machine it would stop: {error}")
    else:
        typer.echo("It is built already." if built else f"It would be built for {manifest.gpu}.")
