"""From what the user named to files on this machine."""

from pathlib import Path

from tgi_trtllm._errors import UserError
from tgi_trtllm._model.files import read_json, read_json_if_present
from tgi_trtllm._model.hub import or_last_whole_copy
from tgi_trtllm._model.model import Model
from tgi_trtllm._model.repository import GGUF_HINT, Repository
from tgi_trtllm._model.tokenizer import fetch_tokenizer
from tgi_trtllm._model.weights import fetch_weights
from tgi_trtllm._options import ModelOptions

_CONFIG_FILES = (
    "config.json",
    "generation_config.json",
    "hf_quant_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "quant_config.json",
    "quantize_config.json",
    "video_preprocessor_config.json",
)


@or_last_whole_copy
def resolve_checkpoint(options: ModelOptions, *, weights: bool, trust_remote_code: bool) -> Model:
    """Downloads what is missing. The weights come last, so that any mistake shows before them."""
    repository = Repository.find(options.model_id, options.revision)
    folder = _fetch_configs(repository, trust_remote_code)
    model = Model(
        id=options.model_id,
        kind="checkpoint",
        folder=folder,
        config=read_json(folder / "config.json"),
        tokenizer_folder=named_tokenizer(options, trust_remote_code)
        or fetch_tokenizer(options.model_id, options.revision, code=trust_remote_code),
        generation_config=read_json_if_present(folder / "generation_config.json"),
        revision=None if repository.folder else folder.name,
    )
    if weights:
        fetch_weights(repository, allow_pickles=trust_remote_code)
    return model


@or_last_whole_copy
def resolve_draft_model(name: str, *, weights: bool, trust_remote_code: bool) -> Path:
    repository = Repository.find(name, None)
    folder = _fetch_configs(repository, trust_remote_code)
    if weights:
        fetch_weights(repository, allow_pickles=trust_remote_code)
    return folder


def named_tokenizer(options: ModelOptions, trust_remote_code: bool) -> Path | None:
    name = options.tokenizer_name
    if name is None:
        return None
    # A folder has no revisions, so beside one --revision means the tokenizer's, as in TGI.
    is_folder = "://" in options.model_id or Path(options.model_id).expanduser().is_dir()
    revision = options.revision if is_folder or name == options.model_id else None
    folder = fetch_tokenizer(name, revision, code=trust_remote_code)
    if name != options.model_id:
        Repository.find(name, revision).keep()
    return folder


def _fetch_configs(repository: Repository, code: bool) -> Path:
    if repository.files(["config.json"]):
        return repository.fetch([*_CONFIG_FILES, "*.py"] if code else _CONFIG_FILES)
    if repository.files(["adapter_config.json"]):
        hint = "It is a LoRA adapter: give it to --lora-adapters, and its base model to --model-id."
    elif repository.files(["*.gguf"]):
        hint = f"It holds GGUF files. {GGUF_HINT}"
    elif inner := repository.files(["*/config.json"]):
        hint = f"Its subfolder {Path(inner[0]).parent} has one: give that folder."
    else:
        hint = "Give a checkpoint as transformers saves it, or a TensorRT-LLM engine folder."
    raise UserError(f"{repository.name} has no config.json. {hint}")
