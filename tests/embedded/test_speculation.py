"""Speculation changes how many steps an answer takes, and nothing else."""

import json
from dataclasses import replace
from types import SimpleNamespace

import pytest

from tests.embedded.checkpoints import save_random
from tests.embedded.drafts import save_draft
from tests.embedded.driving import (
    LIKE_A_GPU,
    answer,
    answer_all,
    assert_greedy,
    assert_same,
    crowd,
    load,
    random_prompt,
)
from tgi_trtllm._contract import Request, Sampling
from tgi_trtllm._embedded.scheduling.backoff import Backoff
from tgi_trtllm._embedded.warm_up import warm_up
from tgi_trtllm._embedded.worker.drafters.eagle import EagleDrafter
from tgi_trtllm._embedded.worker.drafters.eagle_config import read_eagle_config
from tgi_trtllm._errors import UserError

CRAMPED = {"max_batch_total_tokens": 160, "max_batch_prefill_tokens": 40, "max_batch_size": 8}
FEW_TOKENS = [(token, 12.0) for token in (3, 4, 5)]
"""A bias that makes a random model repeat itself, so that some drafts are right and some wrong."""


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    """Deep enough that a layer number has two digits."""
    folder = tmp_path_factory.mktemp("deep")
    return folder, save_random(folder, "llama", num_hidden_layers=16, initializer_range=0.05)


@pytest.mark.parametrize("settings", [{}, LIKE_A_GPU], ids=["in-turn", "overlapped"])
@pytest.mark.parametrize(
    "sampling",
    [Sampling(), Sampling(temperature=0.7, top_p=0.9, frequency_penalty=0.05, seed=5)],
    ids=["greedy", "sampled"],
)
def test_ngrams_give_the_tokens_of_plain_decoding(tiny, settings, sampling):
    requests = crowd(10, sampling=sampling, logit_bias=FEW_TOKENS, top_n=2)
    plain = answer_all(load(tiny.folder), requests)
    engine = load(tiny.folder, settings, speculate=3, **CRAMPED)
    speculated = answer_all(engine, requests, arrivals_per_step=2)
    assert engine.stats.preemptions > 0
    assert 0 < sum(one.accepted for one in speculated) < sum(one.drafted for one in speculated)
    for expected, actual in zip(plain, speculated, strict=True):
        assert_same(actual, expected)
        assert actual.end == expected.end
        for ours, theirs in zip(actual.tokens, expected.tokens, strict=True):
            assert [id for id, _ in ours.top] == [id for id, _ in theirs.top]


def test_nothing_accepted_past_the_end_is_delivered(default_model, reference):
    engine = load(default_model, LIKE_A_GPU, speculate=3)
    prompt = reference.tokenizer.encode("one two three four five " * 4 + "one")
    expected = reference.greedy(prompt, 6).ids
    for length in (2, 3, 6):
        answered = answer(engine, prompt, length)
        assert (answered.ids, answered.end) == (expected[:length], "length")
    assert answered.accepted >= 3
    stopped = answer(engine, prompt, 20, stop_token_ids=[expected[2]])
    assert (stopped.ids, stopped.end) == (expected[:3], "stop_token")


def test_the_warm_up_does_not_decide_whether_speculation_pays(tiny):
    engine = load(tiny.folder, {"draft_schedule": ()}, speculate=3)
    warm_up(engine)
    assert answer(engine, [3] * 9, 12, logit_bias=[(3, 100.0)]).accepted


def test_speculation_reaches_the_last_position(tiny):
    engine = load(tiny.folder, LIKE_A_GPU, speculate=3, max_batch_total_tokens=48)
    answered = answer(engine, [3] * 9, 39, logit_bias=[(3, 100.0)])
    assert (answered.ids, answered.end) == ([3] * 39, "length")


@pytest.mark.parametrize(
    "saved",
    [
        {},
        {"aux_layers": [15, 2, 9], "flags": ["fc_norm", "norm_output"]},
        {
            "speculators": True,
            "aux_layers": [2, 9, 15],
            "flags": ["norm_before_residual", "norm_before_fc"],
        },
    ],
    ids=["default", "plain", "speculators"],
)
def test_eagle_drafts_are_those_of_the_reference(deep, tmp_path, monkeypatch, saved):
    folder, target = deep
    draft = save_draft(tmp_path / "draft", target.config, **saved)
    engine = load(
        folder, LIKE_A_GPU, speculate=3, draft_model=draft.folder, max_batch_prefill_tokens=20
    )
    requests = [Request(id, random_prompt(length, id), 5) for id, length in enumerate((45, 1, 17))]
    assert_reference_drafts(monkeypatch, engine, draft, target, requests)


def test_ranks_share_an_eagle_draft(three_ranks, tmp_path, monkeypatch):
    target = save_random(tmp_path, "llama", num_hidden_layers=4)
    draft = save_draft(tmp_path / "draft", target.config, aux_layers=[1, 2, 3])
    settings = LIKE_A_GPU | {"draft_schedule": (False, True)}
    requests = [Request(id, random_prompt(length, id), 12) for id, length in enumerate((45, 17))]
    with three_ranks(tmp_path, settings, speculate=3, draft_model=draft.folder) as engine:
        assert_reference_drafts(monkeypatch, engine, draft, target, requests)


@pytest.mark.parametrize("settings", [{}, LIKE_A_GPU], ids=["in-turn", "overlapped"])
@pytest.mark.parametrize(("streams", "pause"), [(1, 1), (1, 35), (5, 7), (10, 3)])
def test_eagle_keeps_up_while_speculation_is_off(tmp_path, monkeypatch, settings, streams, pause):
    """The streams end at different steps, and the others take over their pages."""
    target = save_random(tmp_path, "llama", num_hidden_layers=4)
    draft = save_draft(tmp_path / "draft", target.config, aux_layers=[1, 2, 3])
    settings = settings | {"draft_schedule": (False,) * pause + (True,)}
    engine = load(
        tmp_path, settings, speculate=3, draft_model=draft.folder, max_batch_total_tokens=400
    )
    length = 10 + 10 * pause // streams
    requests = [Request(id, random_prompt(9 + id, id), length + 3 * id) for id in range(streams)]
    assert_reference_drafts(monkeypatch, engine, draft, target, requests)


@pytest.mark.parametrize("variant", ["llama", "mistral"])
@pytest.mark.parametrize("prefix", [20, 32, 33])
def test_eagle_drafts_survive_preemption_and_prefix_reuse(tmp_path, monkeypatch, variant, prefix):
    """The draft's entry for a page's last token depends on the token after that page."""
    # Admission then expects no growth, so the cache runs out whatever the prefix.
    monkeypatch.setattr("tgi_trtllm._embedded.scheduling.scheduler._MAX_HORIZON", 1)
    target = save_random(tmp_path, variant, num_hidden_layers=4)
    draft = save_draft(tmp_path / "draft", target.config, aux_layers=[1, 2, 3])
    engine = load(tmp_path, LIKE_A_GPU, speculate=3, draft_model=draft.folder, **CRAMPED)
    shared = random_prompt(prefix, seed=99)
    requests = [Request(id, shared + random_prompt(3, id), 30) for id in range(6)]
    answers = assert_reference_drafts(monkeypatch, engine, draft, target, requests)
    assert engine.stats.preemptions > 0
    assert any(answered.prefill.cached_tokens for answered in answers)


@pytest.mark.parametrize("variant", ["gpt-oss", "deepseek-v3"])
def test_a_draft_shares_pages_with_heads_of_another_size(tmp_path, monkeypatch, variant):
    shape = {"head_dim": 24} if variant == "gpt-oss" else {}
    target = save_random(tmp_path, variant, initializer_range=0.05, **shape)
    draft = save_draft(tmp_path / "draft", target.config, aux_layers=[0, 1, 2])
    settings = LIKE_A_GPU | {"draft_schedule": (False, True)}
    engine = load(tmp_path, settings, speculate=3, draft_model=draft.folder, **CRAMPED)
    requests = [Request(id, random_prompt(length, id), 12) for id, length in enumerate((45, 17))]
    assert_reference_drafts(monkeypatch, engine, draft, target, requests)


def assert_reference_drafts(monkeypatch, engine, draft, target, requests):
    proposed, propose = [], EagleDrafter.propose

    def record(drafter, state, slots, *rest):
        propose(drafter, state, slots, *rest)
        for sequence in engine._scheduler.running.values():
            if sequence.slot in slots:
                length = int(state.last_position[sequence.slot]) + 1
                proposed.append(
                    (sequence.id, length, state.next_tokens[sequence.slot, 1:].tolist())
                )

    monkeypatch.setattr(EagleDrafter, "propose", record)
    answers = answer_all(engine, requests)
    for request, answered in zip(requests, answers, strict=True):
        assert_greedy(target, request, answered)
    assert len(proposed) >= 9
    for id, length, drafts in proposed:
        tokens = [*requests[id].prompt, *answers[id].ids][:length]
        assert drafts == draft.propose(target, tokens, 3)
    return answers


def test_eagle_in_a_crowd_with_an_fp8_cache(deep, tmp_path):
    folder, target = deep
    draft = save_draft(tmp_path / "draft", target.config)
    requests = [replace(request, max_new_tokens=6) for request in crowd(4)]
    plain = answer_all(load(folder, kv_cache_dtype="fp8"), requests)
    engine = load(
        folder, LIKE_A_GPU, kv_cache_dtype="fp8", speculate=3, draft_model=draft.folder, **CRAMPED
    )
    speculated = answer_all(engine, requests)
    assert [one.ids for one in speculated] == [one.ids for one in plain]


@pytest.mark.parametrize("eagle", [False, True], ids=["ngram", "eagle"])
@pytest.mark.parametrize(("streams", "drafts"), [(1, 3), (1, 15), (5, 3), (24, 3)])
def test_fp8_weights_give_the_tokens_of_plain_decoding(tmp_path, eagle, streams, drafts):
    """Rounding an activation to FP8 in one run and not in the other would show in the scores."""
    target = save_random(tmp_path, "llama", num_hidden_layers=4)
    draft = save_draft(tmp_path / "draft", target.config).folder if eagle else None
    requests = [replace(one, max_new_tokens=20 + one.id) for one in crowd(streams)]
    options = {"quantize": "fp8", "max_batch_prefill_tokens": 2048}
    plain = answer_all(load(tmp_path, LIKE_A_GPU, **options), requests)
    engine = load(tmp_path, LIKE_A_GPU, speculate=drafts, draft_model=draft, **options)
    speculated = answer_all(engine, requests)
    assert speculated[-1].drafted > 0
    for expected, actual in zip(plain, speculated, strict=True):
        assert_same(actual, expected)


def test_drafts_beside_a_short_prompt_do_not_round_to_fp8(tiny):
    engine = load(tiny.folder, quantize="fp8", speculate=3)
    engine.add(Request(1, random_prompt(5), 20))
    engine.step()
    assert engine.step().as_updates()[0].drafted == 3
    engine.add(Request(2, random_prompt(5), 20))
    assert [update.drafted for update in engine.step().as_updates()] == [0, 0]


def test_a_draft_for_another_model_is_refused(deep, tiny, tmp_path):
    draft = save_draft(tmp_path / "draft", deep[1].config, aux_layers=[2, 9, 15])
    with pytest.raises(UserError, match="the model has 3 layers"):
        load(tiny.folder, speculate=3, draft_model=draft.folder)
    with pytest.raises(UserError, match="not an EAGLE-3 draft"):
        load(tiny.folder, speculate=3, draft_model=tiny.folder)


def test_a_llama_draft_keeps_the_window_that_it_was_trained_with(deep, tmp_path):
    file = save_draft(tmp_path / "draft", deep[1].config, speculators=True).folder / "config.json"
    config = json.loads(file.read_text())
    windowed = {"layer_types": ["sliding_attention"], "sliding_window": 2048}
    config["transformer_layer_config"] |= windowed
    file.write_text(json.dumps(config))
    assert read_eagle_config(file.parent, 16).attention.window == 2048


@pytest.mark.parametrize("family", ["qwen2", "phi3"])
def test_a_llama_draft_may_carry_its_models_family(deep, tmp_path, family):
    file = save_draft(tmp_path / "draft", deep[1].config).folder / "config.json"
    named = {"architectures": ["LlamaForCausalLMEagle3"], "model_type": family}
    file.write_text(json.dumps(json.loads(file.read_text()) | named))
    assert not read_eagle_config(file.parent, 16).attention.qkv_bias


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"eagle_aux_hidden_state_layer_ids": "2,9,15"}, "malformed"),
        ({"eagle_config": [1]}, "malformed"),
        ({"draft_vocab_size": [100]}, "malformed"),
        ({"quantization_config": {"quantization": {"quant_algo": "W4A8_AWQ"}}}, "with W4A8_AWQ"),
    ],
)
def test_a_drafts_faults_are_named(deep, tmp_path, changes, message):
    file = save_draft(tmp_path / "draft", deep[1].config).folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    with pytest.raises(UserError, match=message):
        load(deep[0], speculate=3, draft_model=file.parent)


def simulated_rate(backoff, steps, step_cost, accepted):
    """Tokens for each unit of time, where a plain step costs one."""
    tokens = time = 0.0
    for _ in range(steps):
        speculates = backoff.drafts(1) > 0
        cost = step_cost if speculates else 1.0
        backoff.observe(1, accepted if speculates else None, cost)
        tokens, time = tokens + 1 + accepted * speculates, time + cost
    return tokens / time


@pytest.mark.parametrize("step_cost", [1.05, 1.3, 3.0])
def test_useless_drafts_cost_under_three_percent_from_the_first_step(step_cost):
    assert simulated_rate(Backoff(3), 512, step_cost, accepted=0) > 0.97


def test_speculation_resumes_when_drafts_turn_useful():
    backoff = Backoff(3)
    simulated_rate(backoff, 1000, 1.3, accepted=0)
    assert simulated_rate(backoff, 1000, 1.3, accepted=2) > 0.93 * 3 / 1.3


@pytest.mark.parametrize("stalled_step", range(4))
def test_a_stall_in_the_first_timings_is_soon_forgotten(stalled_step):
    backoff = Backoff(3)
    for step in range(4):
        speculates = backoff.drafts(1) > 0
        cost = 200.0 if step == stalled_step else 1.3 if speculates else 1.0
        backoff.observe(1, 2 if speculates else None, cost)
    assert simulated_rate(backoff, 200, 1.3, accepted=2) > 0.93 * 3 / 1.3


@pytest.mark.parametrize("settings", [{}, LIKE_A_GPU], ids=["in-turn", "overlapped"])
@pytest.mark.parametrize(("step_cost", "pays"), [(2.0, True), (6.0, False)])
def test_the_engine_times_its_own_steps(tiny, monkeypatch, settings, step_cost, pays):
    """Every draft is right, so a speculating step gives four tokens. Only the device takes time."""
    engine = load(tiny.folder, settings | {"draft_schedule": ()}, speculate=3)
    forward, collect, now, costs, speculated = (
        engine.worker.forward,
        engine.worker.collect,
        [0],
        [],
        [],
    )

    def timed_forward(step):
        speculated.append(bool(step.speculating))
        costs.append(50.0 if step.chunks else step_cost if step.speculating else 1.0)
        forward(step)

    def timed_collect():
        now[0] += costs.pop(0)
        return collect()

    engine.worker.forward, engine.worker.collect = timed_forward, timed_collect
    clock = SimpleNamespace(perf_counter=lambda: now[0])
    monkeypatch.setattr("tgi_trtllm._embedded.engine.time", clock)
    assert answer(engine, [3] * 9, 200, logit_bias=[(3, 100.0)]).ids == [3] * 200
    assert speculated[10:].count(pays) > 0.9 * len(speculated[10:])


@pytest.mark.parametrize(("quantize", "most"), [(None, 128), ("fp8", 8)])
def test_a_large_batch_never_speculates(tiny, quantize, most):
    options = {"quantize": quantize, "max_batch_size": 200, "max_batch_prefill_tokens": 1024}
    engine = load(tiny.folder, speculate=3, **options)
    for count, drafted in ((most, 3), (most + 1, 0)):
        answers = answer_all(engine, [Request(id, [id], 2) for id in range(count)])
        assert {one.drafted for one in answers} == {drafted}
