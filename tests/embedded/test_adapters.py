"""LoRA adapters, against PEFT and against transformers with the adapter merged in."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.embedded.adapters import linear_shapes, merged, save_adapter
from tests.embedded.block_fp8 import save_block_fp8
from tests.embedded.checkpoints import BEYOND_LLAMA
from tests.embedded.driving import (
    LIKE_A_GPU,
    Answer,
    answer,
    answer_all,
    assert_greedy,
    assert_same,
    crowd,
    load,
    random_prompt,
)
from tests.embedded.peft_writer import STYLES, TOKENS
from tgi_trtllm._contract import Adapter, Request
from tgi_trtllm._embedded.weights.peft import SavedAdapter
from tgi_trtllm._errors import UserError
from tgi_trtllm._options import RuntimeOptions
from tgi_trtllm._runtime import plan

PROJECT = Path(__file__).parents[2]
FAMILIES = ["llama-tied-biased", "ministral", "mixtral", "qwen2", "qwen3-moe", "smollm3"]
FAMILIES += BEYOND_LLAMA
Q_PROJ = "model.layers.0.self_attn.q_proj"


def with_adapters(folder, adapters, settings=None, slots=2, **options):
    engine = load(folder, settings, enable_lora=True, max_loras=slots, max_lora_rank=20, **options)
    for id, path in enumerate(adapters, 1):
        engine.load_adapter(Adapter(id, path.name, str(path)))
    return engine


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    tools = PROJECT / ".venv/quantizers"
    if not (tools / "peft").is_dir():
        pytest.skip("needs PEFT, which `make test` installs")
    root = tmp_path_factory.mktemp("peft")
    result = subprocess.run(
        [sys.executable, "-m", "tests.embedded.peft_writer", *(root / one for one in FAMILIES)],
        cwd=PROJECT,
        env=os.environ | {"PYTHONPATH": str(tools)},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    return root


@pytest.fixture(scope="module")
def adapters(tiny, tmp_path_factory):
    """Folders of several ranks and modules, and by id the model that each amounts to."""
    root, shapes = tmp_path_factory.mktemp("adapters"), linear_shapes(tiny.reference)
    folders, models = [root / name for name in "abcd"], [tiny.reference]
    for seed, (folder, rank) in enumerate(zip(folders, (4, 20, 1, 8), strict=True)):
        some = dict(list(shapes.items())[:: 1 + seed])
        models.append(merged(tiny.reference, save_adapter(folder, some, rank, seed)))
    return folders, models


def assert_scores(actual, folder):
    expected = torch.load(folder / "logprobs.pt")
    scores = [token.logprob for token in actual.prefill.logprobs]
    assert scores == pytest.approx(expected[range(len(TOKENS) - 1), TOKENS[1:]].tolist(), abs=3e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_what_peft_wrote_gives_its_log_probabilities_in_one_batch(written, family):
    folders = [written / family / style for style in STYLES]
    engine = with_adapters(written / family, folders, LIKE_A_GPU, max_batch_prefill_tokens=100)
    requests = [Request(id, TOKENS, 1, adapter=id, prompt_logprobs=True) for id in range(3)]
    base, *adapted = answer_all(engine, requests)
    for actual, folder in zip(adapted, folders, strict=True):
        assert_scores(actual, folder)
    with pytest.raises(AssertionError):
        assert_scores(base, folders[1])

    # Decoding takes other paths than prefill, which is now known to be right.
    decoded = answer_all(engine, [Request(id, TOKENS[:20], 6, adapter=id) for id in range(3)])
    for id, one in enumerate(decoded):
        scored = answer(engine, TOKENS[:20] + one.ids, 1, adapter=id, prompt_logprobs=True)
        assert_same(one, Answer(scored.prefill.logprobs[-6:]))


@pytest.mark.parametrize("family", FAMILIES)
def test_ranks_share_what_peft_wrote(three_ranks, written, family):
    folders = [written / family / style for style in STYLES]
    with three_ranks(written / family, enable_lora=True, max_loras=1, max_lora_rank=20) as engine:
        for id, folder in enumerate(folders, 1):
            engine.load_adapter(Adapter(id, folder.name, str(folder)))
            assert_scores(answer(engine, TOKENS, 1, adapter=id, prompt_logprobs=True), folder)


def rewrite(source, target, tensors=lambda saved: saved, **config):
    target.mkdir(exist_ok=True)
    saved = tensors(load_file(source / "adapter_model.safetensors"))
    saved = {name: tensor.contiguous().clone() for name, tensor in saved.items()}
    save_file(saved, target / "adapter_model.safetensors")
    settings = json.loads((source / "adapter_config.json").read_text()) | config
    (target / "adapter_config.json").write_text(json.dumps(settings))
    return target


def test_stacked_experts_as_peft_saved_them_before_0_19(written, tmp_path):
    # Mixtral's experts are stacked only from transformers 5.
    family, count = ("mixtral", 4) if "qwen3.5" in FAMILIES else ("gpt-oss", 6)

    def swap(saved):
        for name in [name for name in saved if "experts" in name and "lora_A" in name]:
            other = name.replace("lora_A", "lora_B")
            a, b = saved[name].unflatten(0, (count, -1)), saved[other].unflatten(1, (-1, count))
            saved[name] = b.permute(2, 1, 0).flatten(0, 1)
            saved[other] = a.permute(2, 1, 0).flatten(1)
        return saved

    source = written / family / "everything"
    old = rewrite(source, tmp_path / "old", swap, peft_version="0.18.1")
    engine = with_adapters(source.parent, [old])
    assert_scores(answer(engine, TOKENS, 1, adapter=1, prompt_logprobs=True), source)


@pytest.mark.parametrize("swapped", [False, True])
def test_a_square_expert_parameter_is_oriented_like_the_other(tmp_path, swapped):
    """As in gpt-oss, whose `down_proj` is 2880 by 2880."""
    a, b = torch.randn(1, 4), torch.randn(4, 1)
    columns, rows = (8, 4) if swapped else (4, 8)
    down = {"experts.lora_A.weight": a, "experts.lora_B.weight": b}
    gate_up = {
        "experts.base_layer.lora_A.weight": torch.randn(1, columns),
        "experts.base_layer.lora_B.weight": torch.randn(rows, 1),
    }

    def read(tensors, *targets, version="0.22.0", transposed=True):
        config = {"peft_type": "LORA", "r": 1, "lora_alpha": 1, "peft_version": version}
        config["target_parameters"] = targets
        (tmp_path / "adapter_config.json").write_text(json.dumps(config))
        named = {f"base_model.model.{name}": tensor for name, tensor in tensors.items()}
        save_file(named, tmp_path / "adapter_model.safetensors")
        saved = SavedAdapter(tmp_path, "square", 8)
        return saved.stacked(["experts"], "down_proj", (1, 4, 4), transposed=transposed)

    alone = read(down, "down_proj", version="0.18.1" if swapped else "0.19.0", transposed=False)
    for update in (read(down | gate_up, "down_proj", "gate_up_proj"), alone):
        assert torch.allclose((update.b @ update.a)[0], (b @ a).T if swapped else b @ a)
    with pytest.raises(UserError, match="only a square parameter"):
        read(down, "down_proj")


@pytest.mark.parametrize("in_fp8", [(), ("w3.weight", "2.w2.weight")], ids=["dense", "mixed"])
def test_experts_with_modules_of_their_own(tmp_path, in_fp8):
    """As transformers 4 has them, and as checkpoints still do."""
    model = save_block_fp8(tmp_path, "mixtral", ignored=("proj.weight",), also=in_fp8)
    model.save_pretrained(tmp_path / "base")
    weights = load_file(tmp_path / "base/model.safetensors")
    block = "model.layers.1.block_sparse_moe"
    names = ["gate", "experts.0.w1", "experts.0.w3", "experts.1.w3", "experts.2.w2"]
    shapes = {f"{block}.{name}": weights[f"{block}.{name}.weight"].shape for name in names}
    factors = save_adapter(tmp_path / "adapter", shapes, rank=20)
    engine = with_adapters(tmp_path, [tmp_path / "adapter"], {"has_fp8": bool(in_fp8)})
    weights = {name: tensor.clone() for name, tensor in weights.items()}
    for name, (b, a) in factors.items():
        weights[f"{name}.weight"] += b @ a
    model.config.save_pretrained(tmp_path / "merged")
    save_file(weights, tmp_path / "merged/model.safetensors", {"format": "pt"})
    request = Request(1, TOKENS, 8, adapter=1)
    reference = type(model).from_pretrained(tmp_path / "merged")
    assert_greedy(reference, request, *answer_all(engine, [request]))


@pytest.mark.parametrize("speculate", [0, 3])
def test_more_adapters_than_slots_take_turns_through_preemption(tiny, adapters, speculate):
    folders, models = adapters
    options = {"max_batch_total_tokens": 160, "max_batch_prefill_tokens": 40}
    engine = with_adapters(tiny.folder, folders, LIKE_A_GPU, speculate=speculate, **options)
    requests = [replace(one, adapter=one.id % 5) for one in crowd(20)]
    for request, actual in zip(requests, answer_all(engine, requests, 2), strict=True):
        assert_greedy(models[request.adapter], request, actual)
    assert engine.stats.preemptions


def test_the_prefix_cache_serves_each_adapter_and_never_crosses(tiny, adapters):
    folders, models = adapters
    engine = with_adapters(tiny.folder, folders, slots=1)
    for cached in (0, 64):
        for id, model in enumerate(models):
            request = Request(1, TOKENS, 3, adapter=id)
            (actual,) = answer_all(engine, [request])
            assert actual.prefill.cached_tokens == cached
            assert_greedy(model, request, actual)


def test_over_quantized_weights(tiny, adapters):
    """Only the base is rounded, so the answers stay far nearer the adapter's than the base's."""
    folders, models = adapters
    engine = with_adapters(tiny.folder, folders, quantize="fp8")
    actual = answer(engine, TOKENS, 1, adapter=2, prompt_logprobs=True)
    scores = torch.tensor([token.logprob for token in actual.prefill.logprobs])

    def error(model):
        rows = model(torch.tensor([TOKENS])).logits[0].log_softmax(-1)
        return (scores - rows[range(len(TOKENS) - 1), TOKENS[1:]]).abs().mean()

    assert error(models[2]) < error(models[0]) / 3


def test_a_request_outlasts_the_unloading_of_its_adapter(tiny, adapters):
    folders, models = adapters
    engine = with_adapters(tiny.folder, folders, slots=1)
    # The second has yet to get the slot.
    requests, answers = [Request(id, TOKENS, 12, adapter=id) for id in (1, 2)], [Answer(), Answer()]
    for request in requests:
        engine.add(request)
    engine.unload_adapter(2)
    while engine.busy:
        for update in engine.step().as_updates():
            answers[update.id - 1].take(update)
    for request, actual in zip(requests, answers, strict=True):
        assert_greedy(models[request.adapter], request, actual)

    requests = [Request(id, random_prompt(9), 2, adapter=id) for id in (1, 2, 99)]
    ends = [(one.end, one.error) for one in answer_all(engine, requests)]
    assert ends == [("length", ""), *[("failed", "its adapter is not loaded")] * 2]
    assert sorted(engine.worker._adapters._host) == [1, 3, 4]
    # An idle engine takes no step, and must free it all the same.
    engine.unload_adapter(3)
    assert sorted(engine.worker._adapters._host) == [1, 4]


def test_experts_get_room_only_if_an_adapter_may_change_them(written, default_model):
    def room(family, style, **how):
        listed = f"one={written / family / style}"
        asked = RuntimeOptions.of(default_model, backend="synthetic", lora_adapters=listed)
        targets = plan(asked, **how).options.lora_targets
        engine = with_adapters(written / family, [written / family / style], lora_targets=targets)
        actual = answer(engine, TOKENS, 1, adapter=1, prompt_logprobs=True)
        assert_scores(actual, written / family / style)
        return targets, engine.worker._adapters.reaches

    assert room("gpt-oss", "everything") == (("experts",), ("linears", "experts"))
    assert room("qwen2", "everything")[0] == ()
    assert room("qwen2", "patterns")[0] == ("embed_tokens",)
    assert room("qwen2", "everything", loads_adapters=True)[0] == ("experts", "embed_tokens")
    engine = with_adapters(written / "gpt-oss", [], lora_targets=())
    assert engine.worker._adapters.reaches == ("linears",)


def extra(name, *shape):
    return lambda saved: saved | {f"base_model.model.{name}": torch.zeros(shape)}


def without_b(saved):
    return {name: tensor for name, tensor in saved.items() if f"{Q_PROJ}.lora_B" not in name}


REFUSED = {
    "use_dora": {"use_dora": True},
    "modules_to_save": {"modules_to_save": ["lm_head"]},
    "bias": {"bias": "all"},
    "lora_bias": {"lora_bias": True},
    "init_lora_weights": {"init_lora_weights": "pissa_niter_4"},
    "layer_replication": {"layer_replication": [[0, 2]]},
    "alora_invocation_tokens": {"alora_invocation_tokens": [3]},
    "peft_type": {"peft_type": "IA3"},
    "a_later_setting": {"a_later_setting": True},
    "rank_pattern": {"rank_pattern": {"(": 4}},
    "the rank 'four'": {"r": "four"},
    "--max-lora-rank 32": {"r": 32},
    r"q_proj.lora_A.weight as torch.float32 \[4, 96\]": {"r": 8},
    r"q_proj.lora_B.weight as torch.float32 \[7, 4\]": {
        "tensors": extra(f"{Q_PROJ}.lora_B.weight", 7, 4)
    },
    "lacks the tensor .*q_proj.lora_B": {"tensors": without_b},
    "lacks the tensor lm_head.lora_B": {"tensors": extra("lm_head.lora_A.weight", 4, 96)},
    "lm_head.base_layer.weight, which is not the model's own": {
        "tensors": extra("lm_head.base_layer.weight", 211, 96)
    },
    "embed_tokens.base_layer.weight, which is not": {
        "tensors": extra("model.embed_tokens.base_layer.weight", 215, 96)
    },
    "lacks the tensor model.embed_tokens.lora_embedding_B": {
        "tensors": extra("model.embed_tokens.lora_embedding_A", 4, 211)
    },
    "layers.3": {"tensors": extra("model.layers.3.mlp.up_proj.lora_A.weight", 4, 96)},
    "no tensors": {"tensors": lambda saved: {}},
    "not finite": {"tensors": lambda saved: {name: one / 0 for name, one in saved.items()}},
}


def test_what_cannot_be_applied_exactly_is_refused_by_name(tiny, adapters, tmp_path):
    engine, source = with_adapters(tiny.folder, []), adapters[0][0]
    for reason, change in REFUSED.items():
        with pytest.raises(UserError, match=f"The adapter mine .*{reason}"):
            engine.load_adapter(Adapter(1, "mine", str(rewrite(source, tmp_path, **change))))
    (tmp_path / "adapter_model.safetensors").write_bytes(b"cut short")
    with pytest.raises(UserError, match=r"Cannot read .*adapter_model\.safetensors"):
        engine.load_adapter(Adapter(1, "mine", str(tmp_path)))
    assert answer(engine, [1], 1, adapter=1).end == "failed"


def test_an_adapter_trained_under_a_vision_model_has_another_prefix(tiny, adapters, tmp_path):
    def rename(saved):
        inner = "model.language_model.layers"
        return {name.replace("model.layers", inner): tensor for name, tensor in saved.items()}

    engine = with_adapters(tiny.folder, [rewrite(adapters[0][0], tmp_path, rename)])
    request = Request(1, TOKENS, 3, adapter=1)
    assert_greedy(adapters[1][1], request, *answer_all(engine, [request]))
