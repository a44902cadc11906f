import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.embedded.checkpoints import edit_config
from tests.embedded.driving import (
    LIKE_A_GPU,
    answer,
    answer_all,
    assert_greedy,
    crowd,
    load,
    random_prompt,
)
from tests.embedded.other_checkpoints import OTHERS, save_other, small_config
from tests.support.models import model_folder
from tgi_trtllm._contract import Request
from tgi_trtllm._embedded.models.registry import FAMILIES
from tgi_trtllm._errors import UserError

CRAMPED = {"max_batch_total_tokens": 256, "max_batch_prefill_tokens": 40}


def assert_crowd_agrees(engine, reference, requests, tolerance=2e-4):
    answers = answer_all(engine, requests)
    assert engine.stats.preemptions > 0
    assert any(answered.prefill.cached_tokens for answered in answers)
    for request, answered in zip(requests, answers, strict=True):
        assert_greedy(reference, request, answered, tolerance)


def growing(count, tokens):
    """They outgrow the cache together, which nothing at their admission foretells."""
    shared = random_prompt(17)
    return [Request(100 + id, shared + random_prompt(3, id), tokens) for id in range(count)]


@pytest.mark.parametrize("family", [one for one in OTHERS if one not in FAMILIES])
def test_a_crowd_agrees_with_transformers(tmp_path, family):
    reference = save_other(tmp_path, family)
    engine = load(tmp_path, LIKE_A_GPU, **CRAMPED)
    assert_crowd_agrees(engine, reference, [*growing(6, 50), *crowd(4)])


@pytest.mark.parametrize("family", [one for one in OTHERS if one in FAMILIES])
def test_native_families_can_run_through_transformers_too(tmp_path, monkeypatch, family):
    monkeypatch.delitem(FAMILIES, family)
    reference = save_other(tmp_path, family)
    engine = load(tmp_path, LIKE_A_GPU, **CRAMPED)
    assert engine.worker.capacity.model_implementation == "transformers"
    assert_crowd_agrees(engine, reference, [*growing(6, 50), *crowd(4)])


def test_gpt2_agrees_with_transformers():
    from transformers import AutoModelForCausalLM

    folder = model_folder("gpt2")
    engine = load(folder, max_batch_total_tokens=96, max_batch_prefill_tokens=16)
    assert engine.limits.vocab_size == 50257
    reference = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    assert_crowd_agrees(engine, reference, growing(4, 16), tolerance=1e-3)


def test_speculation_and_prompt_scores(tmp_path):
    reference = save_other(tmp_path, "gemma2")
    request = Request(1, random_prompt(8) * 5, 20, prompt_logprobs=True)
    (answered,) = answer_all(load(tmp_path, speculate=3, **CRAMPED), [request])
    assert answered.drafted
    assert_greedy(reference, request, answered)
    prompt = torch.tensor(request.prompt)
    expected = reference(prompt[None]).logits[0, :-1].log_softmax(-1).gather(1, prompt[1:, None])
    scores = [token.logprob for token in answered.prefill.logprobs[-len(expected) :]]
    assert scores == pytest.approx(expected.flatten().tolist(), abs=2e-4)


def test_auxiliary_states_are_the_residual_stream(tmp_path):
    reference = save_other(tmp_path, "gemma2")
    engine = load(tmp_path, {"aux_layers": (0, 2, 3, 4)}, **CRAMPED)
    prompt, chunks = random_prompt(60), []
    engine.add(Request(1, prompt, 1), capture=chunks.append)
    while engine.busy:
        engine.step()
    first, third, last, normed = torch.cat(chunks).unbind(dim=1)
    expected = reference(torch.tensor([prompt]), output_hidden_states=True).hidden_states
    pairs = (first, 0), (third, 2), (reference.model.norm(last), 3), (normed, 3)
    for states, layer in pairs:
        torch.testing.assert_close(states, expected[layer][0], atol=2e-4, rtol=1e-4)


def test_long_rope_is_served_as_far_as_it_ignores_length(tmp_path):
    rope = {"type": "longrope", "short_factor": [1.5] * 8, "long_factor": [9.0] * 8}
    reference = save_other(tmp_path, "phi3", rope_scaling=rope, original_max_position_embeddings=64)
    engine = load(tmp_path)
    assert engine.limits.max_total_tokens == 64
    request = Request(1, random_prompt(54), 10)
    assert_greedy(reference, request, answer_all(engine, [request])[0])


def test_a_config_of_transformers_5_is_read_by_any_release(tmp_path):
    reference = save_other(tmp_path, "mixtral", rope_theta=50.0)
    config = json.loads((tmp_path / "config.json").read_text())
    config.pop("rope_theta", None)
    config["rope_parameters"] = {"rope_type": "default", "rope_theta": 50.0}
    (tmp_path / "config.json").write_text(json.dumps(config), encoding="utf-8")
    request = Request(1, random_prompt(20), 3)
    assert_greedy(reference, request, answer_all(load(tmp_path), [request])[0])


@pytest.mark.parametrize("options", [{}, {"dtype": "bfloat16", "kv_cache_dtype": "fp8"}])
def test_random_weights_are_the_same_each_time(tmp_path, options):
    small_config("mixtral").save_pretrained(tmp_path)
    engines = [load(tmp_path, random_weights=True, **options) for _ in range(2)]
    first, second = (answer(engine, [5, 6, 7], 4).tokens for engine in engines)
    assert len(first) == 4
    assert first == second


OWN_CODE = """
from transformers import PhiConfig, PhiForCausalLM

class OwnConfig(PhiConfig):
    model_type = "own"

class OwnModel(PhiForCausalLM):
    config_class = OwnConfig

    def __init__(self, config):
        super().__init__(config)
        layer = self.model.layers[1]
        {change}
"""
HOOK = "layer.mlp.register_forward_hook(lambda module, inputs, output: {})"


def save_with_own_code(folder, change):
    reference = save_other(folder, "phi")
    (folder / "own.py").write_text(OWN_CODE.format(change=change))
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    edit_config(folder, model_type="own", auto_map=classes)
    return reference


@pytest.fixture
def scratch_modules(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "code")
    )
    monkeypatch.syspath_prepend(tmp_path / "code")


def test_own_code_runs_when_trusted_and_must_pass_the_self_check(tmp_path, scratch_modules):
    reference = save_with_own_code(folder := tmp_path / "doubling", HOOK.format("2 * output"))
    with pytest.raises(UserError, match="--trust-remote-code"):
        load(folder)
    reference.model.layers[1].mlp.register_forward_hook(lambda _, __, output: 2 * output)
    request = Request(1, random_prompt(20), 3)
    assert_greedy(
        reference, request, answer_all(load(folder, trust_remote_code=True), [request])[0]
    )

    save_with_own_code(folder := tmp_path / "mixing", HOOK.format("output.cumsum(dim=1)"))
    with pytest.raises(UserError, match="in the self-check its logits were"):
        load(folder, trust_remote_code=True)

    own_attention = "layer.self_attn.config = PhiConfig(attn_implementation='eager')"
    save_with_own_code(folder := tmp_path / "bypassing", own_attention)
    with pytest.raises(UserError, match="bypass transformers' attention interface"):
        load(folder, trust_remote_code=True)


def test_a_leak_that_bfloat16_would_hide_is_refused(tmp_path, scratch_modules):
    save_with_own_code(tmp_path / "own", HOOK.format("output + 0.1 * output.roll(1, dims=1)"))
    with pytest.raises(UserError, match="moved the other's logits"):
        load(tmp_path / "own", trust_remote_code=True, dtype="bfloat16")


@pytest.mark.parametrize(
    ("family", "settings", "reason"),
    [
        ("bloom", {}, "ALiBi"),
        ("falcon", {"alibi": True}, "ALiBi"),
        ("gpt_oss", {"num_local_experts": 4, "swiglu_limit": 5.0}, "attention sinks"),
        ("mamba", {}, "recurrent"),
        ("qwen3_next", {}, "linear_attention"),
        ("llama4_text", {}, "chunked attention"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "bidirectional"),
        ("t5", {}, "not a causal"),
        ("bert", {"architectures": ["BertForMaskedLM"]}, "not a causal"),
        ("bert", {"architectures": ["BertModel"]}, "an embedding model"),
        ("xlm-roberta", {"architectures": ["XLMRobertaModel"]}, "an embedding model"),
        ("phi", {"quantization_config": {"quant_method": "awq"}}, "unquantized"),
    ],
)
def test_refusals_name_the_cause(tmp_path, family, settings, reason):
    small_config(family, **settings).save_pretrained(tmp_path)
    with pytest.raises(UserError, match=f"this {family} model: .*{reason}"):
        load(tmp_path, random_weights=True)


def test_mistakes_are_refused(tmp_path):
    save_other(tmp_path, "phi")
    with pytest.raises(UserError, match="Leave out --quantize"):
        load(tmp_path, quantize="fp8")
    tensors = {name: t.clone() for name, t in load_file(tmp_path / "model.safetensors").items()}
    del tensors["model.layers.1.mlp.fc1.weight"]
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(UserError, match=r"no tensor model\.layers\.1\.mlp\.fc1\.weight"):
        load(tmp_path)
    edit_config(tmp_path, hidden_size=48)
    with pytest.raises(UserError, match=r"config\.json belongs to the weights"):
        load(tmp_path)
    edit_config(tmp_path, model_type="unheard_of")
    with pytest.raises(UserError, match="upgrade transformers"):
        load(tmp_path)
