"""A config runs on the native layers only if they compute what transformers would."""

import json
import logging
import subprocess
import sys
from dataclasses import asdict

import pytest
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM

from tests.embedded.checkpoints import MIXED_WINDOWS, VARIANTS, edit_config, save_random
from tests.embedded.driving import answer_all, assert_greedy, load, random_prompt
from tests.embedded.vision import MODELS as VISION_MODELS
from tgi_trtllm._contract import Request
from tgi_trtllm._embedded.models.config_reader import ConfigReader, NotNative
from tgi_trtllm._embedded.models.decoder import Decoder
from tgi_trtllm._embedded.models.registry import FAMILIES, INERT_SETTINGS, native_spec
from tgi_trtllm._errors import UserError
from tgi_trtllm._model.config import read_config

REQUEST = Request(1, random_prompt(80), 12)


def assert_serves_as_transformers_loads(folder, **options):
    engine = load(folder, **options)
    reference = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=False)
    assert_greedy(reference, REQUEST, answer_all(engine, [REQUEST])[0])
    return engine


@pytest.mark.parametrize("family", [family for family in FAMILIES if family in CONFIG_MAPPING])
def test_a_builder_reads_every_setting_that_transformers_does(family):
    tested = {name for name, _ in VARIANTS.values()}
    tested |= {text["model_type"] for _, text, _ in VISION_MODELS.values()}
    assert family in tested, "add it to checkpoints.VARIANTS"
    config = read_config(AutoConfig.for_model(family).to_dict())
    FAMILIES[family](reader := ConfigReader(config))
    known = {"hidden_act", "rms_norm_eps", "rope_parameters.rope_theta"}
    if family in ("gemma3_text", "gemma4_text", "gpt_oss"):
        known = {"rms_norm_eps", "sliding_window", "rope_parameters.rope_type"}
    assert known <= set(config.used)
    # These two are refused whenever a checkpoint changes them.
    unread = set(config.used) - reader.read - INERT_SETTINGS - {"is_causal", "per_layer_config"}
    assert not unread, f"transformers' model reads {unread}, and the builder does not"


def test_a_first_start_leaves_the_import_of_transformers_to_another_process(tmp_path, monkeypatch):
    saved = {"model_type": "mistral", "num_hidden_layers": 3} | MIXED_WINDOWS
    monkeypatch.setenv("TGI_TRTLLM_CACHE", str(tmp_path / "here"))
    expected = asdict(read_config(saved))
    monkeypatch.setenv("TGI_TRTLLM_CACHE", str(tmp_path / "there"))
    program = f"""
import json, sys
from tgi_trtllm._model.config import prefetch_config, read_config
prefetch_config({saved})
print(json.dumps([vars(read_config({saved})), "transformers" in sys.modules]))
"""
    printed = subprocess.run([sys.executable, "-c", program], capture_output=True, check=True)
    assert json.loads(printed.stdout) == [expected, False]


def test_mistral_with_layer_types_slides_only_where_they_say(tmp_path):
    save_random(tmp_path, "mistral")
    edit_config(tmp_path, **MIXED_WINDOWS)
    engine = assert_serves_as_transformers_loads(tmp_path)
    assert [layer.window for layer in engine.worker.model.attention] == [20, None, 20]


@pytest.mark.parametrize(
    ("variant", "absent"),
    [("mistral", "sliding_window"), ("qwen2", "layer_types"), ("llama", "rms_norm_eps")],
)
def test_an_absent_setting_has_transformers_default(tmp_path, variant, absent):
    save_random(tmp_path, variant)
    edit_config(tmp_path, [absent])
    assert isinstance(assert_serves_as_transformers_loads(tmp_path).worker.model, Decoder)


@pytest.mark.parametrize(
    ("variant", "changes"),
    [
        ("llama", dict.fromkeys(["use_cache", "tie_word_embeddings", "mlp_bias", "rope_theta"])),
        ("llama", {"initializer_range": 1, "pretraining_tp": 1.0, "bos_token_id": [1, 2]}),
        ("llama", {"torch_dtype": "auto", "dtype": "auto", "rope_scaling": {}}),
        ("llama", {"max_position_embeddings": 1024.0, "attention_dropout": 0, "use_cache": 1}),
        ("qwen3", {"use_sliding_window": None, "max_window_layers": None, "sliding_window": 64.0}),
        ("qwen3", {"layer_types": ["full_attention"] * 28}),
    ],
)
def test_configs_that_transformers_4_took_stay_native(tmp_path, variant, changes):
    reference = save_random(tmp_path, variant)
    edit_config(tmp_path, **changes)
    engine = load(tmp_path)
    assert isinstance(engine.worker.model, Decoder)
    assert_greedy(reference, REQUEST, answer_all(engine, [REQUEST])[0])


def test_a_llama_whose_heads_do_not_divide_its_hidden_size(tmp_path):
    """Without a window, Mistral is the same model, and its config has no such rule."""
    shape = {"num_attention_heads": 10, "sliding_window": None}
    reference = save_random(tmp_path, "mistral", **shape)
    edit_config(tmp_path, model_type="llama")
    assert_greedy(reference, REQUEST, answer_all(load(tmp_path), [REQUEST])[0])


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"hidden_act": "gelu"}, "hidden_act is 'gelu'"),
        ({"is_causal": False}, "sets is_causal"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"model_type": "gemma2"}, "no native definition"),
        (
            {"model_type": "smollm3", "num_hidden_layers": 3} | MIXED_WINDOWS,
            "use_sliding_window is False",
        ),
    ],
)
def test_a_setting_that_the_layers_lack_is_named(changes, reason):
    with pytest.raises(NotNative, match=reason):
        native_spec({"model_type": "llama"} | changes)


def test_a_setting_that_a_builder_forgets_sends_the_model_to_transformers(
    tmp_path, monkeypatch, caplog
):
    """Mistral's builder knows nothing of biases."""
    monkeypatch.setitem(FAMILIES, "llama", FAMILIES["mistral"])
    save_random(tmp_path, "llama-tied-biased")
    with caplog.at_level(logging.INFO, "tgi_trtllm"):
        engine = assert_serves_as_transformers_loads(tmp_path)
    assert not isinstance(engine.worker.model, Decoder)
    assert "config.json sets attention_bias, mlp_bias" in caplog.text


def test_code_that_is_not_trusted_leaves_a_model_native(tmp_path):
    save_random(tmp_path, "llama")
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    edit_config(tmp_path, auto_map=classes)
    assert isinstance(assert_serves_as_transformers_loads(tmp_path).worker.model, Decoder)
    assert load(tmp_path, quantize="fp8").worker.model.unrounded_tokens
    with pytest.raises(
        UserError, match=r"transformers failed on it.* leave out --trust-remote-code"
    ):
        load(tmp_path, trust_remote_code=True)


@pytest.mark.parametrize(("kind", "length"), [("linear", 128), ("yarn", 128), ("dynamic", 32)])
def test_scaled_rope_is_served_as_far_as_it_is_exact(tmp_path, kind, length):
    rope = {"rope_type": kind, "factor": 4.0}
    reference = save_random(tmp_path, "llama", max_position_embeddings=32, rope_scaling=rope)
    engine = load(tmp_path)
    assert engine.limits.max_total_tokens == length
    request = Request(1, random_prompt(length - 8), 8)
    assert_greedy(reference, request, answer_all(engine, [request])[0])
