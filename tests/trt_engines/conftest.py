import json

import pytest

from tests.llmapi.environment import stand_in_environment
from tests.trt_engines.machine import enter_machine, gpu_environment

CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "torch_dtype": "bfloat16",
    "vocab_size": 104,
    "max_position_embeddings": 4096,
    "num_attention_heads": 8,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_key_value_heads": 2,
    "num_hidden_layers": 4,
    "eos_token_id": [100, 7],
}


def write_tokenizer(folder, words=100, prefix="w", added=("<end>",)):
    """`words` ordinary tokens, then the added ones. The first of those is EOS."""
    from tokenizers import Tokenizer, models

    vocabulary = {f"{prefix}{id}": id for id in range(words)}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token=f"{prefix}0"))
    tokenizer.add_special_tokens(list(added))
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": added[0]}))
    return folder


@pytest.fixture(name="write_tokenizer")
def _write_tokenizer():
    return write_tokenizer


@pytest.fixture
def write_checkpoint(tmp_path):
    """Checkpoints that can be built and checked, though not run."""

    def write(name="checkpoint", **changes):
        folder = write_tokenizer(tmp_path / name)
        (folder / "config.json").write_text(json.dumps(CONFIG | changes))
        (folder / "model.safetensors").write_text("weights")
        return folder

    return write


@pytest.fixture
def checkpoint(write_checkpoint):
    return write_checkpoint()


@pytest.fixture
def use_gpus(monkeypatch):
    def use(*architectures):
        enter_machine(monkeypatch, gpu_environment(architectures))

    use("9.0")
    return use


@pytest.fixture
def library(tmp_path, monkeypatch, use_gpus):
    """The pinned release and one H100, for this process and its children."""
    environment = stand_in_environment(tmp_path / "machine")
    enter_machine(monkeypatch, environment)
    monkeypatch.syspath_prepend(environment["STAND_IN_FOLDER"])
    # Enough for `inspect`, which looks for the adapter and does not load it.
    (tmp_path / "adapter.so").touch()
    monkeypatch.setenv("TGI_TRTLLM_ADAPTER", str(tmp_path / "adapter.so"))
    return environment


@pytest.fixture
def command(capsys):
    """Runs `tgi-trtllm` in this process. Returns its output, or raises its `UserError`."""
    from tgi_trtllm._cli.app import app

    def run(*arguments):
        capsys.readouterr()
        status = app([str(argument) for argument in arguments], standalone_mode=False)
        return status or 0, capsys.readouterr().out

    return run


@pytest.fixture
def built(library, command, checkpoint, tmp_path):
    output = tmp_path / "engines" / "m"
    command("build-engine", "--model-id", checkpoint, "--output", output)
    return output
