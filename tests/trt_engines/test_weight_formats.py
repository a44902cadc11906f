"""Quantized checkpoints that the builder would spoil or fail on are refused before it starts."""

import json

import pytest

from tests.llmapi.environment import calls
from tgi_trtllm._errors import UserError

pytestmark = pytest.mark.usefixtures("library")


def compressed(kind, bits, strategy, inputs):
    group = {
        "weights": {"type": kind, "num_bits": bits, "strategy": strategy},
        "input_activations": inputs and {"strategy": inputs, "group_size": 128},
    }
    saved = {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}}
    return {"quantization_config": saved}


BLOCK_FP8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
CHANNEL_FP8 = compressed("float", 8, "channel", "token")


@pytest.fixture
def quantized(write_checkpoint):
    """Takes changes to config.json, or Model Optimizer's name for an algorithm."""

    def write(format):
        if isinstance(format, dict):
            return write_checkpoint(**format)
        folder = write_checkpoint()
        saved = {"quantization": {"quant_algo": format}}
        (folder / "hf_quant_config.json").write_text(json.dumps(saved))
        return folder

    return write


@pytest.mark.parametrize("flags", [[], ["--dry-run"]])
@pytest.mark.parametrize(
    ("format", "words"),
    [
        (BLOCK_FP8, "block FP8.*--backend llmapi"),
        ("fp8_pb_wo", "block FP8.*--backend llmapi"),
        (compressed("float", 8, "block", "group"), "block FP8 compressed.*--backend llmapi"),
        (CHANNEL_FP8 | {"model_type": "qwen2"}, "FP8 compressed.*--backend llmapi"),
        ({"quantization_config": {"quant_method": "mxfp4"}}, "MXFP4.*--backend llmapi"),
        ("MIXED_PRECISION", "MIXED_PRECISION.*--backend llmapi"),
        ({"quantization_config": {"quant_method": "fp8"}}, "per-tensor FP8.*--backend embedded"),
        (compressed("float", 8, "tensor", "tensor"), "FP8 compressed.*--backend embedded"),
        (compressed("int", 8, "channel", "token"), "INT8 compressed.*--backend embedded"),
        (compressed("int", 4, "group", None), "INT4 compressed.*--backend embedded"),
        ({"quantization_config": {"quant_method": "modelopt"}}, "modelopt.*--backend embedded"),
        ({"quantization_config": ["fp8"]}, "malformed"),
    ],
)
def test_a_refusal_names_the_backend(command, quantized, library, tmp_path, format, words, flags):
    with pytest.raises(UserError, match=words):
        command("build-engine", "--model-id", quantized(format), "-o", tmp_path / "m", *flags)
    assert not calls(library, "import")


@pytest.mark.parametrize("format", ["FP8", CHANNEL_FP8, CHANNEL_FP8 | {"model_type": "qwen3"}])
def test_what_it_reads_needs_only_the_gpu(command, quantized, use_gpus, tmp_path, format):
    plan = ("build-engine", "--model-id", quantized(format), "-o", tmp_path / "m", "--dry-run")
    assert "It would be built" in command(*plan)[1]
    use_gpus("8.0")
    assert "needs compute capability 8.9" in command(*plan)[1]
