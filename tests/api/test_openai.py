"""OpenAI's routes through OpenAI's own client."""

from typing import Literal

import openai
import pydantic
import pytest

from tests.support.models import DEFAULT_MODEL

PROMPT = "My name is Olivier and I"
MESSAGES = [{"role": "user", "content": "Name a river."}]
GREEDY = {"model": "any", "temperature": 0}

# The client warns of every call to the completions route.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


def connect(server):
    # This makes the client check each response against its types.
    options = {"max_retries": 0, "_strict_response_validation": True}
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", **options)


@pytest.fixture(scope="module")
def client(server):
    with connect(server) as client:
        yield client


@pytest.fixture(scope="module")
def lenient(server):
    """The client's types do not allow the nulls that OpenAI itself sends in completions."""
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as client:
        yield client


def test_the_model_is_listed(client):
    [model] = client.models.list()
    assert (model.id, model.root) == (DEFAULT_MODEL, DEFAULT_MODEL)
    assert client.models.retrieve(DEFAULT_MODEL) == model
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("another")


def test_the_accumulated_stream_is_the_whole_answer_for_each_of_n(client):
    options = {"model": "any", "messages": MESSAGES, "n": 3, "seed": 5, "temperature": 1.5}
    options |= {"max_completion_tokens": 4, "logprobs": True, "top_logprobs": 2}
    answer = client.chat.completions.create(**options)
    with client.chat.completions.stream(
        stream_options={"include_usage": True}, **options
    ) as stream:
        streamed = stream.until_done().current_completion_snapshot

    def gist(choice):
        tokens = [entry.bytes for entry in choice.logprobs.content]
        message = choice.message
        return choice.index, message.role, message.content, choice.finish_reason, tokens

    assert list(map(gist, streamed.choices)) == list(map(gist, answer.choices))
    assert len({choice.message.content for choice in answer.choices}) > 1
    tokens = sum(len(choice.logprobs.content) for choice in answer.choices)
    assert streamed.usage.completion_tokens == answer.usage.completion_tokens == tokens
    assert streamed.id != answer.id


def test_top_logprobs_are_those_of_transformers(client, reference):
    options = {"max_tokens": 1, "logprobs": True, "top_logprobs": 5}
    answer = client.chat.completions.create(messages=MESSAGES, **options, **GREEDY)
    tokenizer = reference.tokenizer
    prompt = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True, return_dict=False)
    logprobs, ids = reference.logprobs(prompt)[-1].topk(5)
    rivals = answer.choices[0].logprobs.content[0].top_logprobs
    assert [rival.token for rival in rivals] == [tokenizer.decode(id) for id in ids]
    assert [bytes(rival.bytes).decode() for rival in rivals] == [rival.token for rival in rivals]
    assert [rival.logprob for rival in rivals] == pytest.approx(logprobs.tolist(), abs=1e-3)


def test_parse_gives_the_model(client):
    class River(pydantic.BaseModel):
        name: Literal["Nile", "Seine"]
        long: bool

    options = {"response_format": River, "max_tokens": 60}
    answer = client.chat.completions.parse(messages=MESSAGES, **options, **GREEDY)
    assert isinstance(answer.choices[0].message.parsed, River)


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_token_prompts_as_transformers_does(lenient, reference, max_tokens):
    texts = [PROMPT, "Why is the sky blue?"]
    prompts = reference.tokenizer(texts).input_ids
    options = {"echo": True, "logprobs": 1, "max_tokens": max_tokens}
    answer = lenient.completions.create(prompt=prompts, **options, **GREEDY)
    assert answer.usage.prompt_tokens == sum(map(len, prompts))
    assert answer.usage.completion_tokens == 2 * max_tokens
    for choice, text, ids in zip(answer.choices, texts, prompts, strict=True):
        scores, found = reference.logprobs(ids), choice.logprobs
        expected = [None, *(scores[at, id].item() for at, id in enumerate(ids[1:]))]
        expected += [scores[-1].max().item()] * max_tokens
        assert found.token_logprobs == pytest.approx(expected, abs=1e-3)
        assert choice.text.startswith(text)
        for token, offset in list(zip(found.tokens, found.text_offset, strict=True))[: len(ids)]:
            assert choice.text.startswith(token, offset)
        # Evaluation harnesses tell a greedy token by exact equality.
        pairs = list(zip(found.token_logprobs, found.top_logprobs, strict=True))[1 : len(ids)]
        likeliest = [scores[at].argmax().item() == id for at, id in enumerate(ids[1:])]
        assert [logprob == max(top.values()) for logprob, top in pairs] == likeliest


@pytest.mark.parametrize("stream", [False, True])
def test_choices_are_numbered_by_prompt_then_sample(synthetic_server, stream):
    with openai.OpenAI(base_url=f"{synthetic_server.url}/v1", api_key="none") as client:
        options = {"n": 2, "max_tokens": 2, "echo": True, "stream": stream}
        answer = client.completions.create(model="any", prompt=["One", "Two"], **options)
        texts = [""] * 4
        for part in answer if stream else [answer]:
            for choice in part.choices:
                texts[choice.index] += choice.text
    assert texts == ["OneOneOne", "OneOneOne", "TwoTwoTwo", "TwoTwoTwo"]


def test_logit_bias_forces_a_token(client, reference):
    [id] = reference.tokenizer(" pear").input_ids
    answer = client.completions.create(prompt=PROMPT, max_tokens=2, logit_bias={id: 100}, **GREEDY)
    assert answer.choices[0].text == " pear pear"


@pytest.mark.parametrize("option", [{"min_tokens": 2}, {"ignore_eos": True}])
def test_an_answer_can_be_made_to_pass_eos(client, option):
    options = {"max_tokens": 2, "extra_body": option}
    answer = client.completions.create(prompt="Why is the sky blue?", **options, **GREEDY)
    assert (answer.usage.completion_tokens, answer.choices[0].finish_reason) == (2, "length")


def test_streamed_usage_counts_as_it_goes_and_reports_the_cache(client):
    messages = [{"role": "user", "content": "Count the cached tokens of this prompt. " * 4}]

    def usages(**extra):
        usage = {"include_usage": True, "continuous_usage_stats": True}
        options = {"stream": True, "stream_options": usage, "max_tokens": 2, "extra_body": extra}
        chunks = client.chat.completions.create(messages=messages, **options, **GREEDY)
        return [chunk.usage for chunk in chunks]

    assert [usage.completion_tokens for usage in usages()] == [0, 1, 2, 2]
    again = usages()[-1]
    assert again.prompt_tokens / 2 < again.prompt_tokens_details.cached_tokens < again.prompt_tokens
    assert usages(cache_salt="mine")[-1].prompt_tokens_details.cached_tokens == 0


@pytest.mark.parametrize("stream", [False, True])
def test_an_overlong_prompt_is_a_bad_request(client, stream):
    [model] = client.models.list()
    size = model.max_model_len + 10
    with pytest.raises(
        openai.BadRequestError, match=f"{size} tokens.*{model.max_model_len}"
    ) as raised:
        client.completions.create(prompt=[100] * size, stream=stream, **GREEDY)
    assert (raised.value.param, raised.value.code) == ("prompt", "context_length_exceeded")
