"""`tgi-trtllm self-check`."""

import shlex

import click
from click.exceptions import Exit

from tgi_trtllm import __version__
from tgi_trtllm._cli.command import command, option
from tgi_trtllm._errors import UserError
from tgi_trtllm._options import ModelOptions


@command(context_settings={"ignore_unknown_options": True})
@option(
    "--model-id",
    metavar="MODEL",
    default="HuggingFaceTB/SmolLM2-135M-Instruct",
    help="A checkpoint that is small enough to run on the CPU too.",
)
@click.argument("flags", nargs=-1, type=click.UNPROCESSED)
def self_check(model_id: str, flags: tuple[str, ...]) -> None:
    """Check a backend on this machine against transformers.

    FLAGS go to `serve`, as in --backend llmapi. The exit status is 1 if a line says WRONG.
    """
    from tgi_trtllm._gpus import visible_gpus
    from tgi_trtllm._model.resolve import resolve_checkpoint
    from tgi_trtllm._self_check.report import check
    from tgi_trtllm._trt_engines.locate import holds_engine
    from tgi_trtllm._trt_engines.release import installed_version

    if holds_engine(model_id, None):
        raise UserError(f"{model_id} is an engine. Give its checkpoint, with --backend executor.")
    model = resolve_checkpoint(ModelOptions(model_id), weights=True, trust_remote_code=False)
    click.echo(
        f"tgi-trtllm {__version__} self-check {shlex.join(['--model-id', model_id, *flags])}"
    )
    libraries = ("tensorrt_llm", "tensorrt", "torch", "transformers")
    click.echo(", ".join(f"{name} {installed_version(name) or 'absent'}" for name in libraries))
    click.echo(", ".join(map(str, visible_gpus())) or "No GPU")
    wrong = 0
    for verdict, name, detail in check(model, flags):
        click.echo(f"{verdict:8}{name}: {detail}")
        wrong += verdict == "WRONG"
    raise Exit(int(wrong > 0))
