"""A worker needs only the step's messages, and two ranks over gloo compute what one does."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.embedded.checkpoints import BEYOND_LLAMA, SHAPE, save_random
from tests.embedded.drafts import save_draft
from tests.embedded.driving import (
    LIKE_A_GPU,
    Answer,
    answer_all,
    assert_greedy,
    assert_same,
    crowd,
    load,
    random_prompt,
)
from tests.embedded.ranks import parameter_bytes, processes
from tests.embedded.test_loading import save_fp8
from tests.embedded.test_quantized_experts import save_block_fp8, save_mxfp4
from tgi_trtllm._contract import Request, Sampling
from tgi_trtllm._embedded.config import resolve
from tgi_trtllm._embedded.parallel import Parallel
from tgi_trtllm._embedded.worker.loading import load_worker
from tgi_trtllm._errors import UserError
from tgi_trtllm._options import BackendOptions

pytestmark = pytest.mark.xdist_group("ranks")

CRAMPED = {"max_batch_total_tokens": 160, "max_batch_prefill_tokens": 24, "max_batch_size": 8}


@pytest.fixture(scope="module")
def one_process(tmp_path_factory):
    with processes(1, tmp_path_factory.mktemp("one") / "rendezvous") as load_there:
        yield load_there


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    with processes(2, tmp_path_factory.mktemp("two") / "rendezvous") as load_there:
        yield load_there


@pytest.mark.parametrize("where", ["one_process", "two_ranks"])
@pytest.mark.parametrize("drafter", [None, "ngram", "eagle"])
def test_a_crowd_is_answered_as_in_this_process(request, tmp_path, where, drafter):
    reference = save_random(tmp_path, "qwen2")
    options = CRAMPED | {"speculate": 3 if drafter else 0}
    if drafter == "eagle":
        options["draft_model"] = save_draft(
            tmp_path / "d", reference.config, aux_layers=[0, 1, 2]
        ).folder
    requests = [*crowd(4), *(Request(10 + id, random_prompt(5, id), 50) for id in range(4))]
    sampling = Sampling(temperature=0.8, top_p=0.9, repetition_penalty=1.2, seed=3)
    requests[1] = replace(requests[1], sampling=sampling, logit_bias=[(3, 2.0)], top_n=2)
    # These share a page, whatever the crowd evicts.
    twins = [Request(id, random_prompt(20, 7), 4) for id in (20, 21)]
    with request.getfixturevalue(where)(tmp_path, LIKE_A_GPU, **options) as engine:
        answers = answer_all(engine, requests) + answer_all(engine, twins)
    requests += twins
    assert engine.stats.preemptions > 0
    assert any(answered.prefill.cached_tokens for answered in answers)
    assert any(answered.drafted for answered in answers) == bool(drafter)
    for actual, expected in zip(answers, answer_all(load(tmp_path), requests), strict=True):
        assert_same(actual, expected)
    assert_greedy(reference, requests[3], answers[3])


class EvenTokens:
    def mask(self):
        return np.full(7, 0x55555555, np.int32)

    def accept(self, token):
        pass


def test_masks_and_hidden_states_cross_too(one_process, tiny):
    prompt, answered, states = random_prompt(50), Answer(), []
    with one_process(tiny.folder, LIKE_A_GPU | {"aux_layers": (1,)}, **CRAMPED) as engine:
        engine.add(Request(1, prompt, 12), EvenTokens(), capture=states.append)
        while engine.busy:
            for update in engine.step().as_updates():
                answered.take(update)
    assert [token % 2 for token in answered.ids] == [0] * 12
    expected = tiny.reference(torch.tensor([prompt]), output_hidden_states=True).hidden_states[1]
    torch.testing.assert_close(torch.cat(states)[:, 0], expected[0], atol=2e-4, rtol=1e-4)


def all_logprobs(engine, prompt_length):
    """Every token's, at every position of a prompt and its answer."""
    prompt = random_prompt(prompt_length)
    request = Request(1, prompt, 6, top_n=SHAPE["vocab_size"], prompt_logprobs=True)
    [answered] = answer_all(engine, [request])
    rows = [sorted(token.top) for token in answered.prefill.logprobs + answered.tokens]
    assert np.shape(rows) == (prompt_length + 5, SHAPE["vocab_size"], 2)
    return torch.tensor(rows)


@pytest.mark.parametrize(
    ("variant", "shape"),
    [
        ("llama-tied-biased", {}),
        ("llama", {"num_key_value_heads": 1}),
        ("qwen3-moe", {}),
        ("mixtral", {}),
    ],
)
def test_two_ranks_give_one_ranks_logits_from_half_of_the_weights(
    two_ranks, tmp_path, variant, shape
):
    save_random(tmp_path, variant, **shape)
    whole = load(tmp_path)
    with two_ranks(tmp_path) as halves:
        actual = all_logprobs(halves, 40)
    torch.testing.assert_close(actual, all_logprobs(whole, 40), atol=1e-4, rtol=0)
    # Routers, and a KV head that cannot be shared, are whole on each.
    assert 0.5 <= halves.worker.parameter_bytes / parameter_bytes(whole.worker.model.blocks) < 0.53


@pytest.mark.parametrize("variant", BEYOND_LLAMA)
def test_two_ranks_serve_every_family(two_ranks, tmp_path, variant):
    reference, request = save_random(tmp_path, variant), Request(1, random_prompt(30), 4)
    with two_ranks(tmp_path) as engine:
        assert_greedy(reference, request, answer_all(engine, [request])[0], 1e-3)


@pytest.mark.parametrize("save", [save_mxfp4, lambda folder: save_block_fp8(folder, "qwen3-moe")])
def test_quantized_experts_are_cut_with_their_scales(two_ranks, tmp_path, save):
    reference, request = save(tmp_path), Request(1, random_prompt(30), 4)
    with two_ranks(tmp_path, {"has_fp8": True}) as engine:
        assert_greedy(reference, request, answer_all(engine, [request])[0], 1e-3)


@pytest.mark.parametrize("kind", ["compressed-tensors", "blocks"])
def test_scales_are_cut_with_their_weights(two_ranks, tmp_path, kind):
    reference, request = save_fp8(tmp_path, kind), Request(1, random_prompt(40), 6)
    with two_ranks(tmp_path) as engine:
        assert_greedy(reference, request, answer_all(engine, [request])[0])


def test_two_ranks_multiply_fp8_weights_as_saved(two_ranks, tmp_path):
    """Each rounds its own share of the activations, so they are as close as FP8 itself is."""
    save_fp8(tmp_path, "compressed-tensors")
    exact, one = (all_logprobs(load(tmp_path, {"has_fp8": fp8}), 40) for fp8 in (False, True))
    with two_ranks(tmp_path, {"has_fp8": True}) as engine:
        two = all_logprobs(engine, 40)
    prompt = slice(39)
    assert 0 < (two - exact)[prompt].abs().mean() < 1.25 * (one - exact)[prompt].abs().mean()


def test_heads_that_ranks_cannot_share_are_refused(tiny):
    with pytest.raises(UserError, match="6 heads, which 4 ranks cannot share"):
        load_worker(tiny.folder, resolve(BackendOptions(device="cpu"), {}), Parallel(0, 4))
