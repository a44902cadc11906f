"""`tgi-trtllm build-engine`."""

import json
import logging
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from tgi_trtllm._cli.command import PATH, command, option, options
from tgi_trtllm._cli.model_flags import MODEL_FLAGS, runtime_options
from tgi_trtllm._errors import UserError
from tgi_trtllm._options import checked, flags_of
from tgi_trtllm._trt_engines.recipe import Recipe

if TYPE_CHECKING:
    from tgi_trtllm._trt_engines.plan import BuildPlan

logger = logging.getLogger(__name__)

_RECIPE_FLAGS = flags_of(Recipe)


@command()
@option("--output", "-o", type=PATH, required=True, metavar="FOLDER", help="A new or empty folder.")
@option(
    "--dry-run",
    is_flag=True,
    help="Print the plan. It needs no GPU, no TensorRT-LLM and no weights.",
)
@options([*_RECIPE_FLAGS.values(), MODEL_FLAGS["huggingface_hub_cache"]])
def build_engine(output: Path, dry_run: bool, **values: Any) -> None:
    """Build a TensorRT-LLM engine for this machine's GPUs."""
    source = runtime_options(values).model
    recipe = Recipe(**checked(_RECIPE_FLAGS, values))

    from tgi_trtllm._model.repository import Repository
    from tgi_trtllm._model.resolve import resolve_checkpoint
    from tgi_trtllm._model.weights import fetch_weights
    from tgi_trtllm._trt_engines.build import build, is_built, manifest_for, record_windows
    from tgi_trtllm._trt_engines.locate import holds_engine
    from tgi_trtllm._trt_engines.plan import make_plan
    from tgi_trtllm._trt_engines.release import require_pinned_release

    if not dry_run:
        require_pinned_release()
    if holds_engine(source.model_id, source.revision):
        raise UserError(f"{source.model_id} is no checkpoint. Give the Hub id or folder of one.")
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
        record_windows(manifest, output)
        click.echo(f"{output} holds this engine already.")
    else:
        fetch_weights(Repository.find(source.model_id, source.revision), allow_pickles=trust)
        build(plan, manifest, output)
        click.echo(f"Built {output}.")
    click.echo(f"Serve it with: tgi-trtllm --model-id {output}")


def _print_plan(plan: "BuildPlan", output: Path) -> None:
    from tgi_trtllm._trt_engines.build import is_built, manifest_for
    from tgi_trtllm._trt_engines.release import PINNED_VERSION, require_pinned_release

    click.echo(f"With its defaults written out, the command is:\n  {plan.recipe.command(output)}")
    click.echo(f"TensorRT-LLM {PINNED_VERSION}'s builder would be given:")
    for name, value in plan.arguments().items():
        click.echo(f"  {name} = {json.dumps(value)}")
    for note in plan.notes:
        click.echo(f"Note: {note}")
    try:
        require_pinned_release()
        manifest = manifest_for(plan)
        built = is_built(manifest, output)
    except UserError as error:
        click.echo(f"On this machine it would stop: {error}")
    else:
        click.echo("It is built already." if built else f"It would be built for {manifest.gpu}.")
