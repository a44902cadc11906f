"""Every backend, and the engine builder, take a model's context length from one place."""

import json

import pytest

from tgi_trtllm._model.context import context_length
from tgi_trtllm._model.model import Model
from tgi_trtllm._trt_engines.checkpoint import readable_checkpoint
from tgi_trtllm._trt_engines.plan import make_plan
from tgi_trtllm._trt_engines.recipe import Recipe

QWEN = {"model_type": "qwen2", "max_position_embeddings": 32768}
ORIGINAL = {"original_max_position_embeddings": 32768}
YARN = {"rope_type": "yarn", "factor": 4.0}
LINEAR = {"type": "linear", "factor": 4.0}


@pytest.mark.parametrize(
    ("config", "length"),
    [
        (QWEN, 32768),
        (QWEN | {"max_position_embeddings": 32768.0}, 32768),
        (QWEN | {"rope_scaling": YARN | ORIGINAL}, 131072),
        (QWEN | {"rope_parameters": YARN}, 131072),
        (QWEN | {"rope_scaling": YARN | ORIGINAL, "max_position_embeddings": 131072}, 131072),
        (QWEN | {"rope_scaling": LINEAR}, 131072),
        (QWEN | {"rope_scaling": {"rope_type": "llama3", "factor": 8.0}}, 32768),
        ({"model_type": "gemma3", "text_config": QWEN | {"rope_scaling": LINEAR}}, 32768),
        ({"model_type": "gpt2", "n_positions": 1024}, 1024),
        ({"model_type": "llama"}, 2048),
        ({"model_type": "unheard_of"}, None),
    ],
)
def test_the_context_length(config, length):
    assert context_length(config) == length


def test_tensorrt_llm_gets_the_length_that_yarn_gives(tmp_path):
    config = QWEN | {"rope_scaling": YARN, "max_position_embeddings": 4096}
    (tmp_path / "config.json").write_text(json.dumps(config))
    model = Model("yarn", "checkpoint", tmp_path, config, tmp_path, {})
    assert make_plan(model, Recipe("yarn")).recipe.max_total_tokens == 4096
    assert make_plan(model, Recipe("yarn", max_total_tokens=16384)).recipe.max_total_tokens == 16384
    with readable_checkpoint(model) as folder:
        seen = json.loads((folder / "config.json").read_text())
    assert seen["max_position_embeddings"] == 16384
    assert seen["rope_scaling"] == YARN | {"original_max_position_embeddings": 4096}
