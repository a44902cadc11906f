"""`tgi-trtllm download`."""

from typing import Any

import click

from tgi_trtllm._cli.command import command, options
from tgi_trtllm._cli.model_flags import MODEL_FLAGS, name_model, runtime_options

_FLAGS = (
    "model_id",
    "revision",
    "tokenizer_name",
    "trust_remote_code",
    "random_weights",
    "huggingface_hub_cache",
    "draft_model_id",
)


@command()
@click.argument("model", required=False)
@options(MODEL_FLAGS[name] for name in _FLAGS)
def download(model: str | None, **values: Any) -> None:
    """Fetch the files that `serve` needs, and no others.

    MODEL is another way to give --model-id. It prints the model's folder. After it, `serve` with
    the same flags starts without a network.
    """
    from tgi_trtllm._model.resolve import resolve_draft_model
    from tgi_trtllm._runtime import find_model

    name_model(model, values)
    draft_id = values.pop("draft_model_id")
    asked = runtime_options(values)
    trust = asked.backend_options.trust_remote_code
    weights = not asked.backend_options.random_weights
    found = find_model(asked, weights=weights)
    if draft_id:
        resolve_draft_model(draft_id, weights=weights, trust_remote_code=trust)
    click.echo(found.folder)
