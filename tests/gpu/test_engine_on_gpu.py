"""The whole GPU path, graphs and overlap included, against transformers on the same weights.

Rounding to bfloat16 moves any implementation away from the float32 answer, so the yardstick is how
far it moves transformers itself.
"""

import copy
from dataclasses import replace
from itertools import takewhile

import pytest
import torch

from tests.embedded.checkpoints import save_random
from tests.embedded.drafts import save_draft
from tests.embedded.driving import (
    answer,
    answer_all,
    assert_greedy,
    burst,
    crowd,
    greedy_errors,
    load,
    random_prompt,
    reference_logits,
)
from tests.gpu.compare import record_compiles
from tgi_trtllm._contract import Request, Sampling
from tgi_trtllm._embedded.warm_up import warm_up

pytestmark = pytest.mark.gpu

SMALL = {
    "vocab_size": 5003,
    "hidden_size": 512,
    "intermediate_size": 1408,
    "num_attention_heads": 8,
    "initializer_range": 0.05,
    "max_position_embeddings": 2048,
}
LLAMA_8B_LAYERS = {
    "vocab_size": 32_000,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "num_hidden_layers": 2,
    "initializer_range": 0.02,
    "max_position_embeddings": 2048,
}
CRAMPED = {"device": "cuda", "max_batch_total_tokens": 1536, "max_batch_prefill_tokens": 600}
FP8 = {"quantize": "fp8", "kv_cache_dtype": "fp8"}


def requests(**fields):
    long = Request(100, random_prompt(1100), 8, **fields)
    growing = [Request(200 + id, random_prompt(9, id), 220, **fields) for id in range(8)]
    return [*crowd(24, longest=200, **fields), long, *growing]


def run_crowded(engine, more=()):
    answers = answer_all(engine, asked := [*requests(), *more])
    assert engine.stats.preemptions > 0
    assert any(answered.prefill.cached_tokens for answered in answers)
    alone = Request(1, random_prompt(70), 30)
    return list(zip([*asked, alone], answers + answer_all(engine, [alone]), strict=True))


def both_widths(model):
    """The same bfloat16 weights, computing in float32 and in bfloat16."""
    for parameter in model.cuda().parameters():
        parameter.copy_(parameter.bfloat16())
    narrow = copy.deepcopy(model)
    for parameter in narrow.parameters():
        parameter.data = parameter.data.bfloat16()
    return model, narrow


def drift(model, narrow, request, answered):
    """How far bfloat16 moves transformers' score of each token of the answer."""
    tokens = torch.tensor([*request.prompt, *answered.ids])
    wide, rounded = (reference_logits(one, tokens).log_softmax(-1) for one in (model, narrow))
    return (wide - rounded)[:-1].gather(1, tokens[1:, None])[len(request.prompt) - 1 :, 0].abs()


@pytest.mark.parametrize(
    ("variant", "shape", "speculate"),
    [
        ("llama3-rope", LLAMA_8B_LAYERS, 0),
        ("mistral", SMALL, 0),
        ("qwen2", SMALL, 3),
        ("qwen3", SMALL, 0),
    ],
)
def test_bfloat16_is_as_close_to_float32_as_transformers_is(tmp_path, variant, shape, speculate):
    model, narrow = both_widths(save_random(tmp_path, variant, **shape))
    engine = load(tmp_path, speculate=speculate, **CRAMPED)
    ours, theirs, below_best = [], [], []
    for request, answered in run_crowded(engine, burst() if variant == "mistral" else ()):
        misreported, below = greedy_errors(model, request.prompt, answered)
        ours.append(misreported)
        theirs.append(drift(model, narrow, request, answered))
        below_best.append(below)
    ours, theirs, below_best = map(torch.cat, (ours, theirs, below_best))
    print(f"{variant}: mean error {ours.mean():.4f}, transformers' {theirs.mean():.4f}")
    assert ours.mean() < 1.25 * theirs.mean()
    assert ours.max() < 2 * theirs.max()
    assert below_best.max() < 4 * theirs.max()


@pytest.mark.parametrize("draft", [None, "ngram", "eagle"])
def test_float32_agrees_closely(tmp_path, draft):
    model = save_random(tmp_path, "llama", **SMALL, num_hidden_layers=4).cuda()
    options = {"speculate": 3} if draft else {}
    if draft == "eagle":
        options["draft_model"] = save_draft(tmp_path / "draft", model.config).folder
    engine = load(tmp_path, dtype="float32", **CRAMPED, **options)
    for request, answered in run_crowded(engine):
        assert_greedy(model, request, answered, tolerance=1e-3)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-3), ("float16", 0.03)])
def test_full_steps_of_prefill_agree(tmp_path, dtype, tolerance):
    """They have a graph of their own, which leaves the last block to the sampled tokens."""
    model = save_random(tmp_path, "llama", **SMALL).cuda()
    options = {"max_batch_prefill_tokens": 4096, "max_batch_total_tokens": 32_768}
    engine = load(tmp_path, device="cuda", dtype=dtype, **options)
    asked = [Request(id, random_prompt(1900 - 130 * id, id), 6) for id in range(14)]
    for request, answered in zip(asked, answer_all(engine, asked), strict=True):
        assert_greedy(model, request, answered, tolerance)


def test_sampling_options_give_the_tokens_of_the_cpu(tmp_path):
    save_random(tmp_path, "llama", **SMALL)
    samplings = [
        Sampling(temperature=0.8, top_p=0.9, seed=1),
        Sampling(temperature=1.2, top_k=20, repetition_penalty=1.3, seed=2**64 - 1),
        Sampling(frequency_penalty=0.5, presence_penalty=0.5),
        Sampling(temperature=1.0, min_p=0.1, typical_p=0.8, seed=3),
    ]
    asked = [
        replace(request, sampling=sampling, logit_bias=[(9, 2.0)], top_n=2, max_new_tokens=12)
        for request, sampling in zip(crowd(4), samplings, strict=True)
    ]
    on_gpu = answer_all(load(tmp_path, dtype="float32", **CRAMPED), asked)
    on_cpu = answer_all(load(tmp_path), asked)
    assert [answered.ids for answered in on_gpu] == [answered.ids for answered in on_cpu]


def test_fp8_loses_no_more_than_the_reference_kernels_do(tmp_path):
    model = save_random(tmp_path, "llama", **SMALL).cuda()

    def mean_error(answers):
        errors = [
            greedy_errors(model, request.prompt, answered)[0] for request, answered in answers
        ]
        return torch.cat(errors).mean()

    # The reference kernels take the same steps, and so round the same activations.
    reference = load(tmp_path, {"overlap": True}, **CRAMPED | {"device": "cpu"}, **FP8)
    ours, theirs = (
        mean_error(run_crowded(one)) for one in (load(tmp_path, **CRAMPED, **FP8), reference)
    )
    print(f"mean error {ours:.4f}, the reference kernels' {theirs:.4f}")
    assert ours < 1.25 * theirs


def test_the_prefix_cache_does_not_change_how_fp8_rounds_a_short_prompt(tmp_path):
    """Both readings replay one graph. A long prompt or an eager step takes another attention
    kernel than its repeat does, and FP8 magnifies their differences to its own precision."""
    model, narrow = both_widths(save_random(tmp_path, "llama", **SMALL))
    engine = load(tmp_path, quantize="fp8", **CRAMPED)
    ours, theirs = [], []
    for length in range(33, 49):
        request = Request(1, random_prompt(length, length), 1)
        first, again = (answer_all(engine, [request])[0] for _ in range(2))
        assert again.prefill.cached_tokens == 32
        ours.append(abs(first.tokens[0].logprob - again.tokens[0].logprob))
        theirs.append(drift(model, narrow, request, first))
    ours, theirs = torch.tensor(ours).mean(), torch.cat(theirs).mean()
    print(f"mean shift {ours:.4f}, transformers' error {theirs:.4f}")
    assert ours < theirs


@pytest.mark.parametrize("cuda_graphs", [True, False])
def test_a_cached_prompt_of_any_length_keeps_the_precision_of_fp8(tmp_path, cuda_graphs):
    """A repeat may take another attention kernel, whose last bits FP8 can round apart. That must
    not move a score further than FP8 itself does, nor make the repeat the less exact."""
    model = save_random(tmp_path, "llama", **SMALL).cuda()
    engine = load(tmp_path, quantize="fp8", cuda_graphs=cuda_graphs, **CRAMPED)
    shifts, errors = [], []
    for length in range(17, 1200, 13):
        request = Request(1, random_prompt(length, length), 1, logit_bias=[(7, 100.0)])
        answers = [answer_all(engine, [request])[0] for _ in range(2)]
        assert answers[1].prefill.cached_tokens == (length - 1) // 16 * 16
        shifts.append(abs(answers[0].tokens[0].logprob - answers[1].tokens[0].logprob))
        errors.append([float(greedy_errors(model, request.prompt, one)[0]) for one in answers])
    shifts, errors = torch.tensor(shifts), torch.tensor(errors)
    first, again = errors.mean(dim=0)
    print(f"mean shift {shifts.mean():.4f}, errors {first:.4f} and {again:.4f}")
    assert shifts.mean() < first
    assert shifts.max() < errors[:, 0].max()
    assert again < 1.25 * first


@pytest.mark.parametrize("streams", [1, 8])
def test_drafts_move_fp8_scores_no_more_than_bfloat16_moves_transformers(tmp_path, streams):
    """One row and several take different kernels, but neither may round its input to FP8."""
    model, narrow = both_widths(save_random(tmp_path, "llama", **SMALL, num_hidden_layers=4))
    options = {"device": "cuda", "max_batch_total_tokens": 4096, "quantize": "fp8"}
    engines = load(tmp_path, **options), load(tmp_path, speculate=3, **options)
    ours, theirs = [], []
    for first in range(0, 32, streams):
        group = [Request(id, random_prompt(40, id), 24) for id in range(first, first + streams)]
        answers = [answer_all(engine, group) for engine in engines]
        for request, plain, drafted in zip(group, *answers, strict=True):
            assert drafted.drafted > 0
            pairs = zip(plain.tokens, drafted.tokens, strict=True)
            same = takewhile(lambda pair: pair[0].id == pair[1].id, pairs)
            ours += [abs(one.logprob - other.logprob) for one, other in same]
            theirs.append(drift(model, narrow, request, plain))
    ours, theirs = torch.tensor(ours).mean(), torch.cat(theirs).mean()
    print(f"{streams} streams: mean shift {ours:.4f}, transformers' error {theirs:.4f}")
    assert ours < theirs


@pytest.mark.parametrize(
    ("options", "eagle"),
    [
        ({}, False),
        ({}, True),
        (FP8, True),
        (FP8 | {"speculate": 3}, False),
        (FP8 | {"cuda_graphs": False}, False),
    ],
)
def test_nothing_compiles_after_the_warm_up(tmp_path, monkeypatch, options, eagle):
    shape = SMALL | {"intermediate_size": 1424, "num_hidden_layers": 4}
    model = save_random(tmp_path, "llama", **shape)
    if eagle:
        options = options | {
            "speculate": 3,
            "draft_model": save_draft(tmp_path / "draft", model.config).folder,
        }
    backs_off = {"draft_schedule": ()}
    engine = load(tmp_path, backs_off, device="cuda", max_batch_total_tokens=200_000, **options)
    warm_up(engine)
    compiled = record_compiles(monkeypatch)
    sampling = Sampling(temperature=0.7, top_p=0.9, repetition_penalty=1.1)
    answer_all(engine, requests(sampling=sampling, top_n=3, prompt_logprobs=True), 1)
    answer_all(engine, crowd(700), 64)
    for length in (1, 2, 20):
        answer(engine, random_prompt(length), 9, stop_token_ids=[3], logit_bias=[(3, 100.0)])
    assert compiled == []
