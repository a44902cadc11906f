"""A recurrent state sees each token once, whatever is dropped, rejected, reused or preempted."""

import copy

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.embedded.block_fp8 import W8A8, save_block_fp8
from tests.embedded.checkpoints import save_random
from tests.embedded.driving import (
    LIKE_A_GPU,
    answer_all,
    assert_greedy,
    assert_same,
    crowd,
    load,
    random_prompt,
)
from tests.embedded.vision import WithImages, picture, request_of, save_vision_model
from tgi_trtllm._contract import Request, Sampling
from tgi_trtllm._embedded.scheduling.schedule import Schedule
from tgi_trtllm._embedded.worker.drafters.mtp import MtpDrafter


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hybrid")
    return folder, save_random(folder, "qwen3.5")


@pytest.mark.parametrize("settings", [{}, LIKE_A_GPU], ids=["in-turn", "overlapped"])
def test_accepted_and_rejected_drafts_change_nothing(hybrid, settings):
    sampling = Sampling(temperature=0.7, seed=5)
    requests = crowd(5, sampling=sampling, logit_bias=[(token, 12.0) for token in (3, 4, 5)])
    speculated = answer_all(load(hybrid[0], settings, speculate=3), requests, arrivals_per_step=1)
    assert 0 < sum(one.accepted for one in speculated) < sum(one.drafted for one in speculated)
    for actual, expected in zip(speculated, answer_all(load(hybrid[0]), requests), strict=True):
        assert_same(actual, expected)


def test_a_step_that_is_dropped_does_not_advance_the_state(hybrid, monkeypatch):
    """As when a grammar's mask is late: the forward pass has run, and nothing is sampled."""
    (folder, reference), sample_input, dropped = hybrid, Schedule.sample_input, []

    def drop_some(schedule, masks):
        late = [
            one for one in schedule.decoding if dropped.count(len(one.tokens)) < len(one.tokens) % 3
        ]
        for sequence in late:
            dropped.append(len(sequence.tokens))
            sequence.paused = True
        result = sample_input(schedule, masks)
        for sequence in late:
            sequence.paused = False
        return result

    monkeypatch.setattr(Schedule, "sample_input", drop_some)
    request = Request(1, random_prompt(10), 12)
    assert_greedy(reference, request, answer_all(load(folder, LIKE_A_GPU), [request])[0])
    assert len(dropped) > 8


def cached_tokens(engine, reference, prompts):
    counts = []
    for prompt in prompts:
        [answered] = answer_all(engine, [request := Request(1, prompt, 3)])
        assert_greedy(reference, request, answered)
        counts.append(answered.prefill.cached_tokens)
    return counts


def test_the_next_turn_resumes_near_the_end_of_the_last_prompt(hybrid):
    (folder, reference), first = hybrid, random_prompt(98)
    second = first[:-4] + random_prompt(50, seed=1)
    turns = [first, second, [*second, 7], first]
    assert cached_tokens(load(folder, LIKE_A_GPU), reference, turns) == [0, 80, 128, 80]


def test_a_common_prefix_gets_a_snapshot_once_two_prompts_have_it(hybrid):
    folder, reference = hybrid
    prompts = [random_prompt(50) + random_prompt(40, seed) for seed in (1, 2, 3)]
    assert cached_tokens(load(folder, LIKE_A_GPU), reference, prompts) == [0, 0, 48]


def test_states_that_fill_the_memory_limit_the_batch_and_evict_snapshots(hybrid, monkeypatch):
    monkeypatch.setattr("tgi_trtllm._embedded.worker.memory._CPU_CACHE_BYTES", 60_000)
    folder, reference = hybrid
    engine = load(folder, LIKE_A_GPU, max_batch_total_tokens=512, max_batch_prefill_tokens=40)
    assert engine.limits.max_batch_size == 2
    requests = [Request(id, random_prompt(45, seed=id // 3), 4 + id) for id in range(9)]
    answers = answer_all(engine, requests)
    assert any(answered.prefill.cached_tokens for answered in answers)
    for request, answered in zip(requests, answers, strict=True):
        assert_greedy(reference, request, answered)


class Mtp(torch.nn.Module):
    """The head, made of transformers' modules, which themselves leave it out."""

    def __init__(self, model):
        super().__init__()
        trunk = model.get_decoder()
        width = trunk.config.hidden_size
        self.fc = torch.nn.Linear(2 * width, width, bias=False)
        self.layers = torch.nn.ModuleList([copy.deepcopy(trunk.layers[1])])
        for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"):
            setattr(self, name, copy.deepcopy(trunk.norm))
        for parameter in self.requires_grad_(False).parameters():
            parameter.normal_(std=0.15)

    def propose(self, model, request, tokens, count):
        trunk, following = model.get_decoder(), list(tokens[1:])
        ids, bound = torch.tensor([tokens[:-1]]), WithImages(model, request)
        hidden = model.model(ids, **bound.inputs(ids)).last_hidden_state
        for length in range(len(following), len(following) + count):
            embedded = self.pre_fc_norm_embedding(trunk.embed_tokens(torch.tensor([following])))
            stream = self.fc(torch.cat([embedded, self.pre_fc_norm_hidden(hidden)], dim=-1))
            rope = trunk.rotary_emb(stream, bound.rope_positions(length))
            mask = torch.full((1, 1, length, length), -torch.inf).triu(1)
            output = self.norm(self.layers[0](stream, rope, mask))[:, -1:]
            following.append(int(model.lm_head(output).argmax()))
            hidden = torch.cat([hidden, output], dim=1)
        return following[-count:]


@pytest.mark.parametrize("split", [False, True], ids=["one-rank", "two-ranks"])
@pytest.mark.parametrize(
    ("variant", "has_image"), [("qwen3.5", False), ("qwen3.5-moe", False), ("qwen3.5", True)]
)
def test_the_models_own_mtp_head_drafts(
    two_ranks, tmp_path, monkeypatch, variant, has_image, split
):
    model = (save_vision_model if has_image else save_random)(tmp_path, variant)
    request = request_of(3, picture(model, 1), 5) if has_image else Request(1, random_prompt(45), 5)
    head, file = Mtp(model), tmp_path / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    save_file(tensors | head.state_dict(prefix="mtp."), file)
    options = {"speculate": 2, "max_batch_prefill_tokens": 24}
    if split:
        with two_ranks(tmp_path, LIKE_A_GPU, **options) as engine:
            check_mtp_drafts(monkeypatch, engine, model, head, request)
    else:
        check_mtp_drafts(monkeypatch, load(tmp_path, LIKE_A_GPU, **options), model, head, request)


def test_block_fp8_drafts_with_its_mtp_head_between_prefills_and_changes_no_answer(tmp_path):
    """As Qwen3.5 is published, and as Hopper runs it: prompts round their activations."""
    model, file = save_block_fp8(tmp_path, "qwen3.5", **W8A8), tmp_path / "model.safetensors"
    tensors = {name: one.clone() for name, one in load_file(file).items()}
    save_file(tensors | Mtp(model).state_dict(prefix="mtp."), file)
    sampling, bias = Sampling(temperature=0.7, seed=5), [(token, 12.0) for token in (3, 4)]
    requests = [
        Request(id, random_prompt(20, id), 16, sampling=sampling, logit_bias=bias) for id in (1, 2)
    ]
    plain, drafting = (
        load(tmp_path, LIKE_A_GPU | {"has_fp8": True}, speculate=drafts) for drafts in (0, 3)
    )
    assert drafting.worker.model.unrounded_tokens == 128
    assert drafting.worker.capacity.key_lookahead == MtpDrafter.key_lookahead
    answers = [answer_all(engine, requests, arrivals_per_step=1) for engine in (drafting, plain)]
    for actual, expected in zip(*answers, strict=True):
        assert actual.drafted
        assert_same(actual, expected)


def test_an_mtp_head_is_found_in_any_format(tmp_path):
    head, file = Mtp(save_random(tmp_path, "qwen3.5")), tmp_path / "model.safetensors"
    tensors = {name: one.clone() for name, one in load_file(file).items()}
    tensors |= head.state_dict(prefix="mtp.")
    outputs, inputs = tensors.pop("mtp.fc.weight").shape
    tensors["mtp.fc.weight_packed"] = torch.ones(outputs, inputs // 8, dtype=torch.int32)
    save_file(tensors | {"mtp.fc.weight_scale": torch.ones(outputs, 1)}, file)
    assert load(tmp_path, speculate=2).worker.capacity.key_lookahead == MtpDrafter.key_lookahead


def check_mtp_drafts(monkeypatch, engine, model, head, request):
    proposed, propose = [], MtpDrafter.propose

    def record(drafter, state, slots, *rest):
        propose(drafter, state, slots, *rest)
        length = int(state.last_position[slots[0]]) + 1
        proposed.append((length, state.next_tokens[slots[0], 1:].tolist()))

    monkeypatch.setattr(MtpDrafter, "propose", record)
    for cached in (0, 32):
        proposed.clear()
        [answered] = answer_all(engine, [request])
        assert_greedy(WithImages(model, request), request, answered)
        assert answered.prefill.cached_tokens == cached
        assert len(proposed) >= 3
        for length, drafts in proposed:
            tokens = [*request.prompt, *answered.ids][:length]
            assert drafts == head.propose(model, request, tokens, 2)
