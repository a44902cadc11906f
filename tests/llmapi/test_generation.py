"""Whatever the release and its sampler, what is declared is honoured, as transformers would."""

import json
from collections import Counter

import pytest
import torch

from tests.llmapi.environment import RELEASES
from tgi_trtllm._backends.llmapi.logits import LogitsProcessor
from tgi_trtllm._contract import Grammar, Request, Sampling

PROMPT = [5, 5, *range(0, 90, 3)]
END_OF_TEXT, END_OF_TURN, MARKER = 94, 95, 96
EOS = [END_OF_TEXT, END_OF_TURN]
TORCH_SAMPLER = "sampler_type: TorchSampler"
SAMPLERS = [*((release, None) for release in RELEASES), ("1.3.0rc3", TORCH_SAMPLER)]


@pytest.fixture
def greedy(tiny):
    """transformers' ids and log probabilities, with `edit(logits, drawn)` before each draw."""

    def draw(count, edit=lambda logits, drawn: None):
        drawn, rows = [], []
        for _ in range(count):
            logits = tiny[1](torch.tensor([PROMPT + drawn])).logits[0, -1]
            rows.append(logits.log_softmax(-1))
            edit(logits, drawn)
            drawn.append(int(logits.argmax()))
        return drawn, rows

    return draw


@pytest.mark.parametrize(("release", "file"), SAMPLERS)
def test_greedy_tokens_log_probabilities_and_ends(start, greedy, release, file):
    backend = start(release, file=file)
    ids, rows = greedy(40)
    top_n = min(3, backend.capabilities.max_top_n)
    answer = backend.generate(PROMPT, 40, logprobs=True, top_n=top_n)
    assert (answer.ids, answer.end) == (ids, "length")
    for token, row in zip(answer.tokens, rows, strict=True):
        assert token.logprob == pytest.approx(row[token.id].item(), abs=1e-4)
        assert [id for id, _ in token.top] == row.topk(top_n).indices.tolist()

    # Each of several stop tokens is given with its log probability, and wins a tie with the length.
    last = next(index for index in range(2, 40) if ids[index] not in ids[:index])
    unused = next(id for id in range(100) if id not in ids)
    for stops in ([ids[last], unused], [unused, ids[last]]):
        for limit in (last + 1, 40):
            answer = backend.generate(PROMPT, limit, stop_token_ids=stops, logprobs=True)
            assert (answer.ids, answer.end) == (ids[: last + 1], "stop_token")
            assert answer.tokens[-1].logprob == pytest.approx(
                rows[last][ids[last]].item(), abs=1e-4
            )


@pytest.mark.parametrize(("release", "file"), SAMPLERS)
def test_no_stop_token_comes_before_min_new_tokens(start, greedy, release, file):
    backend = start(release, file=file)
    bias = [(END_OF_TEXT, 50.0), (END_OF_TURN, 60.0)]
    opening, _ = greedy(3, lambda logits, _: logits.index_fill_(0, torch.tensor(EOS), -1e9))
    options = {"stop_token_ids": EOS, "logit_bias": bias, "min_new_tokens": 3}
    answer = backend.generate(PROMPT, 9, **options)
    assert (answer.ids, answer.end) == ([*opening, END_OF_TURN], "stop_token")
    assert sum(update.prefill is not None for update in answer.updates) == 1
    answer = backend.generate(PROMPT, 3, **options)
    assert (answer.ids, answer.end) == (opening, "length")


@pytest.mark.parametrize("release", RELEASES)
def test_penalties_count_as_openai_and_transformers_do(start, greedy, monkeypatch, release):
    def penalize(logits, drawn):
        for id, bias in biases:
            logits[id] += bias
        for id in {*PROMPT, *drawn}:
            logits[id] = logits[id] / 1.2 if logits[id] > 0 else logits[id] * 1.2
        for id, count in Counter(drawn).items():
            logits[id] -= -0.4 * count - 0.9

    # A nucleus of one token is greedy at any temperature, so the temperature may not matter.
    penalties = {"repetition_penalty": 1.2, "frequency_penalty": -0.4, "presence_penalty": -0.9}
    biases = [(5, 2.0), (7, 3.0), (11, -1.0)]
    expected = greedy(24, penalize)[0]
    # Segments end at different steps, so each request keeps changing its place in the batch.
    monkeypatch.setattr("tgi_trtllm._backends.llmapi.generation.SEGMENT_TOKENS", 10)
    backend = start(release)
    common = {"prompt": PROMPT, "max_new_tokens": 24, "logit_bias": biases}
    _, *answers = backend.submit(
        {"prompt": [1, 2], "max_new_tokens": 4, "sampling": Sampling(**penalties)},
        common | {"sampling": Sampling(**penalties)},
        common | {"sampling": Sampling(temperature=0.1, top_p=1e-6, **penalties)},
    )
    for answer in answers:
        assert (backend.finished(answer).ids, answer.end) == (expected, "length")


@pytest.mark.parametrize(("release", "file"), SAMPLERS)
def test_allowed_tokens_and_bad_words(start, greedy, release, file):
    def restrict(logits, drawn):
        logits[1::2] = -torch.inf
        for *opening, last in words:
            if drawn[len(drawn) - len(opening) :] == opening:
                logits[last] = -torch.inf

    backend, words = start(release, file=file), []
    if "bad_words" in backend.capabilities.options:
        ids = greedy(4, restrict)[0]
        words += [[PROMPT[-1], ids[0]], ids[1:4], [2]]
    answer = backend.generate(PROMPT, 8, allowed_token_ids=range(0, 100, 2), bad_words=words)
    assert answer.ids == greedy(8, restrict)[0]


def test_penalties_can_be_traded_for_the_overlap_scheduler(start):
    assert "penalties" not in start(file="disable_overlap_scheduler: false").capabilities.options


def test_a_bias_holds_where_the_ranks_do_not_divide_the_vocabulary(start):
    backend = start(gpus=["9.0"] * 3, num_shard=3)
    bias = [(END_OF_TURN, 90.0), (7, 50.0)]
    answer = backend.generate(PROMPT, 9, stop_token_ids=EOS, logit_bias=bias, min_new_tokens=2)
    assert answer.ids == [7, 7, END_OF_TURN]


@pytest.mark.parametrize("release", RELEASES)
def test_a_temperature_alone_samples_and_a_seed_repeats(start, greedy, release):
    backend = start(release)

    def sample(seed, **options):
        return backend.generate(PROMPT, 12, sampling=Sampling(2.0, seed=seed, **options)).ids

    assert sample(2**64 - 1) == sample(2**64 - 1) != sample(1)
    assert sample(1, min_p=1.0) == sample(1, top_k=1) == greedy(12)[0]


@pytest.mark.parametrize("filters", [{}, {"top_k": 9}, {"top_p": 0.6}, {"min_p": 0.3}])
def test_typical_p_keeps_what_transformers_keeps(filters):
    from transformers.generation import logits_process as warpers

    logits = 3 * torch.randn(1, 500, generator=torch.Generator().manual_seed(0))
    kinds = {
        "top_k": warpers.TopKLogitsWarper,
        "top_p": warpers.TopPLogitsWarper,
        "min_p": warpers.MinPLogitsWarper,
    }
    expected = logits / 1.5
    for warper in [
        *(kinds[name](filters[name]) for name in filters),
        warpers.TypicalLogitsWarper(0.4),
    ]:
        expected = warper(None, expected)
    processor = LogitsProcessor(
        Request(0, [0], 1, sampling=Sampling(1.5, typical_p=0.4, **filters)), {}, 1
    )
    processor(0, logits[None], [[0]], None, None)
    torch.testing.assert_close(logits / 1.5, expected)


def test_late_releases_score_the_prompt_outside_the_cache(start, tiny, monkeypatch):
    monkeypatch.setattr("tgi_trtllm._backends.llmapi.generation.SEGMENT_TOKENS", 2)
    backend = start("1.3.0")
    answer = backend.generate(PROMPT, 4, prompt_logprobs=True, top_n=2)
    rows = tiny[1](torch.tensor([PROMPT])).logits[0, :-1].log_softmax(-1)
    for token, id, row in zip(answer.updates[0].prefill.logprobs, PROMPT[1:], rows, strict=True):
        assert (token.id, token.logprob) == (id, pytest.approx(row[id].item(), abs=1e-4))
        assert [other for other, _ in token.top] == row.topk(2).indices.tolist()
    _, first, second = backend.calls("generate_async")
    assert first["cache_salt"] and second["prompt_logprobs"] is None
    assert (
        "prompt_logprobs" not in start("1.3.0", max_batch_prefill_tokens=2**23).capabilities.options
    )


def test_prefix_reuse_is_counted_and_can_be_declined(start):
    backend, prompt = start("1.2.1"), list(range(70))
    cached = [
        backend.generate(prompt, 1, reuse_prefix=reuse).updates[0].prefill.cached_tokens
        for reuse in (True, True, False)
    ]
    assert cached == [0, 64, 0]


@pytest.mark.parametrize("engine", ["xgrammar", "llguidance"])
def test_grammars_are_checked_and_enforced(start, monkeypatch, engine):
    if engine == "llguidance":
        monkeypatch.setattr("tgi_trtllm._backends.grammar.xgrammar.XGRAMMAR_VERSION", "9")
    backend = start()
    assert backend.calls("LLM")[0]["arguments"]["guided_decoding_backend"] == engine
    assert "wholenumber" in backend.check("json_schema", '{"type": "wholenumber"}')
    assert isinstance(backend.check("regex", r"(?i)yes"), str) == (engine == "xgrammar")

    # Special tokens have no text in an answer, so however likely, they may not fill a grammar.
    eager = [(MARKER, 90.0), (END_OF_TEXT, 80.0)]
    for kind, source, accepts in (
        ("regex", "[!-~]{12}", lambda text: len(text) == 12),
        ("json_schema", '{"enum": ["ripe", "raw"]}', lambda text: json.loads(text)[0] == "r"),
        ("json_schema", '{"enum": [1, 2], "not": {"const": 1}}', lambda text: text == "2"),
    ):
        grammar = Grammar(**backend.check(kind, source))
        answer = backend.generate(PROMPT, 30, grammar=grammar, stop_token_ids=EOS, logit_bias=eager)
        assert answer.ids[-1] == END_OF_TURN
        assert accepts("".join(chr(33 + id) for id in answer.ids[:-1] if id < END_OF_TEXT))
    answer = backend.generate(PROMPT, 30, grammar=grammar, stop_token_ids=EOS, min_new_tokens=2)
    assert "cannot be combined" in answer.error


@pytest.mark.parametrize(("release", "file"), SAMPLERS)
def test_a_grammar_holds_across_segments(start, greedy, monkeypatch, release, file):
    """Its place decides what may come, so a matcher that began again would show."""
    places = ["abcdefgh"] * 4 + ["-"] + ["0123456789"] * 6 + ["XYZ"] * 3
    grammar = Grammar("regex", "[a-h]{4}-[0-9]{6}[X-Z]{3}")

    def restrict(logits, drawn):
        logits[[ord(one) - 33 for one in places[len(drawn)]]] += 1000

    monkeypatch.setattr("tgi_trtllm._backends.llmapi.generation.SEGMENT_TOKENS", 7)
    backend, expected = start(release, file=file), [*greedy(14, restrict)[0], END_OF_TURN]
    options = {"grammar": grammar, "logit_bias": [(MARKER, 90.0)]}
    answer = backend.generate(PROMPT, 30, stop_token_ids=EOS, **options)
    assert (answer.ids, answer.end) == (expected, "stop_token")


@pytest.fixture
def draft(tmp_path):
    layers = {"eagle_aux_hidden_state_layer_ids": [1, 15, 28]}
    (tmp_path / "config.json").write_text(
        json.dumps({"draft_vocab_size": 9, "eagle_config": layers})
    )
    return tmp_path


@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.parametrize("method", ["NGram", "Eagle", "MTP"])
def test_speculation_changes_no_token(start, greedy, draft, release, method):
    backend = start(
        release,
        speculate=3,
        draft_model=draft if method == "Eagle" else None,
        config={"num_nextn_predict_layers": 1} if method == "MTP" else None,
    )
    [made] = backend.calls("LLM")
    assert made["speculation"].startswith(method)
    if method == "Eagle":
        assert str(draft) in made["arguments"]["speculative_config"].values()
        assert "15" in made["arguments"]["speculative_config"]["eagle3_layers_to_capture"]

    answer = backend.generate(PROMPT, 9)
    assert answer.ids == greedy(9)[0]
    steps = [(len(update.tokens), update.drafted, update.accepted) for update in answer.updates]
    assert steps == [(1, 0, 0), (4, 3, 3), (4, 3, 3)]

    can = backend.capabilities.options
    assert not (can & {"logprobs", "seed", "penalties", "min_p"} or backend.capabilities.max_top_n)
    assert ("logit_bias" in can) == ("min_new_tokens" in can) == (method == "NGram")
    sampled = backend.generate(PROMPT, 9, sampling=Sampling(temperature=5.0)).ids
    samples = method == "NGram" or release != "1.2.1"
    assert ("sampling" in can) == (sampled != answer.ids) == samples
