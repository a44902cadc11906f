"""The SDK against real servers."""

import asyncio
import json

import pytest

from tests.support.server import Server
from tgi_trtllm_client import AsyncClient, errors
from tgi_trtllm_client.types import FinishReason, Grammar, GrammarType, Message, Tool

PROMPT = "My name is Olivier and I"


def test_generate_whole_and_streamed(connect, server, reference):
    client, expected = connect(server.url), reference.greedy(PROMPT, 5)
    whole = client.generate(PROMPT, max_new_tokens=5, decoder_input_details=True, top_n_tokens=2)
    events = list(client.generate_stream(PROMPT, max_new_tokens=5))
    assert [token.id for token in whole.details.prefill] == reference.tokenizer.encode(PROMPT)
    assert [top[0].id for top in whole.details.top_tokens] == expected.ids
    for tokens in (whole.details.tokens, [event.token for event in events]):
        assert [token.id for token in tokens] == expected.ids
        assert [token.logprob for token in tokens] == pytest.approx(expected.logprobs, abs=1e-3)
    for last in (whole, events[-1]):
        assert last.generated_text == expected.text
        assert last.details.finish_reason is FinishReason.Length
    assert json.loads(whole.model_dump_json()) == whole.dict()


def test_options_reach_the_server(connect, server):
    client = connect(server.url)
    stopped = client.generate(PROMPT, stop_sequences=[" a "], return_full_text=True)
    assert stopped.generated_text == f"{PROMPT} am a "
    grammar = Grammar(type=GrammarType.Regex, value="(oak|elm)")
    best = client.generate("A tree:", do_sample=True, best_of=2, grammar=grammar)
    assert {best.generated_text, best.details.best_of_sequences[0].generated_text} <= {"oak", "elm"}


def test_a_tool_loop(connect, server):
    client, messages = connect(server.url), [Message(role="user", content="What time is it?")]
    options = {"tools": [Tool(function={"name": "now"})], "tool_choice": "now", "temperature": 0}
    message = client.chat(messages, **options).choices[0].message
    (call,) = message.tool_calls
    chunks = client.chat(messages, stream=True, **options)
    pieces = [piece for chunk in chunks for piece in chunk.choices[0].delta.tool_calls or []]
    assert pieces[0].function.name == call["function"]["name"] == "now"
    assert "".join(piece.function.arguments for piece in pieces) == call["function"]["arguments"]
    messages += [message, {"role": "tool", "tool_call_id": call["id"], "content": "Noon"}]
    answer = client.chat(messages, max_tokens=2, extra_body={"ignore_eos": True})
    assert answer.usage["completion_tokens"] == 2


def test_tokenize_and_info(connect, synthetic_server, reference):
    client = connect(f"{synthetic_server.url}/")
    assert [token.id for token in client.tokenize("é 鲸")] == reference.tokenizer.encode("é 鲸")
    assert client.info().max_total_tokens == reference.model.config.max_position_embeddings


def test_errors_are_typed(connect, synthetic_server):
    client = connect(synthetic_server.url)
    with pytest.raises(errors.ValidationError, match="top_k") as raised:
        next(client.generate_stream("a", do_sample=True, top_k=-5))
    assert raised.value.status_code == 422
    with pytest.raises(errors.ValidationError, match="messages"):
        client.chat([])
    with pytest.raises(errors.NotFoundError):
        connect(f"{synthetic_server.url}/nowhere").generate("a")
    with pytest.raises(TypeError, match="max_token"):
        client.chat([], max_token=1)


def test_one_async_client_serves_several_event_loops(synthetic_server):
    client = AsyncClient(synthetic_server.url)
    for _ in range(2):
        assert asyncio.run(client.generate("a b", max_new_tokens=2)).generated_text == "a b"


@pytest.fixture(scope="module")
def one_slot():
    """A stream left running would hold its only slot for minutes."""
    flags = ["--max-concurrent-requests", "1", "--synthetic-step-seconds", "0.05"]
    with Server("--backend", "synthetic", "--api-key", "secret", *flags) as server:
        yield server


def test_closing_a_stream_frees_its_slot(connect, one_slot):
    client = connect(one_slot.url, api_key="secret", max_retries=0)
    events = client.generate_stream("a b", max_new_tokens=8000)
    next(events)
    with pytest.raises(errors.OverloadedError):
        client.generate("a")
    events.close()
    patient = connect(one_slot.url, api_key="secret", max_retries=4)
    assert patient.generate("a b", max_new_tokens=1).generated_text == "a"


def test_a_missing_key(connect, one_slot):
    with pytest.raises(errors.AuthenticationError):
        connect(one_slot.url).generate("a")
