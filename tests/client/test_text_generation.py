"""The real `text-generation` package: it works with the server, and the SDK can take its place.

It needs `huggingface-hub<1`, so these run with the older versions that `.ci/run` installs.
"""

import asyncio
import importlib
import inspect

import pytest

import tgi_trtllm_client

pytestmark = pytest.mark.old_hub

PROMPT = "My name is Olivier and I"


@pytest.fixture
def original():
    return importlib.import_module("text_generation")


@pytest.fixture(params=["text_generation", "tgi_trtllm_client"])
def package(request):
    return importlib.import_module(request.param)


def test_one_program_runs_on_both(package, server, reference):
    expected, types = reference.greedy(PROMPT, 5), package.types
    client = package.Client(server.url, None, None, 120)
    response = client.generate(PROMPT, False, 5, decoder_input_details=True)
    assert response.generated_text == expected.text
    assert response.details.finish_reason == types.FinishReason.Length
    assert response.details.prefill[0].logprob is None
    assert response.model_dump()["details"]["generated_tokens"] == 5
    events = list(client.generate_stream(PROMPT, max_new_tokens=5))
    assert [event.token.id for event in events] == expected.ids
    assert events[-1].generated_text == expected.text

    grammar = types.Grammar(type=types.GrammarType.Regex, value="oak")
    assert client.generate("A tree:", grammar=grammar).generated_text == "oak"
    answer = client.chat([types.Message(role="user", content="Hi")], max_tokens=1, temperature=0)
    assert (answer.choices[0].message.role, answer.usage["completion_tokens"]) == ("assistant", 1)
    with pytest.raises(package.errors.ValidationError):
        client.generate("a " * 9000)

    async def stream():
        events = package.AsyncClient(server.url, timeout=120).generate_stream(
            PROMPT, max_new_tokens=5
        )
        return [event.token.id async for event in events]

    assert asyncio.run(stream()) == expected.ids


@pytest.mark.parametrize("client", ["Client", "AsyncClient"])
@pytest.mark.parametrize("method", ["generate", "generate_stream"])
def test_parameters_have_the_same_order_and_defaults(original, client, method):
    def parameters(package):
        signature = inspect.signature(getattr(getattr(package, client), method))
        named = [each for each in signature.parameters.values() if each.kind != each.VAR_KEYWORD]
        return [(each.name, each.default) for each in named]

    assert parameters(tgi_trtllm_client) == parameters(original)


def test_chat_takes_every_option(original, synthetic_server):
    _, _, *options = inspect.signature(original.Client.chat).parameters.values()
    defaults = {option.name: option.default for option in options} | {"max_tokens": 1}
    with tgi_trtllm_client.Client(synthetic_server.url) as client:
        assert client.chat([{"role": "user", "content": "Hi"}], **defaults).choices
