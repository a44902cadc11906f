"""Every family has all that Llama has, and loads as it is published."""

from string import ascii_lowercase
from unittest.mock import Mock

import pytest
import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer
from tokenizers.decoders import ByteLevel
from tokenizers.models import BPE
from transformers import AutoConfig, AutoModelForImageTextToText

from tests.embedded.checkpoints import BEYOND_LLAMA, random_model, save_random
from tests.embedded.driving import (
    LIKE_A_GPU,
    answer,
    answer_all,
    assert_greedy,
    assert_same,
    greedy_errors,
    load,
    random_prompt,
    reference_logits,
)
from tgi_trtllm._contract import Grammar, Request, Sampling
from tgi_trtllm._embedded.layers.delta_net import DeltaNet
from tgi_trtllm._embedded.models.decoder import Decoder

CRAMPED = {"max_batch_total_tokens": 208, "max_batch_prefill_tokens": 24, "max_batch_size": 6}
TOLERANCE = 1e-3
SHARED_EXPERTS = [
    ("deepseek-v3", {"n_shared_experts": 1}, True),
    ("qwen3.5-moe", {}, True),
    ("qwen3.5-moe", {"shared_expert_intermediate_size": 48}, False),
]


@pytest.fixture(scope="module", params=BEYOND_LLAMA)
def family(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("family")
    return folder, save_random(folder, request.param)


def test_a_crowd_with_chunks_preemption_reuse_and_drafts(family, monkeypatch):
    # Admission then expects no growth, so the cache runs out.
    monkeypatch.setattr("tgi_trtllm._embedded.scheduling.scheduler._MAX_HORIZON", 1)
    (folder, reference), shared = family, random_prompt(8) * 5
    engine = load(folder, LIKE_A_GPU | {"draft_schedule": (True, False)}, speculate=2, **CRAMPED)
    requests = [Request(id, shared + random_prompt(1 + id, id), 26) for id in range(6)]
    answers = answer_all(engine, requests, arrivals_per_step=1)
    assert engine.stats.preemptions > 0
    assert any(answered.prefill.cached_tokens for answered in answers)
    assert any(answered.drafted for answered in answers)
    for request, answered in zip(requests, answers, strict=True):
        assert_greedy(reference, request, answered, TOLERANCE)


def test_a_grammar_and_seeds_beside_drafts(family):
    (folder, reference), prompt = family, random_prompt(6) * 4
    letters = Tokenizer(BPE({letter: id for id, letter in enumerate(ascii_lowercase)}, []))
    letters.decoder = ByteLevel()
    letters.add_special_tokens(["</s>"])
    engine = load(folder, LIKE_A_GPU, letters.to_str(), [26], speculate=2, **CRAMPED)
    seeded = [Request(id, prompt, 6, sampling=Sampling(temperature=3.0, seed=id)) for id in (1, 2)]
    masked = Request(3, prompt, 6, grammar=Grammar("regex", "[a-f]{9}"))
    *sampled, constrained = answer_all(engine, [*seeded, masked])

    rows = reference_logits(reference, prompt + constrained.ids)[len(prompt) - 1 : -1]
    assert constrained.ids == rows[:, :6].argmax(-1).tolist() and len(rows) == 6
    assert sampled[0].ids != sampled[1].ids
    assert_same(sampled[1], answer_all(load(folder, **CRAMPED), seeded[1:])[0])


@pytest.mark.parametrize(
    "variant", [one for one in BEYOND_LLAMA if one.startswith(("gpt", "gemma"))]
)
def test_windows_free_their_pages_so_a_sequence_outgrows_the_cache(tmp_path, variant):
    reference, request = save_random(tmp_path, variant), Request(1, random_prompt(150), 10)
    engine = load(tmp_path, max_batch_total_tokens=128, max_batch_prefill_tokens=32)
    assert engine.limits.max_total_tokens >= 160
    assert_greedy(reference, request, answer_all(engine, [request])[0], TOLERANCE)


@pytest.mark.parametrize("variant", BEYOND_LLAMA)
def test_the_last_block_computes_only_what_a_long_prompt_samples(tmp_path, variant):
    """Two full steps that take a graph, and one without, beside a stream. One hybrid ends in
    attention, as the published ones do, and the other in a recurrent layer, which takes all."""
    layer_types = ["linear_attention", "linear_attention", "full_attention"]
    overrides = {"layer_types": layer_types} if variant == "qwen3.5" else {}
    reference = save_random(tmp_path, variant, **overrides)
    settings = LIKE_A_GPU | {"graph_sizes": (1, 2, 80)}
    engine = load(tmp_path, settings, max_batch_prefill_tokens=160, prefix_caching=False)
    last = (blocks := engine.worker.model.blocks)[-1]
    blocks[-1] = Mock(wraps=last, mixer=last.mixer, mixer_norm=last.mixer_norm)
    requests = [Request(1, random_prompt(2), 8), Request(2, random_prompt(420), 3)]
    for request, answered in zip(requests, answer_all(engine, requests, 1), strict=True):
        assert_greedy(reference, request, answered, TOLERANCE)
    most = max(len(call.args[0].value) for call in blocks[-1].call_args_list)
    assert most == (160 if isinstance(last.mixer, DeltaNet) else 2)


def test_prompt_scores_and_captured_states(family):
    (folder, reference), prompt, states = family, random_prompt(70), []
    depth = reference.config.num_hidden_layers
    engine = load(folder, {"aux_layers": (0, 2, depth + 1)}, **CRAMPED)
    scored = answer(engine, prompt, 1, prompt_logprobs=True).prefill.logprobs
    rows = reference_logits(reference, prompt).log_softmax(-1)
    expected = [row[token].item() for row, token in zip(rows, prompt[1:], strict=False)]
    assert [token.logprob for token in scored] == pytest.approx(expected, abs=TOLERANCE)

    engine.add(Request(2, prompt, 1), capture=states.append)
    while engine.busy:
        engine.step()
    hidden = reference(torch.tensor([prompt]), output_hidden_states=True).hidden_states
    expected = torch.stack([hidden[layer][0] for layer in (0, 2, depth)], dim=1)
    torch.testing.assert_close(torch.cat(states), expected, atol=5e-3, rtol=1e-3)


@pytest.mark.parametrize("variant", BEYOND_LLAMA)
def test_the_fp8_cache_stays_close_and_reuse_changes_nothing(tmp_path, variant):
    """With small weights, since large ones magnify any rounding."""
    reference, prompt = save_random(tmp_path, variant, initializer_range=0.05), random_prompt(45)
    engine = load(tmp_path, kv_cache_dtype="fp8")
    first, second = (answer(engine, prompt, 8) for _ in range(2))
    assert second.prefill.cached_tokens == 32
    assert_same(second, first)
    assert 0 < greedy_errors(reference, prompt, first)[0].median() < 0.2


@pytest.mark.parametrize(
    ("variant", "settings", "joins"),
    [case for case in SHARED_EXPERTS if case[0] in BEYOND_LLAMA],
)
def test_a_shared_expert_of_the_others_size_joins_them(tmp_path, variant, settings, joins):
    reference = save_random(tmp_path, variant, **settings)
    engine, request = load(tmp_path), Request(1, random_prompt(20), 4)
    assert (engine.worker.model.blocks[-1].feed_forward.shared is None) == joins
    assert_greedy(reference, request, answer_all(engine, [request])[0], TOLERANCE)


def test_random_weights_in_bfloat16(family):
    engine = load(family[0], random_weights=True, dtype="bfloat16")
    assert answer(engine, random_prompt(9), 3).end == "length"


_SIGLIP = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
_VISION = _SIGLIP | {"num_attention_heads": 2}
_QWEN_VISION = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2}
WRAPPERS = {
    "gemma3": ("gemma3", _VISION),
    "gemma4-e": ("gemma4", None),
    "ministral3": ("mistral3", _VISION | {"model_type": "pixtral", "head_dim": 8}),
    "qwen3.5": ("qwen3_5", _QWEN_VISION),
    "qwen3.5-moe": ("qwen3_5_moe", _QWEN_VISION),
}


@pytest.mark.parametrize("variant", [one for one in WRAPPERS if one in BEYOND_LLAMA])
def test_a_model_that_also_takes_images_is_served_for_text(tmp_path, variant):
    (wrapper, vision), text = WRAPPERS[variant], random_model(variant, pad_token_id=210)
    config = AutoConfig.for_model(wrapper, text_config=text.config.to_dict(), vision_config=vision)
    reference = AutoModelForImageTextToText.from_config(config).eval()
    reference.model.language_model.load_state_dict(text.model.state_dict())
    reference.save_pretrained(tmp_path)
    engine, request = load(tmp_path), Request(1, random_prompt(30), 5)
    assert isinstance(engine.worker.model, Decoder)
    assert_greedy(reference, request, answer_all(engine, [request])[0], TOLERANCE)


@pytest.mark.parametrize("variant", [one for one in BEYOND_LLAMA if "moe" in one])
def test_tensors_under_transformers_own_names(tmp_path, variant):
    """Saving gives them their published names and layout, unless a trainer writes them itself."""
    reference, request = save_random(tmp_path, variant), Request(1, random_prompt(30), 5)
    tensors = {name: tensor.clone() for name, tensor in reference.state_dict().items()}
    save_file(tensors, tmp_path / "model.safetensors")
    assert_greedy(reference, request, answer_all(load(tmp_path), [request])[0], TOLERANCE)
