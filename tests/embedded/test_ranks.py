"""Ranks over gloo compute what one does, from nothing but the step's messages."""

import io
import pickle
import threading
from dataclasses import replace

import numpy as np
import psutil
import pytest
import torch

from tests.embedded.adapters import linear_shapes, merged, save_adapter
from tests.embedded.checkpoints import SHAPE, VARIANTS, edit_config, save_random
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
from tests.embedded.ranks import matrix_bytes
from tests.embedded.test_loading import save_fp8
from tests.embedded.test_quantized_experts import save_block_fp8, save_mxfp4
from tgi_trtllm._contract import Adapter, Request, Sampling
from tgi_trtllm._embedded.config import resolve
from tgi_trtllm._embedded.device import follower_devices
from tgi_trtllm._embedded.parallel import Parallel
from tgi_trtllm._embedded.worker.loading import load_worker
from tgi_trtllm._embedded.worker.ranks import leader
from tgi_trtllm._embedded.worker.ranks.processes import Followers, RankFailed
from tgi_trtllm._errors import UserError
from tgi_trtllm._options import BackendOptions

CRAMPED = {"max_batch_total_tokens": 160, "max_batch_prefill_tokens": 24, "max_batch_size": 8}


class PlainData(pickle.Unpickler):
    """Refuses every class but the messages', arrays and sampling options."""

    def find_class(self, module, name):
        ours = module == "tgi_trtllm._embedded.step" or name == "Sampling"
        assert ours or module.startswith("numpy"), f"{module}.{name} crossed the boundary"
        return super().find_class(module, name)


@pytest.fixture(autouse=True)
def steps_are_plain_data(monkeypatch):
    def checked(followers, name, *arguments):
        if name in ("forward", "sample"):
            PlainData(io.BytesIO(pickle.dumps(arguments))).load()
        send(followers, name, *arguments)

    send = Followers.send
    monkeypatch.setattr(Followers, "send", checked)


@pytest.fixture(params=["two_ranks", pytest.param("three_ranks", marks=pytest.mark.slow)])
def ranks(request):
    return request.getfixturevalue(request.param)


@pytest.mark.parametrize("drafter", [None, "ngram", "eagle"])
def test_a_crowd_is_answered_as_by_one_rank(ranks, tmp_path, drafter):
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
    with ranks(tmp_path, LIKE_A_GPU, **options) as engine:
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


def test_only_the_leader_needs_masks_and_gives_hidden_states(two_ranks, tiny):
    prompt, answered, states = random_prompt(50), Answer(), []
    with two_ranks(tiny.folder, LIKE_A_GPU | {"aux_layers": (1,)}, **CRAMPED) as engine:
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
def test_ranks_give_one_ranks_logits_for_a_vocabulary_that_does_not_divide(
    ranks, tmp_path, variant, shape
):
    save_random(tmp_path, variant, **shape)
    with ranks(tmp_path) as engine:
        actual = all_logprobs(engine, 40)
    torch.testing.assert_close(actual, all_logprobs(load(tmp_path), 40), atol=1e-4, rtol=0)


@pytest.mark.parametrize("variant", ["llama-tied-biased", "llama", "qwen3-moe", "mixtral"])
@pytest.mark.parametrize(("size", "kv_heads"), [(2, 2), (2, 1), (3, 3)])
def test_a_rank_holds_its_part_of_the_weights_and_the_cache(tmp_path, variant, size, kv_heads):
    widths = {"intermediate_size": 192, "moe_intermediate_size": 96}
    save_random(tmp_path, variant, num_key_value_heads=kv_heads, **widths)
    config = resolve(BackendOptions(device="cpu", max_batch_total_tokens=64), {})

    def held(parallel):
        worker = load_worker(tmp_path, config, parallel)
        model, (entries, *_) = worker.model, worker._state.cache.layers[0]
        return matrix_bytes([model.embedding, model.head, *model.blocks]), entries.nbytes

    all_weights, all_cache = held(Parallel())
    for rank in range(size):
        weights, cache = held(Parallel(rank, size))
        # Routers, and a KV head that cannot be shared, are whole on each.
        assert 1 <= weights * size / all_weights < 1.06
        assert cache * kv_heads == all_cache


@pytest.mark.parametrize("size", range(1, 10))
@pytest.mark.parametrize(("heads", "kv_heads"), [(9, 3), (28, 4), (64, 8), (10, 10), (16, 1)])
def test_every_head_and_channel_has_one_rank_and_its_keys(size, heads, kv_heads):
    every, channels = [Parallel(rank, size) for rank in range(size)], 37 * heads
    shares = [rank.heads(heads, kv_heads) for rank in every]
    assert [head for own, _ in shares for head in range(heads)[own]] == list(range(heads))
    for own, keys in shares:
        read = [head * kv_heads // heads for head in range(heads)[own]]
        assert read and read == np.repeat(range(kv_heads)[keys], len(read) // len({*read})).tolist()
    parts = [range(channels)[rank.channels(channels)] for rank in every]
    assert all(parts) and [one for part in parts for one in part] == list(range(channels))


@pytest.mark.parametrize("variant", VARIANTS)
def test_ranks_serve_every_family(ranks, tmp_path, variant):
    # Experts of the usual size are too narrow for three.
    wider = {"moe_intermediate_size": 48, "shared_expert_intermediate_size": 48}
    shape = {name: size for name, size in wider.items() if name in VARIANTS[variant][1]}
    reference, request = save_random(tmp_path, variant, **shape), Request(1, random_prompt(30), 4)
    with ranks(tmp_path) as engine:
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


def test_an_adapter_that_is_refused_or_unloaded_leaves_the_ranks_in_step(two_ranks, tiny, tmp_path):
    shapes = linear_shapes(tiny.reference)
    adapted = merged(tiny.reference, save_adapter(tmp_path / "good", shapes))
    save_adapter(tmp_path / "wide", shapes, rank=9)
    requests = [Request(id, random_prompt(20), 4, adapter=id) for id in (0, 2)]
    with two_ranks(tiny.folder, LIKE_A_GPU, enable_lora=True, max_lora_rank=8) as engine:
        with pytest.raises(UserError, match="--max-lora-rank"):
            engine.load_adapter(Adapter(1, "wide", str(tmp_path / "wide")))
        engine.load_adapter(Adapter(2, "good", str(tmp_path / "good")))
        base, with_adapter = answer_all(engine, requests)
        engine.unload_adapter(2)
        assert_same(answer_all(engine, requests[:1])[0], base)
    assert_greedy(tiny.reference, requests[0], base)
    assert_greedy(adapted, requests[1], with_adapter)


@pytest.mark.parametrize(
    ("variant", "changes", "count", "message"),
    [
        ("llama", {}, 7, "only 6 heads for the ranks to share. Use any number from 1 to 6"),
        ("qwen3-moe", {}, 3, "only 32 intermediate channels for the ranks to share. Use 1 or 2"),
        ("llama", {"model_type": "olmo2"}, 2, "it runs through transformers.* Use 1,"),
    ],
)
def test_a_split_that_cannot_work_is_refused_with_those_that_can(
    tmp_path, variant, changes, count, message
):
    save_random(tmp_path, variant)
    edit_config(tmp_path, **changes)
    with pytest.raises(UserError, match=f"--num-shard is {count}, .*{message}"):
        load(tmp_path, num_shard=count)


def test_ranks_take_the_gpus_from_the_given_one_on(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    assert [one.index for one in follower_devices(torch.device("cuda:1"), 3)] == [2, 3]
    with pytest.raises(UserError, match=r"--num-shard is 4, .* 3 GPUs.* Use at most 3"):
        follower_devices(torch.device("cuda:1"), 4)


@pytest.mark.slow
def test_a_followers_error_is_the_leaders(two_ranks, tiny, tmp_path):
    save_adapter(tmp_path, linear_shapes(tiny.reference))
    failure = pytest.raises(RankFailed, match="Rank 1 failed: KeyError: 9")
    with failure, two_ranks(tiny.folder, enable_lora=True) as engine:
        engine.load_adapter(Adapter(9, "lost", str(tmp_path)))
        engine.worker._followers.send("drop_adapter", 9)
        answer_all(engine, [Request(1, random_prompt(9), 2, adapter=9)])


@pytest.mark.slow
@pytest.mark.timeout(60)
@pytest.mark.parametrize("failing", ["leader", "follower"])
def test_a_failure_while_joining_is_reported_although_the_other_rank_waits(monkeypatch, failing):
    """NCCL does not notice a rank that never comes."""
    before, released = set(psutil.Process().children()), threading.Event()

    def join(*_):
        if failing == "leader":
            raise RuntimeError("GPU 0 is busy")
        for follower in set(psutil.Process().children()) - before:
            follower.kill()
        released.wait()

    monkeypatch.setattr(leader, "join", join)
    config = resolve(BackendOptions(device="cpu", num_shard=2), {})
    with pytest.raises(Exception, match="GPU 0 is busy" if failing == "leader" else "Rank 1 was"):
        leader.Ranks(config)
    released.set()
    assert set(psutil.Process().children()) <= before
