"""A random model has no idea of any format, so only the mask can produce one."""

import json
import re
import threading

import numpy as np
import pytest
from tokenizers import Tokenizer

from tests.embedded.checkpoints import save_random
from tests.embedded.driving import (
    LIKE_A_GPU,
    Answer,
    answer_all,
    assert_greedy,
    load,
    random_prompt,
)
from tgi_trtllm._contract import Grammar, Request, Sampling

EOS = [2, 0]
SCHEMA = {
    "type": "object",
    "properties": {"ripe": {"type": "boolean"}, "kind": {"enum": ["pêche", "梨"]}},
    "required": ["ripe", "kind"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def tokenizer(default_model):
    return Tokenizer.from_file(str(default_model / "tokenizer.json"))


@pytest.fixture(scope="module")
def padded(tmp_path_factory, tokenizer):
    """It has more logits than the tokenizer has tokens, as Qwen does."""
    folder = tmp_path_factory.mktemp("padded")
    reference = save_random(folder, "llama", vocab_size=tokenizer.get_vocab_size() + 70)
    engine = load(folder, LIKE_A_GPU, tokenizer.to_str(), EOS, speculate=2)
    return engine, reference


def constrained(id, kind, source):
    sampling = Sampling(temperature=1.0, seed=id)
    return Request(
        id, [9, id], 80, stop_token_ids=EOS, sampling=sampling, grammar=Grammar(kind, source)
    )


def test_grammars_hold_beside_speculating_neighbours(padded, tokenizer):
    engine, reference = padded
    plain, pattern = Request(0, random_prompt(9), 20), r"[A-C]{2}-\d{3}é"
    as_json = [constrained(id, "json_schema", json.dumps(SCHEMA)) for id in range(1, 5)]
    neighbour, *answers = answer_all(engine, [plain, *as_json, constrained(5, "regex", pattern)])
    assert_greedy(reference, plain, neighbour)
    assert neighbour.drafted and all(answered.end == "stop_token" for answered in answers)
    *documents, code = (tokenizer.decode(answered.ids[:-1]) for answered in answers)
    assert re.fullmatch(pattern, code)
    for document in map(json.loads, documents):
        assert list(document) == ["ripe", "kind"]
        assert isinstance(document["ripe"], bool) and document["kind"] in ("pêche", "梨")


def wide(count, required=()):
    properties = {f"p{n}": {"type": "integer"} for n in range(count)}
    return json.dumps({"type": "object", "properties": properties, "required": list(required)})


@pytest.mark.parametrize(("count", "required"), [(480, []), (961, ["p480"])])
def test_the_widest_objects_are_enforced_to_their_end(padded, tokenizer, count, required):
    matcher = padded[0].grammars.start(Grammar("json_schema", wide(count, required)))
    document = json.dumps(dict.fromkeys(["p0", *required, f"p{count - 1}", "other"], 1))
    assert follows(matcher, [*tokenizer.encode(document).ids, EOS[0]])


@pytest.mark.parametrize(
    ("kind", "source", "named"),
    [
        ("json_schema", '{"type": "wholenumber"}', "wholenumber"),
        ("json_schema", '{"type": "array", "uniqueItems": true}', "uniqueItems"),
        ("json_schema", '{"x-guidance": {"lenient": true}, "uniqueItems": true}', "uniqueItems"),
        ("json_schema", '{"$ref": "#"}', "no text fits"),
        pytest.param("json_schema", wide(481), "480 optional", id="wide"),
        ("regex", "(unclosed", "unclosed"),
    ],
)
def test_the_check_names_what_cannot_be_enforced(padded, kind, source, named):
    assert named in padded[0].grammars.check(Grammar(kind, source))


def follows(matcher, tokens):
    for token in tokens:
        if not matcher.mask()[token // 32] >> token % 32 & 1:
            return False
        matcher.accept(token)
    return True


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        # llguidance refuses the first two, and would let the others' invalid values through.
        ({"type": "string", "format": "path", "maxLength": 2}, "/a", "/ab"),
        ({"oneOf": [{"enum": [1, 2]}, {"enum": [2, 3]}]}, 3, 2),
        ({"type": "number", "exclusiveMinimum": 0, "maximum": 0.5}, 0.25, 0),
        ({"type": "string", "pattern": '^[^"]*$'}, "a", 'a"'),
    ],
)
def test_a_schema_is_rewritten_for_llguidance(padded, tokenizer, schema, valid, invalid):
    def allows(value):
        matcher = padded[0].grammars.start(Grammar("json_schema", json.dumps(schema)))
        return follows(matcher, [*tokenizer.encode(json.dumps(value)).ids, EOS[0]])

    assert allows(valid) and not allows(invalid)


@pytest.mark.parametrize(
    ("kind", "source", "text"),
    [
        ("regex", "((a{1000}){1000}){1000}", "a" * 50),
        ("json_schema", '{"type": "string", "pattern": "^(a{1000}){1000}$"}', '"' + "a" * 50),
    ],
)
def test_a_long_forced_text_is_not_worked_out_ahead(padded, tokenizer, kind, source, text):
    """Doing so takes llguidance a second, and then breaks its limits."""
    matcher = padded[0].grammars.start(Grammar(kind, source))
    assert follows(matcher, tokenizer.encode(text).ids)
    assert not follows(matcher, tokenizer.encode("b").ids)


class Gated:
    """Allows one token. From its third mask on, it waits to be let through, or fails."""

    def __init__(self, fails=False):
        self.gate, self.masks, self.fails = threading.Event(), 0, fails

    def accept(self, token):
        assert token == 5

    def mask(self):
        self.masks += 1
        if self.masks > 2:
            if self.fails:
                raise RuntimeError("out of fuel")
            assert self.gate.wait(60)
        return np.array([1 << 5] + [0] * 6, dtype=np.int32)


@pytest.mark.parametrize("settings", [{}, LIKE_A_GPU], ids=["in-turn", "overlapped"])
def test_a_slow_grammar_holds_up_only_itself(tiny, settings, monkeypatch):
    monkeypatch.setattr("tgi_trtllm._embedded.scheduling.constraints._INLINE_SECONDS", -1)
    engine, slow = load(tiny.folder, settings), Gated()
    neighbour, answers = Request(2, random_prompt(9), 30), {1: Answer(), 2: Answer()}

    def run_until(done):
        while not done():
            for update in engine.step().as_updates():
                answers[update.id].take(update)

    engine.add(Request(1, [1, 2, 3], 6), slow)
    run_until(lambda: len(answers[1].tokens) == 2)
    engine.add(neighbour)
    run_until(lambda: answers[2].end)
    assert answers[1].ids == [5, 5]
    assert_greedy(tiny.reference, neighbour, answers[2])
    slow.gate.set()
    run_until(lambda: not engine.busy)
    forced = answer_all(engine, [Request(3, [1, 2, 3], 6, logit_bias=[(5, 100.0)])])[0]
    assert [token.logprob for token in answers[1].tokens] == pytest.approx(
        [token.logprob for token in forced.tokens], abs=2e-4
    )


def test_a_grammar_that_fails_ends_only_its_request(tiny):
    engine, answers = load(tiny.folder, LIKE_A_GPU), {1: Answer(), 2: Answer()}
    engine.add(Request(1, [1, 2, 3], 6), Gated(fails=True))
    engine.add(neighbour := Request(2, random_prompt(9), 10))
    while engine.busy:
        for update in engine.step().as_updates():
            answers[update.id].take(update)
    assert (answers[1].ids, answers[1].end) == ([5, 5], "failed")
    assert "out of fuel" in answers[1].error
    assert_greedy(tiny.reference, neighbour, answers[2])
    assert engine.stats.kv_tokens_used == 0
