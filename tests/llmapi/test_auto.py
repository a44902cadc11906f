"""`--backend auto` leaves to the embedded engine what the installed library cannot serve."""

import json

import pytest

from tests.llmapi.environment import STAND_IN, calls, stand_in_environment
from tests.trt_engines.machine import enter_machine
from tests.trt_engines.test_weight_formats import BLOCK_FP8, compressed
from tgi_trtllm._backends.select import choose_backend, possible_backends
from tgi_trtllm._model.model import Model
from tgi_trtllm._options import BackendOptions, ModelOptions, RuntimeOptions

LLAMA = {"architectures": ["LlamaForCausalLM"], "max_position_embeddings": 8192}
MISTRAL = {"architectures": ["MistralForCausalLM"], "model_type": "mistral", "sliding_window": 4096}
HOST_TIER = {"host_cache_gib": 1.0}


def seeing(name, kind):
    parts = {"vision_config": {}, "text_config": LLAMA}
    return {"architectures": [f"{name}ForConditionalGeneration"], "model_type": kind, **parts}


@pytest.mark.parametrize(
    ("config", "gpu", "options", "reason"),
    [
        ({}, "8.0", {}, None),
        (BLOCK_FP8, "9.0", {}, None),
        (MISTRAL, "9.0", {"max_total_tokens": 4096}, None),
        (MISTRAL, "9.0", {}, "ignores the model's sliding window of 4096"),
        ({"architectures": ["Gemma2ForCausalLM"]}, "9.0", {}, "has no Gemma2ForCausalLM"),
        (compressed("int", 4, "group", None), "9.0", {}, "INT4 compressed-tensors"),
        (compressed("int", 8, "channel", "token"), "9.0", {}, "INT8 compressed-tensors"),
        (BLOCK_FP8, "8.0", {}, "needs compute capability 8.9 for block FP8"),
        ({}, "9.0", {"enable_lora": True}, None),
        (MISTRAL, "9.0", {"enable_lora": True}, "apply whole adapters only to"),
        (seeing("Qwen3VL", "qwen3_vl"), "9.0", {}, None),
        (seeing("Gemma3", "gemma3"), "9.0", {}, "does not serve this model's images"),
        (seeing("Gemma3", "gemma3"), "9.0", {"language_model_only": True}, None),
        ({}, "9.0", HOST_TIER, None),
        ({"linear_num_key_heads": 16}, "9.0", HOST_TIER, "no prefix cache"),
        ({}, "9.0", {**HOST_TIER, "release": "1.3.0rc3"}, "no prefix cache"),
        ({}, "9.0", {"release": "1.1.0"}, "1.1.0 is too old"),
        ({}, "9.0", {"speculate": 2, "draft": {"draft_vocab_size": 9}}, None),
        ({}, "9.0", {"speculate": 2, "draft": {"speculators_model_type": "eagle3"}}, "speculators"),
        ({}, "7.5", {}, "no kernels for"),
        ({}, "9.0", {"quantize": "fp8"}, "does not take --quantize"),
        ({}, "9.0", {"dtype": "float32"}, "--dtype float32"),
    ],
)
def test_what_auto_picks(tmp_path, monkeypatch, config, gpu, options, reason):
    options, source = dict(options), ModelOptions("m")
    if draft := options.pop("draft", None):
        (tmp_path / "config.json").write_text(json.dumps(draft))
        source = ModelOptions("m", draft_model_id=str(tmp_path))
    library = stand_in_environment(tmp_path, options.pop("release", "1.2.1"), [gpu])
    enter_machine(monkeypatch, library)
    for path in (STAND_IN, library["STAND_IN_FOLDER"]):
        monkeypatch.syspath_prepend(path)
    model = Model("m", "checkpoint", tmp_path, LLAMA | config, tmp_path, {})
    asked = RuntimeOptions(source, "auto", BackendOptions(**options))
    choice = choose_backend(asked, is_engine=False, read_model=lambda: model)
    assert choice.backend.name == ("embedded" if reason else "llmapi")
    assert (reason or "a GPU are present") in choice.reason
    assert choice.backend in possible_backends("auto", is_engine=False)
    assert not calls(library, "import")
    assert choose_backend(asked, is_engine=True, read_model=None).backend.name == "executor"
